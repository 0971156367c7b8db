"""Compiled kernels, kept as object files in the user's cache folder.

numba's own cache misses edits to a helper in another file, and needs numba imported, which would double the time
to the first step. This one is keyed by all the back end's source, the compiler's version and the processor.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from plait.configs.caches import cache_folder, source_digest
from plait.configs.terminal import is_watched, say
from plait.ops.cpu import processor

LOADING = threading.RLock()  # numba and the engine serve one thread at a time
KERNELS_PER_PROCESS = 4  # at least, to make up for its importing numba
MOST_PROCESSES = 8


@cache
def folder() -> Path:
    target = llvmlite.__version__, processor.TRIPLE, processor.NAME, processor.FEATURES, processor.AMX
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    key = source_digest(["plait.ops", "plait.ops.cpu", "plait.ops.cpu.kernels"], *target)
    return (Path(chosen, "kernels") if chosen else cache_folder("kernels")) / key


def target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(processor.TRIPLE).create_target_machine(
        processor.NAME, processor.FEATURES, opt=3, reloc="static" if processor.X86 else "default", jit=True
    )


@cache
def engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())


def build(name: str) -> bytes:
    """A line naming the routines that the kernel calls, then its object code."""
    from plait.ops.cpu.compiler import optimise, translate

    machine = target_machine()
    module = optimise(translate(name), name, machine)
    called = [f.name for f in module.functions if f.is_declaration and f.name.startswith("plait.ops.cpu.")]
    return " ".join(called).encode() + b"\n" + machine.emit_object(module)


def file_of(name: str) -> Path:
    return folder() / hashlib.sha256(name.encode()).hexdigest()[:20]


def cached(name: str) -> bytes:
    """`build`, once. A file starts with its checksum; if it is damaged or cannot be written, we compile again."""
    file = file_of(name)
    with suppress(OSError):
        stored = file.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return stored[32:]
    built = build(name)
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
            draft.write(hashlib.sha256(built).digest() + built)
        os.replace(draft.name, file)
    return built


@cache
def address(name: str) -> int:
    """The entry point of the function that `language.symbol` names."""
    with LOADING:
        called, code = cached(name).split(b"\n", 1)
        for routine in called.decode().split():
            address(routine)
        engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        engine().finalize_object()
        found: int = engine().get_function_address(name)
        llvm.add_symbol(name, found)
    return found


def addresses(names: Sequence[str], cores: int) -> list[int]:
    """`address` of each. Other processes first put the missing ones in the cache, side by side."""
    missing = [name for name in dict.fromkeys(names) if not os.path.exists(file_of(name))]
    count = min(cores, MOST_PROCESSES, len(missing) // KERNELS_PER_PROCESS)
    if count > 1 and os.access(folder(), os.W_OK):
        if is_watched():
            say("Compiling kernels for this processor. They are kept for next time.")
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with ExitStack() as waiting, suppress(OSError):  # an embedded Python cannot start itself
            for share in (missing[first::count] for first in range(count)):
                command = [sys.executable, "-P", "-m", __name__, *share]
                waiting.enter_context(subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL))
    return list(map(address, names))


if __name__ == "__main__":
    for each in sys.argv[1:]:
        address(each)

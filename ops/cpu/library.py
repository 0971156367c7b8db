"""Compiled kernels, kept as object files in the user's cache folder.

numba's own cache misses edits to a helper in another file, and needs numba imported, which would double the time
to the first step. This one is keyed by all the back end's source, the compiler's version and the processor.
"""

import hashlib
import os
import tempfile
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from plait.configs.caches import cache_folder, source_digest
from plait.ops.cpu import processor

LOADING = threading.RLock()  # numba and the engine serve one thread at a time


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


def cached(name: str) -> bytes:
    """`build`, once. A file starts with its checksum; if it is damaged or cannot be written, we compile again."""
    file = folder() / hashlib.sha256(name.encode()).hexdigest()[:20]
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

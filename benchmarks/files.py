"""Times saving, resuming and exporting a 110M-parameter model, beside the disk's own time for as many bytes.

    python -m benchmarks.files [--folder DIR] [--dim N] [--layers N] [--vocabulary N]

Writes are flushed to the disk, and reads come from the page cache, on both sides. Exports run as whole commands.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from configs.schema import Config
from data.corpus import prepare
from data.vocabulary import Vocabulary
from model.files.checkpoint import RESUMABLE, Checkpoint
from model.parameters import Parameters, count
from ops.devices import open_device

CORPUS = Path(__file__).parent.parent / "data" / "corpora" / "austen.txt.xz"
EXPORTS = [("hf", "f32"), ("hf", "bf16"), ("gguf", "f32"), ("gguf", "f16"), ("gguf", "q8_0"), ("llama2c", "f32")]
BLOCK, MIB, REPEATS = 2**23, 2**20, 3


def resident() -> int:
    """Bytes in memory, of this process and its children."""
    total, process = 0, psutil.Process()
    for each in (process, *process.children()):
        with suppress(psutil.Error):
            total += each.memory_info().rss
    return total


def measure(job: Callable[[], object]) -> tuple[float, int]:
    """The seconds that it takes, and the most memory that it adds."""
    before = peak = resident()
    started = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(job)
        while wait([future], timeout=0.01).not_done:
            peak = max(peak, resident())
    future.result()
    return time.perf_counter() - started, peak - before


def plain_write(path: Path, size: int) -> None:
    block = memoryview(os.urandom(2**16) * (BLOCK // 2**16))
    with path.open("wb") as file:
        for start in range(0, size, BLOCK):
            file.write(block[: size - start])
        file.flush()
        os.fsync(file.fileno())


def plain_read(path: Path) -> None:
    block = bytearray(BLOCK)
    with path.open("rb") as file:
        while file.readinto(block):
            pass


def restore(weights: Parameters, path: Path) -> None:
    saved = Checkpoint.load(path)
    for name in weights:
        for slot in RESUMABLE:
            weights.write(name, saved.read(name, slot), slot)


def compare(name: str, job: Callable[[], object], out: Path, writes: bool = True) -> None:
    """The two sides alternate, and each one's best time counts. `out` is the folder that the job writes or reads."""
    ours, disk = [], []
    for _ in range(REPEATS):
        if writes:
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir()
        ours.append(measure(job))
        files, probe = list(out.iterdir()), out.with_name("probe")
        size = sum(file.stat().st_size for file in files)
        disk.append(measure(partial(plain_write, probe, size) if writes else partial(plain_read, *files))[0])
        probe.unlink(missing_ok=True)
    seconds, memory = min(ours)[0], max(memory for _, memory in ours)
    print(f"| {name} | {size / MIB:,.0f} | {seconds:.2f} | {min(disk):.2f} | {memory / MIB:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    parser.add_argument("--dim", type=int, default=768)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--vocabulary", type=int, default=32000)
    args = parser.parse_args()
    data = {"data.path": str(CORPUS), "data.tokenizer": "sentencepiece", "data.vocab_size": args.vocabulary}
    config = Config.of(data, {"model.dim": args.dim, "model.layers": args.layers, "model.heads": args.dim // 64})
    tokenizer = prepare(config.data).tokenizer
    weights = Parameters(open_device("cpu"), config.model, args.vocabulary, trainable=True)
    weights.initialise(seed=0)
    for name in weights:
        for slot in RESUMABLE[1:]:
            weights.write(name, np.square(weights.read(name)), slot)
    checkpoint = Checkpoint(config, tokenizer, Vocabulary.full(args.vocabulary), weights.read, RESUMABLE)

    print(f"{count(config.model, args.vocabulary):,} parameters\n")
    print("| job | file MiB | seconds | the disk's seconds | added memory MiB |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        run, out = Path(scratch, "run"), Path(scratch, "export")
        last = run / "last.safetensors"
        compare("save", lambda: checkpoint.save(last), run)
        compare("resume", lambda: restore(weights, last), run, writes=False)
        for format, dtype in EXPORTS:
            command = [sys.executable, "-m", "plait", "export", run, out, "--format", format, "--dtype", dtype]
            compare(f"export {format} {dtype}", partial(subprocess.run, command, check=True, capture_output=True), out)


if __name__ == "__main__":
    main()

"""Times saving, resuming and exporting a 110M-parameter model, beside the disk's own time for as many bytes.

On both sides reads start from an empty page cache, which needs Linux, and writes are flushed to the disk. Start-up is
the same job on a tiny model with the same tokenizer.
"""

import argparse
import io
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, redirect_stderr, suppress
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from benchmarks.training import PLAIT, run
from plait.formats.checkpoint import BEST, LAST
from plait.training import resuming
from plait.training.hardware.ranks import Ranks
from plait.training.recording.saver import Saver
from plait.training.scoring.validator import Validator

ONE_STEP = (
    "plain --data bundled:austen --data.tokenizer sentencepiece --data.vocab_size 16000 --data.compact false "
    "--device cpu --model.seq_len 64 --train.batch_size 1 --train.steps 1 --train.eval_tokens 64"
)
SIZES = {"large": "--model.dim 768 --model.layers 14 --model.heads 12", "tiny": "--model.dim 32 --model.layers 1"}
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


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def resume(folder: Path) -> None:
    """Until it announces the run, which is then ready for a step."""
    with subprocess.Popen([*PLAIT, "train", "--resume", folder], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Run"))
        process.kill()


def export(format: str, dtype: str, out: Path, folder: Path) -> None:
    run([*PLAIT, "export", str(folder), str(out), "--format", format, "--dtype", dtype])


def compare(name: str, job: Callable[[Path], object], scratch: Path, reads: str = "", writes: str = "") -> None:
    """`job` takes a run's folder, and `reads` one file in it. `writes` is a pattern. Each side's median counts."""
    ours, start_up, disk = [], [], []
    for _ in range(REPEATS):
        for size, times in (("tiny", start_up), ("large", ours)):
            shutil.rmtree(scratch / "out", ignore_errors=True)
            if reads:
                evict(scratch / size / reads)
            times.append(measure(partial(job, scratch / size)))
        read = written = seconds = 0
        if reads:
            evict(source := scratch / "large" / reads)
            read, seconds = source.stat().st_size, measure(partial(plain_read, source))[0]
        if writes:
            written = sum(file.stat().st_size for file in scratch.glob(writes))
            seconds += measure(partial(plain_write, scratch / "probe", written))[0]
            (scratch / "probe").unlink()
        disk.append(seconds)
    sizes = [f"{size / MIB:,.0f}" if size else "" for size in (read, written, max(memory for _, memory in ours))]
    seconds = [f"{median(times):.2f}" for times in ([t for t, _ in ours], [t for t, _ in start_up], disk)]
    print(f"| {name} | {' | '.join(sizes + seconds)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    args = parser.parse_args()
    print("| job | MiB read | MiB written | added memory MiB | seconds | start-up | the disk's seconds |")
    print("| --- " * 7 + "|")
    with tempfile.TemporaryDirectory(dir=args.folder) as name:
        scratch = Path(name)
        for size, flags in SIZES.items():
            run([*PLAIT, "train", *ONE_STEP.split(), *flags.split(), "--out", str(scratch / size)])
        compare("resume", resume, scratch, reads=LAST)
        for format, dtype in EXPORTS:
            job = partial(export, format, dtype, scratch / "out")
            compare(f"export `{format}` {dtype}", job, scratch, reads=BEST, writes="out/*")
        with ExitStack() as stack:
            with redirect_stderr(io.StringIO()):
                runs = {size: resuming.resume(str(scratch / size), {}, Ranks(), stack) for size in SIZES}
            savers = {size: Saver(each, Validator(each)) for size, each in runs.items()}
            compare("save", lambda folder: savers[folder.name].save(), scratch, writes=f"large/{LAST}")


if __name__ == "__main__":
    main()

"""Watches a long run's speed, memory and open files. Arguments go to `plait train`: --data big.txt --minutes 60."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.training import PLAIT, median_speed

PARTS = 6


def watch(process: psutil.Popen, log: Path) -> list[tuple[int, int, int]]:
    """Every other second: the lines logged, the resident bytes and the open files."""
    samples = []
    while process.poll() is None:
        with suppress(psutil.Error, FileNotFoundError):
            samples.append((log.read_bytes().count(b"\n"), process.memory_info().rss, len(process.open_files())))
        time.sleep(2)
    return samples


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "metrics.jsonl")
        process = psutil.Popen([*PLAIT, "train", *sys.argv[1:], "--out", folder], stdout=subprocess.DEVNULL)
        samples = watch(process, log)
        if process.returncode:
            sys.exit(process.returncode)
        lines = [json.loads(line) for line in log.read_text().splitlines()]
    print("| until minute | median tokens/s | most MiB | most open files |\n" + "| --- " * 4 + "|")
    for part in range(PARTS):
        first, end = part * len(lines) // PARTS, (part + 1) * len(lines) // PARTS
        _, memory, files = map(max, zip(*(sample for sample in samples if first <= sample[0] < end), strict=True))
        minute, speed = lines[end - 1]["seconds"] / 60, median_speed(lines[first:end])
        print(f"| {minute:.0f} | {speed:,.0f} | {memory / 2**20:,.1f} | {files} |")


if __name__ == "__main__":
    main()

"""Times the preparation of a large text, beside the `tokenizers` library's own batch rate on the same text.

    python -m benchmarks.prepare [--megabytes 1000] [--tokenizer bpe] [--folder DIR]

The text is the bundled novels' paragraphs, shuffled and repeated. plait's time covers everything: hashing, reading,
learning the merges, tokenizing and writing. The library's covers only `encode_batch_fast`, on texts that are already
in memory, once before plait's run and once after. Each run is a process of its own.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from plait.configs.schema import DataConfig
from plait.data import cache, corpus, documents, files
from plait.data.tokenizer import Tokenizer
from plait.ops.cores import peak_memory

MB = 1_000_000
LIBRARY_CHARACTERS = 40 * MB
LIBRARY_BATCH = 1000  # texts


class Run(NamedTuple):
    seconds: float
    peak_bytes: int
    tokenizer: Tokenizer


def write_text(path: Path, size: int) -> None:
    paragraphs = "".join(files.blocks(files.BUNDLED["bundled:austen"], "utf-8")).split("\n\n")
    shuffle = random.Random(size).shuffle
    with path.open("w", encoding="utf-8") as file:
        while size > 0:
            shuffle(paragraphs)
            size -= file.write("\n\n".join(paragraphs)[:size])


def prepare(path: Path, tokenizer: str) -> Run:
    started = time.perf_counter()
    with mock.patch.object(cache, "root", lambda: path.parent / "cache"):
        prepared = corpus.prepare(DataConfig(path=[str(path)], tokenizer=tokenizer))
    return Run(time.perf_counter() - started, peak_memory(), prepared.tokenizer)


def library_rate(path: Path, tokenizer: Tokenizer) -> float:
    """Characters a second."""
    with path.open(encoding="utf-8") as file:
        texts = documents.cut(file.read(LIBRARY_CHARACTERS))
    backend, started = tokenizer.backend, time.perf_counter()
    for first in range(0, len(texts), LIBRARY_BATCH):
        backend.encode_batch_fast(texts[first : first + LIBRARY_BATCH], add_special_tokens=False)
    return sum(map(len, texts)) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--tokenizer", default="bpe")
    parser.add_argument("--folder", help="where the texts and their cache go for the while")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=args.folder) as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        small, large, size = Path(folder, "small.txt"), Path(folder, "large.txt"), args.megabytes * MB
        write_text(small, size // 10)
        write_text(large, size)
        tenth = fresh.submit(prepare, small, args.tokenizer).result()
        before = fresh.submit(library_rate, large, tenth.tokenizer).result()
        whole = fresh.submit(prepare, large, args.tokenizer).result()
        after = fresh.submit(library_rate, large, whole.tokenizer).result()
        again = fresh.submit(prepare, large, args.tokenizer).result()
    library = (before + after) / 2
    print("| text | seconds | MB/s | of the library's rate | peak MiB |\n| --- | --- | --- | --- | --- |")
    for characters, run in ((size // 10, tenth), (size, whole)):
        rate = characters / run.seconds
        figures = f"{run.seconds:.1f} | {rate / MB:.1f} | {rate / library:.0%} | {run.peak_bytes >> 20}"
        print(f"| {characters / MB:,g} MB | {figures} |")
    print(f"| the same again | {again.seconds:.2f} | | | {again.peak_bytes >> 20} |")
    print(f"\nThe library: {before / MB:.1f} MB/s before and {after / MB:.1f} after.")


if __name__ == "__main__":
    main()

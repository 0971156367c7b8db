"""Times the preparation of a large data set, beside the `tokenizers` library's own batch rate on the same text.

    python -m benchmarks.prepare [text|parquet|chats] [--size N] [--tokenizer NAME] [--folder DIR]

The size is in megabytes of text (default 1,000), or for chats their number (default 1,000,000). The text comes from the
bundled novels. plait's time covers everything: hashing, reading, choosing what to hold out, learning any merges,
rendering, tokenizing and writing. The library's covers only `encode_batch_fast`, on texts that are already in memory
(for chats, already rendered), once before plait's run and once after. Each run is a process of its own.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from plait.configs.schema import DataConfig
from plait.data import cache, chat, corpus, documents
from plait.data.files.finding import select
from plait.data.tokenizer import Tokenizer
from plait.ops.cores import peak_memory

MB = 1_000_000
KINDS = {"text": (".txt", 1000), "parquet": (".parquet", 1000), "chats": (".jsonl", MB)}  # suffix and default size
LIBRARY_TEXTS = {"text": 10_000, "parquet": 20_000, "chats": 60_000}
LIBRARY_BATCH = 1000  # texts
ROW_PARAGRAPHS, ROW_GROUP = 5, 50_000


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    tokenizer: Tokenizer


def read(path: Path | str) -> Iterator:
    config = DataConfig(path=[str(path)])
    return documents.read(select(config).train, config)


def write(kind: str, path: Path, size: int) -> int:
    """Gives how many characters or chats there are."""
    paragraphs = "".join(piece.text for piece in read("bundled:austen")).split("\n\n")
    draw = random.Random(size)
    if kind == "chats":
        sentences = [" ".join(words) for text in paragraphs for each in text.split(".") if (words := each.split())]
        with path.open("w", encoding="utf-8") as file:
            for number in range(size):
                question, answer = f"{number}: {draw.choice(sentences)}?", ". ".join(draw.choices(sentences, k=2))
                turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
                print(json.dumps({"messages": turns}), file=file)
        return size
    average = ROW_PARAGRAPHS * sum(len(paragraph) + 2 for paragraph in paragraphs) / len(paragraphs)
    rows = islice(("\n\n".join(draw.choices(paragraphs, k=ROW_PARAGRAPHS)) for _ in count()), int(size * MB / average))
    if kind == "text":
        with path.open("w", encoding="utf-8") as file:
            return sum(map(file.write, rows))
    import pyarrow as pa
    import pyarrow.parquet as pq

    characters = 0
    with pq.ParquetWriter(path, pa.schema({"text": pa.string()})) as writer:
        while group := list(islice(rows, ROW_GROUP)):
            writer.write_table(pa.table({"text": group}))
            characters += sum(map(len, group))
    return characters


def prepare(path: Path, tokenizer: str) -> Run:
    started, cpu = time.perf_counter(), time.process_time()
    with mock.patch.object(cache, "root", lambda: path.parent / "cache"):
        prepared = corpus.prepare(DataConfig(path=[str(path)], tokenizer=tokenizer))
    return Run(time.perf_counter() - started, time.process_time() - cpu, peak_memory(), prepared.tokenizer)


def library_rate(kind: str, path: Path, tokenizer: Tokenizer) -> tuple[float, float]:
    """Characters or chats a second, and for each second of processor time."""
    pieces = islice(read(path), LIBRARY_TEXTS[kind])
    texts = [chat.render(tokenizer, piece.messages, False) if piece.messages else piece.text for piece in pieces]
    backend, started, cpu = tokenizer.backend, time.perf_counter(), time.process_time()
    for first in range(0, len(texts), LIBRARY_BATCH):
        backend.encode_batch_fast(texts[first : first + LIBRARY_BATCH], add_special_tokens=False)
    amount = len(texts) if kind == "chats" else sum(map(len, texts))
    return amount / (time.perf_counter() - started), amount / (time.process_time() - cpu)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", nargs="?", choices=KINDS, default="text")
    parser.add_argument("--size", type=int)
    parser.add_argument("--tokenizer", default="bpe")
    parser.add_argument("--folder", help="where the data and its cache go for the while")
    args = parser.parse_args()
    kind, (suffix, size) = args.kind, KINDS[args.kind]
    size, unit, scale = args.size or size, *(("chats", 1) if kind == "chats" else ("MB", MB))
    with (
        tempfile.TemporaryDirectory(dir=args.folder) as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh,
    ):
        small, large = Path(folder, "small" + suffix), Path(folder, "large" + suffix)
        fresh.submit(write, kind, small, max(size // 100, 1)).result()
        amount = fresh.submit(write, kind, large, size).result()
        tokenizer = fresh.submit(prepare, small, args.tokenizer).result().tokenizer
        before = fresh.submit(library_rate, kind, large, tokenizer).result()
        whole = fresh.submit(prepare, large, args.tokenizer).result()
        after = fresh.submit(library_rate, kind, large, whole.tokenizer).result()
        again = fresh.submit(prepare, large, args.tokenizer).result()
    rate, cpu_rate = ((first + second) / 2 for first, second in zip(before, after, strict=True))
    print("| data | seconds | of the library's rate | by processor time | peak MiB |\n| --- | --- | --- | --- | --- |")
    shares = f"{amount / whole.seconds / rate:.0%} | {amount / whole.cpu_seconds / cpu_rate:.0%}"
    print(f"| {amount / scale:,.0f} {unit} ({kind}) | {whole.seconds:.1f} | {shares} | {whole.peak_bytes >> 20} |")
    print(f"| the same again | {again.seconds:.2f} | | | {again.peak_bytes >> 20} |")
    print(f"\nThe library: {before[0] / scale:,.1f} {unit} a second before, and {after[0] / scale:,.1f} after.")


if __name__ == "__main__":
    main()

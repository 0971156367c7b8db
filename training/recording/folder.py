"""A run's folder: its lock, config, metrics and checkpoints."""

import itertools
import json
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from filelock import FileLock, Timeout

from plait.configs.errors import UserError
from plait.configs.loader import dump
from plait.configs.schema import Config
from plait.formats.atomic import replacing, reported
from plait.formats.checkpoint import BEST, LAST, Checkpoint

CONFIG, METRICS, CHART = "config.yaml", "metrics.jsonl", "loss.png"

Line: TypeAlias = dict[str, Any]  # of metrics.jsonl


class RunFolder:
    """Holds the lock from its creation until the process ends."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, FileLock(path / ".lock")
        with reported(path):
            path.mkdir(parents=True, exist_ok=True)
            try:
                self.lock.acquire(blocking=False)
            except Timeout:
                raise UserError(f"Another process is training in {path}. Stop it first, or wait for it.") from None

    @classmethod
    def fresh(cls, config: Config) -> "RunFolder":
        """The folder `out`, or else a new one under runs/ that is named after the data."""
        if config.out:
            folder = cls(Path(config.out))
            check_vacant(config.out)
            return folder
        words = re.findall(r"[\w-]+", Path(config.data.path[0].removeprefix("bundled:")).name.partition(".")[0])
        paths = (Path("runs", f"{'-'.join(words)[:40] or 'run'}-{number}") for number in itertools.count(1))
        with reported(Path("runs")):
            Path("runs").mkdir(exist_ok=True)
            while True:
                with suppress(FileExistsError):
                    (path := next(paths)).mkdir()
                    return cls(path)

    def write(self, name: str, content: bytes) -> None:
        with replacing(self.path / name) as file:
            file.write(content)

    def write_config(self, config: Config) -> None:
        self.write(CONFIG, dump(config).encode())

    def rewind(self, step: int) -> None:
        """Forgets the metrics after `step`, since those steps will be taken again."""
        lines = read_metrics(self.path) if (self.path / METRICS).exists() else []
        self.write(METRICS, b"".join(encode(line) for line in lines if line["step"] <= step))

    def log(self, line: Line) -> None:
        with reported(self.path / METRICS), (self.path / METRICS).open("ab") as file:
            file.write(encode(line))

    def save(self, checkpoint: Checkpoint) -> None:
        """The last checkpoint is written last, so that all which it implies is on the disk before it is."""
        with reported(self.path / METRICS), (self.path / METRICS).open("ab") as file:
            os.fsync(file.fileno())
        if keep := checkpoint.config.train.keep:
            checkpoint.save(self.path / f"step-{checkpoint.progress['step']:08}.safetensors")
            for snapshot in sorted(self.path.glob(f"step-{'[0-9]' * 8}.safetensors"))[:-keep]:
                snapshot.unlink()
        checkpoint.save(self.path / LAST)


def check_vacant(out: str | None) -> None:
    if out and (found := [name for name in (LAST, BEST, METRICS, CONFIG, CHART) if Path(out, name).exists()]):
        raise UserError(
            f"{out} already holds a run ({found[0]}). Choose another --out, or continue that run with --resume."
        )


def find_run(name: str) -> Path:
    """The folder that `name` stands for."""
    path = Path(name).expanduser()
    if path.name in (LAST, CONFIG, METRICS):
        path = path.parent
    if path.is_file():
        raise UserError(f"{name} is a file. Give the run's folder; or, to train from a checkpoint, use --init.")
    if not any((path / file).is_file() for file in (LAST, CONFIG)):
        raise UserError(f"{name} is not a run's folder: it holds neither {LAST} nor {CONFIG}.")
    return path


def encode(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


def read_metrics(folder: Path) -> list[Line]:
    """A last line that was cut short, by a kill or a full disk, is left out."""
    path = folder / METRICS
    try:
        texts = path.read_bytes().splitlines(keepends=True)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    lines = []
    for number, text in enumerate(texts, 1):
        try:
            line = json.loads(text)
            if not all(map(math.isfinite, [line["step"], line["seconds"], *line.values()])):
                raise ValueError
            lines.append(line)
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            if text.strip() and text.endswith((b"\n", b"\r")):
                raise UserError(f"{path}, line {number} is not a line of metrics. Mend it or delete it.") from None
    return lines

"""A run's folder: its lock, config, metrics and checkpoints."""

import itertools
import json
import math
import os
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self, TypeAlias

from filelock import FileLock, Timeout

from plait.configs.errors import UserError
from plait.configs.loader import BUNDLED, dump
from plait.configs.schema import Config
from plait.formats.atomic import replacing, reported
from plait.formats.bases import KEPT_FILE
from plait.formats.checkpoint import LAST, Checkpoint

CONFIG, METRICS, CHART, FILES = "config.yaml", "metrics.jsonl", "loss.png", "data-files.json"
MODELS = ("*.safetensors", "*.gguf", "pytorch_model*.bin", "model.bin")

Line: TypeAlias = dict[str, Any]  # of metrics.jsonl


class RunFolder:
    """Holds the folder's lock, from its creation to the end of its `with` block."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, FileLock(path / ".lock")
        with reported(path):
            path.mkdir(parents=True, exist_ok=True)
            try:
                self.lock.acquire(blocking=False)
            except Timeout:
                raise UserError(f"Another process is training in {path}. Stop it first, or wait for it.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.lock.release()

    @classmethod
    def fresh(cls, config: Config) -> "RunFolder":
        """The folder `out`, or else a new one under runs/ that is named after the data."""
        if config.out:
            with ExitStack() as stack:
                folder = stack.enter_context(cls(Path(config.out)))
                check_vacant(config.out)
                stack.pop_all()
            return folder
        data = Path(next(iter(config.data.path), "").removeprefix(BUNDLED))
        words = re.findall(r"[\w-]+", data.name.partition(".")[0])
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

    def write_files(self, files: list[dict[str, Any]]) -> None:
        """The list of the data's files, one a line."""
        self.write(FILES, ("[\n" + ",\n".join(map(json.dumps, files)) + "\n]\n").encode())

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
            checkpoint.save(newest := self.path / f"step-{checkpoint.progress['step']:08}.safetensors")
            snapshots = self.path.glob(f"step-{'[0-9]' * 8}.safetensors")
            for snapshot in sorted(path for path in snapshots if path <= newest)[:-keep]:
                snapshot.unlink()
        checkpoint.save(self.path / LAST)


def models_in(folder: Path) -> list[Path]:
    """Of any program. An adapter's link to its base is no model of the folder's own."""
    return [path for pattern in MODELS for path in sorted(folder.glob(pattern)) if path.name != KEPT_FILE]


def last_step(folder: Path) -> int:
    return max((line["step"] for line in read_metrics(folder)), default=0) if (folder / METRICS).exists() else 0


def check_vacant(out: str | None) -> None:
    """A run that ended before it logged a step or saved anything leaves its folder vacant."""
    if not out:
        return
    folder = Path(out)
    if (folder / LAST).exists() or last_step(folder):
        raise UserError(f"{out} already holds a run. Choose another --out, or continue that run with --resume.")
    if models := models_in(folder):
        raise UserError(f"{out} already holds a model ({models[0].name}). Choose another --out.")
    if not (folder / METRICS).exists() and (
        own := [name for name in (CONFIG, CHART, FILES) if (folder / name).exists()]
    ):
        raise UserError(f"{out} holds a {own[0]}, which a run would overwrite. Choose another --out.")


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


def read_files(folder: Path) -> list[dict[str, Any]] | None:
    """What `write_files` wrote. A run of format 1 has no such list, and the data's fingerprint does without it."""
    with suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        return [
            entry | {"path": entry["path"], "part": entry["part"]}
            for entry in json.loads((folder / FILES).read_bytes())
        ]
    return None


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


def lowest(lines: Iterable[Line]) -> Line | None:
    """The line of the best checkpoint. Step 0 is the starting model, and does not compete."""
    trained = [line for line in lines if line["step"] and "val_loss" in line]
    return min(trained, key=lambda line: line["val_loss"], default=None)

"""plait's own file: one safetensors file that holds a model, its tokenizer and, for resuming, the optimizer's moments.

docs/checkpoints.md gives the layout. A change that an existing file would not survive (a renamed config key or tensor,
a new key whose default is not the old behaviour) raises VERSION, converts older headers in `load`, and adds a fixture.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from plait.configs.errors import UserError
from plait.configs.schema import Config
from plait.data.tokenizer import Tokenizer
from plait.data.vocabulary import Vocabulary
from plait.formats.atomic import replacing
from plait.formats.tensors import Lazy, TensorFile, write_safetensors
from plait.model.table import Parameter, count, table
from plait.ops.types import Slot

VERSION = 1
LAST, BEST = "last.safetensors", "best.safetensors"
WEIGHTS: tuple[Slot, ...] = ("value",)
RESUMABLE: tuple[Slot, ...] = ("value", "mean", "variance")


@dataclass(frozen=True)
class Checkpoint:
    """A model whose tensors are fetched one at a time, from a file or from a back end.

    A loaded one keeps its file open, and Windows cannot replace an open file: let go of it before saving there.
    """

    config: Config
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    read: Callable[[str, Slot], np.ndarray]  # fp32, by the names in `shapes`; `Parameters.read` fits
    slots: tuple[Slot, ...] = WEIGHTS
    progress: dict[str, Any] = field(default_factory=dict)  # the run's counters, `step` among them; JSON
    source: str = ""  # where it was loaded from

    @cached_property
    def table(self) -> dict[str, Parameter]:
        return table(self.config.model, self.vocabulary.rows)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: parameter.shape for name, parameter in self.table.items()}

    def describe(self) -> str:
        step = f", step {self.progress['step']:,}" if "step" in self.progress else ""
        return f"{self.source}{step}, {count(self.config.model, self.vocabulary.rows):,} parameters"

    def full(self, name: str) -> np.ndarray:
        """A weight as the same model would have it without compaction."""
        array = self.read(name, "value")
        return self.vocabulary.write_back(array) if self.table[name].per_token else array

    def save(self, path: Path) -> None:
        """Atomic and durable. Raises UserError, with the old file intact, if the disk refuses."""
        header = {
            "plait_version": str(VERSION),
            "config": json.dumps(self.config.flat()),
            "tokenizer": json.dumps(self.tokenizer.to_dict()),
            "vocabulary_size": str(self.vocabulary.size),
            "progress": json.dumps(self.progress),
        }
        kept = self.vocabulary.kept
        tensors = {"kept_ids": Lazy(kept.shape, lambda: kept, "i32")} | {
            stored_name(name, slot): Lazy(shape, partial(self.read, name, slot))
            for slot in self.slots
            for name, shape in self.shapes.items()
        }
        with replacing(path) as file:
            write_safetensors(file, tensors, header)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads and checks the header alone."""
        file = TensorFile(path)
        header = file.metadata
        if "plait_version" not in header:
            raise UserError(f"{path} is not a plait checkpoint. For a Hugging Face model, give its folder.")
        if header["plait_version"] != str(VERSION):
            raise UserError(
                f"{path} has checkpoint format version {header['plait_version']}, from a newer plait; "
                f"this one reads up to version {VERSION}. Upgrade plait to open it."
            )
        try:
            checkpoint = cls(
                Config.build(json.loads(header["config"])),
                Tokenizer.from_dict(json.loads(header["tokenizer"])),
                Vocabulary(int(header["vocabulary_size"]), file.read("kept_ids")),
                lambda name, slot: file.read(stored_name(name, slot)).astype(np.float32, copy=False),
                RESUMABLE if stored_name("embedding", "mean") in file.shapes else WEIGHTS,
                dict(json.loads(header["progress"])),
                str(path),
            )
            ids = max(checkpoint.vocabulary.kept.max() + 1, checkpoint.tokenizer.size)
            if checkpoint.config.model.layers > len(file.shapes) or ids > checkpoint.vocabulary.size:
                raise ValueError("its sizes do not fit its tensors")
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise UserError(f"{path} has a header that is damaged or from a newer plait: {error}") from None
        for name, shape in checkpoint.shapes.items():
            for slot in checkpoint.slots:
                file.expect(stored_name(name, slot), shape)
        return checkpoint


def stored_name(name: str, slot: Slot) -> str:
    return name if slot == "value" else f"optimizer.{slot}.{name}"

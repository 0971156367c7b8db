"""plait's own file: one safetensors file that holds a model, its tokenizer and, for resuming, the optimizer's moments.

docs/checkpoints.md gives the layout. A change that an existing file would not survive (a renamed config key or tensor,
a new key whose default is not the old behaviour) raises VERSION, converts older headers in `parse`, and adds a fixture.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from plait.configs.errors import UserError
from plait.configs.schema import Config
from plait.data.tokenizer import Tokenizer
from plait.data.vocabulary import Vocabulary
from plait.formats.atomic import replacing
from plait.formats.checksums import OF_HEADER, CheckedFile, write_checked
from plait.formats.tensors import Lazy
from plait.model.parameters import initial_value
from plait.model.table import Parameter, count, table
from plait.ops.types import Precision, Slot

VERSION = 2
LAST, BEST = "last.safetensors", "best.safetensors"
START = "start.safetensors"  # what trains, as it was before the first step, where preferences are measured from that
WEIGHTS: tuple[Slot, ...] = ("value",)
RESUMABLE: tuple[Slot, ...] = ("value", "mean", "variance")


@dataclass(frozen=True)
class Base:
    """The model that has an adapter's frozen weights."""

    source: str  # an absolute path or a hub id
    fingerprint: str | None  # an adapter from another program has none
    revision: str | None = None  # on the hub
    model: "Checkpoint | None" = field(default=None, compare=False)  # once it has been found

    def to_json(self) -> str:
        return json.dumps({"source": self.source, "fingerprint": self.fingerprint, "revision": self.revision})


@dataclass(frozen=True)
class Checkpoint:
    """A model whose tensors are fetched one at a time, from a file or from a back end.

    A loaded one keeps its file open, and Windows cannot replace an open file: let go of it before saving there.
    """

    config: Config
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    read: Callable[[str, Slot], np.ndarray]  # fp32 or bfloat16, by the names in `table`; `Parameters.read` fits
    slots: tuple[Slot, ...] = WEIGHTS
    progress: dict[str, Any] = field(default_factory=dict)  # the run's counters, `step` among them; JSON
    source: str = ""  # where it was loaded from: a path or a hub id
    base: Base | None = None  # if it has an adapter
    storage: Precision = "fp32"  # of its matrices, adapters aside
    revision: str | None = None  # if it came from the hub
    fingerprint: Callable[[], str] | None = None  # of the files at `source`, if they hold just these weights
    version: int = VERSION

    @property
    def rank(self) -> int:
        return self.config.lora.rank or 0

    @property
    def adapter_scale(self) -> float:
        return (self.config.lora.alpha or self.rank) / self.rank

    @cached_property
    def table(self) -> dict[str, Parameter]:
        return table(self.config.model, self.vocabulary.rows, self.rank)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: parameter.shape for name, parameter in self.table.items()}

    def describe(self) -> str:
        step = f", step {self.progress['step']:,}" if "step" in self.progress else ""
        adapter = f" and an adapter of rank {self.rank}" if self.rank else ""
        return f"{self.source}{step}, {count(self.config.model, self.vocabulary.rows):,} parameters{adapter}"

    # Its weights, as other models need them

    def full(self, name: str) -> np.ndarray:
        """A weight as the same model would have it without compaction."""
        array = self.read(name, "value")
        return self.vocabulary.expand_table(array) if self.table[name].per_token else array

    def handed_on(self, name: str, parameter: Parameter, vocabulary: Vocabulary, seed: int) -> np.ndarray:
        """The first value of a weight in a model tuned from this one, which may have more rows and more weights."""
        if parameter.per_token:
            return vocabulary.gather(self.full(name if name in self.table else "embedding"))
        return self.read(name, "value") if name in self.table else initial_value(name, parameter, seed)

    def merged(self) -> "Checkpoint":
        """The same model with no adapter: each projection is W + (α/r)·B·A."""
        if not self.rank:
            return self

        def read(name: str, slot: Slot) -> np.ndarray:
            parameter, weight = self.table[name], self.read(name, slot)
            if not parameter.projection:
                return weight
            a = np.split(self.read(f"{name}.lora_a", slot), len(parameter.pieces))
            b = split_rows(self.read(f"{name}.lora_b", slot) * self.adapter_scale, parameter)
            return np.concatenate(list(map(np.matmul, b, a))) + weight.astype(np.float32, copy=False)

        config = self.config.changed({"lora.rank": None, "lora.alpha": None})
        return replace(self, config=config, read=read, slots=WEIGHTS, storage="fp32", fingerprint=None)

    def for_rank(self, rank: int | None) -> "Checkpoint":
        """What a run with adapters of this rank starts from. An adapter of another rank cannot go on training."""
        return self if rank == self.rank else self.merged()

    # The file

    def stored(self) -> dict[str, tuple[str, Slot]]:
        """The weight and slot of each tensor in the file. Frozen weights are left to the base."""
        trained = [name for name, parameter in self.table.items() if parameter.trains]
        return {stored_name(name, slot): (name, slot) for slot in self.slots for name in trained}

    def save(self, path: Path) -> None:
        """Atomic and durable. Raises UserError, with the old file intact, if the disk refuses."""
        tokenizer, kept = self.tokenizer.to_dict(), self.vocabulary.kept
        definition = np.frombuffer(tokenizer.pop("definition").encode(), np.uint8)
        header = {
            "plait_version": str(VERSION),
            "config": json.dumps(self.config.flat()),
            "tokenizer": json.dumps(tokenizer),
            "vocabulary_size": str(self.vocabulary.size),
            "progress": json.dumps(self.progress),
        }
        if self.rank:
            assert self.base, "an adapter cannot be opened without its base"
            header["base"] = self.base.to_json()
        tensors = {"kept_ids": Lazy(kept.shape, lambda: kept, "i32")}
        for stored, (name, slot) in self.stored().items():
            tensors[stored] = Lazy(self.table[name].shape, partial(self.read, name, slot))
        tensors["tokenizer_json"] = Lazy(definition.shape, lambda: definition, "u8")
        with replacing(path) as file:
            write_checked(file, tensors, header)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads and checks all but the weights. `loading.open_checkpoint` also finds an adapter's base."""
        file = CheckedFile(path)
        version = file.metadata.get("plait_version")
        if version is None and OF_HEADER not in file.metadata:
            raise UserError(f"{path} is not a plait checkpoint. For a Hugging Face model, give its folder.")
        if version and version.isdecimal() and version not in map(str, range(VERSION + 1)):
            raise UserError(
                f"{path} has checkpoint format version {version}, from a newer plait; "
                f"this one reads up to version {VERSION}. Upgrade plait to open it."
            )
        if version != "1" or OF_HEADER in file.metadata:
            file.check_header()
        try:
            checkpoint = cls.parse(file)
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise UserError(f"{path} has a header that is damaged or from a newer plait: {error}") from None
        for stored, (name, _) in checkpoint.stored().items():
            file.expect(stored, checkpoint.table[name].shape)
        return checkpoint

    @classmethod
    def parse(cls, file: CheckedFile) -> Self:
        header, version = file.metadata, int(file.metadata["plait_version"])
        config, tokenizer = Config.build(json.loads(header["config"])), json.loads(header["tokenizer"])
        if version > 1:  # version 1 has this in the header, and no model.context, which defaults to its seq_len
            tokenizer["definition"] = file.read("tokenizer_json").tobytes().decode()
        checkpoint = cls(
            config,
            Tokenizer.from_dict(tokenizer),
            Vocabulary(int(header["vocabulary_size"]), file.read("kept_ids")),
            lambda name, slot: file.read(stored_name(name, slot)).astype(np.float32, copy=False),
            RESUMABLE if any(name.startswith("optimizer.") for name in file.shapes) else WEIGHTS,
            dict(json.loads(header["progress"])),
            str(file.path),
            base=Base(**json.loads(header["base"])) if config.lora.rank else None,
            fingerprint=file.fingerprint,
            version=version,
        )
        ids = max(checkpoint.vocabulary.kept.max() + 1, checkpoint.tokenizer.size)
        if config.model.layers > len(file.shapes) or ids > checkpoint.vocabulary.size:
            raise ValueError("its sizes do not fit its tensors")
        return checkpoint


def stored_name(name: str, slot: Slot) -> str:
    return name if slot == "value" else f"optimizer.{slot}.{name}"


def split_rows(array: np.ndarray, parameter: Parameter) -> list[np.ndarray]:
    """A weight's pieces."""
    return np.split(array, np.cumsum([piece.rows for piece in parameter.pieces[:-1]], dtype=int))

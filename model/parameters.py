"""The weights of `model.table` on a back end."""

import zlib
from collections.abc import Iterator, Mapping

import numpy as np

from plait.configs.schema import LoraConfig, ModelConfig
from plait.data.vocabulary import Vocabulary
from plait.model.table import Padded, Parameter, table
from plait.ops import philox
from plait.ops.interface import Ops
from plait.ops.types import Precision, Slot, Spec, Weight

NO_ADAPTER = LoraConfig()


def initial_value(name: str, parameter: Parameter, seed: int) -> np.ndarray:
    """A weight's draws depend on its name alone, so adding streams or adapters changes no other weight."""
    if not parameter.std:
        return np.full(parameter.shape, parameter.mean, np.float32)
    return philox.normal(seed, zlib.crc32(name.encode()), parameter.size, std=parameter.std).reshape(parameter.shape)


class Parameters(Mapping[str, Weight]):
    """The weights by name. `read` and `write` speak in the table's shapes, whatever padding the back end has."""

    def __init__(
        self,
        ops: Ops,
        config: ModelConfig,
        rows: int,
        trainable: bool,
        router_lr: float = 1.0,
        lora: LoraConfig = NO_ADAPTER,
        storage: Precision = "fp32",
    ) -> None:
        """`storage` is the type that the frozen matrices come in. They stay bf16 if the back end can use that."""
        self.ops, self.config = ops, config
        self.storage = ops.storage(storage, trainable)
        self.table = table(config, rows, lora.rank or 0)
        self.adapter_scale = lora.alpha / lora.rank if lora.alpha and lora.rank else 1.0
        specs = [self._spec(name, parameter, trainable, router_lr) for name, parameter in self.table.items()]
        self.weights = dict(zip(self.table, ops.allocate(specs), strict=True))

    def __getitem__(self, name: str) -> Weight:
        return self.weights[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.weights)

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def head(self) -> Weight:
        return self["embedding" if self.config.tie_embeddings else "head"]

    @property
    def trained(self) -> list[Weight]:
        return [weight for weight in self.values() if weight.spec.trains]

    def initialise(self, seed: int, vocabulary: Vocabulary | None = None) -> None:
        """A compact table starts as the full one would, gathered. A shared row with a draw of its own trains worse."""
        full = table(self.config, vocabulary.size) if vocabulary else {}
        for name, parameter in self.table.items():
            if vocabulary and parameter.per_token:
                self.write(name, vocabulary.gather(initial_value(name, full[name], seed)))
            else:
                self.write(name, initial_value(name, parameter, seed))

    def read(self, name: str, slot: Slot = "value") -> np.ndarray:
        """fp32 and contiguous; it may be a view that the next step changes."""
        array = self.ops.read(self[name], slot)
        if array.shape == self.table[name].shape:
            return array
        return np.concatenate([array[place] for place in self._places(self.table[name])])

    def write(self, name: str, array: np.ndarray, slot: Slot = "value") -> None:
        """From fp32, fp16 or bfloat16."""
        if array.shape != self[name].spec.shape:
            padded = np.zeros(self[name].spec.shape, array.dtype)
            for place in self._places(self.table[name]):
                padded[place], array = np.split(array, [len(padded[place])])
            array = padded
        self.ops.write(self[name], array, slot)

    def _padded(self, channels: int) -> int:
        return channels + -channels % self.ops.channel_multiple * isinstance(channels, Padded)

    def _spec(self, name: str, parameter: Parameter, trainable: bool, router_lr: float) -> Spec:
        heights, trains = tuple(self._padded(piece.rows) for piece in parameter.pieces), trainable and parameter.trains
        if parameter.columns is None:
            return Spec(name, (sum(heights),), trains)
        blocks = heights if parameter.diagonal else ()
        shape = sum(heights), self._padded(parameter.columns) * (len(blocks) or 1)
        roundable = parameter.projection or parameter.per_token
        storage = self.storage if roundable and not trains else "fp32"
        return Spec(name, shape, trains, storage, roundable, True, router_lr if parameter.router else 1.0, blocks)

    def _places(self, parameter: Parameter) -> Iterator[tuple[slice, ...]]:
        """Where each piece lies in the back end's array."""
        top = left = 0
        for piece in parameter.pieces:
            columns = parameter.columns or 0
            yield (slice(top, top + piece.rows), slice(left, left + columns))[: len(parameter.shape)]
            top, left = top + self._padded(piece.rows), left + self._padded(columns) * parameter.diagonal

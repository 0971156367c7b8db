"""The model's weights: their names and shapes, their initial values, and their home on a back end."""

import math
import zlib
from collections.abc import Iterator, Mapping

import numpy as np

from plait.configs.schema import ModelConfig
from plait.data.vocabulary import Vocabulary
from plait.ops import philox
from plait.ops.interface import Ops, Slot, Spec, Weight

HIDDEN_MULTIPLE = 8  # on a back end the feed-forward width is padded with zeros, which training leaves zero
TABLES = ("embedding", "head")  # the weights with a row for each token
TABLE_STD = 0.02
PROJECTIONS = (".qkv", ".out", ".up", ".down")


def shapes(config: ModelConfig, rows: int, hidden: int | None = None) -> dict[str, tuple[int, ...]]:
    """Every weight of a model whose vocabulary has `rows` rows. Matrices are [outputs, inputs].

    `qkv` holds the rows of Q, K and V in turn, and `up` those of the gate (unless gelu) and of the up projection.
    """
    dim, hidden, n = config.dim, hidden or config.hidden, config.mhc.streams
    sublayers = {
        "attention": {"qkv": (dim + 2 * config.kv_heads * config.head_dim, dim), "out": (dim, dim)},
        "feed_forward": {"up": (hidden if config.activation == "gelu" else 2 * hidden, dim), "down": (dim, hidden)},
    }
    found: dict[str, tuple[int, ...]] = {"embedding": (rows, dim)}
    for layer in range(config.layers):
        for sublayer, matrices in sublayers.items():
            prefix = f"layers.{layer}.{sublayer}"
            found[f"{prefix}.norm"] = (dim,)
            found |= {f"{prefix}.{name}": shape for name, shape in matrices.items()}
            if n > 1 and layer in range(*config.mhc.layers):
                found[f"{prefix}.router.weight"] = (n * (n + 2), n * dim)
                found[f"{prefix}.router.bias"] = (n * (n + 2),)
    found["norm"] = (dim,)
    if not config.tie_embeddings:
        found["head"] = (rows, dim)
    return found


def count(config: ModelConfig, rows: int) -> int:
    return sum(math.prod(shape) for shape in shapes(config, rows).values())


def initial_value(config: ModelConfig, name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """A weight's draws depend on its name alone, so adding streams changes no other weight."""
    if name.endswith("norm"):
        return np.ones(shape, np.float32)
    if name.endswith("router.weight"):
        return np.zeros(shape, np.float32)
    if name.endswith("router.bias"):
        return initial_router_bias(config.mhc.streams)
    writers = 2 * config.layers if name.endswith((".out", ".down")) else 1  # that add into the residual
    std = 1 / math.sqrt(shape[1] * writers) if name.endswith(PROJECTIONS) else TABLE_STD
    return philox.normal(seed, zlib.crc32(name.encode()), math.prod(shape), std=std).reshape(shape)


def initial_router_bias(n: int) -> np.ndarray:
    """With these the streams act as one plain residual. Equal shares would keep them identical for ever."""
    shares = (2 * np.arange(n) + 1) / n**2
    mix = math.log(17 - n) * np.eye(n)
    return np.concatenate([np.log(shares / (1 - shares)), np.zeros(n), mix.ravel()]).astype(np.float32)


class Parameters(Mapping[str, Weight]):
    """The weights on a back end, by name. `read` and `write` speak in the shapes of `shapes`."""

    def __init__(self, ops: Ops, config: ModelConfig, rows: int, trainable: bool, router_lr: float = 1.0) -> None:
        self.ops, self.config = ops, config
        self.shapes = shapes(config, rows)
        self.padding = -config.hidden % HIDDEN_MULTIPLE
        specs = [
            Spec(name, shape, decay=len(shape) == 2, lr_scale=router_lr if name.endswith("router.weight") else 1.0)
            for name, shape in shapes(config, rows, config.hidden + self.padding).items()
        ]
        self.weights = dict(zip(self.shapes, ops.allocate(specs, trainable), strict=True))

    def __getitem__(self, name: str) -> Weight:
        return self.weights[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.weights)

    def __len__(self) -> int:
        return len(self.weights)

    def initialise(self, seed: int, vocabulary: Vocabulary | None = None) -> None:
        """A compact table starts as the full one would, gathered. A shared row with a draw of its own trains worse."""
        for name, shape in self.shapes.items():
            if vocabulary and name in TABLES:
                self.write(name, vocabulary.gather(initial_value(self.config, name, (vocabulary.size, shape[1]), seed)))
            else:
                self.write(name, initial_value(self.config, name, shape, seed))

    def read(self, name: str, slot: Slot = "value") -> np.ndarray:
        """fp32 and contiguous; it may be a view that the next step changes."""
        array = self.ops.read(self[name], slot)
        if array.shape == self.shapes[name]:
            return array
        return np.ascontiguousarray(self._unpadded(name, array)).reshape(self.shapes[name])

    def write(self, name: str, array: np.ndarray, slot: Slot = "value") -> None:
        if self[name].spec.shape != self.shapes[name]:
            padded = np.zeros(self[name].spec.shape, np.float32)
            view = self._unpadded(name, padded)
            view[...] = array.reshape(view.shape)
            array = padded
        self.ops.write(self[name], array, slot)

    def _unpadded(self, name: str, padded: np.ndarray) -> np.ndarray:
        hidden, inner = self.config.hidden, self.config.dim if name.endswith(".up") else 1
        return padded.reshape(-1, hidden + self.padding, inner)[:, :hidden]

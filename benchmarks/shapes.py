"""The model and batch sizes that the benchmarks run."""

import math
import random
from typing import NamedTuple


class Shape(NamedTuple):
    dim: int
    layers: int
    heads: int
    kv_heads: int
    hidden: int
    vocab: int
    seq: int
    batch: int
    streams: int = 1
    dropout_percent: int = 0

    def __str__(self) -> str:
        return ",".join(map(str, self))

    def flags(self) -> list[str]:
        """The same shape as flags of `plait train` or `plait bench`."""
        keys = {f"model.{key}": getattr(self, key) for key in ("dim", "layers", "heads", "kv_heads", "hidden")}
        keys |= {"model.seq_len": self.seq, "model.mhc.streams": self.streams, "train.batch_size": self.batch}
        keys |= {"model.dropout": self.dropout_percent / 100, "data.vocab_size": self.vocab, "data.compact": "false"}
        return [word for key, value in keys.items() for word in (f"--{key}", str(value))]


SHAPES = {
    "char": Shape(128, 4, 4, 4, 384, 65, 64, 12),
    "odd": Shape(200, 3, 5, 1, 536, 1237, 100, 7),
    "long": Shape(256, 4, 4, 2, 704, 4096, 2048, 1),
    "s15m": Shape(288, 6, 6, 6, 768, 9205, 256, 8),
    "s15m-b32": Shape(288, 6, 6, 6, 768, 9205, 256, 32),
    "s110m": Shape(768, 12, 12, 12, 2048, 9205, 256, 4),
    "s110m-b1": Shape(768, 12, 12, 12, 2048, 9205, 256, 1),
    "g-char": Shape(384, 6, 6, 6, 1024, 65, 256, 64),
    "g-s15m": Shape(288, 6, 6, 6, 768, 9205, 256, 128),
    "g-s110m": Shape(768, 12, 12, 12, 2048, 32000, 1024, 32),
}


def parse_shape(text: str) -> Shape:
    """A name (`char`), a name and streams (`char:2`), `random:SEED`, or a Shape's numbers joined by commas."""
    name, _, number = text.partition(":")
    if name == "random":
        return random_shape(int(number))
    if name in SHAPES:
        return SHAPES[name]._replace(streams=int(number or 1))
    return Shape(*map(int, text.split(",")))


def random_shape(seed: int) -> Shape:
    """Sizes drawn log-uniformly, again and again until a step is under 0.3 TFLOP."""
    draws = random.Random(seed)

    def between(low: int, high: int) -> int:
        return round(math.exp(draws.uniform(math.log(low), math.log(high))))

    while True:
        size = draws.choice([16, 24, 32, 40, 48, 64, 80, 128])
        heads = max(round(between(48, 1024) / size), -(-48 // size))
        dim, layers = heads * size, draws.randint(1, 3)
        kv_heads = draws.choice([kv for kv in range(1, heads + 1) if heads % kv == 0])
        hidden, vocab = round(dim * draws.uniform(2, 4)), between(27, 50_000)
        seq, batch = between(16, 4096), between(1, 64)
        if 6 * dim * (layers * (4 * dim + 3 * hidden + seq) + vocab) * seq * batch < 3e11:
            streams, dropout_percent = draws.choice([1, 1, 1, 2, 3, 4]), draws.choice([0, 10])
            return Shape(dim, layers, heads, kv_heads, hidden, vocab, seq, batch, streams, dropout_percent)

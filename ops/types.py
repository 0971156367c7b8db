"""What the ops take and return. `ops.interface` has the shape letters."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, NamedTuple, Self, TypeAlias

# Each back end has its own types for these. The model only passes them on.
Tensor: TypeAlias = Any
Weight: TypeAlias = Any  # has `.spec`
Positions: TypeAlias = Any
Cache: TypeAlias = Any

Function: TypeAlias = Callable[..., tuple[Tensor, ...]]
Precision: TypeAlias = Literal["fp32", "bf16", "int8", "fp8"]
Slot: TypeAlias = Literal["value", "gradient", "mean", "variance"]  # the last two are the optimizer's moments

EIGHT_BITS = ("int8", "fp8")  # either name asks a back end for the one that it has
ROUTER_EPS = 1e-6
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


@dataclass(frozen=True)
class Spec:
    """A weight's name and shape, how it is held, and how the optimizer treats it."""

    name: str
    shape: tuple[int, ...]
    trains: bool = True
    storage: Precision = "fp32"  # a frozen weight is held once, in this type
    roundable: bool = False  # products with it may run in 8 bits
    decay: bool = False
    lr_scale: float = 1.0
    blocks: tuple[int, ...] = ()  # the heights of equally wide blocks on the diagonal, outside which it stays zero

    def diagonal(self) -> list[tuple[slice, slice]]:
        """The rows and columns of each block."""
        heights = self.blocks or self.shape[:1]
        width = self.shape[1] // len(heights)
        tops = [sum(heights[:i]) for i in range(len(heights) + 1)]
        return [(slice(*tops[i : i + 2]), slice(i * width, (i + 1) * width)) for i in range(len(heights))]


def runs(gains: Sequence[Weight]) -> Iterator[tuple[Weight, int, int]]:
    """Each run of one gain among a norm's groups, with its first and end channel."""
    end = 0
    for gain, run in groupby(gains):
        first, end = end, end + len(list(run)) * gain.spec.shape[0]
        yield gain, first, end


class Product(NamedTuple):
    """weight·x + adapter·low + bias, left for the next op to compute and to finish in the same pass."""

    weight: Weight  # [O, I]
    x: Tensor  # [I, T]
    adapter: Weight | None = None  # [O, R]
    low: Tensor | None = None  # [R, T]
    bias: Weight | None = None  # [O]
    transposed: bool = False  # the matrices are [I, O] and [R, O], as on the way back


class Heads(NamedTuple):
    query: int
    kv: int
    size: int
    frequencies: tuple[float, ...]  # of RoPE, in radians per position; size / 2 of them
    scale: float  # of the scores
    window: int | None = None  # the most tokens that one sees, itself included


class Layout(NamedTuple):
    """Where the tokens of one pass stand."""

    batch: int
    length: int
    starts: Tensor | None = None  # the document mask, int32 [B, S]: the first position that each token sees; ascending
    past: Tensor | None = None  # int32 [B]: with a cache, the position of each sequence's first new token
    capacity: int = 0  # with a cache, its positions; past + length never exceeds it

    @classmethod
    def of(cls, tokens: Tensor, starts: Tensor | None = None, past: Tensor | None = None, capacity: int = 0) -> Self:
        return cls(tokens.shape[0], tokens.shape[1], starts, past, capacity)


class Dropout(NamedTuple):
    """One site's mask, which `ops.philox.dropout_keeps` defines."""

    p: float
    site: int
    counter: Tensor  # uint32 [4]: the seed's low and high words, the step, the first token's index in the step


class Sum(NamedTuple):
    """x + dropout(y), left for the next op to add up in its own pass. A missing term is zero."""

    x: Tensor | None  # fp32 [D, T]
    y: Tensor | None  # [D, T]
    dropout: Dropout | None = None


class Gradient(NamedTuple):
    """The gradients of a `Sum`'s two terms."""

    x: Tensor  # fp32
    y: Tensor  # in the compute type, with the dropout mask applied


class Router(NamedTuple):
    weight: Weight  # [n(n+2), nD]
    bias: Weight  # [n(n+2)]
    streams: int
    iters: int
    pre_scale: float


class Routing(NamedTuple):
    coefficients: Tensor  # fp32 [n(n+2), T]: pre, post, then the mix row by row
    saved: Any  # for `route_backward`


class AdamW(NamedTuple):
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    clip: float  # 0: no clipping


class Muon(NamedTuple):
    momentum: float
    rounds: int
    weight_decay: float
    clip: float


class Timing(NamedTuple):
    """One kind of op in a profile. `share` is of the measured peak of whichever limit is nearer."""

    name: str
    seconds: float
    share: float
    peak: float  # FLOP or bytes in a second
    limit: Literal["arithmetic", "memory"]

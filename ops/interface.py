"""The ops that the model is written in. A back end implements these and nothing else.

Shape letters: B sequences of S tokens lie side by side, T = B·S. D is the model's width, H the feed-forward
width, V the rows of the vocabulary, n the number of mHC streams. Activations are [channels, T], and every
channel count but V is even.

An activation is either *exact* (always fp32: the residual, the streams, routing, log-probabilities) or an
*operand* (in the back end's precision: whatever enters or leaves a matrix product).

Ops return new tensors, except that a backward op may overwrite the gradients that it is given. State lives in
handles (`Weight`, `Cache`), and a backward op adds to the gradient of each weight that it takes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

# Each back end has its own types for these. The model only passes them on.
Tensor: TypeAlias = Any
Weight: TypeAlias = Any  # has `.spec`
Places: TypeAlias = Any
Cache: TypeAlias = Any

Precision: TypeAlias = Literal["fp32", "bf16"]
Activation: TypeAlias = Literal["swiglu", "geglu", "gelu"]
Slot: TypeAlias = Literal["value", "gradient", "mean", "variance"]  # the last two are the optimizer's moments

ROUTER_EPS = 1e-6
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


@dataclass(frozen=True)
class Spec:
    """A weight's name and shape, and how the optimizer treats it."""

    name: str
    shape: tuple[int, ...]
    decay: bool = False
    lr_scale: float = 1.0


class Heads(NamedTuple):
    query: int
    kv: int
    size: int
    rope_theta: float


class Layout(NamedTuple):
    """Where the tokens of one pass stand."""

    batch: int
    length: int
    heads: Heads
    starts: Tensor | None = None  # int32 [B, S]: the first position that each token sees; never decreases
    past: Tensor | None = None  # int32 [1]: with a cache, the position of each sequence's first new token
    capacity: int = 0  # with a cache, its positions; past + length never exceeds it


class Dropout(NamedTuple):
    """One site's mask, which `ops.philox.dropout_keeps` defines."""

    p: float
    site: int
    counter: Tensor  # uint32 [4]: the seed's low and high words, the step, the first token's index in the step


class Sum(NamedTuple):
    """x + dropout(y), left for the next op to add up in its own pass. A missing term is zero."""

    x: Tensor | None  # exact [D, T]
    y: Tensor | None  # operand [D, T]
    dropout: Dropout | None = None


class Gradient(NamedTuple):
    """The gradients of a `Sum`'s two terms."""

    x: Tensor  # exact
    y: Tensor  # operand, with the dropout mask applied


class Router(NamedTuple):
    weight: Weight  # [n(n+2), nD]
    bias: Weight  # [n(n+2)]
    streams: int
    iters: int
    pre_scale: float


class Routing(NamedTuple):
    coefficients: Tensor  # exact [n(n+2), T]: pre, post, then the mix row by row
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


class Ops(ABC):
    device: str  # "cpu", "metal" or "cuda"
    precision: Precision

    # The device, its memory and replay

    @abstractmethod
    def describe(self) -> str:
        """The hardware in a few words."""

    @abstractmethod
    def free_memory(self) -> int:
        """Bytes that can still be allocated."""

    @abstractmethod
    def peak_memory(self) -> int:
        """The most bytes that this process has held on the device."""

    @abstractmethod
    def input(self, array: np.ndarray) -> Tensor:
        """Ids, loss weights or scalars (int32, uint32 or float32), as `capture` passes them to its function."""

    @abstractmethod
    def activation(self, array: np.ndarray, exact: bool) -> Tensor:
        """A [channels, T] array as an activation of a pass without a cache. (With one, `embed` decides the form.)"""

    @abstractmethod
    def numpy(self, tensor: Tensor) -> np.ndarray:
        """A copy on the host, after waiting for it: an activation as fp32 [channels, T], others as they are."""

    @abstractmethod
    def capture(self, function: Callable[..., tuple[Tensor, ...]]) -> Callable[..., tuple[Tensor, ...]]:
        """Record `function` at its first call and replay it at later ones.

        The result takes NumPy arrays (or None), the same shapes at every call, and hands them to `function` as
        inputs. `function` may only call ops, and may be traced more than once. The tensors returned hold until
        the next call of any captured function. A call need not wait for the device.
        """

    def after(self, state: Any, gradient: Any) -> Any:
        """`state`, for ops that are to run anew once `gradient` exists. Only a lazy back end needs telling."""
        return state

    def profile(self, run: Callable[[], object]) -> list[Timing]:
        """Where the time goes in the captured functions that `run` calls; empty if the back end cannot tell."""
        return []

    # Weights

    @abstractmethod
    def allocate(self, specs: Sequence[Spec], trainable: bool) -> list[Weight]:
        """fp32 weights, all zero. Unless trainable, they have only a value, written before their first use."""

    @abstractmethod
    def read(self, weight: Weight, slot: Slot = "value") -> np.ndarray:
        """fp32 and contiguous; it may be a view that the next update changes."""

    @abstractmethod
    def write(self, weight: Weight, array: np.ndarray, slot: Slot = "value") -> None:
        """Captured functions see the new contents."""

    @abstractmethod
    def zero_gradients(self, weights: Sequence[Weight]) -> None:
        """Start new sums. Each gradient is undefined until a backward op has added to it."""

    # Embedding and residual

    @abstractmethod
    def places(self, layout: Layout) -> Places:
        """What all layers need to know of the layout: rotation angles and who sees whom."""

    @abstractmethod
    def embed(self, table: Weight, tokens: Tensor, places: Places) -> Tensor:
        """table: [V, D], tokens: int32 [B, S] -> operand [D, T]."""

    @abstractmethod
    def embed_backward(self, table: Weight, dy: Tensor, tokens: Tensor) -> None:
        """Each id's positions are summed in fp32, in a fixed order."""

    @abstractmethod
    def add_norm(self, terms: Sum, gain: Weight, eps: float) -> tuple[Tensor, Tensor]:
        """The exact sum x, and the operand gain·x·r with r = (mean(x²) + eps)^-½."""

    @abstractmethod
    def add_norm_backward(
        self, dnormed: Tensor, dx: Tensor | None, x: Tensor, gain: Weight, eps: float, dropout: Dropout | None
    ) -> Gradient:
        """dx + r·(gain·dnormed - x·r²·mean(gain·dnormed·x)), where x is the sum."""

    # Projections; all activations here are operands

    @abstractmethod
    def linear(self, weight: Weight, x: Tensor) -> Tensor:
        """weight: [O, I], x: [I, T] -> [O, T]."""

    @abstractmethod
    def linear_backward(self, weight: Weight, dy: Tensor, x: Tensor) -> Tensor:
        """weightᵀ·dy. The weight's gradient gains dy·xᵀ."""

    @abstractmethod
    def linear_activation(self, up: Weight, x: Tensor, kind: Activation, keep: bool) -> tuple[Tensor, Any]:
        """The activation [H, T] of up·x and, if `keep`, what its backward pass needs.

        up is [2H, D], the gate's rows first, or [H, D] for gelu.
        """

    @abstractmethod
    def activation_backward(self, down: Weight, dy: Tensor, hidden: Tensor, saved: Any, kind: Activation) -> Tensor:
        """Back through `linear(down, hidden)` and the activation, to the gradient of up·x."""

    @abstractmethod
    def linear_rope(self, weight: Weight, x: Tensor, places: Places) -> Tensor:
        """Queries, keys and values, [(query + 2·kv)·size, T]. Adjacent channels of the first two are rotated."""

    @abstractmethod
    def cache(self, batch: int, capacity: int, heads: Heads) -> Cache:
        """Room for one attention's keys and values."""

    @abstractmethod
    def attention(self, qkv: Tensor, places: Places, cache: Cache | None) -> tuple[Tensor, Any]:
        """Causal softmax(QᵀK/√size) applied to V, [query·size, T], and what the backward pass needs.

        With a cache, the new keys and values replace those from `past` on, and tokens see all up to their own.
        """

    @abstractmethod
    def attention_backward(self, dy: Tensor, qkv: Tensor, y: Tensor, saved: Any, places: Places) -> Tensor:
        """Back through attention and the rotation, to the gradient of `linear_rope`'s product."""

    # mHC; streams are exact, [nD, T]

    @abstractmethod
    def spread(self, terms: Sum, streams: int) -> Tensor:
        """The sum, copied into every stream."""

    @abstractmethod
    def spread_backward(self, dstreams: Tensor, streams: int, dropout: Dropout | None) -> Gradient: ...

    @abstractmethod
    def route(self, streams: Tensor, router: Router, gain: Weight, eps: float) -> tuple[Tensor, Routing]:
        """The sublayer's input, the operand RMSNorm(pre_scale·Σ pre_s·r_s), and the coefficients."""

    @abstractmethod
    def route_backward(
        self,
        dnormed: Tensor,
        dcoefficients: Any,
        dmerged: Tensor,
        streams: Tensor,
        routing: Routing,
        router: Router,
        gain: Weight,
        eps: float,
    ) -> Tensor:
        """The streams' whole gradient: through the sublayer, the router, and the mix of `merge`."""

    @abstractmethod
    def merge(self, streams: Tensor, y: Tensor, routing: Routing, dropout: Dropout | None) -> Tensor:
        """r_i ← Σ_j mix_ij·r_j + post_i·dropout(y)."""

    @abstractmethod
    def merge_backward(
        self, dmerged: Tensor, streams: Tensor, y: Tensor, routing: Routing, dropout: Dropout | None
    ) -> tuple[Tensor, Any]:
        """The gradients of y and of the coefficients. It leaves `dmerged` intact for `route_backward`."""

    @abstractmethod
    def mean(self, streams: Tensor, count: int) -> Tensor:
        """[nD, T] -> exact [D, T]."""

    @abstractmethod
    def mean_backward(self, dx: Tensor, count: int) -> Tensor: ...

    # The head. `shared` is added to the last row's logit in the softmax: log N if N ids share that row, else 0.

    @abstractmethod
    def pick(self, x: Tensor, tokens: Tensor) -> Tensor:
        """x: operand [D, T], tokens: int32 [B, 1], each below T -> those columns of x, [D, B], for `logits`."""

    @abstractmethod
    def logits(self, head: Weight, x: Tensor) -> Tensor:
        """head: [V, D], x: operand [D, T] -> exact [V, T]."""

    @abstractmethod
    def score(self, head: Weight, x: Tensor, targets: Tensor, shared: float) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, fp32 [T], and the first row with the largest plain logit, int32 [T]."""

    @abstractmethod
    def cross_entropy(
        self, head: Weight, x: Tensor, targets: Tensor, weights: Tensor, shared: float
    ) -> tuple[Tensor, Tensor]:
        """Forward and backward at once: the log-probabilities [T], and dx of -Σ weights·log p.

        targets and weights are [B, S]; the weights are already divided by Σ|weights| of the whole step.
        """

    # The optimizer. Gradients count min(1, clip / (norm + 1e-6)) times, and each weight has its own lr_scale.

    @abstractmethod
    def gradient_norm(self, weights: Sequence[Weight]) -> Tensor:
        """fp32 [1]."""

    @abstractmethod
    def adamw(self, weights: Sequence[Weight], norm: Tensor, rates: Tensor, settings: AdamW) -> None:
        """rates is fp32 [3]: lr, 1 - beta1^step, 1 - beta2^step."""

    @abstractmethod
    def muon(self, weights: Sequence[Weight], norm: Tensor, rates: Tensor, settings: Muon) -> None:
        """For matrices [O, I], with lr = rates[0] and (a, b, c) = NEWTON_SCHULZ:

        mean ← momentum·mean + g;  X = g + momentum·mean, transposed if O > I;  X ← X / (‖X‖ + 1e-7)
        `rounds` times, with products in the back end's precision:  A = X·Xᵀ;  X ← a·X + (b·A + c·A²)·X
        w ← w - lr·(0.2·√max(O, I)·X + weight_decay·w), which gives the update about AdamW's size.
        """

    # Several processes

    @contextmanager
    def shared(self, weights: Sequence[Weight], slot: Slot) -> Iterator[np.ndarray]:
        """Consecutive weights of one allocation as one flat fp32 array on the host. Changes to it are kept."""
        arrays = [self.read(weight, slot) for weight in weights]
        flat = np.concatenate([array.ravel() for array in arrays])
        yield flat
        for weight, part in zip(weights, np.split(flat, np.cumsum([array.size for array in arrays])), strict=False):
            self.write(weight, part.reshape(weight.spec.shape), slot)

    def connect(
        self, rank: int, count: int, broadcast: Callable[[Any], Any]
    ) -> Callable[[Sequence[Weight]], None] | None:
        """A function that sums the weights' gradients over all ranks from device to device, if there is such a link.

        Every rank calls this once. `broadcast` returns rank 0's argument.
        """
        return None

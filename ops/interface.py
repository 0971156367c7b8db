"""The ops that the model is written in: primitives, which each back end implements, and fused ops composed of them.

Shape letters: B sequences of S tokens lie side by side, T = B·S. D is the model's width, H the feed-forward
width, V the rows of the vocabulary, n the number of mHC streams. Activations are [channels, T], and every
channel count but V is even.

Routing and log-probabilities are fp32, and so are the residual and the streams, unless `rounding` says otherwise. Every
other activation has the *compute type*, which is the back end's precision or, if that has 8 bits, the faster of fp32
and bf16.

Ops return new tensors, except that a backward op may overwrite the gradients that it is given. State lives in
handles (`Weight`, `Cache`), and a backward op adds to the gradient of each weight that it takes, if that trains.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from plait.ops import cores
from plait.ops.activations import Activation
from plait.ops.types import (
    AdamW,
    Cache,
    Dropout,
    Function,
    Gradient,
    Heads,
    Layout,
    Muon,
    Positions,
    Precision,
    Product,
    Router,
    Routing,
    Slot,
    Spec,
    Sum,
    Tensor,
    Timing,
    Weight,
)


class Ops(ABC):
    device: str
    precision: Precision
    compute_bytes: int  # of the compute type
    own_memory = False  # it has memory apart from the host's
    pass_tokens = 4096  # a pass over this many keeps the device busy
    token_multiple = 64  # a pass over any other number of tokens costs as much as over the next multiple
    channel_multiple = 8  # the feed-forward width and an adapter's rank are padded to this with zeros
    copy_bytes = 0  # that it holds for each trained value, beside its fp32 slots
    filling_shape = (384, 32)  # the width, and the sequences of 128 tokens, of a small step that fills the device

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

    def held_memory(self) -> int:
        """The bytes of the host's memory that this process holds now."""
        return cores.held_memory()

    @abstractmethod
    def working_bytes(self, tokens: int, head: tuple[int, int], largest: tuple[int, ...], trains: bool) -> int:
        """What a training pass holds beside activations: logits, and copies of the head and the largest projection."""

    @abstractmethod
    def input(self, array: np.ndarray) -> Tensor:
        """Ids, loss weights or scalars (int32, uint32 or float32), as `capture` passes them to its function."""

    @abstractmethod
    def activation(self, array: np.ndarray, fp32: bool) -> Tensor:
        """A [channels, T] array as an activation of a pass without a cache. (With one, `embed` decides the form.)"""

    @abstractmethod
    def numpy(self, tensor: Tensor) -> np.ndarray:
        """A copy on the host, after waiting for it: an activation as fp32 [channels, T], others as they are."""

    @abstractmethod
    def record(self, function: Function) -> Function:
        """`capture`, for arguments that always have the same shapes."""

    def capture(self, function: Function) -> Function:
        """Record `function` at its first call with each set of shapes, and replay it at later ones.

        The result takes NumPy arrays (or None), and hands them to `function` as inputs. `function` may only call
        ops, and may be traced more than once. The tensors returned hold until the next call of any captured
        function. A call need not wait for the device.
        """
        recordings: dict[tuple[Any, ...], Function] = {}

        def call(*arrays: np.ndarray | None) -> tuple[Tensor, ...]:
            shapes = tuple([None if array is None else array.shape for array in arrays])
            if shapes not in recordings:
                recordings[shapes] = self.record(function)
            return recordings[shapes](*arrays)

        return call

    def chunk_length(self, tokens: int, batch: int) -> int:
        """How many tokens of each sequence to pass with a cache, padding included, in order to read `tokens`."""
        return -(-tokens // self.token_multiple) * self.token_multiple

    def rounding(self, outliers: bool, tokens: int = 1) -> AbstractContextManager[None]:
        """A training pass, in which the residual may have the compute type. Its loss is a mean over about `tokens`.

        Under an 8-bit precision, products with roundable weights may run in that, forward and backward. Outside it only
        weights that are held in int8 do. With `outliers`, a few channels may dwarf the rest, as in a pretrained model.
        """
        return nullcontext()

    def eight_bits_pay(self, width: int, tokens: int, outliers: bool) -> bool:
        """Whether a model this wide trains faster in 8 bits, with that many tokens in a pass."""
        return False

    @abstractmethod
    def release(self) -> None:
        """Ends the back end's threads, and gives cached memory back. It can still be used afterwards."""

    def after(self, state: Any, gradient: Any) -> Any:
        """`state`, for ops that are to run anew once `gradient` exists. Only a lazy back end needs telling."""
        return state

    def profile(self, run: Callable[[], object]) -> list[Timing]:
        """Where the time goes in the captured functions that `run` calls; empty if the back end cannot tell."""
        return []

    # Weights

    @abstractmethod
    def allocate(self, specs: Sequence[Spec]) -> list[Weight]:
        """All zero. Those that train lie one after another; the others have only a value."""

    def storage(self, source: Precision, training: bool) -> Precision:
        """The type in which it holds a frozen matrix that comes in the type `source`."""
        return self.precision

    @abstractmethod
    def read(self, weight: Weight, slot: Slot = "value") -> np.ndarray:
        """fp32 and contiguous; it may be a view that the next update changes."""

    @abstractmethod
    def write(self, weight: Weight, array: np.ndarray, slot: Slot = "value") -> None:
        """From fp32, fp16 or ml_dtypes' bfloat16. Captured functions see the new contents."""

    @abstractmethod
    def zero_gradients(self, weights: Sequence[Weight]) -> None:
        """Start new sums. Each gradient is undefined until a backward op has added to it."""

    # Embedding, residual and norm

    @abstractmethod
    def embed(self, table: Weight, tokens: Tensor, layout: Layout) -> Tensor:
        """table: [V, D], tokens: int32 [B, S] -> [D, T]."""

    @abstractmethod
    def embed_backward(self, table: Weight, dy: Tensor, tokens: Tensor) -> None:
        """Each id's positions are summed in fp32, in a fixed order."""

    @abstractmethod
    def add(self, terms: Sum, copies: int = 1, scale: float = 1.0) -> Tensor:
        """The sum times `scale`, in each of `copies` streams: fp32 [copies·D, T]."""

    @abstractmethod
    def add_backward(self, d: Tensor, copies: int = 1, scale: float = 1.0, dropout: Dropout | None = None) -> Gradient:
        """The sum of d's streams, times `scale`."""

    @abstractmethod
    def norm(self, x: Tensor, gains: Sequence[Weight], eps: float) -> Tensor:
        """RMSNorm, gain·x·r with r = (mean(x²) + eps)^-½, on consecutive groups of channels, one for each gain.

        The gains have one size, and may repeat. Channels after the last group pass unchanged.
        """

    @abstractmethod
    def norm_backward(self, dy: Tensor, x: Tensor, gains: Sequence[Weight], eps: float) -> Tensor:
        """r·(gain·dy - x·r²·mean(gain·dy·x)), in x's type."""

    # Products

    @abstractmethod
    def multiply(self, product: Product) -> Tensor: ...

    @abstractmethod
    def add_gradient(self, weight: Weight, dy: Tensor, x: Tensor | None) -> None:
        """A matrix's gradient gains dy·xᵀ. Without x, a bias's gains dy summed over the tokens."""

    @abstractmethod
    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """[2H, T] if it is gated, else [H, T] -> [H, T]."""

    @abstractmethod
    def activate_backward(self, dy: Tensor, x: Tensor, activation: Activation) -> Tensor: ...

    # Attention. qkv is the queries, keys and values, [(query + 2·kv)·size, T].

    @abstractmethod
    def positions(self, layout: Layout, heads: Heads) -> Positions:
        """The rotation angles and the mask, for all the layers that have these heads."""

    @abstractmethod
    def rotate(self, qkv: Tensor, positions: Positions) -> Tensor:
        """RoPE: in each query and key, the channels 2i and 2i + 1 turn by position·frequencies[i]."""

    @abstractmethod
    def cache(self, batch: int, capacity: int, heads: Heads) -> Cache:
        """Room for one attention's keys and values."""

    @abstractmethod
    def attention(self, qkv: Tensor, positions: Positions, cache: Cache | None) -> tuple[Tensor, Any]:
        """Causal softmax(scale·QᵀK) applied to V, [query·size, T], and what the backward pass needs.

        With a cache, the new keys and values replace those from `past` on, and tokens see the earlier ones too.
        """

    @abstractmethod
    def attention_backward(self, dy: Tensor, qkv: Tensor, y: Tensor, saved: Any, positions: Positions) -> Tensor:
        """Back through attention and through the rotation."""

    # mHC; streams are fp32 [nD, T]

    @abstractmethod
    def route(self, streams: Tensor, router: Router, gain: Weight, eps: float) -> tuple[Tensor, Routing]:
        """The sublayer's input, RMSNorm(pre_scale·Σ pre_s·r_s), and the coefficients."""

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

    # The head. `shared` is added to the last row's logit in the softmax: log N if N ids share that row, else 0.

    @abstractmethod
    def pick(self, x: Tensor, tokens: Tensor) -> Tensor:
        """x: [D, T], tokens: int32 [N] -> those columns of x, [D, N]. The number T gives a column of zeros."""

    @abstractmethod
    def logits(self, head: Weight, x: Tensor) -> Tensor:
        """head: [V, D], x: [D, T] -> fp32 [V, T]."""

    @abstractmethod
    def score(self, head: Weight, x: Tensor, targets: Tensor, shared: float) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, fp32 [T], and the first row with the largest plain logit, int32 [T]."""

    @abstractmethod
    def cross_entropy(
        self, head: Weight, x: Tensor, targets: Tensor, loss_weights: Tensor, shared: float
    ) -> tuple[Tensor, Tensor]:
        """Forward and backward at once: the log-probabilities [T], and dx of -Σ loss_weights·log p."""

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

    # Composed of the primitives. A back end overrides those where fusing pays.

    def scale(self, x: Tensor, factor: float) -> Tensor:
        """It is its own backward pass."""
        return x if factor == 1 else self.add_backward(x, scale=factor).y

    def add_norm(self, terms: Sum, gain: Weight, eps: float) -> tuple[Tensor, Tensor]:
        """The sum, and its norm."""
        x = self.add(terms)
        return x, self.norm(x, [gain], eps)

    def add_norm_backward(
        self, dnormed: Tensor, dx: Tensor | None, x: Tensor, gain: Weight, eps: float, dropout: Dropout | None
    ) -> Gradient:
        """x is the sum, and dx the gradient that comes down the residual."""
        return self.add_backward(self.add(Sum(dx, self.norm_backward(dnormed, x, [gain], eps))), dropout=dropout)

    def multiply_rotate(self, product: Product, positions: Positions) -> Tensor:
        return self.rotate(self.multiply(product), positions)

    def multiply_activate(self, product: Product, activation: Activation, keep: bool) -> tuple[Tensor, Any]:
        """The result and, if `keep`, what the backward pass needs."""
        x = self.multiply(product)
        return self.activate(x, activation), x

    def multiply_activate_backward(self, dy: Product, y: Tensor, saved: Any, activation: Activation) -> Tensor:
        """From the next layer's product, which is the gradient of y, to that of the activation's input."""
        return self.activate_backward(self.multiply(dy), saved, activation)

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

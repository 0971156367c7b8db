"""The op interface on MLX. `ops.interface` has each op's formula and shapes; activations are stored transposed."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map

from plait.ops.interface import (
    Activation,
    AdamW,
    Dropout,
    Gradient,
    Heads,
    Layout,
    Muon,
    Ops,
    Precision,
    Router,
    Routing,
    Slot,
    Spec,
    Sum,
)
from plait.ops.metal import functions as fn
from plait.ops.metal.functions import Places, drop, pull_back
from plait.ops.metal.state import Compiled, State, Weight

LOGITS_AT_ONCE = 1 << 25  # the head takes a chunk of tokens at a time, so that [T, V] never exists
IDS_AT_ONCE = 1024  # the embedding's backward pass compares every pair of these


class Metal(Ops):
    device = "metal"

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.dtype = mx.bfloat16 if precision == "bf16" else mx.float32
        self.alive: WeakSet[State] = WeakSet()

    # The device, its memory and replay

    def describe(self) -> str:
        stand_in = "'s CPU device" if mx.default_device() == mx.cpu else ""
        return f"{mx.device_info()['device_name']}, MLX {mx.__version__}{stand_in}"

    def free_memory(self) -> int:
        limit = mx.device_info().get("max_recommended_working_set_size", mx.get_memory_limit())
        return int(limit) - mx.get_active_memory()

    def peak_memory(self) -> int:
        return mx.get_peak_memory()

    def input(self, array: np.ndarray) -> mx.array:
        return mx.array(array)

    def activation(self, array: np.ndarray, exact: bool) -> mx.array:
        return mx.array(np.ascontiguousarray(array.T, np.float32), mx.float32 if exact else self.dtype)

    def numpy(self, tensor: mx.array) -> np.ndarray:
        if tensor.ndim == 2 and mx.issubdtype(tensor.dtype, mx.floating):
            tensor = tensor.astype(mx.float32).T
        return np.array(tensor)

    def capture(self, function: Callable[..., tuple[mx.array, ...]]) -> Compiled:
        return Compiled(function, self.alive)

    def after(self, state: Any, gradient: Any) -> Any:
        """It waits for the weights' gradients too, which would otherwise hold on to their activations."""
        awaited = [array for _, array in tree_flatten(gradient)]
        awaited += [held.arrays["gradient"] for held in self.alive if "gradient" in held.arrays]
        return tree_map(lambda x: mx.depends(x, awaited) if isinstance(x, mx.array) else x, state)

    # Weights

    def allocate(self, specs: Sequence[Spec], trainable: bool) -> list[Weight]:
        weights = [Weight(spec, self.dtype, trainable) for spec in specs]
        self.alive.update(weights)
        return weights

    def read(self, weight: Weight, slot: Slot = "value") -> np.ndarray:
        return np.array(weight.arrays[slot], order="C")

    def write(self, weight: Weight, array: np.ndarray, slot: Slot = "value") -> None:
        contents = mx.array(np.ascontiguousarray(array, np.float32))
        if slot == "value":
            weight.assign(contents)
        else:
            weight.arrays[slot] = contents

    def zero_gradients(self, weights: Sequence[Weight]) -> None:
        for weight in weights:
            weight.arrays["gradient"] = mx.zeros(weight.spec.shape)

    # Embedding and residual

    def places(self, layout: Layout) -> Places:
        return Places(layout, fn.attention_mask(layout))

    def embed(self, table: Weight, tokens: mx.array, places: Places) -> mx.array:
        return table.operand[tokens.flatten()]

    def embed_backward(self, table: Weight, dy: mx.array, tokens: mx.array) -> None:
        # A scatter that adds would use atomics, in any order. Here every position of an id gets that id's whole sum.
        for first in range(0, len(dy), IDS_AT_ONCE):
            ids, rows = tokens.flatten()[first : first + IDS_AT_ONCE], dy[first : first + IDS_AT_ONCE]
            sums = (ids[:, None] == ids).astype(mx.float32) @ rows.astype(mx.float32)
            gradient = table.arrays["gradient"]
            table.arrays["gradient"] = mx.put_along_axis(gradient, ids[:, None], gradient[ids] + sums, axis=0)

    def add_norm(self, terms: Sum, gain: Weight, eps: float) -> tuple[mx.array, mx.array]:
        x = add(terms)
        return x, mx.fast.rms_norm(x, gain.value, eps).astype(self.dtype)

    def add_norm_backward(
        self, dnormed: mx.array, dx: mx.array | None, x: mx.array, gain: Weight, eps: float, dropout: Dropout | None
    ) -> Gradient:
        dsum, dgain = pull_back(partial(mx.fast.rms_norm, eps=eps), [x, gain.value], dnormed.astype(mx.float32))
        gain.add_gradient(dgain)
        return self._add_backward(dsum if dx is None else dx + dsum, dropout)

    def _add_backward(self, dsum: mx.array, dropout: Dropout | None) -> Gradient:
        return Gradient(dsum, drop(dsum, dropout).astype(self.dtype))

    # Projections

    def linear(self, weight: Weight, x: mx.array) -> mx.array:
        return x @ weight.operand.T

    def linear_backward(self, weight: Weight, dy: mx.array, x: mx.array) -> mx.array:
        weight.add_gradient(dy.T @ x)
        return dy @ weight.operand

    def linear_activation(self, up: Weight, x: mx.array, kind: Activation, keep: bool) -> tuple[mx.array, Any]:
        product = fn.halves(self.linear(up, x), kind)
        return fn.activate(*product, kind=kind), product

    def activation_backward(
        self, down: Weight, dy: mx.array, hidden: mx.array, saved: Any, kind: Activation
    ) -> mx.array:
        dhidden = self.linear_backward(down, dy, hidden)
        return mx.concatenate(pull_back(partial(fn.activate, kind=kind), saved, dhidden), axis=1)

    def linear_rope(self, weight: Weight, x: mx.array, places: Places) -> mx.array:
        return fn.rotate(fn.split_qkv(self.linear(weight, x), places.layout), places.layout, 1.0)

    def cache(self, batch: int, capacity: int, heads: Heads) -> State:
        shape = (batch, heads.kv, capacity, heads.size)
        cache = State(keys=mx.zeros(shape, self.dtype), values=mx.zeros(shape, self.dtype))
        self.alive.add(cache)
        return cache

    def attention(self, qkv: mx.array, places: Places, cache: State | None) -> tuple[mx.array, Any]:
        q, k, v = fn.split_qkv(qkv, places.layout)
        if cache is not None:
            past: Any = places.layout.past
            k = cache.arrays["keys"] = mx.slice_update(cache.arrays["keys"], k, past, axes=[2])
            v = cache.arrays["values"] = mx.slice_update(cache.arrays["values"], v, past, axes=[2])
        return fn.attend(q, k, v, places.mask), None

    def attention_backward(self, dy: mx.array, qkv: mx.array, y: mx.array, saved: Any, places: Places) -> mx.array:
        dqkv = pull_back(partial(fn.attend, mask=places.mask), fn.split_qkv(qkv, places.layout), dy)
        return fn.rotate(dqkv, places.layout, -1.0)

    # mHC

    def spread(self, terms: Sum, streams: int) -> mx.array:
        return mx.tile(add(terms), (1, streams))

    def spread_backward(self, dstreams: mx.array, streams: int, dropout: Dropout | None) -> Gradient:
        return self._add_backward(fn.split_streams(dstreams, streams).sum(1), dropout)

    def route(self, streams: mx.array, router: Router, gain: Weight, eps: float) -> tuple[mx.array, Routing]:
        coefficients = fn.route(streams, router.weight.value, router.bias.value, router)
        return fn.gather(streams, coefficients, gain.value, router, eps).astype(self.dtype), Routing(coefficients, None)

    def route_backward(
        self,
        dnormed: mx.array,
        dcoefficients: mx.array,
        dmerged: mx.array,
        streams: mx.array,
        routing: Routing,
        router: Router,
        gain: Weight,
        eps: float,
    ) -> mx.array:
        gather, route = partial(fn.gather, router=router, eps=eps), partial(fn.route, router=router)
        coefficients, dnormed = routing.coefficients, dnormed.astype(mx.float32)
        dgathered, dpre, dgain = pull_back(gather, [streams, coefficients, gain.value], dnormed)
        inputs = [streams, router.weight.value, router.bias.value]
        drouted, dweight, dbias = pull_back(route, inputs, dcoefficients + dpre)
        _, _, mix = fn.split_coefficients(coefficients)
        gain.add_gradient(dgain)
        router.weight.add_gradient(dweight)
        router.bias.add_gradient(dbias)
        return dgathered + drouted + fn.mixed(mix.swapaxes(1, 2), dmerged).flatten(1)

    def merge(self, streams: mx.array, y: mx.array, routing: Routing, dropout: Dropout | None) -> mx.array:
        _, post, mix = fn.split_coefficients(routing.coefficients)
        return (fn.mixed(mix, streams) + post * drop(y, dropout)[:, None]).flatten(1)

    def merge_backward(
        self, dmerged: mx.array, streams: mx.array, y: mx.array, routing: Routing, dropout: Dropout | None
    ) -> tuple[mx.array, mx.array]:
        pre, post, mix = fn.split_coefficients(routing.coefficients)
        d, r = (fn.split_streams(x, mix.shape[1]) for x in (dmerged, streams))
        dpost, dmix = d @ drop(y, dropout)[..., None], d @ r.swapaxes(1, 2)
        dcoefficients = mx.concatenate([x.flatten(1) for x in (mx.zeros_like(pre), dpost, dmix)], axis=1)
        return drop((post * d).sum(1), dropout).astype(self.dtype), dcoefficients

    def mean(self, streams: mx.array, count: int) -> mx.array:
        return fn.split_streams(streams, count).mean(1)

    def mean_backward(self, dx: mx.array, count: int) -> mx.array:
        return mx.tile(dx / count, (1, count))

    # The head

    def pick(self, x: mx.array, tokens: mx.array) -> mx.array:
        return x[tokens.flatten()]

    def logits(self, head: Weight, x: mx.array) -> mx.array:
        return self.linear(head, x).astype(mx.float32)

    def score(self, head: Weight, x: mx.array, targets: mx.array, shared: float) -> tuple[mx.array, mx.array]:
        scores: list[mx.array] = []
        best: list[mx.array] = []
        for chunk, piece in chunks(x, head, lambda: [scores[-1], best[-1]]):
            logits = self.logits(head, piece)
            scores.append(fn.pick(fn.log_softmax(logits, shared), targets.flatten()[chunk]))
            best.append(mx.argmax(logits, axis=1).astype(mx.int32))
        return mx.concatenate(scores), mx.concatenate(best)

    def cross_entropy(
        self, head: Weight, x: mx.array, targets: mx.array, weights: mx.array, shared: float
    ) -> tuple[mx.array, mx.array]:
        scores: list[mx.array] = []
        dx: list[mx.array] = []
        rows = mx.arange(head.spec.shape[0])
        for chunk, piece in chunks(x, head, lambda: [scores[-1], dx[-1], head.arrays["gradient"]]):
            ids, log_p = targets.flatten()[chunk], fn.log_softmax(self.logits(head, piece), shared)
            dlogits = (mx.exp(log_p) - (rows == ids[:, None])) * weights.flatten()[chunk, None]
            scores.append(fn.pick(log_p, ids))
            dx.append(self.linear_backward(head, dlogits.astype(self.dtype), piece))
        return mx.concatenate(scores), mx.concatenate(dx)

    # The optimizer

    def gradient_norm(self, weights: Sequence[Weight]) -> mx.array:
        # Summing each row first keeps the rounding error small.
        squares = [weight.arrays["gradient"].square().sum(-1).sum() for weight in weights]
        return mx.stack(squares).sum(keepdims=True).sqrt()

    def adamw(self, weights: Sequence[Weight], norm: mx.array, rates: mx.array, settings: AdamW) -> None:
        lr, correction1, correction2 = rates[0], rates[1], rates[2]
        factor = fn.clip_factor(norm, settings.clip)
        for weight in weights:
            slots = weight.arrays
            gradient = slots["gradient"] * factor
            slots["mean"] = settings.beta1 * slots["mean"] + (1 - settings.beta1) * gradient
            slots["variance"] = settings.beta2 * slots["variance"] + (1 - settings.beta2) * gradient.square()
            direction = slots["mean"] / correction1 / ((slots["variance"] / correction2).sqrt() + settings.eps)
            descend(weight, direction, lr, settings.weight_decay)

    def muon(self, weights: Sequence[Weight], norm: mx.array, rates: mx.array, settings: Muon) -> None:
        factor = fn.clip_factor(norm, settings.clip)
        for weight in weights:
            gradient = weight.arrays["gradient"] * factor
            mean = weight.arrays["mean"] = settings.momentum * weight.arrays["mean"] + gradient
            direction = fn.orthogonalise(gradient + settings.momentum * mean, settings.rounds, self.dtype)
            descend(weight, 0.2 * math.sqrt(max(weight.spec.shape)) * direction, rates[0], settings.weight_decay)


def add(terms: Sum) -> Any:
    if terms.y is None:
        return terms.x
    y = drop(terms.y, terms.dropout)
    return y if terms.x is None else terms.x + y


def chunks(x: mx.array, head: Weight, wait_for: Callable[[], list[mx.array]]) -> Iterator[tuple[slice, mx.array]]:
    """Runs of x's tokens. Each waits for the results of the one before, or MLX would hold all their logits at once."""
    size = max(1, LOGITS_AT_ONCE // head.spec.shape[0])
    for first in range(0, len(x), size):
        chunk = slice(first, first + size)
        yield chunk, mx.depends(x[chunk], wait_for()) if first else x[chunk]


def descend(weight: Weight, direction: mx.array, lr: mx.array, weight_decay: float) -> None:
    if weight.spec.decay:
        direction = direction + weight_decay * weight.value
    weight.assign(weight.value - lr * weight.spec.lr_scale * direction)

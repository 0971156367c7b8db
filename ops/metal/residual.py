"""The embedding, dropout, the residual sum and RMSNorm."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from plait.ops import philox
from plait.ops.metal.products import Products
from plait.ops.metal.weights import Weight
from plait.ops.types import Dropout, Gradient, Layout, Sum, runs

IDS_AT_ONCE = 1024  # the embedding's backward pass compares every pair of these


def pull_back(function: Callable[..., mx.array], inputs: Sequence[mx.array], dy: mx.array) -> list[mx.array]:
    """The gradients of `function`'s inputs. In a compiled step, MLX merges the repeated forward pass with the first."""
    return mx.vjp(function, list(inputs), [dy])[1]


def drop(y: mx.array, dropout: Dropout | None) -> mx.array:
    """dropout(y) in fp32, with the bits of `philox.dropout_keeps`. It is its own backward pass."""
    y = y.astype(mx.float32)
    if dropout is None:
        return y
    tokens, channels = y.shape
    key0, key1, step, first_token = dropout.counter.astype(mx.uint64)
    group = mx.arange(-(-channels // 8), dtype=mx.uint64)
    token = mx.arange(tokens, dtype=mx.uint64)[:, None] + first_token
    purpose = mx.array([philox.DROPOUT + dropout.site], mx.uint64)  # a scalar would be baked into a kernel per site
    words = mx.stack(list(philox.philox((group, token, step, purpose), (key0, key1))), axis=-1).astype(mx.uint32)
    bits = words.view(mx.uint16).reshape(tokens, -1)[:, :channels].astype(mx.int32)
    return mx.where(bits >= philox.dropout_threshold(dropout.p), y / (1 - dropout.p), 0)


def normalised(x: mx.array, gain: mx.array, eps: float) -> mx.array:
    return mx.fast.rms_norm(x.reshape(-1, len(gain)), gain, eps).reshape(x.shape)


class Residual(Products):
    def embed(self, table: Weight, tokens: mx.array, layout: Layout) -> mx.array:
        return table.operand[tokens.flatten()]

    def embed_backward(self, table: Weight, dy: mx.array, tokens: mx.array) -> None:
        # A scatter that adds would use atomics, in any order. Here every position of an id gets that id's whole sum.
        for first in range(0, len(dy), IDS_AT_ONCE):
            ids, rows = tokens.flatten()[first : first + IDS_AT_ONCE], dy[first : first + IDS_AT_ONCE]
            sums = (ids[:, None] == ids).astype(mx.float32) @ rows.astype(mx.float32)
            gradient = table.arrays["gradient"]
            table.arrays["gradient"] = mx.put_along_axis(gradient, ids[:, None], gradient[ids] + sums, axis=0)

    def add(self, terms: Sum, copies: int = 1, scale: float = 1.0) -> mx.array:
        x: Any = terms.x
        if terms.y is not None:
            y = drop(terms.y, terms.dropout)
            x = y if x is None else x + y
        return mx.concatenate([scaled(x, scale)] * copies, axis=1)

    def add_backward(
        self, d: mx.array, copies: int = 1, scale: float = 1.0, dropout: Dropout | None = None
    ) -> Gradient:
        total = scaled(d.astype(mx.float32).reshape(len(d), copies, -1).sum(1), scale)
        return Gradient(total, drop(total, dropout).astype(self.dtype))

    def norm(self, x: mx.array, gains: Sequence[Weight], eps: float) -> mx.array:
        x = x.astype(mx.float32)
        parts = [normalised(x[:, first:end], gain.value, eps) for gain, first, end in runs(gains)]
        return joined(parts, x).astype(self.dtype)

    def norm_backward(self, dy: mx.array, x: mx.array, gains: Sequence[Weight], eps: float) -> mx.array:
        dy, parts = dy.astype(mx.float32), []
        for gain, first, end in runs(gains):
            inputs = [x[:, first:end].astype(mx.float32), gain.value]
            dx, dgain = pull_back(partial(normalised, eps=eps), inputs, dy[:, first:end])
            gain.add_gradient(dgain)
            parts.append(dx)
        return joined(parts, dy).astype(x.dtype)


def scaled(x: mx.array, scale: float) -> mx.array:
    return x if scale == 1 else x * scale


def joined(parts: list[mx.array], rest: mx.array) -> mx.array:
    """The parts side by side, followed by those channels of `rest` that they do not cover."""
    end = sum(part.shape[1] for part in parts)
    return mx.concatenate(parts + [rest[:, end:]] * (end < rest.shape[1]), axis=1)

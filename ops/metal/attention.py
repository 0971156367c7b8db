"""RoPE, attention and the key/value cache."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import mlx.core as mx

from plait.ops.metal.residual import Residual, pull_back
from plait.ops.metal.weights import State
from plait.ops.types import (
    Heads,
    Layout,
)


class Positions(NamedTuple):
    layout: Layout
    heads: Heads
    mask: mx.array | str  # which keys each query sees: bool [B or 1, 1, S, keys], or "causal"


def query_positions(layout: Layout) -> mx.array:
    """[B or 1, 1, S, 1]."""
    queries = mx.arange(layout.length).reshape(1, 1, -1, 1)
    return queries if layout.past is None else queries + layout.past.reshape(-1, 1, 1, 1)


def attention_mask(layout: Layout, window: int | None) -> mx.array | str:
    if layout.past is None and layout.starts is None and not window:
        return "causal"
    keys, queries = mx.arange(layout.capacity or layout.length), query_positions(layout)
    seen = (keys <= queries) & (keys > queries - window) if window else keys <= queries
    return seen if layout.starts is None else seen & (keys >= layout.starts[:, None, :, None])


def split_qkv(qkv: mx.array, positions: Positions) -> list[mx.array]:
    """[T, channels] -> three of [B, heads, S, size]."""
    (batch, length, *_), (query, kv, size, *_), _ = positions
    heads = qkv.reshape(batch, length, -1, size).swapaxes(1, 2)
    return [heads[:, :query], heads[:, query : query + kv], heads[:, query + kv :]]


def join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(2).flatten(0, 1)


def turned(qkv: Sequence[mx.array], positions: Positions, direction: float) -> mx.array:
    """RoPE on the queries and keys, or with direction -1 its inverse; the three are joined as [T, channels]."""
    (q, k, v), (layout, heads, _) = qkv, positions
    offset, periods = 0 if layout.past is None else layout.past, mx.array([1 / each for each in heads.frequencies])
    q, k = (
        mx.fast.rope(x, heads.size, traditional=True, base=None, scale=direction, offset=offset, freqs=periods)
        for x in (q, k)
    )
    return mx.concatenate([join_heads(x) for x in (q, k, v)], axis=1)


def attend(q: mx.array, k: mx.array, v: mx.array, positions: Positions) -> mx.array:
    return join_heads(mx.fast.scaled_dot_product_attention(q, k, v, scale=positions.heads.scale, mask=positions.mask))


class Attention(Residual):
    alive: WeakSet[State]

    def positions(self, layout: Layout, heads: Heads) -> Positions:
        return Positions(layout, heads, attention_mask(layout, heads.window))

    def rotate(self, qkv: mx.array, positions: Positions) -> mx.array:
        return turned(split_qkv(qkv, positions), positions, 1.0)

    def cache(self, batch: int, capacity: int, heads: Heads) -> State:
        shape = (batch, heads.kv, capacity, heads.size)
        cache = State(keys=mx.zeros(shape, self.dtype), values=mx.zeros(shape, self.dtype))
        self.alive.add(cache)
        return cache

    def attention(self, qkv: mx.array, positions: Positions, cache: State | None) -> tuple[mx.array, Any]:
        q, k, v = split_qkv(qkv, positions)
        if cache is not None:
            slots = query_positions(positions.layout)
            k = cache.arrays["keys"] = mx.put_along_axis(cache.arrays["keys"], slots, k, axis=2)
            v = cache.arrays["values"] = mx.put_along_axis(cache.arrays["values"], slots, v, axis=2)
        return attend(q, k, v, positions), None

    def attention_backward(
        self, dy: mx.array, qkv: mx.array, y: mx.array, saved: Any, positions: Positions
    ) -> mx.array:
        return turned(pull_back(partial(attend, positions=positions), split_qkv(qkv, positions), dy), positions, -1.0)

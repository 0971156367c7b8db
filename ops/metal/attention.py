"""RoPE, attention and the key/value cache.

MLX holds all of attention's scores whenever it differentiates it. So the queries go in pieces, one after another,
each with only the keys that it can see.

All is computed in fp32, but for attention over a cache. MLX's unfused ops would round every intermediate value.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import mlx.core as mx

from plait.ops.metal.residual import Residual, pull_back
from plait.ops.metal.weights import State
from plait.ops.types import Heads, Layout

FEWEST_QUERIES = 64  # of each sequence in a piece


class Positions(NamedTuple):
    layout: Layout
    heads: Heads


def query_positions(layout: Layout) -> mx.array:
    """[B or 1, 1, S, 1]."""
    queries = mx.arange(layout.length).reshape(1, 1, -1, 1)
    return queries if layout.past is None else queries + layout.past.reshape(-1, 1, 1, 1)


def pieces(positions: Positions) -> Iterator[tuple[slice, slice]]:
    """Runs of queries, and the keys that they may see."""
    layout, window = positions.layout, positions.heads.window or positions.layout.length
    size = max(FEWEST_QUERIES, 2 * positions.heads.size)  # the scores are then as large as the keys and values
    for first in range(0, layout.length, size):
        end = min(first + size, layout.length)
        yield (
            slice(first, end),
            slice(0, layout.capacity) if layout.capacity else slice(max(first - window + 1, 0), end),
        )


def attention_mask(positions: Positions, queries: slice, keys: slice, after: list[mx.array]) -> mx.array | str:
    """Which keys each query sees: bool [B or 1, 1, queries, keys]. Without `after`, MLX would keep it for later."""
    layout, window = positions.layout, positions.heads.window
    if layout.past is None and layout.starts is None and not window:
        return "causal"  # MLX lines the last query up with the last key
    key, query = mx.depends(mx.arange(keys.start, keys.stop), after), query_positions(layout)[:, :, queries]
    seen = (key <= query) & (key > query - window) if window else key <= query
    return seen if layout.starts is None else seen & (key >= layout.starts[:, None, queries, None])


def split_qkv(qkv: mx.array, positions: Positions) -> list[mx.array]:
    """[T, channels] -> three of [B, heads, S, size]."""
    (batch, length, *_), (query, kv, size, *_) = positions
    heads = qkv.reshape(batch, length, -1, size).swapaxes(1, 2)
    return [heads[:, :query], heads[:, query : query + kv], heads[:, query + kv :]]


def join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(2).flatten(0, 1)


def turned(qkv: Sequence[mx.array], positions: Positions, direction: float) -> mx.array:
    """RoPE on the queries and keys, or with direction -1 its inverse; the three are joined as [T, channels]."""
    (q, k, v), (layout, heads) = qkv, positions
    offset, periods = 0 if layout.past is None else layout.past, mx.array([1 / each for each in heads.frequencies])
    q, k = (
        mx.fast.rope(x, heads.size, traditional=True, base=None, scale=direction, offset=offset, freqs=periods)
        for x in (q, k)
    )
    return mx.concatenate([join_heads(x) for x in (q, k, v)], axis=1)


def piece_of(
    qkv: Sequence[mx.array], positions: Positions, queries: slice, keys: slice, after: list[mx.array]
) -> tuple[Callable[..., mx.array], list[mx.array]]:
    """One piece's attention, and its inputs, which wait for `after`."""
    mask, (q, k, v) = attention_mask(positions, queries, keys, after), qkv
    attend = partial(mx.fast.scaled_dot_product_attention, scale=positions.heads.scale, mask=mask)
    return attend, mx.depends([q[:, :, queries], k[:, :, keys], v[:, :, keys]], after)


class Attention(Residual):
    alive: WeakSet[State]

    def positions(self, layout: Layout, heads: Heads) -> Positions:
        return Positions(layout, heads)

    def rotate(self, qkv: mx.array, positions: Positions) -> mx.array:
        return turned(split_qkv(qkv.astype(mx.float32), positions), positions, 1.0).astype(self.dtype)

    def cache(self, batch: int, capacity: int, heads: Heads) -> State:
        shape = (batch, heads.kv, capacity, heads.size)
        cache = State(keys=mx.zeros(shape, self.dtype), values=mx.zeros(shape, self.dtype))
        self.alive.add(cache)
        return cache

    def attention(self, qkv: mx.array, positions: Positions, cache: State | None) -> tuple[mx.array, Any]:
        q, k, v = split_qkv(qkv if cache else qkv.astype(mx.float32), positions)
        if cache is not None:
            slots = query_positions(positions.layout)
            k = cache.arrays["keys"] = mx.put_along_axis(cache.arrays["keys"], slots, k, axis=2)
            v = cache.arrays["values"] = mx.put_along_axis(cache.arrays["values"], slots, v, axis=2)
        y: list[mx.array] = []
        for queries, keys in pieces(positions):
            attend, inputs = piece_of((q, k, v), positions, queries, keys, after=y[-1:] or [qkv])
            y.append(attend(*inputs))
        return join_heads(mx.concatenate(y, axis=2)).astype(self.dtype), None

    def attention_backward(
        self, dy: mx.array, qkv: mx.array, y: mx.array, saved: Any, positions: Positions
    ) -> mx.array:
        q, k, v = split_qkv(mx.depends(qkv, [dy]).astype(mx.float32), positions)
        dy = dy.astype(mx.float32).reshape(len(q), q.shape[2], q.shape[1], -1).swapaxes(1, 2)
        dq: list[mx.array] = []
        dk, dv = (mx.zeros(x.shape) for x in (k, v))
        for queries, keys in pieces(positions):
            attend, inputs = piece_of((q, k, v), positions, queries, keys, after=[dy, dk, dv, *dq[-1:]])
            of_q, of_k, of_v = pull_back(attend, inputs, dy[:, :, queries])
            dq.append(of_q)
            dk, dv = dk.at[:, :, keys].add(of_k), dv.at[:, :, keys].add(of_v)
        return turned([mx.concatenate(dq, axis=2), dk, dv], positions, -1.0).astype(self.dtype)

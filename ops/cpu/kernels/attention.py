"""Causal attention, a panel of queries against KEYS keys at a time.

All keys of a pass lie in one row of slots, and a query sees the slots from its `first` to its `last`. So
sequences need not line up with panels, and segments and the cache need nothing more.
"""

import math
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from plait.ops.cpu.functions import INFINITY, exp_for, log, maximum
from plait.ops.cpu.kernels.layouts import flip, to_columns, to_rows
from plait.ops.cpu.kernels.residual import Residual, panel_width
from plait.ops.cpu.language import In, Out, Own, Pointer, Vec, helper
from plait.ops.cpu.matrices import product, transpose
from plait.ops.cpu.processor import AMX, LANES, PANEL
from plait.ops.cpu.tensors import (
    Scratch,
    Tensor,
    ceil_div,
    from_array,
    matrix,
    panels,
    round_up,
    scratch_matrix,
)
from plait.ops.cpu.vector import at, flat, lanes, select, splat, store_run
from plait.ops.types import Heads, Layout

KEYS = 64
ALIGN = 16 if AMX else 4  # of the first key that a panel looks at

Sizes: TypeAlias = tuple[int, int, int]  # query heads, key/value heads, head size


class Positions(NamedTuple):
    layout: Layout
    heads: Heads
    seen: Tensor  # int32 [2, T]: the first and last slot that each token sees; the last is its own
    angles: Tensor  # [size, T]
    rotated: int  # channels


class Cache(NamedTuple):
    keys: Tensor  # a row for each head and slot
    values: Tensor  # a row for each head and channel


def locate(
    task: int, starts: In, past: In, seen: Out, positions: Out, shape: tuple[int, int], room: int, window: int
) -> None:
    """Each sequence has `room` slots. A lane past the last token sees only itself. starts and past may be absent."""
    batch, length = shape
    seen = flat(at(seen, task))
    for lane in range(len(seen)):
        t = task * len(seen) + lane
        sequence = min(t // length, batch - 1)
        position, real = (past[sequence] if len(past) else 0) + t - sequence * length, t < batch * length
        positions[t] = position if real else 0
        first = max(starts[t] if len(starts) else 0, position + 1 - window) if real else position
        at(seen, 0)[lane] = sequence * room + first
        at(seen, 1)[lane] = sequence * room + position


@helper
def slots_seen(seen: Pointer) -> tuple[int, int, int, int]:
    """The range of slots that some token of a panel sees, and the range that all of them see."""
    first, last, end = at(flat(seen), 0), at(flat(seen), 1), lanes(seen) - 1
    return first[0], last[end] + 1, first[end], last[0] + 1


@helper
def hide(scores: Pointer, seen: Pointer, start: int, count: int) -> None:
    _, _, common, common_end = slots_seen(seen)
    if start < common or start + count > common_end:
        first, last = seen[0], seen[1]
        for k in range(count):
            scores[k] = select((first <= start + k) & (last >= start + k), scores[k], -INFINITY)


def remember(task: int, qkv: In, seen: In, keys: Out, values: Out, sizes: Sizes, slots: int) -> None:
    heads, kv_heads, size = sizes
    slot = at(flat(at(seen, task)), 1)[0]
    for head in range(kv_heads):
        to_columns(at(keys, head * slots + slot), at(qkv, task) + (heads + head) * size, size)
    to_rows(values + slot, at(qkv, task) + (heads + kv_heads) * size, kv_heads * size)


def attend(
    task: int, qkv: In, seen: In, keys: In, values: In, y: Out, log_sums: Out, scores: Own, weights: Own, mixed: Own,
    sizes: Sizes, slots: int, scale: float,
) -> None:  # fmt: skip
    """One head of one panel. The softmax runs along: `mixed` and `total` are relative to the largest score so far."""
    heads, kv_heads, size = sizes
    p, head = task // heads, task % heads
    kv_head, seen = head * kv_heads // heads, at(seen, p)
    first, end, _, _ = slots_seen(seen)
    first -= first % (ALIGN if lanes(y) > 1 else 2)
    largest, total = splat(y, -1e30), splat(y, 0.0)
    for start in range(first, end, len(scores)):
        count = min(len(scores), end + end % 2 - start)
        product(scores, at(keys, kv_head * slots + start), at(qkv, p) + head * size, count, lanes(y), size, False)
        hide(scores, seen, start, count)
        before = largest
        for k in range(0, count, 2):
            largest = maximum(largest, maximum(scores[k], scores[k + 1]))
        if start > first:
            shrink = exp_for(y, (before - largest) * scale)
            total *= shrink
            for c in range(size):
                mixed[c] *= shrink
        for k in range(0, count, 2):
            a, b = exp_for(y, (scores[k] - largest) * scale), exp_for(y, (scores[k + 1] - largest) * scale)
            weights[k] = a, b
            total += a + b
        product(mixed, at(values, kv_head * size) + start, weights, size, lanes(y), count, start > first)
    out, share = at(y, p) + head * size, 1 / total
    for c in range(0, size, 2):
        out[c] = mixed[c] * share, mixed[c + 1] * share
    at(log_sums, p)[head] = largest + log(total) / scale


@helper
def rotate_back(out: Pointer, d: Pointer, angles: Pointer, scale: float) -> None:
    for c in range(0, len(angles), 2):
        cos, sin = angles[c] * scale, angles[c + 1] * scale
        out[c] = d[c] * cos + d[c + 1] * sin, d[c + 1] * cos - d[c] * sin


@helper
def score_gradient(like: Pointer, score: Vec, dweight: Vec, log_sum: Vec, mean: Vec, scale: float) -> tuple[Vec, Vec]:
    weight = exp_for(like, (score - log_sum) * scale)
    return weight, weight * (dweight - mean)


class Span(NamedTuple):
    """A task's scratch memory for one key/value head: what its tokens see, and its own tokens' gradients."""

    keys: Pointer  # a row for each token
    key_rows: Pointer  # a row for each channel
    values: Pointer
    dkeys: Pointer
    dvalues: Pointer


class Queries(NamedTuple):
    """Its scratch memory for one head of one panel."""

    flipped_q: Pointer  # with the channels along the lanes
    flipped_dy: Pointer
    dq: Pointer
    square: Pointer  # for flipping


class Tile(NamedTuple):
    """And for KEYS keys against that panel."""

    scores: Pointer
    dweights: Pointer
    dscores: Pointer
    dscore_rows: Pointer
    weight_rows: Pointer


@helper
def softmax_backward(tile: Tile, count: int, log_sum: Vec, mean: Vec, scale: float) -> None:
    for k in range(0, count, 2):
        a, da = score_gradient(tile.dscores, tile.scores[k], tile.dweights[k], log_sum, mean, scale)
        store_run(at(tile.weight_rows, k), 0, a, PANEL)
        store_run(at(tile.dscore_rows, k), 0, da, PANEL)
        b, db = score_gradient(tile.dscores, tile.scores[k + 1], tile.dweights[k + 1], log_sum, mean, scale)
        store_run(at(tile.weight_rows, k + 1), 0, b, PANEL)
        store_run(at(tile.dscore_rows, k + 1), 0, db, PANEL)
        tile.dscores[k] = da, db


@helper
def add_to_keys(span: Span, queries: Queries, tile: Tile, row: int, count: int, size: int) -> None:
    for c in range(0, size, PANEL):
        columns, part = min(PANEL, len(span.dkeys) - c), c // PANEL
        product(at(span.dkeys, row) + c, tile.dscore_rows, at(queries.flipped_q, part), count, columns, PANEL, True)
        product(at(span.dvalues, row) + c, tile.weight_rows, at(queries.flipped_dy, part), count, columns, PANEL, True)


def attend_backward(
    task: int, dy: In, qkv: In, y: In, log_sums: In, seen: In, angles: In, dqkv: Out,
    span: Own, queries: Own, tile: Own, sizes: Sizes, tokens: int, length: int, scale: float,
) -> None:  # fmt: skip
    """All gradients of one key/value head's group, for a span of `length` tokens.

    With P the softmax, dS = P·(Vᵀdy - Σ dy·y), dQ = K·dS, dKᵀ = dS·Qᵀ and dVᵀ = P·dyᵀ. Where a sequence crosses the
    span's edge, the tasks on both sides compute dS, and each keeps what falls to its own tokens.
    """
    heads, kv_heads, size = sizes
    kv_head, begin = task % kv_heads, task // kv_heads * length
    end, group, dq = min(begin + length, tokens), heads // kv_heads, queries.dq
    key_channel, value_channel = (heads + kv_head) * size, (heads + kv_heads + kv_head) * size
    earliest = slots_seen(at(seen, begin // PANEL))[0] // KEYS * KEYS
    for t in range(earliest, end, PANEL):
        to_columns(at(span.keys, t - earliest), at(qkv, t // PANEL) + key_channel, size)
        to_rows(span.key_rows + (t - earliest), at(qkv, t // PANEL) + key_channel, size)
        to_columns(at(span.values, t - earliest), at(qkv, t // PANEL) + value_channel, size)
    for p in range(begin // PANEL, tokens // PANEL):
        first, own = slots_seen(at(seen, p))[0] // ALIGN * ALIGN, p * PANEL < end
        if first >= end:
            break
        for i in range(0, PANEL * len(span.dkeys) if own else 0, PANEL):  # no earlier panel sees these keys
            store_run(at(span.dkeys, p * PANEL - begin), i, splat(y, 0.0), PANEL)
            store_run(at(span.dvalues, p * PANEL - begin), i, splat(y, 0.0), PANEL)
        for head in range(kv_head * group, (kv_head + 1) * group):
            q, dmixed, mixed = at(qkv, p) + head * size, at(dy, p) + head * size, at(y, p) + head * size
            log_sum, mean = at(log_sums, p)[head], splat(y, 0.0)
            for c in range(0, size, 2):
                mean += dmixed[c] * mixed[c] + dmixed[c + 1] * mixed[c + 1]
            for c in range(0, size, PANEL):
                flip(at(queries.flipped_q, c // PANEL), q + c, min(PANEL, size - c), queries.square)
                flip(at(queries.flipped_dy, c // PANEL), dmixed + c, min(PANEL, size - c), queries.square)
            for edge in range(max(first // KEYS * KEYS, 0 if own else begin), min(end, (p + 1) * PANEL), KEYS):
                start = max(edge, first)
                count = min(edge + KEYS, (p + 1) * PANEL) - start
                product(tile.scores, at(span.keys, start - earliest), q, count, PANEL, size, False)
                product(tile.dweights, at(span.values, start - earliest), dmixed, count, PANEL, size, False)
                hide(tile.scores, at(seen, p), start, count)
                softmax_backward(tile, count, log_sum, mean, scale)
                if own:
                    product(dq, span.key_rows + (start - earliest), tile.dscores, size, PANEL, count, start > first)
                if start >= begin:
                    add_to_keys(span, queries, tile, start - begin, count, size)
            if own:
                rotate_back(at(dqkv, p) + head * size, dq, at(angles, p), scale)
    for p in range(begin // PANEL, end // PANEL):
        transpose(dq, at(span.dkeys, p * PANEL - begin), PANEL, size)
        rotate_back(at(dqkv, p) + key_channel, dq, at(angles, p), scale)
        transpose(dq, at(span.dvalues, p * PANEL - begin), PANEL, size)
        for c in range(0, size, 2):
            at(dqkv, p)[value_channel + c] = dq[c], dq[c + 1]


@lru_cache(maxsize=2)
def rotation_table(positions: int, frequencies: tuple[float, ...]) -> Tensor:
    angles = np.outer(np.arange(positions), frequencies)
    table = from_array(np.stack([np.cos(angles), np.sin(angles)], axis=-1))
    return replace(table, count=positions, width=2 * len(frequencies))


def room(capacity: int) -> int:
    """A sequence's slots in a cache: a panel's unused lanes are written too."""
    return round_up(capacity + PANEL, KEYS)


class Attention(Residual):
    def chunk_length(self, tokens: int, batch: int) -> int:
        return round_up(tokens, LANES if batch == 1 or tokens <= PANEL - LANES else PANEL)

    def positions(self, layout: Layout, heads: Heads) -> Positions:
        """With a cache, attention takes a token at a time unless each panel lies within one sequence."""
        batch, length, cached = layout.batch, layout.length, layout.past is not None
        angles = panels("f32", heads.size, batch * length, panel_width(layout))
        seen = panels("i32", 2, batch * length, 1 if cached and batch > 1 and length % PANEL else angles.lanes)
        numbers = from_array(np.zeros(batch * length, np.int32))
        table = rotation_table(layout.capacity if cached else length, heads.frequencies)
        sizes = (batch, length), room(layout.capacity) if cached else length, heads.window or table.count
        inputs = (tensor or numbers.absent() for tensor in (layout.starts, layout.past))
        self.launch(locate, seen.count, *inputs, seen, numbers, *sizes)
        return Positions(
            layout, heads, seen, self.gather(table, numbers, angles), (heads.query + heads.kv) * heads.size
        )

    def slots(self, count: int, heads: Heads) -> Cache:
        return Cache(matrix(self.kind, heads.kv * count, heads.size), matrix(self.kind, heads.kv * heads.size, count))

    def cache(self, batch: int, capacity: int, heads: Heads) -> Cache:
        cache = self.slots(batch * room(capacity), heads)
        for tensor in cache:
            tensor.buffer.keep()
        return cache

    def attention(self, qkv: Tensor, positions: Positions, cache: Cache | None) -> tuple[Tensor, Tensor]:
        heads, seen = positions.heads, positions.seen
        if qkv.lanes != seen.lanes:
            tokens = from_array(np.arange(qkv.shape[1]))
            y, log_sums = self.attention(self.pick(qkv, tokens, seen.lanes), positions, cache)
            return self.pick(y, tokens, qkv.lanes), log_sums
        cache = cache or self.slots(qkv.count * PANEL, heads)
        sizes = heads[:3], cache.values.shape[1]
        y, log_sums = qkv.like(channels=heads.query * heads.size), qkv.like("f32", heads.query)
        self.launch(remember, qkv.count, qkv, seen, *cache, *sizes)
        keys = KEYS if qkv.lanes > 1 else KEYS * PANEL
        shapes = ("f32", keys), (self.kind, keys), ("f32", heads.size)
        scratch = [Scratch(kind, qkv.lanes, 1, channels) for kind, channels in shapes]
        args = qkv, seen, *cache, y, log_sums, *scratch, *sizes, float(heads.scale)
        self.launch(attend, qkv.count * heads.query, *args, flops=2 * causal_flops(positions))
        return y, log_sums

    def attention_backward(self, dy: Tensor, qkv: Tensor, y: Tensor, saved: Tensor, positions: Positions) -> Tensor:
        heads, tokens, kind = positions.heads, qkv.count * PANEL, self.kind
        length = self.span(tokens, positions.layout.length, heads.kv)
        reach, size = length + positions.layout.length + KEYS, heads.size
        keys, sums = scratch_matrix(kind, reach, size), Scratch("f32", 0, length, round_up(size, min(PANEL, 16)))
        span = Span(keys, scratch_matrix(kind, size, reach), values=keys, dkeys=sums, dvalues=sums)
        flipped = Scratch(kind, PANEL, ceil_div(size, PANEL), PANEL)
        queries = Queries(flipped, flipped, dq=Scratch("f32", PANEL, 1, size), square=self.square())
        scores, rows = Scratch("f32", PANEL, 1, KEYS), Scratch(kind, 0, KEYS, PANEL)
        tile = Tile(scores, dweights=scores, dscores=replace(scores, kind=kind), dscore_rows=rows, weight_rows=rows)
        dqkv, tasks = qkv.like(), heads.kv * ceil_div(tokens, length)
        args = dy, qkv, y, saved, positions.seen, positions.angles, dqkv, span, queries, tile, heads[:3], tokens, length
        self.launch(attend_backward, tasks, *args, float(heads.scale), flops=4 * causal_flops(positions))
        return dqkv

    def span(self, tokens: int, length: int, kv_heads: int) -> int:
        """Whole sequences if that divides evenly enough among the threads, since cutting one repeats work."""
        span = min(math.lcm(length, KEYS), round_up(tokens, KEYS))
        while span > KEYS and (tasks := kv_heads * ceil_div(tokens, span)) % self.threads and tasks < 3 * self.threads:
            span = round_up(span // 2, KEYS)
        return span


def causal_flops(positions: Positions) -> int:
    """Of one product."""
    return positions.layout.batch * positions.layout.length**2 * positions.heads.query * positions.heads.size

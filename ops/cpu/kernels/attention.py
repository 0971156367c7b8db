"""Causal attention, a panel of queries against KEYS keys at a time.

All keys of a pass lie in one row of slots, and a query sees the slots from its `first` to its `last`. So
sequences need not line up with panels, and segments and the cache need nothing more.
"""

import math
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from plait.ops.cpu.functions import INFINITY, exp_for, log, maximum
from plait.ops.cpu.kernels.layouts import flip, to_columns, to_rows
from plait.ops.cpu.kernels.residual import Residual
from plait.ops.cpu.language import In, Out, Own, Pointer, Vec, helper
from plait.ops.cpu.matrices import product, transpose
from plait.ops.cpu.processor import AMX, PANEL
from plait.ops.cpu.tensors import (
    Scratch,
    Tensor,
    ceil_div,
    flat_array,
    from_array,
    matrix,
    panels,
    round_up,
    scratch_matrix,
)
from plait.ops.cpu.vector import at, flat, lanes, select, splat, store_run
from plait.ops.interface import Heads, Layout

KEYS = 64
ALIGN = 16 if AMX else 4  # of the first key that a panel looks at
FEW_TOKENS = PANEL // 6  # below this, a token at a time is quicker than a mostly empty panel

Sizes: TypeAlias = tuple[int, int, int]  # query heads, key/value heads, head size


class Places(NamedTuple):
    layout: Layout
    seen: Tensor  # int32 [2, T]: the first and last slot that each token sees; the last is its own
    angles: Tensor  # [size, T]


class Cache(NamedTuple):
    keys: Tensor  # a row for each head and slot
    values: Tensor  # a row for each head and channel


def locate(
    task: int, starts: In, past: In, seen: Out, positions: Out, shape: tuple[int, int], room: int, segmented: int
) -> None:
    """Each sequence has `room` slots. A lane past the last token sees only itself."""
    batch, length = shape
    seen = flat(at(seen, task))
    for lane in range(len(seen)):
        t = task * len(seen) + lane
        sequence = min(t // length, batch - 1)
        position, real = past[0] + t - sequence * length, t < batch * length
        positions[t] = position if real else 0
        at(seen, 0)[lane] = sequence * room + ((starts[t] if segmented else 0) if real else position)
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
    sizes: Sizes, slots: int,
) -> None:  # fmt: skip
    """One head of one panel. The softmax runs along: `mixed` and `total` are relative to the largest score so far."""
    heads, kv_heads, size = sizes
    p, head = task // heads, task % heads
    kv_head, scale, seen = head * kv_heads // heads, 1 / math.sqrt(size), at(seen, p)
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


def attend_backward(
    task: int, dy: In, qkv: In, y: In, log_sums: In, seen: In, angles: In, dqkv: Out,
    keys: Own, key_rows: Own, values: Own, dkeys: Own, dvalues: Own, flipped_q: Own, flipped_dy: Own, dq: Own,
    scores: Own, dweights: Own, dscores: Own, dscore_rows: Own, weight_rows: Own, square: Own,
    sizes: Sizes, tokens: int, span: int,
) -> None:  # fmt: skip
    """All gradients of one key/value head's group, for `span` tokens.

    With P the softmax, dS = P·(Vᵀdy - Σ dy·y), dQ = K·dS, dKᵀ = dS·Qᵀ and dVᵀ = P·dyᵀ. Where a sequence crosses the
    span's edge, the tasks on both sides compute dS, and each keeps what falls to its own tokens.
    """
    heads, kv_heads, size = sizes
    kv_head, begin = task % kv_heads, task // kv_heads * span
    end, scale, group = min(begin + span, tokens), 1 / math.sqrt(size), heads // kv_heads
    key_channel, value_channel = (heads + kv_head) * size, (heads + kv_heads + kv_head) * size
    earliest = slots_seen(at(seen, begin // PANEL))[0] // KEYS * KEYS
    for t in range(earliest, end, PANEL):
        to_columns(at(keys, t - earliest), at(qkv, t // PANEL) + key_channel, size)
        to_rows(key_rows + (t - earliest), at(qkv, t // PANEL) + key_channel, size)
        to_columns(at(values, t - earliest), at(qkv, t // PANEL) + value_channel, size)
    for p in range(begin // PANEL, tokens // PANEL):
        first, own = slots_seen(at(seen, p))[0] // ALIGN * ALIGN, p * PANEL < end
        if first >= end:
            break
        for head in range(kv_head * group, (kv_head + 1) * group):
            q, dmixed, mixed = at(qkv, p) + head * size, at(dy, p) + head * size, at(y, p) + head * size
            log_sum, mean = at(log_sums, p)[head], splat(y, 0.0)
            for c in range(0, size, 2):
                mean += dmixed[c] * mixed[c] + dmixed[c + 1] * mixed[c + 1]
            for c in range(0, size, PANEL):
                flip(at(flipped_q, c // PANEL), q + c, min(PANEL, size - c), square)
                flip(at(flipped_dy, c // PANEL), dmixed + c, min(PANEL, size - c), square)
            for edge in range(max(first // KEYS * KEYS, 0 if own else begin), min(end, (p + 1) * PANEL), KEYS):
                start = max(edge, first)
                count = min(edge + KEYS, (p + 1) * PANEL) - start
                product(scores, at(keys, start - earliest), q, count, PANEL, size, False)
                product(dweights, at(values, start - earliest), dmixed, count, PANEL, size, False)
                hide(scores, at(seen, p), start, count)
                for k in range(0, count, 2):
                    a, da = score_gradient(y, scores[k], dweights[k], log_sum, mean, scale)
                    store_run(at(weight_rows, k), 0, a, PANEL)
                    store_run(at(dscore_rows, k), 0, da, PANEL)
                    b, db = score_gradient(y, scores[k + 1], dweights[k + 1], log_sum, mean, scale)
                    store_run(at(weight_rows, k + 1), 0, b, PANEL)
                    store_run(at(dscore_rows, k + 1), 0, db, PANEL)
                    dscores[k] = da, db
                if own:
                    product(dq, key_rows + (start - earliest), dscores, size, PANEL, count, start > first)
                if start < begin:
                    continue
                if head == kv_head * group and own and start + count > p * PANEL:  # the first to see these keys
                    for i in range(0, PANEL * len(dkeys), PANEL):
                        store_run(at(dkeys, p * PANEL - begin), i, splat(y, 0.0), PANEL)
                        store_run(at(dvalues, p * PANEL - begin), i, splat(y, 0.0), PANEL)
                for c in range(0, size, PANEL):
                    columns, row = min(PANEL, len(dkeys) - c), start - begin
                    product(at(dkeys, row) + c, dscore_rows, at(flipped_q, c // PANEL), count, columns, PANEL, True)
                    product(at(dvalues, row) + c, weight_rows, at(flipped_dy, c // PANEL), count, columns, PANEL, True)
            if own:
                rotate_back(at(dqkv, p) + head * size, dq, at(angles, p), scale)
    for p in range(begin // PANEL, end // PANEL):
        transpose(dq, at(dkeys, p * PANEL - begin), PANEL, size)
        rotate_back(at(dqkv, p) + key_channel, dq, at(angles, p), scale)
        transpose(dq, at(dvalues, p * PANEL - begin), PANEL, size)
        for c in range(0, size, 2):
            at(dqkv, p)[value_channel + c] = dq[c], dq[c + 1]


def rotation_table(positions: int, heads: Heads) -> Tensor:
    angles = np.outer(np.arange(positions), heads.rope_theta ** (-np.arange(0, heads.size, 2) / heads.size))
    table = from_array(np.stack([np.cos(angles), np.sin(angles)], axis=-1))
    return replace(table, count=positions, width=heads.size)


def room(capacity: int) -> int:
    """A sequence's slots in a cache: a panel's unused lanes are written too."""
    return round_up(capacity + PANEL, KEYS)


class Attention(Residual):
    def places(self, layout: Layout) -> Places:
        """With a cache, panels are one token wide unless each lies within a sequence and is full enough."""
        batch, length, cached = layout.batch, layout.length, layout.past is not None
        narrow = cached and (length < FEW_TOKENS or (batch > 1 and length % PANEL > 0))
        seen = panels("i32", 2, batch * length, 1 if narrow else PANEL)
        positions, zero = flat_array("i32", batch * length), from_array(np.zeros(1, np.int32))
        sizes = (batch, length), room(layout.capacity) if cached else length, bool(layout.starts)
        self.launch(locate, seen.count, layout.starts or zero, layout.past or zero, seen, positions, *sizes)
        table = rotation_table(layout.capacity if cached else length, layout.heads)
        return Places(layout, seen, self.gather(table, positions, seen.like("f32", layout.heads.size)))

    def slots(self, count: int, heads: Heads) -> Cache:
        return Cache(matrix(self.kind, heads.kv * count, heads.size), matrix(self.kind, heads.kv * heads.size, count))

    def cache(self, batch: int, capacity: int, heads: Heads) -> Cache:
        cache = self.slots(batch * room(capacity), heads)
        for tensor in cache:
            tensor.buffer.keep()
        return cache

    def attention(self, qkv: Tensor, places: Places, cache: Cache | None) -> tuple[Tensor, Tensor]:
        heads = places.layout.heads
        cache = cache or self.slots(qkv.count * PANEL, heads)
        sizes = heads[:3], cache.values.shape[1]
        y, log_sums = qkv.like(channels=heads.query * heads.size), qkv.like("f32", heads.query)
        self.launch(remember, qkv.count, qkv, places.seen, *cache, *sizes)
        keys = KEYS if qkv.lanes > 1 else KEYS * PANEL
        shapes = ("f32", keys), (self.kind, keys), ("f32", heads.size)
        scratch = [Scratch(kind, qkv.lanes, 1, channels) for kind, channels in shapes]
        args = qkv, places.seen, *cache, y, log_sums, *scratch, *sizes
        self.launch(attend, qkv.count * heads.query, *args, flops=2 * causal_flops(places.layout))
        return y, log_sums

    def attention_backward(self, dy: Tensor, qkv: Tensor, y: Tensor, saved: Tensor, places: Places) -> Tensor:
        heads, length, tokens, kind = places.layout.heads, places.layout.length, qkv.count * PANEL, self.kind
        span = self.span(tokens, length, heads.kv)
        reach, size = span + length + KEYS, heads.size
        keys, sums = scratch_matrix(kind, reach, size), Scratch("f32", 0, span, round_up(size, min(PANEL, 16)))
        flipped, scores = Scratch(kind, PANEL, ceil_div(size, PANEL), PANEL), Scratch("f32", PANEL, 1, KEYS)
        rows = Scratch(kind, 0, KEYS, PANEL)
        scratch = [keys, scratch_matrix(kind, size, reach), keys, sums, sums, flipped, flipped]
        scratch += [replace(scores, width=size), scores, scores, replace(scores, kind=kind), rows, rows, self.square()]
        dqkv = qkv.like()
        args = dy, qkv, y, saved, places.seen, places.angles, dqkv, *scratch, heads[:3], tokens, span
        self.launch(attend_backward, heads.kv * ceil_div(tokens, span), *args, flops=4 * causal_flops(places.layout))
        return dqkv

    def span(self, tokens: int, length: int, kv_heads: int) -> int:
        """Whole sequences if that divides evenly enough among the threads, since cutting one repeats work."""
        span = min(math.lcm(length, KEYS), round_up(tokens, KEYS))
        while span > KEYS and (tasks := kv_heads * ceil_div(tokens, span)) % self.threads and tasks < 3 * self.threads:
            span = round_up(span // 2, KEYS)
        return span


def causal_flops(layout: Layout) -> int:
    """Of one product."""
    return layout.batch * layout.length**2 * layout.heads.query * layout.heads.size

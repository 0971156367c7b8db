"""Flash attention, straight from and into the packed queries, keys and values.

Scores are in base 2. The backward pass uses no atomic sums, so it gives the same bits every time, and it undoes the
rotation before it stores.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.ops.cuda import rounding
from plait.ops.cuda.compiling import kernel
from plait.ops.cuda.launch import attention_tile, begin, begin_from_last, early
from plait.ops.cuda.products import dot, open_blocks, tiled
from plait.ops.cuda.rope import Positions, frequencies, turn
from plait.ops.cuda.rows import LOG2_E, matrix, padded, pitch

UNSEEN = tl.constexpr(-math.inf)
LOWEST = tl.constexpr(-1e30)  # finite, so that a row that has seen nothing yet gives no NaN


def by_head(x: Tensor, positions: Positions) -> Tensor:
    """[T, heads·size] as [B, S, heads, size]: a view, unless the heads have to be padded to whole 16 bytes."""
    size = positions.heads.size
    split = x.unflatten(1, (-1, size)).unflatten(0, positions.layout[:2])
    return split if size == pitch(size) else torch.nn.functional.pad(split, (0, pitch(size) - size))


@contextmanager
def filled_by_head(x: Tensor, positions: Positions) -> Iterator[Tensor]:
    split, size = by_head(x, positions), positions.heads.size
    yield split
    if size != pitch(size):
        x.copy_(split[..., :size].reshape(x.shape))


def blocks(x: Tensor, tokens: int) -> Any:
    """The sides of 1 must come first. Otherwise Triton 3.6 keeps the queries in registers, and ptxas reuses those."""
    return tiled(x.transpose(1, 2), 1, 1, tokens, padded(x.shape[3], 16))


def new_fp8(like: Tensor, channels: int, kind: torch.dtype, positions: Positions) -> rounding.Fp8 | None:
    wanted = rounding.fits(positions.heads.size, positions.layout.length)
    return rounding.empty(like, channels, kind, transposed=True) if wanted else None


def transposed_blocks(x: rounding.Fp8 | None, positions: Positions, tokens: int) -> Any:
    if x is None or x.transposed is None:
        return None
    size = positions.heads.size
    return tiled(x.transposed.view(-1, size, *positions.layout[:2]).permute(2, 0, 1, 3), 1, 1, padded(size, 16), tokens)


@triton.jit
def load_head(x, batch, first, head):
    return x.load([batch, head, first, 0]).reshape(x.block_shape[2], x.block_shape[3])


@triton.jit
def store_head(x, transposed, batch, first, head, value):
    value = value.to(x.dtype)
    x.store([batch, head, first, 0], value.reshape(1, 1, value.shape[0], value.shape[1]))
    if transposed is not None:
        open_blocks(transposed).store([batch, head, 0, first], value.T.reshape(1, 1, value.shape[1], value.shape[0]))


@triton.jit
def first_seen(starts, batch, query, S):
    return tl.load(starts + batch * S + tl.minimum(query, S - 1))


def attention(qkv: Tensor, positions: Positions, cache: Tensor | None) -> tuple[Tensor, Tensor]:
    (batch, length, starts, past, _), (query, kv, size, _, scale, _) = positions
    tile, packed = attention_tile("forward", qkv, length, size), by_head(qkv, positions)
    keys_values = packed[:, :, query:]
    if cache is not None:
        append_kernel[(length, batch)](
            cache, keys_values, past, *cache.stride()[:2], *keys_values.stride()[:2], padded(cache.stride(1))
        )
        keys_values = cache
    y, log_sums = matrix(qkv, query * size), qkv.new_empty(batch, query, length, dtype=torch.float32)
    fp8 = new_fp8(y, query * size, rounding.E4M3, positions)
    with filled_by_head(y, positions) as out:
        attention_kernel[(triton.cdiv(length, tile.m) * query * batch,)](
            blocks(packed, tile.m), blocks(keys_values, tile.n), blocks(out, tile.m),
            fp8 and blocks(by_head(fp8.values, positions), tile.m), transposed_blocks(fp8, positions, tile.m), log_sums,
            starts, None if cache is None else past, length, query, kv, float(scale), **tile.options(qkv),
        )  # fmt: skip
    return fp8.activation(y) if fp8 else y, log_sums


@kernel()
def append_kernel(cache, new, past, cache_batch, WIDTH: tl.constexpr, new_batch, new_token, PADDED: tl.constexpr):
    token, batch, channel = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, PADDED)
    if past is not None:
        cache += tl.load(past + batch) * WIDTH
    values = tl.load(new + batch * new_batch + token * new_token + channel, channel < WIDTH)
    tl.store(cache + batch * cache_batch + token * WIDTH + channel, values, channel < WIDTH)


@kernel("S")
def attention_kernel(
    queries, keys_values, y, fp8, transposed, log_sums, starts, past,
    S, QUERY: tl.constexpr, KV: tl.constexpr, SCALE: tl.constexpr,
):  # fmt: skip
    program = begin_from_last()
    queries, keys_values, y = open_blocks(queries), open_blocks(keys_values), open_blocks(y)
    M: tl.constexpr = queries.block_shape[2]
    N: tl.constexpr = keys_values.block_shape[2]
    count = tl.cdiv(S, M)
    first, sequence = (count - 1 - tl.program_id(0) % count) * M, program // count  # the longest first
    batch, head = sequence // QUERY, sequence % QUERY
    query, kv = first + tl.arange(0, M), head // (QUERY // KV)
    cached = 0 if past is None else tl.load(past + batch)
    start = 0 if starts is None else first_seen(starts, batch, first, S) // N * N

    q = load_head(queries, batch, first, head)
    top, total = tl.full((M,), LOWEST, tl.float32), tl.zeros((M,), tl.float32)
    mixed = tl.zeros(q.shape, tl.float32)
    for at in range(start, cached + tl.minimum(first + M, S), N):
        key = at + tl.arange(0, N)
        scores = dot(q, load_head(keys_values, batch, at, kv).T)
        if at + N > cached + first:
            scores = tl.where(key[None, :] <= cached + query[:, None], scores, UNSEEN)
        if starts is not None:
            scores = tl.where(key[None, :] >= first_seen(starts, batch, query, S)[:, None], scores, UNSEEN)
        new_top = tl.maximum(top, tl.max(scores, 1) * (SCALE * LOG2_E))
        p, fade = tl.exp2(scores * (SCALE * LOG2_E) - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(p, 1)
        mixed = dot(p.to(q.dtype), load_head(keys_values, batch, at, KV + kv), mixed * fade[:, None])
    tl.store(log_sums + sequence * S + query, top + tl.log2(total), query < S)
    mixed *= (1 / total)[:, None]
    store_head(y, None, batch, first, head, mixed)
    if fp8 is not None:
        store_head(open_blocks(fp8), transposed, batch, first, head, mixed)


def attention_backward(dy: Tensor, qkv: Tensor, y: Tensor, saved: Tensor, positions: Positions) -> Tensor:
    """With P the softmax and δ = dy·y for each query: dV = Pᵀ·dy, dS = P∘(dy·Vᵀ - δ), dQ = dS·K and dK = dSᵀ·Q."""
    (batch, length, starts, _, _), (query, kv, size, _, scale, _) = positions
    tile, fp8 = attention_tile("backward", qkv, length, size), new_fp8(qkv, qkv.shape[1], rounding.E5M2, positions)
    deltas, dqkv = torch.empty_like(saved), fp8.activation() if fp8 else matrix(qkv, qkv.shape[1])
    deltas_kernel[(triton.cdiv(len(y) * query, 64),)](dy, y, deltas, len(y), length, query, size, 64, **early(y))
    with filled_by_head(dqkv, positions) as out:
        attention_backward_kernel[(triton.cdiv(length, tile.m) * query * batch,)](
            qkv, dy, *(blocks(by_head(x, positions), tile.n) for x in (qkv, dy)), blocks(out, tile.m),
            transposed_blocks(fp8, positions, tile.m), fp8 and fp8.unit, saved, deltas,
            frequencies(positions.heads, y.device), starts, length, query, kv, size, float(scale), **tile.options(qkv),
        )  # fmt: skip
    return dqkv


@kernel()
def deltas_kernel(dy, y, deltas, T, S, QUERY: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr):
    row, channel = begin() * ROWS + tl.arange(0, ROWS), tl.arange(0, padded(SIZE))[None, :]
    token, head = row // QUERY, row % QUERY
    at = (token.to(tl.int64) * pitch(QUERY * SIZE) + head * SIZE)[:, None] + channel
    inside = (token < T)[:, None] & (channel < SIZE)
    delta = tl.sum(tl.load(dy + at, inside, 0.0).to(tl.float32) * tl.load(y + at, inside, 0.0).to(tl.float32), 1)
    tl.store(deltas + (token // S * QUERY + head) * S + token % S, delta, token < T)


@triton.jit
def load_own(x, batch, own, head, S, HEADS: tl.constexpr, SIZE: tl.constexpr):
    """Outside a loop, these loads wait for memory together, where those of `load_head` would take turns."""
    channel = tl.arange(0, padded(SIZE, 16))[None, :]
    at = x + (batch * S + own).to(tl.int64)[:, None] * pitch(HEADS * SIZE) + head * SIZE + channel
    return tl.load(at, (own < S)[:, None] & (channel < SIZE), 0.0)


@triton.jit
def load_each(x, sequence, query, S):
    """x: [B·heads, S]."""
    return tl.load(x + sequence * S + query, query < S, 0.0)


@kernel()
def attention_backward_kernel(
    qkv, dy, qkv_blocks, dy_blocks, dqkv, transposed, unit, log_sums, deltas, frequencies, starts,
    S, QUERY: tl.constexpr, KV: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr,
):  # fmt: skip
    """A program owns M positions of a head: as queries they meet the earlier keys, and as keys the later queries."""
    qkv_blocks, dy_blocks, dqkv = open_blocks(qkv_blocks), open_blocks(dy_blocks), open_blocks(dqkv)
    M: tl.constexpr = dqkv.block_shape[2]
    N: tl.constexpr = qkv_blocks.block_shape[2]
    GROUP: tl.constexpr = QUERY // KV
    HEADS: tl.constexpr = QUERY + 2 * KV
    program, count = begin_from_last(), tl.cdiv(S, M)
    first, sequence = program % count * M, program // count
    batch, head, own = sequence // QUERY, sequence % QUERY, first + tl.arange(0, M)
    k_head, v_head, pairs = QUERY + head // GROUP, QUERY + KV + head // GROUP, tl.arange(0, padded(SIZE, 16) // 2)
    per_unit = 1.0 if unit is None else 1 / tl.load(unit)

    own_log_sum, own_delta = load_each(log_sums, sequence, own, S), load_each(deltas, sequence, own, S)
    own_q, own_dy = load_own(qkv, batch, own, head, S, HEADS, SIZE), load_own(dy, batch, own, head, S, QUERY, SIZE)
    start = 0 if starts is None else first_seen(starts, batch, first, S) // N * N
    dq = tl.zeros(own_q.shape, tl.float32)
    for at in range(start, tl.minimum(first + M, S), N):
        key = at + tl.arange(0, N)
        k, v = load_head(qkv_blocks, batch, at, k_head), load_head(qkv_blocks, batch, at, v_head)
        scores, dp = dot(own_q, k.T), dot(own_dy, v.T)  # [queries, keys]
        p = tl.exp2(scores * (SCALE * LOG2_E) - own_log_sum[:, None])
        if at + N > first:
            p = tl.where(key[None, :] <= own[:, None], p, 0.0)
        if starts is not None:
            p = tl.where(key[None, :] >= first_seen(starts, batch, own, S)[:, None], p, 0.0)
        dq = dot((p * (dp - own_delta[:, None])).to(k.dtype), k, dq)
    store_head(dqkv, transposed, batch, first, head, turn(dq * (SCALE * per_unit), own, -tl.load(frequencies + pairs)))

    if head % GROUP == 0:
        own_k = load_own(qkv, batch, own, k_head, S, HEADS, SIZE)
        own_v = load_own(qkv, batch, own, v_head, S, HEADS, SIZE)
        dk, dv = tl.zeros(own_k.shape, tl.float32), tl.zeros(own_k.shape, tl.float32)
        for member in range(GROUP):
            for at in range(first, S, N):
                query = at + tl.arange(0, N)
                q, d = load_head(qkv_blocks, batch, at, head + member), load_head(dy_blocks, batch, at, head + member)
                log_sum = load_each(log_sums, sequence + member, query, S)
                delta = load_each(deltas, sequence + member, query, S)
                scores, dp = dot(own_k, q.T), dot(own_v, d.T)  # [keys, queries]
                p = tl.exp2(scores * (SCALE * LOG2_E) - log_sum[None, :])
                if at < first + M:
                    p = tl.where(own[:, None] <= query[None, :], p, 0.0)
                if starts is not None:
                    p = tl.where(own[:, None] >= first_seen(starts, batch, query, S)[None, :], p, 0.0)
                dv = dot(p.to(q.dtype), d, dv)
                dk = dot((p * (dp - delta[None, :])).to(q.dtype), q, dk)
        store_head(dqkv, transposed, batch, first, v_head, dv * per_unit)
        dk = turn(dk * (SCALE * per_unit), own, -tl.load(frequencies + pairs))
        store_head(dqkv, transposed, batch, first, k_head, dk)

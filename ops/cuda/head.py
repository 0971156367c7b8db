"""The output head with its softmax. No pass over the logits is made but by the three products.

The first product stores E = 2^(logit - shift), in base 2, and sums its rows. Dividing by those sums is left to the
narrow sides of the other two: dx = (E·head)·m/ΣE and dhead = Eᵀ·(x·m/ΣE), once each target's entry has lost ΣE.
A tile's shift is its largest logit rounded to a multiple of STEP. So nothing overflows, yet a token's tiles nearly
always agree, on 0. Where they do not, they are rescaled.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.ops.cuda.compiling import kernel
from plait.ops.cuda.launch import begin, over_rows, product_grid, product_tile
from plait.ops.cuda.products import add_outer_products, matmul, open_blocks, tile_product, tiled, tiled_factors
from plait.ops.cuda.rounding import exact
from plait.ops.cuda.rows import LOG2_E, block_rows, load, matrix, row_sum, store
from plait.ops.cuda.weights import Weight
from plait.ops.types import Product

STEP = tl.constexpr(96.0)
CHUNK_BYTES = 1 << 30  # of E at a time
BAND = tl.constexpr(16)  # rows of tiles that cross the head together, since it may not fit in the cache
FAR = tl.constexpr(1e30)


@triton.constexpr_function
def e_pitch(rows):
    """Whole cache lines."""
    return -(-rows // 64) * 64


def logits(head: Weight, x: Tensor) -> Tensor:
    table = head.padded("operand")
    return matmul(x, table.T, matrix(x, len(table), torch.float32))[:, : head.spec.shape[0]]


def score(head: Weight, x: Tensor, targets: Tensor, shared: float) -> tuple[Tensor, Tensor]:
    log_p, best = x.new_empty(len(x), dtype=torch.float32), x.new_empty(len(x), dtype=torch.int32)
    shift, total = exponentials(head, x, shared, best=best)
    grid, options = over_rows("plain", x, x.shape[1])
    targets_kernel[grid](
        x, head.operand, targets, shift, total, log_p, None, shared, len(x), head.spec.shape[0], **options
    )
    return log_p, best


def cross_entropy(
    head: Weight, x: Tensor, targets: Tensor, loss_weights: Tensor, shared: float
) -> tuple[Tensor, Tensor]:
    x, count = exact(x), len(x)
    log_p, dx = x.new_empty(count, dtype=torch.float32), matrix(x, x.shape[1])
    chunks = triton.cdiv(count * head.spec.shape[0] * x.itemsize, CHUNK_BYTES)
    chunk = triton.cdiv(count, chunks * 256) * 256
    for first in range(0, count, chunk):
        if first:
            head.store.device.join()  # which frees the last chunk's E
        parts = (each[first : first + chunk] for each in (x, targets.view(-1), loss_weights.view(-1), log_p, dx))
        cross_entropy_of_chunk(head, shared, *parts)
    return log_p, dx


def cross_entropy_of_chunk(
    head: Weight, shared: float, x: Tensor, targets: Tensor, loss_weights: Tensor, log_p: Tensor, dx: Tensor
) -> None:
    table = head.padded("operand")
    e, scaled = matrix(x, e_pitch(len(table)))[:, : len(table)], matrix(x, x.shape[1])
    shift, total = exponentials(head, x, shared, e=e)
    grid, options = over_rows("plain", x, x.shape[1])
    targets_kernel[grid](
        x, table, targets, shift, total, log_p, (e, loss_weights, scaled), shared, len(x), head.spec.shape[0], **options
    )
    matmul(e, table, dx)
    if head.spec.trains:
        add_outer_products(head, e, scaled, heavy=False)  # too long to be held back
    scale_rows_kernel[grid](dx, loss_weights, total, len(x), **options)


def exponentials(
    head: Weight, x: Tensor, shared: float, e: Tensor | None = None, best: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's shift and ΣE. Fills E and the likeliest rows, if they are given."""
    (rows, width), tile = head.spec.shape, product_tile("head", Product(head, x))
    shifts, sums = (x.new_empty(triton.cdiv(rows, tile.n), len(x), dtype=torch.float32) for _ in range(2))
    leaders = None if best is None else (torch.empty_like(sums), torch.empty_like(sums, dtype=torch.int32))
    exponentials_kernel[product_grid(tile, x, rows)](
        *tiled_factors(Product(head, x), tile)[:2], tiled(e, tile.m, tile.n),
        shifts, sums, leaders, shared, len(x), rows, width, **tile.options(x),
    )  # fmt: skip
    shift, total = sums.new_empty(len(x)), sums.new_empty(len(x))
    combine_kernel[(triton.cdiv(len(x), 32),)](shifts, sums, leaders, shift, total, e, best, len(x), rows, tile.n, 32)
    return shift, total


@kernel()
def exponentials_kernel(x, head, e, shifts, sums, leaders, shared, T, V: tl.constexpr, D: tl.constexpr):
    x, head = open_blocks(x), open_blocks(head)
    M: tl.constexpr = x.block_shape[0]
    N: tl.constexpr = head.block_shape[1]
    TILES: tl.constexpr = BAND * ((V + N - 1) // N)
    program = begin()
    band, tile = program // TILES * BAND, program % TILES
    height = tl.minimum(tl.cdiv(T, M) - band, BAND)
    row, column = (band + tile % height) * M, tile // height * N
    z = tile_product(x, head, None, None, None, row, column, N, D, 0)
    token, ids = row + tl.arange(0, M), column + tl.arange(0, N)[None, :]
    at = (column // N).to(tl.int64) * T + token
    if leaders is not None:
        top, index = tl.max(tl.where(ids < V, z, -float("inf")), 1, return_indices=True)
        tl.store(leaders[0] + at, top, token < T)
        tl.store(leaders[1] + at, column + index, token < T)
    if column + N >= V:
        z += tl.where(ids < V - 1, 0.0, tl.where(ids < V, shared, -float("inf")))
    shift = tl.floor(tl.max(z, 1) * (LOG2_E / STEP) + 0.5) * STEP
    powers = tl.exp2(z * LOG2_E - shift[:, None])
    if e is not None:
        open_blocks(e).store([row, column], powers.to(x.dtype))
    tl.store(shifts + at, shift, token < T)
    tl.store(sums + at, tl.sum(powers, 1), token < T)


@kernel()
def combine_kernel(
    shifts, sums, leaders, token_shift, token_total, e, best, T, V: tl.constexpr, N: tl.constexpr, ROWS: tl.constexpr
):
    """Brings each token's tiles, which are N wide, to the highest of their shifts."""
    TILES: tl.constexpr = (V + N - 1) // N
    token = block_rows(tl.program_id(0), ROWS)
    live = token < T
    shift, lowest = tl.full((ROWS, 1), -FAR, tl.float32), tl.full((ROWS, 1), FAR, tl.float32)
    total, top, leader = tl.zeros((ROWS, 1), tl.float32), shift, tl.zeros((ROWS, 1), tl.int32)
    for first in range(0, TILES, 32):
        tile = first + tl.arange(0, 32)[None, :]
        at, inside = tile.to(tl.int64) * T + token, live & (tile < TILES)
        own, parts = tl.load(shifts + at, inside, -FAR), tl.load(sums + at, inside, 0.0)
        highest = tl.maximum(shift, tl.max(own, 1, keep_dims=True))
        total = total * tl.exp2(shift - highest) + row_sum(parts * tl.exp2(own - highest))
        shift, lowest = highest, tl.minimum(lowest, tl.min(tl.where(inside, own, FAR), 1, keep_dims=True))
        if best is not None:
            tops = tl.load(leaders[0] + at, inside, -FAR)
            new_top = tl.max(tops, 1, keep_dims=True)
            ids = tl.where(tops == new_top, tl.load(leaders[1] + at, inside, 0), V - 1)
            top, leader = tl.maximum(top, new_top), tl.where(new_top > top, tl.min(ids, 1, keep_dims=True), leader)
    tl.store(token_shift + token, shift, live)
    tl.store(token_total + token, total, live)
    if best is not None:
        tl.store(best + token, leader, live)
    if e is not None:
        for each in range(tl.where(tl.max(shift - lowest) > 0, TILES, 0)):
            column = each * N + tl.arange(0, N)[None, :]
            entries, exist = e + token.to(tl.int64) * e_pitch(V) + column, live & (column < V)
            factor = tl.exp2(tl.load(shifts + tl.cast(each, tl.int64) * T + token, live, -FAR) - shift)
            tl.store(entries, tl.load(entries, exist).to(tl.float32) * factor, exist)


@kernel()
def targets_kernel(
    x, head, targets, shifts, totals, log_p, backward, shared, T, V: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr
):
    token = block_rows(begin(), ROWS)
    live = token < T
    target, inputs = tl.load(targets + token, live, 0), load(x, token, T, D)
    shift, total = tl.load(shifts + token, live, 0.0), tl.load(totals + token, live, 1.0)
    logit = row_sum(inputs * load(head, target, V, D)) + tl.where(target == V - 1, shared, 0.0)
    exponent = logit * LOG2_E - shift
    tl.store(log_p + token, (exponent - tl.log2(total)) / LOG2_E, live)
    if backward is not None:
        e, loss_weights, scaled = backward
        store(scaled, token, T, inputs * (tl.load(loss_weights + token, live, 0.0) / total), D)
        tl.store(e + token.to(tl.int64) * e_pitch(V) + target, tl.exp2(exponent) - total, live)


@kernel()
def scale_rows_kernel(dx, loss_weights, totals, T, D: tl.constexpr, ROWS: tl.constexpr):
    token = block_rows(begin(), ROWS)
    scale = tl.load(loss_weights + token, token < T, 0.0) / tl.load(totals + token, token < T, 1.0)
    store(dx, token, T, load(dx, token, T, D) * scale, D)

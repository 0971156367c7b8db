"""The embedding's gather, and its gradient as sums over runs of sorted ids."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.ops.cuda.compiling import kernel
from plait.ops.cuda.launch import begin, over_rows
from plait.ops.cuda.products import dot
from plait.ops.cuda.rounding import exact
from plait.ops.cuda.rows import block_rows, load, matrix, pitch, store
from plait.ops.cuda.weights import Weight
from plait.ops.types import Layout

RUN = 64  # sorted positions, and channels, in a program


def embed(table: Weight, tokens: Tensor, layout: Layout) -> Tensor:
    return pick(table.operand, tokens)


def pick(x: Tensor, tokens: Tensor) -> Tensor:
    x = exact(x)
    y = matrix(tokens.view(-1), x.shape[1], x.dtype)
    grid, options = over_rows("plain", y, x.shape[1])
    pick_kernel[grid](x, tokens, y, len(x), len(y), **options)
    return y


@kernel("V", "T")
def pick_kernel(table, tokens, y, V, T, D: tl.constexpr, ROWS: tl.constexpr):
    token = block_rows(begin(), ROWS)
    store(y, token, T, load(table, tl.load(tokens + token, token < T, 0), V, D), D)


def embed_backward(table: Weight, dy: Tensor, tokens: Tensor) -> None:
    """A block adds the ids that begin in it. Its part of an id that began earlier is carried to a second kernel."""
    (count, width), gradient = dy.shape, table.view("gradient")
    grid = (triton.cdiv(count, RUN), triton.cdiv(width, RUN))
    with table.store.device.input_stream():
        ids, positions = torch.sort(tokens.view(-1), stable=True)
    with table.summing(dy, tokens, ids, positions):
        if table.is_first_term():
            gradient.zero_()
        carried = gradient.new_empty(grid[0], pitch(width))
        add_runs_kernel[grid](gradient, carried, dy, ids, positions, count, width, RUN)
        add_carried_kernel[grid](gradient, carried, ids, count, width, RUN)


@kernel()
def add_runs_kernel(gradient, carried, dy, ids, positions, T, D: tl.constexpr, RUN: tl.constexpr):
    block, channel = tl.program_id(0), tl.program_id(1) * RUN + tl.arange(0, RUN)[None, :]
    at = block * RUN + tl.arange(0, RUN)
    own, previous = tl.load(ids + at, at < T, -1), tl.load(ids + at - 1, (at > 0) & (at < T), -1)
    position = tl.load(positions + at, at < T, 0)[:, None]
    rows = tl.load(dy + position * pitch(D) + channel, (at < T)[:, None] & (channel < D), 0.0)
    sums = dot(tl.where(own[:, None] == own[None, :], 1.0, 0.0).to(rows.dtype), rows)
    begins = (own != previous)[:, None] & (channel < D)
    target = gradient + own.to(tl.int64)[:, None] * pitch(D) + channel
    tl.store(target, tl.load(target, begins) + sums, begins)
    tl.store(carried + (at // RUN * pitch(D))[:, None] + channel, sums, (at % RUN == 0)[:, None] & (channel < D))


@kernel()
def add_carried_kernel(gradient, carried, ids, T, D: tl.constexpr, RUN: tl.constexpr):
    """Only the block in which its last id begins has work: it collects that id from the blocks that follow."""
    block, channel = tl.program_id(0), tl.program_id(1) * RUN + tl.arange(0, RUN)
    last = tl.load(ids + tl.minimum(block * RUN + RUN, T) - 1)
    if tl.load(ids + block * RUN - 1, block > 0, -1) != last:
        total, following = tl.zeros((RUN,), tl.float32), block + 1
        while tl.load(ids + following * RUN, following * RUN < T, -1) == last:
            later = following + tl.arange(0, RUN)[:, None]
            continues = tl.load(ids + later * RUN, later * RUN < T, -1) == last
            total += tl.sum(
                tl.load(carried + later * pitch(D) + channel[None, :], continues & (channel < D)[None, :], 0.0), 0
            )
            following += RUN
        target = gradient + last.to(tl.int64) * pitch(D) + channel
        tl.store(target, tl.load(target, channel < D) + total, channel < D)

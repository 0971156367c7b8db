"""RoPE, alone or on a tile of the projection to queries, keys and values while that is in registers.

An angle is a 32-bit fraction of a turn. Position times frequency then wraps around exactly, and what is left suits
the hardware's sine and cosine, so no table of them is read.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.ops.cuda.compiling import kernel
from plait.ops.cuda.launch import begin, early, product_grid, product_tile
from plait.ops.cuda.products import corner, depths, new_output, open_blocks, tile_product, tiled, tiled_factors
from plait.ops.cuda.rounding import prepared
from plait.ops.cuda.rows import INTERPRETED, matrix
from plait.ops.types import Heads, Layout, Product

TURN = tl.constexpr(2 * np.pi)


class Positions(NamedTuple):
    """The kernels work out the angles for themselves. A window is folded into the layout's document mask."""

    layout: Layout
    heads: Heads


def positions(layout: Layout, heads: Heads, place: torch.device) -> Positions:
    if heads.window and heads.window < (layout.capacity or layout.length):
        first = torch.arange(1 - heads.window, layout.length + 1 - heads.window, dtype=torch.int32, device=place)
        first = first.expand(layout.batch, -1) if layout.past is None else first + layout.past[:, None]
        layout = layout._replace(starts=first.clamp(0 if layout.starts is None else layout.starts).contiguous())
    return Positions(layout, heads)


@cache
def frequencies(heads: Heads, place: torch.device) -> Tensor:
    """For each pair of channels of the queries and keys, then zeros for the values and for a last tile's overhang."""
    turns = np.array(heads.frequencies) / (2 * np.pi)
    rotated = np.tile(np.round(turns % 1 * 2**32).astype(np.uint32), heads.query + heads.kv)
    return torch.from_numpy(np.pad(rotated, (0, heads.kv * heads.size + 256)).view(np.int32)).to(place)


@triton.jit
def turn(x, position, frequency):
    """x: [M, N], position: [M], frequency: [N / 2]."""
    phase = position[:, None] * frequency[None, :]
    turns = ((phase >> 9) + 0x3FC00000).to(tl.float32, bitcast=True)  # 1.5 + the phase, as a float in [1, 2)
    angle = (turns - 1.5) * TURN
    if INTERPRETED:
        cos, sin = tl.cos(angle), tl.sin(angle)
    else:
        cos = tl.inline_asm_elementwise("cos.approx.ftz.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
        sin = tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [angle], tl.float32, True, 1)
    even, odd = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return tl.interleave(even * cos - odd * sin, even * sin + odd * cos)


@triton.jit
def store_turned(qkv, y, row, column, frequency, past, T, S, ROTATED: tl.constexpr):
    if column < ROTATED:
        token = row + tl.arange(0, y.shape[0])
        position = token % S
        if past is not None:
            position += tl.load(past + token // S, token < T, 0)
        y = turn(y, position, frequency)
    qkv.store([row, column], y.to(qkv.dtype))


def rotation(x: Tensor, positions: Positions) -> tuple[Tensor, Tensor | None, int, int, int, int]:
    """The frequencies, past, T, S, the channels, and those of them that turn."""
    layout, (query, kv, size, *_) = positions
    channels = (query + 2 * kv) * size, (query + kv) * size
    return frequencies(positions.heads, x.device), layout.past, len(x), layout.length, *channels


def rotate(qkv: Tensor, positions: Positions) -> Tensor:
    y, block = matrix(qkv, qkv.shape[1]), (32, 128)
    grid = (triton.cdiv(len(y), block[0]) * triton.cdiv(y.shape[1], block[1]),)
    rotate_kernel[grid](tiled(qkv, *block), tiled(y, *block), *rotation(y, positions), **early(y))
    return y


@kernel("T", "S")
def rotate_kernel(x, qkv, frequencies, past, T, S, OUTPUTS: tl.constexpr, ROTATED: tl.constexpr):
    x, qkv = open_blocks(x), open_blocks(qkv)
    N: tl.constexpr = qkv.block_shape[1]
    row, column = corner(begin(), OUTPUTS, qkv.block_shape[0], N)
    frequency = tl.load(frequencies + column // 2 + tl.arange(0, N // 2))
    store_turned(qkv, x.load([row, column]).to(tl.float32), row, column, frequency, past, T, S, ROTATED)


def multiply_rotate(product: Product, positions: Positions) -> Tensor:
    product = prepared(product)
    x, tile, qkv = product.x, product_tile("rope", product), new_output(product, product.weight.spec.shape[0])
    multiply_rotate_kernel[product_grid(tile, x, qkv.shape[1])](
        *tiled_factors(product, tile), product.bias and product.bias.value, tiled(qkv, tile.m, tile.n),
        *rotation(x, positions), *depths(product), tile.resident > 0, **tile.options(x),
    )  # fmt: skip
    return qkv


@kernel("T", "S")
def multiply_rotate_kernel(
    x, weight, low, adapter, unit, bias, qkv, frequencies, past, T, S,
    OUTPUTS: tl.constexpr, ROTATED: tl.constexpr, INPUTS: tl.constexpr, RANK: tl.constexpr, FLAT: tl.constexpr,
):  # fmt: skip
    x, weight, qkv = open_blocks(x), open_blocks(weight), open_blocks(qkv)
    M: tl.constexpr = qkv.block_shape[0]
    N: tl.constexpr = qkv.block_shape[1]
    for tile in tl.range(begin(), tl.cdiv(T, M) * tl.cdiv(OUTPUTS, N), tl.num_programs(0), flatten=FLAT):
        row, column = corner(tile, OUTPUTS, M, N)
        frequency = tl.load(frequencies + column // 2 + tl.arange(0, N // 2))
        y = tile_product(x, weight, low, adapter, unit, row, column, N, INPUTS, RANK)
        if bias is not None:
            channel = column + tl.arange(0, N)[None, :]
            y += tl.load(bias + channel, channel < OUTPUTS, 0.0)
        store_turned(qkv, y, row, column, frequency, past, T, S, ROTATED)

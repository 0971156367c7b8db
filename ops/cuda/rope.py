"""The projection to queries, keys and values, rotated while its tile is in registers.

An angle is a 32-bit fraction of a turn. Position times frequency then wraps around exactly, and what is left suits
the hardware's sine and cosine, so no table of them is read.
"""

from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.ops.cuda.launch import begin, product_grid, product_tile
from plait.ops.cuda.products import corner, open_blocks, tile_product, tiled
from plait.ops.cuda.rows import INTERPRETED, matrix
from plait.ops.cuda.weights import Weight
from plait.ops.interface import Heads, Layout

TURN = tl.constexpr(2 * np.pi)


@cache
def frequencies(heads: Heads, place: torch.device) -> Tensor:
    """For each pair of channels of the queries and keys, then zeros for the values and for a last tile's overhang."""
    turns = heads.rope_theta ** (-np.arange(0, heads.size, 2) / heads.size) / (2 * np.pi)
    rotated = np.tile(np.round(turns % 1 * 2**32).astype(np.uint32), heads.query + heads.kv)
    return torch.from_numpy(np.pad(rotated, (0, heads.kv * heads.size + 256)).view(np.int32)).to(place)


@triton.jit
def rotate(x, position, frequency):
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


def linear_rope(weight: Weight, x: Tensor, places: Layout) -> Tensor:
    (outputs, inputs), tile = weight.spec.shape, product_tile("rope", x)
    qkv = matrix(x, outputs)
    linear_rope_kernel[product_grid(tile, x, outputs)](
        tiled(x, tile.m, tile.k), tiled(weight.operand, tile.n, tile.k), tiled(qkv, tile.m, tile.n),
        frequencies(places.heads, x.device), places.past, places.length, outputs, inputs,
        outputs - places.heads.kv * places.heads.size,
        **tile.options(x),
    )  # fmt: skip
    return qkv


@triton.jit(do_not_specialize=["S"])
def linear_rope_kernel(
    x, weight, qkv, frequencies, past, S, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROTATED: tl.constexpr
):
    x, weight, qkv = open_blocks(x), open_blocks(weight), open_blocks(qkv)
    M: tl.constexpr = qkv.block_shape[0]
    N: tl.constexpr = qkv.block_shape[1]
    row, column = corner(begin(), OUTPUTS, M, N)
    frequency = tl.load(frequencies + column // 2 + tl.arange(0, N // 2))
    y = tile_product(x, weight, row, column, INPUTS)
    if column < ROTATED:
        position = (row + tl.arange(0, M)) % S
        if past is not None:
            position += tl.load(past)
        y = rotate(y, position, frequency)
    qkv.store([row, column], y.to(qkv.dtype))

"""The feed-forward activations, applied to a product's tile while it is in registers.

SiLU and GELU are both f(g) = g·σ(z), with z = g or z = 2k(g + a·g³). So f'/f = 1/g + (1 - σ(z))·z', and the
gradient of the gate is dh·h·f'/f, where h = f(g)·up is the output. The up projection need not be kept.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from plait.ops import activations
from plait.ops.activations import Activation
from plait.ops.cuda.compiling import kernel
from plait.ops.cuda.launch import begin, product_grid, product_tile
from plait.ops.cuda.products import corner, depths, open_blocks, tile_product, tiled, tiled_factors
from plait.ops.cuda.rows import INTERPRETED, LOG2_E, matrix, pitch
from plait.ops.types import Product

FUSED = (activations.silu, activations.gelu)  # any other formula runs as PyTorch ops
GELU_LINEAR, GELU_CUBIC = tl.constexpr(activations.GELU_LINEAR), tl.constexpr(activations.GELU_CUBIC)
NEAR_ZERO = tl.constexpr(2.0**-60)  # stands in for a gate of 0, which the backward pass would divide by


class Gate(NamedTuple):
    """All that the fused kernel saves."""

    values: Tensor | None


@triton.jit
def reciprocal(x):
    if INTERPRETED:
        return 1 / x
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def sigmoid_and_slope(g, KIND: tl.constexpr):
    """σ(z) and z'."""
    if KIND == "silu":
        z, slope = g, 1.0
    else:
        z, slope = g * (g * g * GELU_CUBIC + GELU_LINEAR), 3 * g * g * GELU_CUBIC + GELU_LINEAR
    return reciprocal(1 + tl.exp2(-z * LOG2_E)), slope


@triton.jit
def left_and_right(x):
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


def activate(x: Tensor, activation: Activation) -> Tensor:
    y = activation.forward(x.float(), torch)
    return matrix(x, y.shape[1]).copy_(y)


def activate_backward(dy: Tensor, x: Tensor, activation: Activation) -> Tensor:
    return matrix(x, x.shape[1]).copy_(activation.backward(dy.float(), x.float(), torch))


def multiply_activate(product: Product, activation: Activation, keep: bool) -> tuple[Tensor, Gate]:
    x, parts, tile = product.x, 1 + activation.gated, product_tile("activation", product)
    width, across = product.weight.spec.shape[0] // parts, tile.n // 2
    hidden, gate = matrix(x, width), matrix(x, width) if keep else None
    multiply_activate_kernel[product_grid(tile, x, 2 * width)](
        *tiled_factors(product, tile._replace(n=parts * across), parts),
        tiled(hidden, tile.m, across), None if gate is None else tiled(gate, tile.m, across),
        len(x), width, *depths(product), activation.formula.__name__, **tile.options(x),
    )  # fmt: skip
    return hidden, Gate(gate)


@kernel("T")
def multiply_activate_kernel(
    x, up, low, adapter, hidden, gate, T, H: tl.constexpr, D: tl.constexpr, RANK: tl.constexpr, KIND: tl.constexpr
):
    """A tile of the product holds N gates beside their N up projections."""
    x, up, hidden = open_blocks(x), open_blocks(up), open_blocks(hidden)
    M: tl.constexpr = x.block_shape[0]
    PARTS: tl.constexpr = up.block_shape[0]
    N: tl.constexpr = up.block_shape[1]
    FLAT: tl.constexpr = RANK == 0 or not cuda_capability_geq(10)  # for a B200, Triton 3.9 cannot flatten two products
    for tile in tl.range(begin(), tl.cdiv(T, M) * tl.cdiv(H, N), tl.num_programs(0), flatten=FLAT):
        row, column = corner(tile, H, M, N)
        total = tile_product(x, up, low, adapter, row, column, PARTS * N, D, RANK)
        if PARTS == 1:
            g, u = total, 1.0
        else:
            g, u = left_and_right(total)
        g = tl.where(tl.abs(g) < NEAR_ZERO, NEAR_ZERO, g)
        if gate is not None:
            open_blocks(gate).store([row, column], g.to(x.dtype))
        hidden.store([row, column], (g * sigmoid_and_slope(g, KIND)[0] * u).to(hidden.dtype))


def multiply_activate_backward(dy: Product, y: Tensor, saved: Gate, activation: Activation) -> Tensor:
    width, tile = y.shape[1], product_tile("activation_backward", dy)
    dy.weight.store.device.flush()
    dproduct = matrix(y, width * (1 + activation.gated))
    dgate, dup = (tiled(half, tile.m, tile.n // 2) for half in (dproduct[:, :width], dproduct[:, -width:]))
    multiply_activate_backward_kernel[product_grid(tile, y, width)](
        *tiled_factors(dy, tile), y, saved.values, dgate, dup if activation.gated else None,
        len(y), width, *depths(dy), activation.formula.__name__, **tile.options(y),
    )  # fmt: skip
    return dproduct


@kernel("T")
def multiply_activate_backward_kernel(
    dy, down, low, adapter, hidden, gate, dgate, dup,
    T, H: tl.constexpr, D: tl.constexpr, RANK: tl.constexpr, KIND: tl.constexpr,
):  # fmt: skip
    """The tile is finished half at a time, so that two programs fit in a multiprocessor's registers."""
    dy, down, dgate = open_blocks(dy), open_blocks(down), open_blocks(dgate)
    M: tl.constexpr = dy.block_shape[0]
    N: tl.constexpr = down.block_shape[1]
    row, column = corner(begin(), H, M, N)
    total = tile_product(dy, down, low, adapter, row, column, N, D, RANK)
    halves, token = left_and_right(total), tl.minimum(row + tl.arange(0, M), T - 1).to(tl.int64)[:, None]
    for half in tl.static_range(2):
        first, dh = column + half * (N // 2), halves[half]
        channel = first + tl.arange(0, N // 2)[None, :]
        g = tl.load(gate + token * pitch(H) + channel, channel < H, 1.0).to(tl.float32)
        h = tl.load(hidden + token * pitch(H) + channel, channel < H, 0.0).to(tl.float32)
        s, slope = sigmoid_and_slope(g, KIND)
        dg, du = (h * (reciprocal(g) + (1 - s) * slope) * dh).to(dgate.dtype), (dh * g * s).to(dgate.dtype)
        dgate.store([row, first], dg)
        if dup is not None:
            open_blocks(dup).store([row, first], du)

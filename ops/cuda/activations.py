"""The feed-forward activations, applied to a product's tile while it is in registers.

SiLU and GELU are both f(g) = g·σ(z), with z = g or z = 2k(g + a·g³). So f'/f = 1/g + (1 - σ(z))·z', and the
gradient of the gate is dh·h·f'/f, where h = f(g)·up is the output. The up projection need not be kept.
In FP8, h is too coarse to divide by g, and both projections are kept, in the same bytes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.ops import activations
from plait.ops.activations import Activation
from plait.ops.cuda import rounding
from plait.ops.cuda.compiling import kernel
from plait.ops.cuda.launch import begin, product_grid, product_tile
from plait.ops.cuda.products import corner, depths, open_blocks, store_both_ways, tile_product, tiled, tiled_factors
from plait.ops.cuda.rows import INTERPRETED, LOG2_E, matrix
from plait.ops.types import Product

FUSED = (activations.silu, activations.gelu)  # any other formula runs as PyTorch ops
GELU_LINEAR, GELU_CUBIC = tl.constexpr(activations.GELU_LINEAR), tl.constexpr(activations.GELU_CUBIC)
NEAR_ZERO = tl.constexpr(2.0**-60)  # stands in for a gate of 0, which the backward pass would divide by


class Gate(NamedTuple):
    """All that the fused kernel saves."""

    gate: Tensor | None
    up: Tensor | None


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


def new_forms(product: Product, channels: int) -> tuple[Tensor, Tensor | None]:
    """An output in the type of the product's input and, if that is FP8, its transposed form."""
    x = product.x
    return rounding.empty(x, channels, x.dtype, transposed=True)[:2] if x.itemsize == 1 else (matrix(x, channels), None)


def multiply_activate(product: Product, activation: Activation, keep: bool) -> tuple[Tensor, Gate]:
    product = rounding.prepared(product)
    x, parts, tile = product.x, 1 + activation.gated, product_tile("activation", product)
    width, across, fp8 = product.weight.spec.shape[0] // parts, tile.n // 2, x.itemsize == 1
    (hidden, transposed), unit = new_forms(product, width), product.weight.hidden_units[parts - 1] if fp8 else None
    saved = Gate(*(matrix(x, width) if kept else None for kept in (keep, keep and fp8 and activation.gated)))
    multiply_activate_kernel[product_grid(tile, x, 2 * width)](
        *tiled_factors(product, tile._replace(n=parts * across), parts),
        *(tiled(each, tile.m, across) for each in (hidden, *saved)), tiled(transposed, across, tile.m), unit,
        len(x), width, *depths(product), activation.formula.__name__, tile.resident > 0, **tile.options(x),
    )  # fmt: skip
    return hidden if unit is None else rounding.Fp8(hidden, transposed, unit).activation(), saved


@kernel("T")
def multiply_activate_kernel(
    x, up, low, adapter, unit, hidden, gates, ups, transposed, hidden_unit,
    T, H: tl.constexpr, D: tl.constexpr, RANK: tl.constexpr, KIND: tl.constexpr, FLAT: tl.constexpr,
):  # fmt: skip
    """A tile of the product holds N gates beside their N up projections."""
    x, up, hidden = open_blocks(x), open_blocks(up), open_blocks(hidden)
    M: tl.constexpr = x.block_shape[0]
    PARTS: tl.constexpr = up.block_shape[0]
    N: tl.constexpr = up.block_shape[1]
    for tile in tl.range(begin(), tl.cdiv(T, M) * tl.cdiv(H, N), tl.num_programs(0), flatten=FLAT):
        row, column = corner(tile, H, M, N)
        total = tile_product(x, up, low, adapter, unit, row, column, PARTS * N, D, RANK)
        if PARTS == 1:
            g, u = total, 1.0
        else:
            g, u = left_and_right(total)
        if ups is not None:
            open_blocks(ups).store([row, column], tl.cast(u, x.dtype))
        if unit is None:
            g = tl.where(tl.abs(g) < NEAR_ZERO, NEAR_ZERO, g)
        else:
            u *= 1 / tl.load(hidden_unit)
        if gates is not None:
            open_blocks(gates).store([row, column], g.to(x.dtype))
        store_both_ways(hidden, transposed, row, column, g * sigmoid_and_slope(g, KIND)[0] * u)


def multiply_activate_backward(dy: Product, y: Tensor, saved: Gate, activation: Activation) -> Tensor:
    dy = rounding.prepared(dy)
    width, tile, fp8 = y.shape[1], product_tile("activation_backward", dy), dy.x.itemsize == 1
    dy.weight.store.device.flush()
    dproduct, transposed = new_forms(dy, width * (1 + activation.gated))
    blocks = [tiled(each, tile.m, tile.n // 2) for each in (saved.gate, saved.up if fp8 else y)]
    for half in (slice(width), slice(width, None))[: 1 + activation.gated]:
        blocks += [tiled(dproduct[:, half], tile.m, tile.n // 2)]
        blocks += [None if transposed is None else tiled(transposed[half], tile.n // 2, tile.m)]
    multiply_activate_backward_kernel[product_grid(tile, y, width)](
        *tiled_factors(dy, tile), *blocks, *[None] * (6 - len(blocks)),
        len(y), width, *depths(dy), activation.formula.__name__, **tile.options(y),
    )  # fmt: skip
    return rounding.Fp8(dproduct, transposed, dy.x.fp8.unit).activation() if fp8 else dproduct


@kernel("T")
def multiply_activate_backward_kernel(
    dy, down, low, adapter, unit, gate, other, dgate, dgate_transposed, dup, dup_transposed,
    T, H: tl.constexpr, D: tl.constexpr, RANK: tl.constexpr, KIND: tl.constexpr,
):  # fmt: skip
    """`other` is h or, in FP8, the up projection.

    The tile is finished half at a time, so that several programs fit in a multiprocessor's registers. With plain loads
    in place of the copy engine's, Triton 3.6 compiles the FP8 form for Hopper into code that loses one of its stores.
    """
    dy, down, dgate = open_blocks(dy), open_blocks(down), open_blocks(dgate)
    M: tl.constexpr = dy.block_shape[0]
    N: tl.constexpr = 2 * dgate.block_shape[1]
    row, column = corner(begin(), H, M, N)
    total = tile_product(dy, down, low, adapter, unit, row, column, N, D, RANK)
    halves = left_and_right(total)
    for half in tl.static_range(2):
        first, dh = column + half * (N // 2), halves[half]
        g = open_blocks(gate).load([row, first]).to(tl.float32)
        v = 1.0 if other is None else open_blocks(other).load([row, first]).to(tl.float32)
        s, slope = sigmoid_and_slope(g, KIND)
        dg = v * (reciprocal(g) + (1 - s) * slope) * dh if unit is None else v * (1 + g * (1 - s) * slope) * (dh * s)
        dg, du = dg.to(dgate.dtype), (dh * s * g).to(dgate.dtype)
        store_both_ways(dgate, dgate_transposed, row, first, dg)
        if dup is not None:
            store_both_ways(open_blocks(dup), dup_transposed, row, first, du)

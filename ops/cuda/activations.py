"""The feed-forward activations, applied to a product's tile while it is in registers.

SiLU and GELU are both f(g) = g·σ(z), with z = g or z = 2k(g + a·g³). So f'/f = 1/g + (1 - σ(z))·z', and the
gradient of the gate is dh·h·f'/f, where h = f(g)·up is the output. The up projection need not be kept.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from plait.ops.cuda.launch import begin, product_grid, product_tile
from plait.ops.cuda.products import add_outer_products, corner, dot, open_blocks, tiled
from plait.ops.cuda.rows import INTERPRETED, LOG2_E, matrix, pitch
from plait.ops.cuda.weights import Weight
from plait.ops.interface import Activation

GELU_SCALE, GELU_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi)), tl.constexpr(0.044715)
NEAR_ZERO = tl.constexpr(2.0**-60)  # stands in for a gate of 0, which the backward pass would divide by


@triton.jit
def reciprocal(x):
    if INTERPRETED:
        return 1 / x
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def sigmoid_and_slope(g, KIND: tl.constexpr):
    """σ(z) and z'."""
    if KIND == "swiglu":
        z, slope = g, 1.0
    else:
        z, slope = g * (1 + g * g * GELU_CUBIC) * GELU_SCALE, (1 + 3 * g * g * GELU_CUBIC) * GELU_SCALE
    return reciprocal(1 + tl.exp2(-z * LOG2_E)), slope


@triton.jit
def left_and_right(x):
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


def linear_activation(up: Weight, x: Tensor, kind: Activation, keep: bool) -> tuple[Tensor, Tensor | None]:
    parts, tile = 1 if kind == "gelu" else 2, product_tile("activation", x)
    width, across = up.spec.shape[0] // parts, tile.n // 2
    hidden, gate = matrix(x, width), matrix(x, width) if keep else None
    linear_activation_kernel[product_grid(tile, x, 2 * width)](
        tiled(x, tile.m, tile.k), tiled(up.operand.unflatten(0, (parts, -1)), parts, across, tile.k),
        tiled(hidden, tile.m, across), None if gate is None else tiled(gate, tile.m, across),
        len(x), width, x.shape[1], kind, **tile.options(x),
    )  # fmt: skip
    return hidden, gate


@triton.jit(do_not_specialize=["T"])
def linear_activation_kernel(x, up, hidden, gate, T, H: tl.constexpr, D: tl.constexpr, KIND: tl.constexpr):
    """A tile of the product holds N gates beside their N up projections."""
    x, up, hidden = open_blocks(x), open_blocks(up), open_blocks(hidden)
    M: tl.constexpr = x.block_shape[0]
    K: tl.constexpr = x.block_shape[1]
    PARTS: tl.constexpr = up.block_shape[0]
    N: tl.constexpr = up.block_shape[1]
    for tile in tl.range(begin(), tl.cdiv(T, M) * tl.cdiv(H, N), tl.num_programs(0), flatten=True):
        row, column = corner(tile, H, M, N)
        total = tl.zeros((M, PARTS * N), tl.float32)
        for k in range(0, D, K):
            total = dot(x.load([row, k]), up.load([0, column, k]).reshape(PARTS * N, K).T, total)
        if KIND == "gelu":
            g, u = total, 1.0
        else:
            g, u = left_and_right(total)
        g = tl.where(tl.abs(g) < NEAR_ZERO, NEAR_ZERO, g)
        if gate is not None:
            open_blocks(gate).store([row, column], g.to(x.dtype))
        hidden.store([row, column], (g * sigmoid_and_slope(g, KIND)[0] * u).to(hidden.dtype))


def activation_backward(down: Weight, dy: Tensor, hidden: Tensor, saved: Tensor, kind: Activation) -> Tensor:
    (outputs, width), tile = down.spec.shape, product_tile("activation_backward", dy)
    add_outer_products(down, dy, hidden)
    dproduct = matrix(dy, width if kind == "gelu" else 2 * width)
    dgate, dup = (tiled(half, tile.m, tile.n // 2) for half in (dproduct[:, :width], dproduct[:, -width:]))
    activation_backward_kernel[product_grid(tile, dy, width)](
        tiled(dy, tile.m, tile.k), tiled(down.operand, tile.k, tile.n), hidden, saved, dgate, dup,
        len(dy), width, outputs, kind, **tile.options(dy),
    )  # fmt: skip
    return dproduct


@triton.jit(do_not_specialize=["T"])
def activation_backward_kernel(
    dy, down, hidden, gate, dgate, dup, T, H: tl.constexpr, D: tl.constexpr, KIND: tl.constexpr
):
    """The tile is finished half at a time, so that two programs fit in a multiprocessor's registers."""
    dy, down, dgate, dup = open_blocks(dy), open_blocks(down), open_blocks(dgate), open_blocks(dup)
    M: tl.constexpr = dy.block_shape[0]
    N: tl.constexpr = down.block_shape[1]
    row, column = corner(begin(), H, M, N)
    total = tl.zeros((M, N), tl.float32)
    for k in range(0, D, dy.block_shape[1]):
        total = dot(dy.load([row, k]), down.load([k, column]), total)
    halves, token = left_and_right(total), tl.minimum(row + tl.arange(0, M), T - 1).to(tl.int64)[:, None]
    for half in tl.static_range(2):
        first, dh = column + half * (N // 2), halves[half]
        channel = first + tl.arange(0, N // 2)[None, :]
        g = tl.load(gate + token * pitch(H) + channel, channel < H, 1.0).to(tl.float32)
        h = tl.load(hidden + token * pitch(H) + channel, channel < H, 0.0).to(tl.float32)
        s, slope = sigmoid_and_slope(g, KIND)
        dg, du = (h * (reciprocal(g) + (1 - s) * slope) * dh).to(dgate.dtype), (dh * g * s).to(dup.dtype)
        dgate.store([row, first], dg)
        if KIND != "gelu":
            dup.store([row, first], du)

"""Matrix products: cuBLAS for the plain ones, and a tile loop for the kernels that finish a product themselves."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from plait.ops.cuda.launch import properties
from plait.ops.cuda.rows import matrix
from plait.ops.cuda.weights import Weight


def product(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """a·b into `out`, which may be fp32 when the operands are not."""
    if a.dtype == out.dtype:
        return torch.addmm(out, a, b, beta=int(add), out=out)
    if not out.is_cuda:  # only cuBLAS mixes precisions
        return product(a.float(), b.float(), out, add)
    return torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)


def linear(weight: Weight, x: Tensor) -> Tensor:
    return product(x, weight.operand.T, matrix(x, weight.spec.shape[0]))


def linear_backward(weight: Weight, dy: Tensor, x: Tensor) -> Tensor:
    dx = product(dy, weight.operand, matrix(x, x.shape[1]))
    add_outer_products(weight, dy, x)  # second, so that it runs beside the norm or the attention that follows
    return dx


def add_outer_products(weight: Weight, dy: Tensor, x: Tensor, heavy: bool = True) -> None:
    """The gradient gains dyᵀ·x, summed and stored in fp32."""
    with weight.summing(dy, x, heavy=heavy):
        product(dy.T, x, weight.padded("gradient")[: dy.shape[1]], add=not weight.is_first_term())


def tiled(x: Tensor, *block: int) -> Any:
    """x, for a kernel to `open_blocks` and move a block at a time. Beyond its edges it reads zeros, and writes nothing.

    Without Hopper's copy engine Triton falls back on plain loads, which are wide only if it knows the strides.
    """
    if properties(x.device)[0]:
        return TensorDescriptor.from_tensor(x, list(block))
    return (
        x,
        (*x.shape[:-1], tl.constexpr(x.shape[-1])),
        (*x.stride()[:-1], tl.constexpr(1)),
        tuple(map(tl.constexpr, block)),
    )


@triton.jit
def open_blocks(x):
    if isinstance(x, tl.tensor_descriptor):
        return x
    else:
        return tl.make_tensor_descriptor(x[0], x[1], x[2], x[3])


@triton.jit
def dot(a, b, total=None):
    return tl.dot(a, b, total, input_precision="ieee")


@triton.jit
def corner(tile, COLUMNS: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    """Tiles are numbered row by row, so that programs that run together share their activations."""
    across: tl.constexpr = (COLUMNS + N - 1) // N
    return tile // across * M, tile % across * N


@triton.jit
def tile_product(x, weight, row, column, INPUTS: tl.constexpr):
    """One tile of x·weightᵀ."""
    M: tl.constexpr = x.block_shape[0]
    N: tl.constexpr = weight.block_shape[0]
    total = tl.zeros((M, N), tl.float32)
    for k in range(0, INPUTS, x.block_shape[1]):
        total = dot(x.load([row, k]), weight.load([column, k]).T, total)
    return total

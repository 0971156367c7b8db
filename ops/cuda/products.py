"""Matrix products: cuBLAS for the plain ones, and a tile loop for the kernels that finish a product themselves."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from plait.ops.cuda import rounding
from plait.ops.cuda.compiling import rehearsing
from plait.ops.cuda.launch import Tile, properties
from plait.ops.cuda.rows import matrix
from plait.ops.cuda.weights import Weight
from plait.ops.types import Product


def matmul(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """a·b into `out`, which may be fp32 when the operands are not."""
    if rehearsing.get():
        return out
    if a.dtype == out.dtype:
        return torch.addmm(out, a, b, beta=int(add), out=out)
    if not out.is_cuda:  # only cuBLAS mixes precisions
        return matmul(a.float(), b.float(), out, add)
    return torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)


def matmul_fp8(a: Tensor, b: Tensor, units: tuple[Tensor, Tensor], out: Tensor, long: bool = False) -> Tensor:
    """a·bᵀ into `out`. Hopper's tensor cores sum FP8 in 14 bits, so a `long` sum is moved into fp32 as it goes."""
    if not out.is_cuda:
        return out.copy_(a.float() @ b.float().T * units[0] * units[1])
    if rehearsing.get():
        return out
    return torch._scaled_mm(a, b.T, *units, out_dtype=out.dtype, use_fast_accum=not long, out=out)


def factors(product: Product) -> list[tuple[Tensor, Tensor]]:
    """Each term's [T, I] and [O, I]."""
    pairs = [(product.x, product.weight), (product.low, product.adapter)]
    return [(x, weight.operand.T if product.transposed else weight.operand) for x, weight in pairs if weight]


def multiply(product: Product) -> Tensor:
    product = rounding.prepared(product)
    y = new_output(product, product.weight.spec.shape[product.transposed])
    if product.bias:
        y.copy_(product.bias.value)
    for number, (x, w) in enumerate(factors(product)):
        if x.itemsize == 1:
            matmul_fp8(x, w, (product.x.fp8.unit, product.weight.unit), y)
        else:
            matmul(x, w.T, y, add=bool(number or product.bias))
    product.weight.store.device.flush()
    return y


def new_output(product: Product, channels: int) -> Tensor:
    """In the compute type."""
    return matrix(product.x, channels, product.weight.store.flat["operand"].dtype)


def add_gradient(weight: Weight, dy: Tensor, x: Tensor | None) -> None:
    jobs = weight.store.device.deferred
    if x is not None and rounding.runs_in_fp8(weight, len(x)):
        operands = rounding.in_fp8(dy, rounding.E5M2), rounding.in_fp8(x, rounding.E4M3)
        jobs.append(partial(add_outer_products_fp8, weight, *operands))
    elif weight.spec.trains:
        jobs.append(partial(add_outer_products, weight, rounding.exact(dy), x if x is None else rounding.exact(x)))


def add_outer_products_fp8(weight: Weight, dy: rounding.Fp8, x: rounding.Fp8) -> None:
    with weight.summing(*dy, *x, heavy=True):
        gradient, first = weight.view("gradient"), weight.is_first_term()
        operands = rounding.transposed(dy), rounding.transposed(x), (dy.unit, x.unit)
        term = matmul_fp8(*operands, gradient if first else torch.empty_like(gradient), long=True)
        if not first and not rehearsing.get():
            gradient += term


def add_outer_products(weight: Weight, dy: Tensor, x: Tensor | None, heavy: bool = True) -> None:
    """The gradient gains dyᵀ·x, summed and stored in fp32."""
    with weight.summing(dy, x, heavy=heavy):
        gradient, add = weight.padded("gradient"), not weight.is_first_term()
        if x is None:
            matmul(dy.new_ones(1, len(dy)), dy, gradient, add)
        elif weight.spec.blocks:
            for rows, columns in weight.spec.diagonal():
                matmul(dy[:, rows].T, x[:, columns], gradient[rows, columns], add)
        else:
            matmul(dy.T, x, gradient[: dy.shape[1]], add)


def tiled_factors(product: Product, tile: Tile, parts: int = 1) -> list[Any]:
    """The first five arguments of `tile_product`. A tile's columns come from `parts` parts of the weight's rows."""
    found: list[Any] = []
    for x, w in factors(product):
        if product.transposed and x.itemsize > 1:
            right = tiled(w.T, tile.k, tile.n)
        else:
            right = tiled(w.unflatten(0, (parts, -1)), parts, tile.n // parts, tile.k)
        found += [tiled(x, tile.m, tile.k), right]
    return found + [None] * (4 - len(found)) + [product.weight.unit if product.x.itemsize == 1 else None]


def depths(product: Product) -> tuple[int, int]:
    return product.x.shape[1], product.low.shape[1] if product.low is not None else 0


def tiled(x: Tensor | None, *block: int) -> Any:
    """x, for a kernel to `open_blocks` and move a block at a time. Beyond its edges it reads zeros, and writes nothing.

    Without the copy engine Triton falls back on plain loads, which are wide only if it knows the strides.
    """
    if x is None:
        return None
    if properties(x.device).copy_engine:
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
def add_product(total, x, weight, row, column, INPUTS: tl.constexpr):
    """total plus one tile of x times a weight that `tiled_factors` has cut."""
    K: tl.constexpr = x.block_shape[1]
    N: tl.constexpr = total.shape[1]
    for k in range(0, INPUTS, K):
        if len(weight.block_shape) == 2:
            total = dot(x.load([row, k]), weight.load([k, column]), total)
        else:
            total = dot(x.load([row, k]), weight.load([0, column, k]).reshape(N, K).T, total)
    return total


@triton.jit
def tile_product(x, weight, low, adapter, unit, row, column, N: tl.constexpr, INPUTS: tl.constexpr, RANK: tl.constexpr):
    """In FP8 the result has x's unit."""
    M: tl.constexpr = x.block_shape[0]
    total = add_product(tl.zeros((M, N), tl.float32), x, weight, row, column, INPUTS)
    if RANK:
        total = add_product(total, open_blocks(low), open_blocks(adapter), row, column, RANK)
    if unit is not None:
        total *= tl.load(unit)
    return total


@triton.jit
def store_both_ways(out, transposed, row, column, value):
    value = value.to(out.dtype)
    out.store([row, column], value)
    if transposed is not None:
        open_blocks(transposed).store([column, row], value.T)

"""The residual sum, alone or with its RMSNorm in one pass each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.ops.cuda import rounding
from plait.ops.cuda.compiling import kernel
from plait.ops.cuda.dropout import dropped, mask
from plait.ops.cuda.launch import begin, begin_from_last, over_rows
from plait.ops.cuda.rows import block_rows, load, load_vector, matrix, padded, pitch, row_sum, store
from plait.ops.cuda.weights import Weight
from plait.ops.types import Dropout, Gradient, Sum


def any_term(terms: Sum) -> Tensor:
    """A matrix of the sum's shape."""
    return terms.x if terms.y is None else terms.y


def new_residual(like: Tensor, channels: int) -> Tensor:
    return matrix(like, channels, rounding.scope.get().residual)


def new_normed(like: Tensor, gain: Weight) -> Tensor:
    """The input of a sublayer, which only its first projection reads."""
    if rounding.fits(len(like), len(gain.value)):
        return rounding.empty(like, len(gain.value), rounding.E4M3).activation()
    return matrix(like, len(gain.value), gain.operand.dtype)


def new_gradient(like: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor] | None]:
    """The gradient of a sublayer's output, and the argument with which `store_gradient` fills its FP8 form."""
    dy = matrix(like, like.shape[1])
    if not rounding.fits(*like.shape):
        return dy, None
    fp8 = rounding.empty(like, like.shape[1], rounding.E5M2)
    return fp8.activation(dy), (fp8.values, fp8.unit)


@triton.jit
def store_gradient(dy, fp8, token, T, value, D: tl.constexpr):
    store(dy, token, T, value, D)
    if fp8 is not None:
        store(fp8[0], token, T, value * (1 / tl.load(fp8[1])), D)


@triton.jit
def load_sum(x, y, mask, token, T, D: tl.constexpr):
    total = 0.0
    if y is not None:
        total = dropped(load(y, token, T, D), token, mask)
    if x is not None:
        total += load(x, token, T, D)
    return total


@triton.jit
def inverse_rms(x, eps, D: tl.constexpr):
    return tl.rsqrt(row_sum(x * x) * (1 / D) + eps)


def add(terms: Sum, copies: int = 1, scale: float = 1.0) -> Tensor:
    like = any_term(terms)
    result = new_residual(like, copies * like.shape[1])
    grid, options = over_rows("plain", like, like.shape[1])
    add_kernel[grid](terms.x, terms.y, mask(terms.dropout), result, float(scale), len(like), copies, **options)
    return result


@kernel("T")
def add_kernel(x, y, mask, streams, scale, T, N: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr):
    token = block_rows(begin(), ROWS)
    value = load_sum(x, y, mask, token, T, D) * scale
    for s in tl.static_range(N):
        store(streams, token, T, value, D, s, N)


def add_backward(d: Tensor, copies: int, scale: float, dropout: Dropout | None, dtype: torch.dtype) -> Gradient:
    dx, dy = new_residual(d, d.shape[1] // copies), matrix(d, d.shape[1] // copies, dtype)
    grid, options = over_rows("plain", d, dx.shape[1])
    add_backward_kernel[grid](d, dx, dy, mask(dropout), float(scale), len(d), copies, **options)
    return Gradient(dx, dy)


@kernel("T")
def add_backward_kernel(streams, x, y, mask, scale, T, N: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr):
    token, total = block_rows(begin(), ROWS), 0.0
    for s in tl.static_range(N):
        total += load(streams, token, T, D, s, N) * scale
    store(x, token, T, total, D)
    store(y, token, T, dropped(total, token, mask), D)


def add_norm(terms: Sum, gain: Weight, eps: float) -> tuple[Tensor, Tensor]:
    like, width = any_term(terms), gain.spec.shape[0]
    total, normed = new_residual(like, width), new_normed(like, gain)
    grid, options = over_rows("plain", like, width)
    add_norm_kernel[grid](terms.x, terms.y, mask(terms.dropout), gain.value, total, normed, eps, len(like), **options)
    return total, normed


@kernel("T")
def add_norm_kernel(x, y, mask, gain, total, normed, eps, T, D: tl.constexpr, ROWS: tl.constexpr):
    token = block_rows(begin_from_last(), ROWS)
    value = load_sum(x, y, mask, token, T, D)
    store(total, token, T, value, D)
    store(normed, token, T, load_vector(gain, token, D) * value * inverse_rms(value, eps, D), D)


def add_norm_backward(
    dnormed: Tensor, dx: Tensor | None, x: Tensor, gain: Weight, eps: float, dropout: Dropout | None
) -> Gradient:
    width, (dy, fp8) = x.shape[1], new_gradient(dnormed)
    dsum = dy if dropout is None and dy.dtype == x.dtype else matrix(x, width)
    sparse = 3 * width < 2 * padded(width) <= 1024  # the tiles hold too little to keep memory busy, unless loaded ahead
    grid, options = over_rows("sparse_norm_backward" if sparse else "norm_backward", x, width)
    parts = gain.value.new_empty(*grid, pitch(width))
    add_norm_backward_kernel[grid](
        dnormed, dx, x, gain.value, mask(dropout), None if dsum is dy else dsum, dy, fp8, parts,
        eps, len(x), 3 if sparse else 1, **options,
    )  # fmt: skip
    with gain.summing(parts):
        gain.add_parts(parts)
    return Gradient(dsum, dy)


@kernel()
def add_norm_backward_kernel(
    dnormed, dx, x, gain, mask, dsum, dy, fp8, dgain_parts,
    eps, T, STAGES: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    program, blocks = begin(), tl.cdiv(T, ROWS)
    gains, dgain = load_vector(gain, block_rows(0, ROWS), D), tl.zeros((ROWS, padded(D)), tl.float32)
    for block in tl.range(program, blocks, tl.num_programs(0), num_stages=STAGES):
        token = block_rows(blocks - 1 - block, ROWS)
        dn, value = load(dnormed, token, T, D), load(x, token, T, D)
        d = 0.0 if dx is None else load(dx, token, T, D)
        r = tl.where(token < T, inverse_rms(value, eps, D), 0.0)
        d += r * (gains * dn - value * (r * r * row_sum(gains * dn * value) * (1 / D)))
        dgain += dn * value * r
        if dsum is not None:
            store(dsum, token, T, d, D)
        store_gradient(dy, fp8, token, T, dropped(d, token, mask), D)
    store(dgain_parts, block_rows(program, 1), tl.num_programs(0), tl.sum(dgain, 0, keep_dims=True), D)

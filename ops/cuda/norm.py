"""RMSNorm alone, on groups of channels such as heads. A tile's rows are groups, token after token."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from plait.ops.cuda.compiling import kernel
from plait.ops.cuda.launch import begin, over_rows
from plait.ops.cuda.residual import inverse_rms
from plait.ops.cuda.rounding import Fp8, Rounded
from plait.ops.cuda.rows import block_rows, load_vector, matrix, padded, pitch, row_sum, store
from plait.ops.cuda.weights import Weight
from plait.ops.types import runs


@triton.jit
def groups(row, rows, FIRST: tl.constexpr, END: tl.constexpr, CHANNELS: tl.constexpr, D: tl.constexpr):
    """The offsets of some groups in a [T, CHANNELS], and which of them exist."""
    channel, each = tl.arange(0, padded(D))[None, :], (END - FIRST) // D
    return (row // each).to(tl.int64) * pitch(CHANNELS) + FIRST + row % each * D + channel, (row < rows) & (channel < D)


def norm(x: Tensor, gains: Sequence[Weight], eps: float) -> Tensor:
    y = matrix(x, x.shape[1], gains[0].operand.dtype)
    for gain, first, end in runs(gains):
        rows = len(x) * (end - first) // len(gain.value)
        grid, options = over_rows("plain", x, len(gain.value), rows)
        norm_kernel[grid](x, gain.value, y, eps, rows, first, end, x.shape[1], **options)
    y[:, end:] = x[:, end:]
    return y


@kernel("rows")
def norm_kernel(
    x, gain, y, eps, rows,
    FIRST: tl.constexpr, END: tl.constexpr, CHANNELS: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    at, inside = groups(block_rows(begin(), ROWS), rows, FIRST, END, CHANNELS, D)
    value = tl.load(x + at, inside, 0.0).to(tl.float32)
    tl.store(y + at, load_vector(gain, block_rows(0, ROWS), D) * value * inverse_rms(value, eps, D), inside)


def norm_backward(dy: Tensor, x: Tensor, gains: Sequence[Weight], eps: float) -> Tensor:
    """It is linear in dy. So a dy that exists only in FP8 gives a dx in FP8, with the same unit."""
    unit = dy.fp8.unit if isinstance(dy, Rounded) and dy.itemsize == 1 else None
    dx = matrix(x if unit is None else dy, x.shape[1])
    for gain, first, end in runs(gains):
        rows = len(x) * (end - first) // len(gain.value)
        grid, options = over_rows("norm_backward", x, len(gain.value), rows)
        parts = gain.value.new_empty(*grid, pitch(len(gain.value)))
        norm_backward_kernel[grid](dy, unit, x, gain.value, dx, parts, eps, rows, first, end, x.shape[1], **options)
        with gain.summing(parts):
            gain.add_parts(parts)
    dx[:, end:] = dy[:, end:]
    return dx if unit is None else Fp8(dx, None, unit).activation()


@kernel("rows")
def norm_backward_kernel(
    dy, unit, x, gain, dx, dgain_parts, eps, rows,
    FIRST: tl.constexpr, END: tl.constexpr, CHANNELS: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    program = begin()
    gains, dgain = load_vector(gain, block_rows(0, ROWS), D), tl.zeros((ROWS, padded(D)), tl.float32)
    for block in tl.range(program, tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=3):
        row = block_rows(block, ROWS)
        at, inside = groups(row, rows, FIRST, END, CHANNELS, D)
        d, value = tl.load(dy + at, inside, 0.0).to(tl.float32), tl.load(x + at, inside, 0.0).to(tl.float32)
        r = tl.where(row < rows, inverse_rms(value, eps, D), 0.0)
        dgain += d * value * r
        tl.store(dx + at, r * (gains * d - value * (r * r * row_sum(gains * d * value) * (1 / D))), inside)
    if unit is not None:
        dgain *= tl.load(unit)
    store(dgain_parts, block_rows(program, 1), tl.num_programs(0), tl.sum(dgain, 0, keep_dims=True), D)

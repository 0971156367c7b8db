"""Rounding a product's operands to int8: a scale for each row of the left one, and for each token of the right.

Pretrained models have a few channels far larger than the rest, which would leave the others no bits. So both operands
can first be rotated, each GROUP channels by a Hadamard matrix. That spreads an outlier, and keeps the product.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from plait.ops.cpu.kernels.layouts import STRIP, Layouts, copy_row, from_columns
from plait.ops.cpu.language import In, Out, Own, Pointer, Vec, helper
from plait.ops.cpu.matrices import transpose
from plait.ops.cpu.processor import INT8, INT8_LEVELS, INT8_OFFSET, PANEL, RIGHT_INT8
from plait.ops.cpu.tensors import Rounded, Scratch, Tensor, ceil_div, round_up, rounded_matrix, scratch_matrix
from plait.ops.cpu.vector import (
    ROUNDER,
    as_bits,
    at,
    butterflies,
    from_bits,
    lane_max,
    lane_numbers,
    lane_sum,
    lanes,
    load_run,
    prefetch,
    select,
    splat,
    store_run,
    to_float,
)
from plait.ops.cpu.weights import Weight

GROUP = 64
NARROWEST = 96  # model, below which rounding costs more than it saves
NEAREST, ROTATED, DITHERED = range(3)  # ways to round. Dithering rounds at random, so that tiny values keep their mean.
LARGEST = INT8_LEVELS - 0.01  # so that dithering cannot round past the last level
GOLDEN = 0x9E3779B9  # adding it again and again visits the 32-bit numbers evenly


@helper
def larger(bits: Vec, x: Vec) -> Vec:
    """Magnitudes compare as their bits do, and a NaN is the largest of all."""
    magnitude = as_bits(x) & 0x7FFFFFFF
    return select(magnitude > bits, magnitude, bits)


@helper
def factor_for(largest: Vec) -> Vec:
    return LARGEST / select(largest > 1e-30, largest, 1e-30)


@helper
def nearest(x: Vec) -> Vec:
    return x + ROUNDER - ROUNDER


@helper
def noise(state: Vec) -> Vec:
    """In [-½, ½)."""
    return to_float(state) * 2.0**-32


@helper
def unrounded(sums: Vec, scales: Pointer, row: int) -> Vec:
    """A row of an int8 product, but for the right operand's scales."""
    return to_float(as_bits(sums)) * at(scales, 0)[row] + at(scales, 1)[row]


# With a token, or a weight's column, in each lane


@helper
def butterfly(y: Pointer, x: Pointer, c: int, stride: int, scale: float) -> None:
    """The Hadamard transform of the eight channels from c on, `stride` apart."""
    a0, a1, a2, a3 = x[c], x[c + stride], x[c + 2 * stride], x[c + 3 * stride]
    a0, a1, a2, a3 = a0 + a1, a0 - a1, a2 + a3, a2 - a3
    a0, a1, a2, a3 = a0 + a2, a1 + a3, a0 - a2, a1 - a3
    b0, b1, b2, b3 = x[c + 4 * stride], x[c + 5 * stride], x[c + 6 * stride], x[c + 7 * stride]
    b0, b1, b2, b3 = b0 + b1, b0 - b1, b2 + b3, b2 - b3
    b0, b1, b2, b3 = b0 + b2, b1 + b3, b0 - b2, b1 - b3
    y[c], y[c + 4 * stride] = (a0 + b0) * scale, (a0 - b0) * scale
    y[c + stride], y[c + 5 * stride] = (a1 + b1) * scale, (a1 - b1) * scale
    y[c + 2 * stride], y[c + 6 * stride] = (a2 + b2) * scale, (a2 - b2) * scale
    y[c + 3 * stride], y[c + 7 * stride] = (a3 + b3) * scale, (a3 - b3) * scale


@helper
def rotate_panel(y: Pointer, x: Pointer, channels: int) -> None:
    """Channels after the last whole group stay as they are. The rotation is its own inverse."""
    for group in range(channels // GROUP):
        for c in range(8):
            butterfly(y, x, group * GROUP + 8 * c, 1, 1.0)
        for c in range(8):
            butterfly(y, y, group * GROUP + c, 8, 0.125)
    for c in range(channels // GROUP * GROUP, channels):
        y[c] = x[c]


@helper
def round_panel(q: Pointer, x: Pointer, channels: int, dithered: int, summed: int) -> tuple[Vec, Vec]:
    """Each lane's scale and, if `summed`, the sum of its rounded values."""
    first, second, total, zero = splat(x, 0), splat(x, 0), splat(x, 0.0), splat(x, 0.0)
    for c in range(0, channels, 2):
        first, second = larger(first, x[c]), larger(second, x[c + 1])
    largest = from_bits(select(first > second, first, second))
    factor, state = factor_for(largest), (as_bits(largest) + lane_numbers(x)) * GOLDEN
    for c in range(0, channels, 4):
        a, b = x[c] * factor, x[c + 1] * factor
        d, e = (x[c + 2] * factor, x[c + 3] * factor) if c + 2 < channels else (zero, zero)
        if dithered:
            a, b = a + noise(state), b + noise(state + GOLDEN)
            d, e = d + noise(state + 2 * GOLDEN), e + noise(state + 3 * GOLDEN)
            state += 4 * GOLDEN
        if summed:
            a, b, d, e = nearest(a), nearest(b), nearest(d), nearest(e)
            total += (a + b) + (d + e)
        q[c] = a, b, d, e
    return largest * (1 / LARGEST), total


def round_tokens(task: int, x: In, q: Out, scales: Out, work: Own, channels: int, way: int) -> None:
    if way == ROTATED:
        rotate_panel(work, at(x, task), channels)
        scale, _ = round_panel(at(q, task), work, channels, False, False)
    elif way == DITHERED:
        scale, _ = round_panel(at(q, task), at(x, task), channels, True, False)
    else:
        scale, _ = round_panel(at(q, task), at(x, task), channels, False, False)
    at(scales, task)[0] = scale


def round_columns(
    task: int, w: In, q: Out, scales: Out, work: Own, turned: Own, shape: tuple[int, int], way: int
) -> None:
    """PANEL columns of w become rows of q."""
    rows, first = shape[0], task * PANEL
    count = min(PANEL, shape[1] - first)
    for row in range(rows):
        prefetch(at(w, row + 12), first)
        work[row] = load_run(at(w, row), first, count)
    work[rows] = 0.0
    if way == ROTATED:
        rotate_panel(work, work, rows)
    scale, total = round_panel(turned, work, rows + rows % 2, False, True)
    transpose(at(q, first), turned, (rows + 3) // 4, count)
    store_run(at(scales, 0), first, scale, count)
    store_run(at(scales, 1), first, total * scale * -INT8_OFFSET, count)


# With the lanes along a row


@helper
def rotate_row(y: Pointer, x: Pointer, count: int) -> None:
    whole = count // GROUP * GROUP
    for i in range(0, whole, GROUP):
        a = butterflies(load_run(x, i, PANEL) * 0.125)
        if PANEL < GROUP:
            b = butterflies(load_run(x, i + PANEL, PANEL) * 0.125)
            c = butterflies(load_run(x, i + 2 * PANEL, PANEL) * 0.125)
            d = butterflies(load_run(x, i + 3 * PANEL, PANEL) * 0.125)
            a, b, c, d = a + b, a - b, c + d, c - d
            a, b, c, d = a + c, b + d, a - c, b - d
            store_run(y, i + PANEL, b, PANEL)
            store_run(y, i + 2 * PANEL, c, PANEL)
            store_run(y, i + 3 * PANEL, d, PANEL)
        store_run(y, i, a, PANEL)
    copy_row(y + whole, x + whole, count - whole)


@helper
def round_row(q: Pointer, scales: Pointer, row: int, x: Pointer, count: int, dithered: int) -> None:
    """x becomes that row of q, with zeros up to a whole word."""
    bits, total = splat(x, 0), splat(x, 0.0)
    for i in range(0, count, PANEL):
        bits = larger(bits, load_run(x, i, count - i))
    largest = from_bits(splat(x, lane_max(bits)))
    factor, state = factor_for(largest), (as_bits(largest) + lane_numbers(x)) * GOLDEN
    for i in range(0, count, PANEL):
        value = load_run(x, i, count - i) * factor
        if dithered:
            value, state = value + noise(state), state + PANEL * GOLDEN
        value = nearest(value)
        total += value
        store_run(at(q, row), i, value, (count + 3) // 4 * 4 - i)
    store_run(at(scales, 0), row, largest * (1 / LARGEST), 1)
    at(scales, 1)[row] = at(scales, 0)[row] * lane_sum(total) * -INT8_OFFSET


def round_rows(task: int, w: In, q: Out, scales: Out, work: Own, shape: tuple[int, int], way: int) -> None:
    rows, count = shape
    for row in range(task * STRIP, min((task + 1) * STRIP, rows)):
        for i in range(0, count, PANEL):
            prefetch(at(w, row + 2), i)
        if way == ROTATED:
            rotate_row(work, at(w, row), count)
        else:
            copy_row(work, at(w, row), count)
        round_row(q, scales, row, work, count, False)


def gather_rounded(task: int, table: In, scales: In, ids: In, y: Out, rows: Own, work: Own) -> None:
    """An embedding that is held rotated and rounded."""
    for t in range(lanes(y)):
        row = ids[task * lanes(y) + t]
        for i in range(0, len(y), PANEL):
            store_run(work, i, load_run(at(table, row), i, len(y) - i) * at(scales, 0)[row], PANEL)
        rotate_row(at(rows, t), work, len(y))
    from_columns(at(y, task), rows, len(y))


class Int8(Layouts):
    way: int | None = None  # how the products that are being launched round their operands, if they do

    @contextmanager
    def rounding(self, outliers: bool, tokens: int = 1) -> Iterator[None]:
        self.way = None if self.precision != "int8" else ROTATED if outliers else NEAREST
        try:
            yield
        finally:
            self.way = None

    def eight_bits_pay(self, width: int, tokens: int, outliers: bool) -> bool:
        return INT8 and width >= NARROWEST

    def way_for(self, weight: Weight) -> int | None:
        return ROTATED if weight.scales else self.way if weight.spec.roundable else None

    def rounded_rows(self, value: Tensor, way: int, into: Rounded | None = None) -> Rounded:
        shape = value.count, value.shape[1]
        into = into or rounded_matrix(*shape)
        self.launch(
            round_rows, ceil_div(value.count, STRIP), value, *into, scratch_matrix("f32", 1, shape[1]), shape, way
        )
        return into

    def rounded_columns(self, value: Tensor, way: int) -> Rounded:
        """The transpose of a weight's value, or of some of its rows."""
        rows, columns = shape = value.count, value.shape[1]
        into = rounded_matrix(columns, rows)
        scratch = Scratch("f32", PANEL, 1, rows + 1), Scratch("i8", PANEL, 1, round_up(rows, 4))
        self.launch(round_columns, ceil_div(columns, PANEL), value, *into, *scratch, shape, way)
        return into

    def rounded_tokens(self, x: Tensor, channels: int, way: int) -> Rounded:
        """Its first `channels`. A panel of one token is a row."""
        if x.lanes == 1:
            rows = replace(x, lanes=0, shape=(x.count, channels))
            values, scales = self.rounded_rows(rows, way, rounded_matrix(x.count, channels, RIGHT_INT8))
            return Rounded(replace(values, lanes=1, shape=x.shape), replace(scales, lanes=1, count=x.count, width=1))
        into = Rounded(x.like(RIGHT_INT8, round_up(channels, 4)), x.like("f32", 1))
        work = Scratch("f32", PANEL, 1, channels * (way == ROTATED))
        self.launch(round_tokens, x.count, x, *into, work, channels, way)
        return into

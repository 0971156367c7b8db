"""Weights' gradients: sums over the tokens, which lie along the lanes, so both operands are turned first."""

import math
from dataclasses import replace
from functools import cache
from itertools import product as combinations
from typing import NamedTuple

from plait.ops.cpu.kernels.int8 import Int8, round_row, unrounded
from plait.ops.cpu.kernels.layouts import flip, from_columns, to_rows
from plait.ops.cpu.language import ITEM_BYTES, In, Out, Own, Pointer, helper
from plait.ops.cpu.matrices import product, whole_vectors
from plait.ops.cpu.processor import AMX, BLOCK, PANEL, RIGHT_INT8
from plait.ops.cpu.tensors import Scratch, Tensor, ceil_div, matrix, new_tensor, round_up, scratch_matrix
from plait.ops.cpu.vector import at, lane_sum, load_run, per_word, prefetch, store_run
from plait.ops.cpu.weights import Weight

SPAN = 512 if AMX else 256  # tokens summed at a time
TURNED_BYTES = 512 << 10 if AMX else 320 << 10  # of x, which stays in the second cache while the rows go by
TURNED_CHANNELS = 16  # on their way to int8 at a time
ADDED_ROWS = 32 if AMX else 6  # of an int8 product at a time, so that dw arrives while the next ones are summed
SUMMED = 1 << 12  # numbers in one task of `sum_rows`


class Turned(NamedTuple):
    """A task's scratch memory: some rows of dy and its columns of x, for one span of tokens."""

    left: Pointer
    right: Pointer
    square: Pointer  # x's channels as rows, on their way to `right`
    left_scales: Pointer  # the rest is for int8
    right_scales: Pointer
    work: Pointer
    sums: Pointer


@helper
def round_channels(
    q: Pointer, scales: Pointer, x: Pointer, channels: int, tokens: int, work: Pointer, dithered: int
) -> None:
    """Each channel becomes a row of q, with a scale for this span."""
    for c in range(0, channels, TURNED_CHANNELS):
        count = min(TURNED_CHANNELS, channels - c)
        for t in range(0, tokens, PANEL):
            to_rows(work + t, at(x, t // PANEL) + c, count)
        for row in range(count):
            round_row(q, scales, c + row, at(work, row), tokens, dithered)


@helper
def turn_left(turned: Turned, dy: Pointer, channels: int, tokens: int, dithered: int) -> None:
    if per_word(turned.left) == 4:
        round_channels(turned.left, turned.left_scales, dy, channels, tokens, turned.work, dithered)
    else:
        for t in range(0, tokens, PANEL):
            to_rows(turned.left + t, at(dy, t // PANEL), channels)


@helper
def turn_right(turned: Turned, x: Pointer, channels: int, tokens: int) -> None:
    if per_word(turned.right) == 4:
        for c in range(0, channels, PANEL):
            count = min(PANEL, channels - c)
            round_channels(turned.square, turned.right_scales + c, x + c, count, tokens, turned.work, False)
            from_columns(at(turned.right, c // PANEL), turned.square, tokens)
    else:
        for t in range(0, tokens, PANEL):
            for c in range(0, channels, PANEL):
                flip(at(turned.right, c // PANEL) + t, at(x, t // PANEL) + c, min(PANEL, channels - c), turned.square)


@helper
def add_turned(dw: Pointer, turned: Turned, c: int, rows: int, columns: int, tokens: int, accumulate: int) -> None:
    right = at(turned.right, c // PANEL)
    if per_word(right) == 4:
        scales = load_run(turned.right_scales, c, columns)
        for first in range(0, rows, ADDED_ROWS):
            height = min(ADDED_ROWS, rows - first)
            for r in range(first, first + height):
                prefetch(at(dw, r), PANEL)
            product(turned.sums, at(turned.left, first), right, height, whole_vectors(columns), tokens, False)
            for r in range(first, first + height):
                term = unrounded(turned.sums[r - first], turned.left_scales, r) * scales
                store_run(at(dw, r), 0, load_run(at(dw, r), 0, columns) + term if accumulate else term, columns)
    else:
        product(dw, turned.left, right, rows, columns, tokens, accumulate)


def weight_gradient(
    task: int, dy: In, x: In, dw: Out, turned: Own, dithered: int,
    corner: tuple[int, int], sizes: tuple[int, int, int], piece: tuple[int, int, int], accumulate: int,
) -> None:  # fmt: skip
    """dw (+)= dy·xᵀ for one piece of the tokens, rows and columns. Each piece of the tokens has a dw of its own.

    `corner` is the first row and column of a block on the diagonal, and dw starts at that row.
    """
    dy, x = dy + corner[0], x + corner[1]
    tokens, rows, columns = sizes
    across, down = (columns + piece[2] - 1) // piece[2], (rows + piece[1] - 1) // piece[1]
    part, first, column = task // (across * down), task // across % down * piece[1], task % across * piece[2]
    begin, end, end_column = part * piece[0], min(first + piece[1], rows), min(column + piece[2], columns)
    for start in range(begin, min(begin + piece[0], tokens), SPAN):
        count = min(SPAN, begin + piece[0] - start, tokens - start)
        turn_right(turned, at(x, start // PANEL) + column, end_column - column, count)
        for row in range(first, end, 2 * BLOCK):
            height, out = min(2 * BLOCK, end - row), at(dw, part * rows + row) + (corner[1] + column)
            turn_left(turned, at(dy, start // PANEL) + row, height, count, dithered)
            for c in range(0, end_column - column, PANEL):
                breadth = min(PANEL, columns - column - c)
                add_turned(out + c, turned, c, height, breadth, count, accumulate or start > begin)


def sum_lanes(task: int, dy: In, sums: Out) -> None:
    for c in range(len(dy)):
        at(sums, task)[c] = lane_sum(at(dy, task)[c])


def sum_rows(task: int, partial: In, total: Out, rows: int, count: int, accumulate: int) -> None:
    for i in range(task * SUMMED, min((task + 1) * SUMMED, count), PANEL):
        value = load_run(total, i, count - i if accumulate else 0)
        for row in range(rows):
            prefetch(at(partial, row), i + 8 * PANEL)
            value += load_run(at(partial, row), i, count - i)
        store_run(total, i, value, count - i)


@cache
def divide(sizes: tuple[int, int, int], threads: int, item_bytes: int, whole_tokens: bool) -> tuple[int, int, int]:
    """The piece of (tokens, rows, columns) with which the busiest thread is done soonest."""
    tokens, rows, columns = sizes
    fewest = ceil_div(columns, TURNED_BYTES // (SPAN * item_bytes) // PANEL * PANEL)
    products_per_byte = (256 if AMX and item_bytes < 4 else 16) // item_bytes  # in the time that it takes to fetch one

    def cost(piece: tuple[int, int, int]) -> float:
        t, r, c = map(min, piece, sizes)
        rounds = ceil_div(ceil_div(tokens, t) * ceil_div(rows, r) * ceil_div(columns, c), threads)
        # A thread's own tokens are nearer than the others', but its share of the sum has to be added up.
        moved = t * (r + c) * item_bytes + (4 * r * c if t < tokens else t * (r + c) * item_bytes)
        return rounds * (t * r * c + moved * products_per_byte)

    counts = [count for count in range(1, threads + 1) if threads % count == 0]
    pieces = combinations(
        {round_up(ceil_div(tokens, count), PANEL) for count in ([1] if whole_tokens else counts)},
        {round_up(ceil_div(rows, count), 32 if AMX else 2) for count in counts},
        {round_up(ceil_div(columns, count), PANEL) for count in range(fewest, fewest + threads)},
    )
    return min(sorted(pieces), key=cost)


def turned(kind: str, columns: int) -> Turned:
    right = RIGHT_INT8 if kind == "i8" else kind
    return Turned(
        scratch_matrix(kind, 2 * BLOCK, SPAN),
        Scratch(right, PANEL, columns // PANEL, SPAN),
        square=scratch_matrix(right, PANEL, SPAN) if kind == "i8" else Scratch(kind, 0, PANEL, PANEL),
        left_scales=scratch_matrix("f32", 2, 2 * BLOCK),
        right_scales=scratch_matrix("f32", 2, columns),
        work=scratch_matrix("f32", TURNED_CHANNELS, SPAN),
        sums=Scratch("f32", PANEL, 1, ADDED_ROWS),
    )


class Gradients(Int8):
    def add_gradient(self, weight: Weight, dy: Tensor, x: Tensor | None, dithered: bool = False) -> None:
        if not weight.spec.trains:
            return
        if x is None:
            sums = matrix("f32", dy.count, dy.width)
            self.launch(sum_lanes, dy.count, dy, sums)
            return self.add_rows(weight, sums)
        kind = self.kind if self.way_for(weight) is None else "i8"
        for rows, columns in (diagonal := weight.spec.diagonal()):
            sizes = x.count * PANEL, rows.stop - rows.start, columns.stop - columns.start
            piece = divide(sizes, self.threads, ITEM_BYTES[kind], whole_tokens=len(diagonal) > 1)
            parts, down, across = map(ceil_div, sizes, piece)
            if parts > 1:
                dw, accumulate = new_tensor("f32", 0, parts * sizes[1], sizes[2], (parts, sizes[1] * sizes[2])), False
            elif rows.start == 0:
                dw, accumulate = weight.gradient()
            block = dw.part(rows.start, parts * sizes[1])
            args = dy, x, block, turned(kind, piece[2]), dithered, (rows.start, columns.start), sizes, piece, accumulate
            self.launch(weight_gradient, parts * down * across, *args, flops=2 * math.prod(sizes))
            if parts > 1:
                self.add_rows(weight, replace(dw, count=parts, width=dw.shape[1]))

    def add_rows(self, weight: Weight, partial: Tensor) -> None:
        """Add up the shares of a gradient, one in each row, in order."""
        if weight.spec.trains:
            (total, accumulate), (rows, count) = weight.gradient(), partial.shape
            self.launch(sum_rows, ceil_div(count, SUMMED), partial, total, rows, count, accumulate)

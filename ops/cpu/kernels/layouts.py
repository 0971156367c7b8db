"""Conversions between the forms that a product reads: a matrix on its left, and panels on its right."""

from plait.ops.cpu.language import In, Out, Own, Pointer, helper
from plait.ops.cpu.matrices import transpose
from plait.ops.cpu.processor import PANEL
from plait.ops.cpu.recorder import Recorder
from plait.ops.cpu.tensors import Scratch, Tensor, ceil_div, matrix, round_up
from plait.ops.cpu.vector import at, lanes, load_run, per_word, prefetch, store_run
from plait.ops.cpu.weights import Weight

STRIP = 64  # rows of a weight in one task
WIDEN_TOKENS, WIDEN_BYTES = 192, 40 << 20


@helper
def to_rows(rows: Pointer, panel: Pointer, channels: int) -> None:
    """Each channel of a panel becomes a stretch of a matrix's row."""
    for c in range(0, channels, 2):
        store_run(at(rows, c), 0, panel[c], lanes(panel))
        store_run(at(rows, c + 1), 0, panel[c + 1], lanes(panel))


@helper
def to_columns(columns: Pointer, panel: Pointer, channels: int) -> None:
    """Each token of a panel becomes a matrix's row."""
    transpose(columns, panel, channels // per_word(panel), lanes(panel))


@helper
def from_columns(panel: Pointer, columns: Pointer, channels: int) -> None:
    transpose(panel, columns, lanes(panel), channels // per_word(panel))


@helper
def flip(target: Pointer, panel: Pointer, channels: int, square: Pointer) -> None:
    """Up to PANEL channels of a panel become the lanes of another, whose channels are the tokens."""
    to_rows(square, panel, channels)
    from_columns(target, square, PANEL)


@helper
def copy_row(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, PANEL):
        store_run(target, i, load_run(source, i, count - i), count - i)


def convert_weight(task: int, weight: In, packed: Out, rows: int, columns: int) -> None:
    for row in range(task * STRIP, min((task + 1) * STRIP, rows)):
        copy_row(at(packed, row), at(weight, row), columns)


def transpose_weight(task: int, weight: In, packed: Out, strip: Own, rows: int, columns: int) -> None:
    """An odd number of rows gains one of zeros."""
    first = task * STRIP
    count = min(STRIP, rows - first)
    for row in range(0, count, 2):
        upper, lower = at(weight, first + row), at(weight, first + row + 1)
        for i in range(0, columns, PANEL):
            prefetch(at(upper, 2), i)
            prefetch(at(lower, 2), i)
            second = load_run(lower, i, columns - i if row + 1 < count else 0)
            at(strip, i // PANEL)[row] = load_run(upper, i, columns - i), second
    for i in range(0, columns, PANEL):
        words = (count + count % 2) // per_word(strip)
        transpose(at(packed, i) + first, at(strip, i // PANEL), words, min(PANEL, columns - i))


class Layouts(Recorder):
    """Weights in training are converted before each use. Keeping copies would move as many bytes, and cost memory."""

    def square(self) -> Scratch:
        return Scratch(self.kind, 0, PANEL, PANEL)

    def operand(self, weight: Weight, tokens: int) -> Tensor:
        """An fp32 product can read bf16 as it is. Widening it first is quicker, unless the tokens are few."""
        value = weight.value
        if value.kind == self.kind or (value.kind == "bf16" and (tokens < WIDEN_TOKENS or value.size > WIDEN_BYTES)):
            return value
        packed = matrix(self.kind, *value.shape)
        self.launch(convert_weight, ceil_div(value.count, STRIP), value, packed, *value.shape)
        return packed

    def transposed(self, value: Tensor) -> Tensor:
        """Of a weight's value, or of some of its rows."""
        rows, columns = value.count, value.shape[1]
        packed = matrix(self.kind, columns, round_up(rows, 2))
        strip = Scratch(self.kind, PANEL, ceil_div(columns, PANEL), STRIP)
        self.launch(transpose_weight, ceil_div(rows, STRIP), value, packed, strip, rows, columns)
        return packed

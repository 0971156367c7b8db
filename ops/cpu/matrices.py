"""The one matrix product and the one transposition that all kernels call."""

from plait.ops.cpu.language import Address, Pointer, helper, primitive
from plait.ops.cpu.processor import AMX, BYTE_PAIRS, LANES, PANEL, TILE_ROWS, TILE_VECTORS
from plait.ops.cpu.tiles import AMX_SIDE, DOT_ROWS, amx_tile, dot_tile, transpose_block, vector_tile, word_at
from plait.ops.cpu.vector import Builder, Value, at, call, per_word, words

DEPTH_WORDS = 512  # a panel of this depth stays in the second cache while the rows go by


@primitive
def product(b: Builder, c: Address, x: Address, y: Address, *sizes: Value) -> None:
    """product(c, x, y, rows, columns, depth, accumulate): c (+)= x·y.

    x is a matrix [rows, depth], and y a panel with `depth` channels, of which `columns` lanes count.
    c is an fp32 panel or matrix. The depth is whole words. x may be bf16 where y is fp32. int8 leaves int32 in c.
    """
    routine = by_dots if y.lanes == 1 else by_amx if AMX and y.kind != "f32" else by_vectors
    call(b, routine, c, x, y, *sizes)


@helper
def whole_vectors(columns: int) -> int:
    """Columns of a panel, rounded up as `product` needs them when c is a panel."""
    return min(PANEL, (columns + LANES - 1) // LANES * LANES)


@primitive
def cell(b: Builder, p: Address, row: Value, column: Value) -> Address:
    """A panel or matrix, from this row and word on."""
    return p._replace(base=word_at(b, p, row, column))


def by_vectors(c: Pointer, x: Pointer, y: Pointer, rows: int, columns: int, depth: int, accumulate: int) -> None:
    tallest = 4 if BYTE_PAIRS and LANES == 8 and per_word(y) == 4 else TILE_ROWS  # their partial sums take registers
    for k in range(0, depth, DEPTH_WORDS * per_word(y)):
        part = min(depth - k, DEPTH_WORDS * per_word(y))
        column = 0
        while column < columns:
            breadth = min(columns - column, TILE_VECTORS * LANES)
            breadth -= breadth % LANES if breadth > LANES else 0
            row = 0
            while row < rows:
                left = rows - row
                height = tallest if left >= tallest and left != 8 else 4 if left >= 4 else min(left, 2)
                across = cell(y + k, 0, column)
                vector_tile(cell(c, row, column), at(x, row) + k, across, height, breadth, part, accumulate or k > 0)
                row += height
            column += breadth


@primitive
def edge(b: Builder, *args: Value) -> None:
    call(b, by_vectors, *args)


def by_amx(c: Pointer, x: Pointer, y: Pointer, rows: int, columns: int, depth: int, accumulate: int) -> None:
    tiled_rows = rows // AMX_SIDE * AMX_SIDE if depth >= AMX_SIDE * per_word(y) else 0
    tiled_columns = columns // AMX_SIDE * AMX_SIDE
    k = 0
    while k < depth:
        part = depth - k if depth - k < 3 * DEPTH_WORDS // 2 * per_word(y) else DEPTH_WORDS * per_word(y)
        for row in range(0, tiled_rows, 2 * AMX_SIDE):
            for column in range(0, tiled_columns, 2 * AMX_SIDE):
                height, breadth = min(tiled_rows - row, 2 * AMX_SIDE), min(tiled_columns - column, 2 * AMX_SIDE)
                across = cell(y + k, 0, column)
                amx_tile(cell(c, row, column), at(x, row) + k, across, height, breadth, part, accumulate or k > 0)
        k += part
    if tiled_columns < columns:
        rest = cell(y, 0, tiled_columns)
        edge(cell(c, 0, tiled_columns), x, rest, tiled_rows, columns - tiled_columns, depth, accumulate)
    if tiled_rows < rows:
        edge(cell(c, tiled_rows, 0), at(x, tiled_rows), y, rows - tiled_rows, columns, depth, accumulate)


def by_dots(c: Pointer, x: Pointer, y: Pointer, rows: int, columns: int, depth: int, accumulate: int) -> None:
    """For panels of one token, as in decoding."""
    row = 0
    while row < rows:
        height = DOT_ROWS if rows - row >= DOT_ROWS else 1
        dot_tile(c + row, at(x, row), y, height, depth, accumulate)
        row += height


@primitive
def transpose(b: Builder, target: Address, source: Address, rows: Value, columns: Value) -> None:
    """Of a source of [rows, columns] 32-bit words; either side is a panel or a matrix."""
    call(b, by_blocks, words(b, target), words(b, source), rows, columns)


def by_blocks(target: Pointer, source: Pointer, rows: int, columns: int) -> None:
    if rows < LANES or columns < LANES:
        for row in range(rows):
            for column in range(columns):
                at(target, column)[row] = at(source, row)[column]
        return
    for down in range(0, rows, LANES):
        for across in range(0, columns, LANES):
            row, column = min(down, rows - LANES), min(across, columns - LANES)  # a ragged end overlaps
            transpose_block(at(target, column) + row, at(source, row) + column)

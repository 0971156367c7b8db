"""The innermost loops: matrix tiles held in registers, and a square block's transposition."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product

from llvmlite import ir

from plait.ops.cpu.language import ITEM_BYTES, Address, primitive
from plait.ops.cpu.processor import AMX, BF16, BFDOT, BYTE_PAIRS, LANES, LINE, TILE_ROWS, TILE_VECTORS, VNNI
from plait.ops.cpu.vector import (
    BYTES,
    F32,
    I8,
    I16,
    I32,
    I64,
    Builder,
    Value,
    across_lanes,
    alike,
    as_bits,
    broadcast,
    byte_at,
    from_bits,
    hint,
    invoke,
    read,
    read_some,
    shuffle,
    suffix,
    variable,
    words,
    write,
    write_some,
)

FLOATS = ir.VectorType(F32, LANES)
TILE_HEIGHTS = (TILE_ROWS, 4, 2, 1)
DOT_ROWS = 4
AMX_SIDE = 16  # an AMX tile is 16 rows of 16 words


class BFloat(ir.Type):
    """LLVM's bfloat, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOATS = ir.VectorType(BFloat(), 2 * LANES)


@contextmanager
def loop(b: Builder, start: Value, stop: Value, step: int = 1) -> Iterator[Value]:
    """A counted loop that runs at least once."""
    before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(body)
    b.position_at_end(body)
    index = b.phi(I64)
    index.add_incoming(start, before)
    yield index
    following = b.add(index, I64(step))
    index.add_incoming(following, b.block)
    b.cbranch(b.icmp_signed("<", following, stop), body, after)
    b.position_at_end(after)


def cases(b: Builder, value: Value, choices: tuple[int, ...] | range) -> Iterator[int]:
    """Emit the caller's loop body once for each choice; the one that equals `value` runs."""
    for choice in choices:
        with b.if_then(b.icmp_signed("==", value, I64(choice))):
            yield choice


def word_at(b: Builder, p: Address, row: Value | int, column: Value | int) -> Value:
    row = I64(row) if isinstance(row, int) else row
    return byte_at(b, byte_at(b, p.base, b.mul(row, words(b, p).width), 4), column, 4)


def multiply_add(b: Builder, kind: str, total: Value, x: Value, y: Value) -> Value:
    """total + x·y for each word. A word holds two bf16 or four int8, and all their products are added."""
    if ITEM_BYTES[kind] == 1:
        return from_bits(b, add_byte_products(b, *(as_bits(b, v) for v in (total, x, y))))
    if kind == "f32":
        return invoke(b, f"llvm.fmuladd.{suffix(FLOATS)}", FLOATS, x, y, total)
    if BF16 or BFDOT:
        name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16" if BFDOT else "llvm.x86.avx512bf16.dpbf16ps.512"
        return invoke(b, name, FLOATS, total, *(b.bitcast(v, BFLOATS) for v in (x, y)))
    for half in (0, 1):
        total = multiply_add(b, "f32", total, half_of(b, x, half), half_of(b, y, half))
    return total


def add_byte_products(b: Builder, total: Value, x: Value, y: Value) -> Value:
    """x is signed, and on x86 y is unsigned."""
    octets, shorts = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
    if VNNI:
        return invoke(b, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", total.type, total, y, x)
    x, y = b.bitcast(x, octets), b.bitcast(y, octets)
    if BYTE_PAIRS:
        names = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512") if LANES > 8 else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
        pairs = invoke(b, f"llvm.x86.{names[0]}", shorts, y, x)
        return b.add(total, invoke(b, f"llvm.x86.{names[1]}", total.type, pairs, shorts([1] * 2 * LANES)))
    return invoke(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, x, y)


def plus(b: Builder, kind: str, x: Value, y: Value) -> Value:
    """Sums of int8 products are int32, though they are kept where fp32 would be."""
    if ITEM_BYTES[kind] > 1:
        return b.fadd(x, y)
    whole = ir.VectorType(I32, x.type.count) if isinstance(x.type, ir.VectorType) else I32
    return b.bitcast(b.add(b.bitcast(x, whole), b.bitcast(y, whole)), x.type)


def half_of(b: Builder, pairs: Value, half: int) -> Value:
    """The first or the second bf16 of each word, as fp32."""
    bits = as_bits(b, pairs)
    return from_bits(b, b.and_(*alike(b, bits, I32(-0x10000))) if half else b.shl(*alike(b, bits, I32(16))))


def zeros(b: Builder, count: int) -> list[Value]:
    totals = [variable(b, FLOATS) for _ in range(count)]
    for total in totals:
        b.store(FLOATS(None), total)
    return totals


@primitive
def vector_tile(b: Builder, c: Address, x: Address, y: Address, rows: Value, columns: Value, *rest: Value) -> None:
    """c[rows, columns] (+)= x[rows, depth]·y[depth, columns], for one of TILE_HEIGHTS.

    The columns are up to TILE_VECTORS whole vectors, or part of one.
    """
    depth, accumulate = rest
    steps, mixed = b.udiv(depth, I64(4 // ITEM_BYTES[x.kind])), ITEM_BYTES[x.kind] < ITEM_BYTES[y.kind]
    for height in cases(b, rows, TILE_HEIGHTS):
        for whole in cases(b, b.udiv(columns, I64(LANES)), range(0 if c.lanes == 0 else 1, TILE_VECTORS + 1)):
            vectors = max(whole, 1)
            totals = dict(zip(product(range(height), range(vectors)), zeros(b, height * vectors), strict=True))
            if c.lanes == 0:  # a weight's gradient, which is far away
                for r, v in totals:
                    hint(b, word_at(b, c, r, v * LANES), 2)
            with loop(b, I64(0), steps, LINE // 4) as line:
                for r in range(height):
                    hint(b, word_at(b, x, height + r, line), 2)
                line_end = b.add(line, I64(LINE // 4))
                with loop(b, line, b.select(b.icmp_signed("<", line_end, steps), line_end, steps)) as k:
                    for half in range(2 if mixed else 1):
                        row = b.add(b.add(k, k), I64(half)) if mixed else k
                        across = [read(b, word_at(b, y, row, v * LANES), FLOATS) for v in range(vectors)]
                        for r in range(height):
                            down = broadcast(b, read(b, word_at(b, x, r, k), F32), FLOATS)
                            down = half_of(b, down, half) if mixed else down
                            for v in range(vectors):
                                b.store(multiply_add(b, y.kind, b.load(totals[r, v]), down, across[v]), totals[r, v])
                        if mixed:
                            assemble(b, "")  # or the halves would share their loads, and run out of registers
            with b.if_then(b.trunc(accumulate, ir.IntType(1))):
                for (r, v), total in totals.items():
                    place = word_at(b, c, r, v * LANES)
                    before = read(b, place, FLOATS) if whole else read_some(b, place, FLOATS, columns)
                    b.store(plus(b, y.kind, b.load(total), before), total)
            for (r, v), total in totals.items():
                if whole:
                    write(b, word_at(b, c, r, v * LANES), b.load(total))
                else:
                    write_some(b, word_at(b, c, r, 0), b.load(total), columns)


@primitive
def dot_tile(b: Builder, c: Address, x: Address, y: Address, rows: Value, depth: Value, accumulate: Value) -> None:
    """c[rows] (+)= x[rows, depth]·y[depth] for 1 or DOT_ROWS rows, with the lanes along the depth."""
    steps = b.udiv(depth, I64(4 // ITEM_BYTES[y.kind]))
    whole, mixed = b.and_(steps, I64(-LANES)), ITEM_BYTES[x.kind] < ITEM_BYTES[y.kind]
    stored = ir.VectorType(I16, LANES) if mixed else FLOATS

    def in_row(r: int, k: Value) -> Value:
        return byte_at(b, word_at(b, x, r, 0), k, 2 if mixed else 4)

    def add(total: Value, own: Value, shared: Value) -> None:
        own = half_of(b, b.zext(own, ir.VectorType(I32, LANES)), 0) if mixed else own
        b.store(multiply_add(b, y.kind, b.load(total), own, shared), total)

    for height in cases(b, rows, (DOT_ROWS, 1)):
        totals = zeros(b, height)
        with b.if_then(b.icmp_signed(">", whole, I64(0))), loop(b, I64(0), whole, LANES) as k:
            shared = read(b, byte_at(b, y.base, k, 4), FLOATS)
            for r, total in enumerate(totals):
                hint(b, in_row(height + r, k))
                add(total, read(b, in_row(r, k), stored), shared)
        with b.if_then(b.icmp_signed(">", steps, whole)):
            shared = read_some(b, byte_at(b, y.base, whole, 4), FLOATS, b.sub(steps, whole))
            for r, total in enumerate(totals):
                add(total, read_some(b, in_row(r, whole), stored, b.sub(steps, whole)), shared)
        for r, total in enumerate(totals):
            place = byte_at(b, c.base, r, 4)
            before = b.select(b.trunc(accumulate, ir.IntType(1)), read(b, place, F32), F32(0))
            write(b, place, plus(b, y.kind, before, across_lanes(b, b.load(total), partial(plus, b, y.kind))))


@primitive
def transpose_block(b: Builder, target: Address, source: Address) -> None:
    """LANES × LANES words. Each round swaps the off-diagonal quarters of blocks of one size."""
    rows = [read(b, word_at(b, source, r, 0), FLOATS) for r in range(LANES)]
    size = 1
    while size < LANES:
        upper = [LANES + lane - size if lane & size else lane for lane in range(LANES)]
        lower = [LANES + lane if lane & size else lane + size for lane in range(LANES)]
        rows = [shuffle(b, rows[r & ~size], rows[r | size], lower if r & size else upper) for r in range(LANES)]
        size *= 2
    for r, row in enumerate(rows):
        write(b, word_at(b, target, r, 0), row)


# AMX: the sums are in tmm0 to tmm3, the left operand in tmm4 and tmm5, the right in tmm6 and tmm7.


def assemble(b: Builder, text: str, *args: Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    b.asm(signature, text, ",".join(["r"] * len(args) + ["~{memory}"]), args, True)


def move_tile(b: Builder, text: str, p: Address, row: Value | int, column: Value | int) -> None:
    assemble(b, text.format("($0,$1,1)"), word_at(b, p, row, column), b.mul(words(b, p).width, I64(4)))


@primitive
def configure_amx(b: Builder) -> None:
    if AMX:
        layout = bytes([1, *[0] * 15, *[LINE, 0] * 8, *[0] * 16, *[AMX_SIDE] * 8, *[0] * 8])
        slot = variable(b, ir.ArrayType(I8, len(layout)))
        b.store(slot.allocated_type(bytearray(layout)), slot)
        assemble(b, "ldtilecfg ($0)", b.bitcast(slot, BYTES))


@primitive
def amx_tile(b: Builder, c: Address, x: Address, y: Address, rows: Value, columns: Value, *rest: Value) -> None:
    """Like `vector_tile` in bf16 or int8, for 16 or 32 rows and columns and a depth of at least 16 words.

    A ragged end is done as the last 16 words, on a copy of x in which what was already counted is zero.
    """
    depth, accumulate = rest
    steps, multiply = b.udiv(depth, I64(4 // ITEM_BYTES[x.kind])), "tdpbf16ps" if x.kind == "bf16" else "tdpbsud"
    whole, last = b.and_(steps, I64(-AMX_SIDE)), b.sub(steps, I64(AMX_SIDE))
    ragged = b.icmp_signed(">", steps, whole)
    end = Address(b.bitcast(variable(b, FLOATS, 2 * AMX_SIDE), BYTES), I64(AMX_SIDE), "f32", 0)
    with b.if_then(ragged), loop(b, I64(0), rows) as r:
        fresh = b.icmp_signed(">=", *alike(b, ir.VectorType(I32, LANES)(list(range(LANES))), b.sub(whole, last)))
        write(b, word_at(b, end, r, 0), b.select(fresh, read(b, word_at(b, x, r, last), FLOATS), FLOATS(None)))

    def step(grid: list[tuple[int, int]], left: Address, column: Value | int, k: Value) -> None:
        for i, j in grid:
            if j == 0:
                move_tile(b, f"tileloadd {{}}, %tmm{4 + i}", left, i * AMX_SIDE, column)
            if i == 0:
                move_tile(b, f"tileloadd {{}}, %tmm{6 + j}", y, k, j * AMX_SIDE)
            assemble(b, f"{multiply} %tmm{6 + j}, %tmm{4 + i}, %tmm{2 * i + j}")

    for height in cases(b, rows, (2 * AMX_SIDE, AMX_SIDE)):
        for breadth in cases(b, columns, (2 * AMX_SIDE, AMX_SIDE)):
            grid = list(product(range(height // AMX_SIDE), range(breadth // AMX_SIDE)))
            with b.if_else(b.trunc(accumulate, ir.IntType(1))) as (resume, begin):
                with resume:
                    for i, j in grid:
                        move_tile(b, f"tileloadd {{}}, %tmm{2 * i + j}", c, i * AMX_SIDE, j * AMX_SIDE)
                with begin:
                    for i, j in grid:
                        assemble(b, f"tilezero %tmm{2 * i + j}")
            with loop(b, I64(0), whole, AMX_SIDE) as k:
                step(grid, x, k, k)
            with b.if_then(ragged):
                step(grid, end, 0, last)
            for i, j in grid:
                move_tile(b, f"tilestored %tmm{2 * i + j}, {{}}", c, i * AMX_SIDE, j * AMX_SIDE)

"""Vectors and pointers for kernels. With `tiles` and `atomics`, this is all of plait's LLVM."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from llvmlite import binding, ir

from plait.ops.cpu.language import ARITHMETIC, COMPARISONS, ITEM_BYTES, Address, overloads, primitive, symbol
from plait.ops.cpu.processor import INT8_OFFSET, PANEL

Builder: TypeAlias = Any
Value: TypeAlias = Any

F32, I1, I8, I16, I32, I64 = ir.FloatType(), *(ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
BYTES = I8.as_pointer()
STORED = {"f32": F32, "i32": I32, "bf16": I16, "i8": I8, "u8": I8, "i64": I64}
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the last bits
ENTRY = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, BYTES])  # arguments, task, scratch memory

# For emitting code


def is_vector(value: Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def broadcast(b: Builder, value: Value, vector: ir.VectorType) -> Value:
    if is_vector(value):
        return value
    if vector.element != F32:
        value = b.trunc(value, vector.element)
    elif value.type != F32:
        value = b.sitofp(value, F32) if isinstance(value.type, ir.IntType) else b.fptrunc(value, F32)
    first = b.insert_element(vector(None), value, I32(0))
    return shuffle(b, first, first, [0] * vector.count)


def alike(b: Builder, *values: Value) -> list[Value]:
    vector = next(value.type for value in values if is_vector(value))
    return [broadcast(b, value, vector) for value in values]


def shuffle(b: Builder, x: Value, y: Value, order: Sequence[int]) -> Value:
    return b.shuffle_vector(x, y, ir.VectorType(I32, len(order))([I32(lane) for lane in order]))


def suffix(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def invoke(b: Builder, name: str, result: ir.Type, *args: Value) -> Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(b.module.globals.get(name) or ir.Function(b.module, signature, name), args)


def variable(b: Builder, kind: ir.Type, count: int | None = None) -> Value:
    with b.goto_entry_block():
        return b.alloca(kind, count)


def byte_at(b: Builder, base: Value, offset: Value | int, scale: int = 1) -> Value:
    return b.gep(base, [I64(offset * scale) if isinstance(offset, int) else b.mul(offset, I64(scale))])


def read(b: Builder, address: Value, kind: ir.Type) -> Value:
    return b.load(b.bitcast(address, kind.as_pointer()), align=2)


def write(b: Builder, address: Value, value: Value) -> None:
    b.store(value, b.bitcast(address, value.type.as_pointer()), align=2)


def lanes_below(b: Builder, count: Value, lanes: int) -> Value:
    return b.icmp_signed("<", *alike(b, ir.VectorType(I32, lanes)(list(range(lanes))), count))


def read_some(b: Builder, address: Value, vector: ir.VectorType, count: Value) -> Value:
    mask = lanes_below(b, count, vector.count)
    return invoke(b, f"llvm.masked.load.{suffix(vector)}.p0", vector, address, I32(2), mask, vector(None))


def write_some(b: Builder, address: Value, value: Value, count: Value) -> None:
    mask = lanes_below(b, count, value.type.count)
    invoke(b, f"llvm.masked.store.{suffix(value.type)}.p0", ir.VoidType(), value, address, I32(2), mask)


def rounded(b: Builder, x: Value) -> Value:
    """The bits of x, with the nearest bf16 in their upper halves."""
    return b.add(*alike(b, b.bitcast(x, ir.VectorType(I32, x.type.count)), I32(0x8000)))


def byte_bits(b: Builder, x: Value, offset: int) -> Value:
    """Words whose last byte is the whole number nearest to x, plus `offset`."""
    return as_bits(b, arithmetic("add", b, x, F32(ROUNDER + offset)))


def call(b: Builder, routine: Callable[..., None], *args: Any) -> None:
    """Call a function that is compiled on its own, once for all the kernels that use it."""
    name = symbol(routine, [f"{a.kind}_{a.lanes}" if isinstance(a, Address) else "int" for a in args])
    if not binding.address_of_symbol(name):
        binding.add_symbol(name, 1)  # for the copy that numba links and nobody runs; `library` loads the routine
    words: list[Value] = []
    for arg in args:
        words += [b.ptrtoint(arg.base, I64), arg.width] if isinstance(arg, Address) else [b.zext(arg, I64)]
    block = variable(b, I64, len(words))
    for index, word in enumerate(words):
        b.store(word, b.gep(block, [I64(index)]))
    invoke(b, name, ir.VoidType(), block, I64(0), BYTES(None))


# Arithmetic. Integer vectors are 32 bits wide, and shift as unsigned.


def arithmetic(name: str, b: Builder, x: Any, y: Any) -> Any:
    if isinstance(x, Address):
        return x._replace(base=byte_at(b, x.base, y, max(x.lanes, 1) * ITEM_BYTES[x.kind]))
    x, y = alike(b, x, y)
    if x.type.element == F32:
        return getattr(b, "f" + name.removeprefix("true"))(x, y, flags=["contract"])
    return getattr(b, {"lshift": "shl", "rshift": "lshr"}.get(name, name))(x, y)


def compare(relation: str, b: Builder, x: Value, y: Value) -> Value:
    x, y = alike(b, x, y)
    return (b.fcmp_ordered if x.type.element == F32 else b.icmp_signed)(relation, x, y)


for _name in ARITHMETIC:
    overloads(getattr(operator, _name), getattr(operator, "i" + _name.rstrip("_")))(partial(arithmetic, _name))
for _operator, _relation in COMPARISONS.items():
    overloads(_operator)(partial(compare, _relation))


@overloads(operator.neg)
def negate(b: Builder, x: Value) -> Value:
    return b.fneg(x)


@primitive
def splat(b: Builder, like: Address, value: Value) -> Value:
    """A number in every lane of one of `like`'s vectors."""
    return broadcast(b, value, ir.VectorType(I32 if isinstance(value.type, ir.IntType) else F32, like.lanes or PANEL))


@primitive
def lane_numbers(b: Builder, like: Address) -> Value:
    return ir.VectorType(I32, like.lanes or PANEL)(list(range(like.lanes or PANEL)))


@primitive
def select(b: Builder, mask: Value, yes: Value, no: Value) -> Value:
    if not (is_vector(yes) or is_vector(no)):
        yes = broadcast(b, yes, ir.VectorType(F32, mask.type.count))
    return b.select(mask, *alike(b, yes, no))


@primitive
def sqrt(b: Builder, x: Value) -> Value:
    return invoke(b, f"llvm.sqrt.{suffix(x.type)}", x.type, x)


@primitive
def as_bits(b: Builder, x: Value) -> Value:
    return b.bitcast(x, ir.VectorType(I32, x.type.count))


@primitive
def from_bits(b: Builder, x: Value) -> Value:
    return b.bitcast(x, ir.VectorType(F32, x.type.count))


@primitive
def to_float(b: Builder, x: Value) -> Value:
    return b.sitofp(x, ir.VectorType(F32, x.type.count))


@primitive
def high_product(b: Builder, x: Value, factor: Value) -> Value:
    """The upper word of an unsigned 32-bit product."""
    product = b.mul(*alike(b, b.zext(x, ir.VectorType(I64, x.type.count)), factor))
    return b.trunc(b.lshr(*alike(b, product, I64(32))), x.type)


def across_lanes(b: Builder, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while (half := x.type.count // 2) > 0:
        x = combine(shuffle(b, x, x, range(half)), shuffle(b, x, x, range(half, 2 * half)))
    return b.extract_element(x, I32(0))


@primitive
def lane_sum(b: Builder, x: Value) -> Value:
    return across_lanes(b, x, b.fadd)


@primitive
def lane_max(b: Builder, x: Value) -> Value:
    """Of integers."""
    return b.sext(across_lanes(b, x, lambda y, z: b.select(b.icmp_signed(">", y, z), y, z)), I64)


@primitive
def butterflies(b: Builder, x: Value) -> Value:
    """The Hadamard transform across the lanes, unscaled."""
    numbers = range(x.type.count)
    for bit in (1 << level for level in range(x.type.count.bit_length() - 1)):
        signs, partner = x.type([-1.0 if lane & bit else 1.0 for lane in numbers]), [lane ^ bit for lane in numbers]
        x = invoke(b, f"llvm.fmuladd.{suffix(x.type)}", x.type, x, signs, shuffle(b, x, x, partner))
    return x


# Pointers. `p + i` moves on by i channels (an even number in bf16), or by i numbers in a matrix.


@overloads(len)
def width(b: Builder, p: Address) -> Value:
    return p.width


@primitive
def lanes(b: Builder, p: Address) -> Value:
    return I64(p.lanes)


@primitive
def per_word(b: Builder, p: Address) -> Value:
    """Numbers in 32 bits."""
    return I64(4 // ITEM_BYTES[p.kind])


@primitive
def at(b: Builder, p: Address, index: Value) -> Address:
    """A tensor's panel, or a matrix's row."""
    return arithmetic("add", b, p, b.mul(index, p.width))


@primitive
def flat(b: Builder, p: Address) -> Address:
    """A panel as a matrix with a row for each channel (in bf16, for each pair); a matrix as it is."""
    return p._replace(lanes=0, width=I64(p.lanes * 4 // ITEM_BYTES[p.kind])) if p.lanes else p


@primitive
def words(b: Builder, p: Address) -> Address:
    """Like `flat`, in 32-bit words."""
    return Address(p.base, b.udiv(flat(b, p).width, per_word(b, p)), "f32", 0)


@overloads(operator.getitem)
def load(b: Builder, p: Address, index: Value) -> Value:
    if p.kind != "bf16":
        stored = ir.VectorType(STORED[p.kind], p.lanes) if p.lanes else STORED[p.kind]
        value = read(b, arithmetic("add", b, p, index).base, stored)
        return b.sext(value, I64) if value.type == I32 else value
    pairs = read(b, byte_at(b, p.base, b.lshr(index, I64(1)), 4 * p.lanes), ir.VectorType(I32, p.lanes))
    raised = b.shl(*alike(b, pairs, b.shl(b.and_(b.not_(index), I64(1)), I64(4))))
    return from_bits(b, b.and_(*alike(b, raised, I32(-0x10000))))


@overloads(operator.setitem)
def store(b: Builder, p: Address, index: Value, value: Any) -> None:
    """`p[c] = x, y` sets the channels c and c + 1, which is the only way to write bf16 panels.

    int8 takes four values, and rounds them.
    """
    address = arithmetic("add", b, p, index).base
    if not isinstance(value, tuple):
        vector = broadcast(b, value, ir.VectorType(STORED[p.kind], p.lanes or 1))
        write(b, address, vector)
    elif p.kind in ("i8", "u8"):
        offset = INT8_OFFSET if p.kind == "u8" else 128
        word, *others = (byte_bits(b, x, offset) for x in value)
        for place, bits in enumerate(others, 1):
            word = b.add(word, b.shl(*alike(b, bits, I32(8 * place))))
        word = b.sub(*alike(b, word, I32(0x4B400000 + 0x40000000 - 2**32)))  # what is left of ROUNDER's bits
        write(b, address, word if p.kind == "u8" else b.xor(*alike(b, word, I32(0x80808080 - 2**32))))
    elif p.kind == "bf16":
        low, high = (rounded(b, x) for x in value)
        write(b, address, b.or_(b.lshr(*alike(b, low, I32(16))), b.and_(*alike(b, high, I32(-0x10000)))))
    else:
        write(b, address, value[0])
        write(b, byte_at(b, address, 4 * p.lanes), value[1])


@primitive
def load_run(b: Builder, p: Address, index: Value, count: Value) -> Value:
    """PANEL neighbours from a matrix's row, of which only the first `count` are read; the rest are zero."""
    address, stored = arithmetic("add", b, p, index).base, ir.VectorType(STORED[p.kind], PANEL)
    result = variable(b, stored)
    with b.if_else(b.icmp_signed(">=", count, I64(PANEL)), likely=True) as (whole, part):
        with whole:
            b.store(read(b, address, stored), result)
        with part:
            b.store(read_some(b, address, stored, count), result)
    if p.kind == "i8":
        return to_float(b, b.load(result))
    if p.kind != "bf16":
        return b.load(result)
    return from_bits(b, b.shl(*alike(b, b.zext(b.load(result), ir.VectorType(I32, PANEL)), I32(16))))


@primitive
def store_run(b: Builder, p: Address, index: Value, x: Value, count: Value) -> None:
    """A vector's first `count` lanes, along a matrix's row."""
    address = arithmetic("add", b, p, index).base
    if p.kind == "bf16":
        halves = b.bitcast(rounded(b, x), ir.VectorType(I16, 2 * x.type.count))
        x = shuffle(b, halves, halves, range(1, 2 * x.type.count, 2))
    elif p.kind in ("i8", "u8"):
        x = b.trunc(byte_bits(b, x, INT8_OFFSET * (p.kind == "u8")), ir.VectorType(I8, x.type.count))
    with b.if_else(b.icmp_signed(">=", count, I64(x.type.count)), likely=True) as (whole, part):
        with whole:
            write(b, address, x)
        with part:
            write_some(b, address, x, count)


def hint(b: Builder, address: Value, level: int = 1) -> None:
    """Start bringing a line into the first or second cache. Any address is safe."""
    invoke(b, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(4 - level), I32(1))


@primitive
def prefetch(b: Builder, p: Address, index: Value) -> None:
    """A channel of a panel, or a run of a matrix."""
    address = arithmetic("add", b, p, index).base
    for offset in range(0, (p.lanes or PANEL) * ITEM_BYTES[p.kind], 64):
        hint(b, byte_at(b, address, offset), 2)

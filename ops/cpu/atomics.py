"""What threads need in order to share work: atomic counters, polite waiting, a clock."""

from llvmlite import ir

from plait.ops.cpu.language import Address, primitive
from plait.ops.cpu.processor import ARM, X86
from plait.ops.cpu.vector import BYTES, ENTRY, I32, I64, Builder, Value, invoke, variable


def counter(b: Builder, p: Address) -> Value:
    return b.bitcast(p.base, I64.as_pointer())


@primitive
def observe(b: Builder, p: Address) -> Value:
    return b.load_atomic(counter(b, p), "acquire", 8)


@primitive
def advance(b: Builder, p: Address, amount: Value) -> None:
    b.atomic_rmw("add", counter(b, p), amount, "acq_rel")


@primitive
def claim(b: Builder, p: Address, expected: Value) -> Value:
    """Add one, unless another thread got there first."""
    return b.extract_value(b.cmpxchg(counter(b, p), expected, b.add(expected, I64(1)), "monotonic"), 1)


@primitive
def pause(b: Builder) -> None:
    b.asm(ir.FunctionType(ir.VoidType(), []), "pause" if X86 else "yield" if ARM else "", "", [], True)


@primitive
def ticks(b: Builder) -> Value:
    if ARM:
        return b.asm(ir.FunctionType(I64, []), "mrs $0, cntvct_el0", "=r", [], True)
    return invoke(b, "llvm.readcyclecounter", I64)


@primitive
def enter(b: Builder, function: Value, arguments: Value, task: Value, scratch: Value) -> None:
    """Run one task of the kernel at this address."""
    args = [b.inttoptr(arguments, I64.as_pointer()), task, b.inttoptr(scratch, BYTES)]
    b.call(b.inttoptr(function, ENTRY.as_pointer()), args)


@primitive
def call_address(b: Builder, function: Value) -> None:
    b.call(b.inttoptr(function, ir.FunctionType(I32, []).as_pointer()), [])


@primitive
def float_mode(b: Builder, mode: Value) -> Value:
    """Set x86's floating-point control word, and return the one before."""
    if not X86:
        return mode
    slot = variable(b, I32)
    invoke(b, "llvm.x86.sse.stmxcsr", ir.VoidType(), b.bitcast(slot, BYTES))
    before = b.load(slot)
    b.store(b.trunc(mode, I32), slot)
    invoke(b, "llvm.x86.sse.ldmxcsr", ir.VoidType(), b.bitcast(slot, BYTES))
    return b.zext(before, I64)

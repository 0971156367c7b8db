"""Turns a kernel into object code with numba. Imported only when the cache has no copy."""

import inspect
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any
from unittest.mock import patch

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import extending, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature

from plait.ops.cpu import language
from plait.ops.cpu.language import Address
from plait.ops.cpu.processor import ARM, FEATURES
from plait.ops.cpu.vector import BYTES, ENTRY, F32, I1, I32, I64

OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
POINTER = ir.LiteralStructType([BYTES, I64])
SCALARS = {I64: types.int64, I1: types.boolean, F32: types.float32, ir.DoubleType(): types.float64}

if ARM:  # numba generates code for each kernel too, and must know the instructions that LLVM does not report
    numba.config.CPU_FEATURES = FEATURES

jitted = cache(numba.njit(forceinline=True, **OPTIONS))  # numba's types hold these only weakly


class VectorType(types.Type):
    def __init__(self, vector: ir.VectorType) -> None:
        self.emitted = vector
        super().__init__(str(vector))


class PointerType(types.Type):
    def __init__(self, kind: str, lanes: int) -> None:
        self.kind, self.lanes, self.emitted = kind, lanes, POINTER
        super().__init__(f"{kind}_{lanes}")


@extending.register_model(VectorType)
@extending.register_model(PointerType)
class Model(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType | PointerType) -> None:
        super().__init__(manager, kind, kind.emitted)


def unpacked(b: Any, kind: Any, value: Any) -> Any:
    """A numba value as primitives see it."""
    if isinstance(kind, PointerType):
        return Address(b.extract_value(value, 0), b.extract_value(value, 1), kind.kind, kind.lanes)
    if isinstance(kind, types.BaseTuple):
        return tuple(unpacked(b, member, b.extract_value(value, i)) for i, member in enumerate(kind))
    return value


def packed(b: Any, base: Any, width: Any) -> Any:
    return b.insert_value(b.insert_value(POINTER(None), base, 0), width, 1)


def type_of(value: Any) -> Any:
    if isinstance(value, Address):
        return PointerType(value.kind, value.lanes)
    return types.none if value is None else SCALARS.get(value.type) or VectorType(value.type)


def register_primitive(name: Any, emit: Callable[..., Any]) -> None:
    """A primitive's result type is found by emitting it once into a function that is thrown away."""
    known: dict[tuple[Any, ...], Any] = {}

    def lower(context: Any, b: Any, called: Any, args: Any) -> Any:
        result = emit(b, *(unpacked(b, *arg) for arg in zip(called.args, args, strict=True)))
        if isinstance(result, Address):
            return packed(b, result.base, result.width)
        return context.get_dummy_value() if result is None else result

    @infer_global(name)
    class Template(AbstractTemplate):
        def generic(self, args: tuple[Any, ...], _: Any) -> Any:
            kinds = tuple(map(types.unliteral, args))
            if name is not emit and not any(isinstance(kind, VectorType | PointerType) for kind in kinds):
                return None
            if kinds not in known:
                context = numba.core.registry.cpu_target.target_context
                shape = ir.FunctionType(ir.VoidType(), [context.get_value_type(kind) for kind in kinds])
                trial = ir.Function(ir.Module(), shape, "trial")
                b = ir.IRBuilder(trial.append_basic_block())
                known[kinds] = type_of(emit(b, *(unpacked(b, *arg) for arg in zip(kinds, trial.args, strict=True))))
                extending.lower_builtin(name, *kinds)(lower)
                context.refresh()
            return signature(known[kinds], *kinds)


def argument(b: Any, description: str, words: Any, scratch: Any) -> tuple[Any, list[Any]]:
    """An argument's numba type, and the values that pass it, taken from the launch's 64-bit words."""
    if description == "int":
        return types.int64, [next(words)]
    if description == "float":
        return types.float32, [b.fptrunc(b.bitcast(next(words), ir.DoubleType()), F32)]
    if description.startswith("ints"):
        count = int(description.removeprefix("ints"))
        return types.UniTuple(types.int64, count), [next(words) for _ in range(count)]
    if ":" in description:
        module, name, *members = description.split(":")
        named = getattr(import_module(module), name)
        if not members:
            return numba.typeof(jitted(named)), [BYTES(None)]
        kinds, values = zip(*(argument(b, member, words, scratch) for member in members[0].split(",")), strict=True)
        return types.BaseTuple.from_types(kinds, named), [value for passed in values for value in passed]
    kind, lanes, *own = description.split("_")
    base = b.gep(scratch, [next(words)]) if own else b.inttoptr(next(words), BYTES)
    return PointerType(kind, int(lanes)), [packed(b, base, next(words))]


def translate(name: str) -> llvm.ModuleRef:
    """The function that a symbol names, behind an entry point that all kernels share."""
    module_name, function_name, *descriptions = name.split("-")
    function = getattr(import_module(module_name), function_name)
    while language.PRIMITIVES:
        register_primitive(*language.PRIMITIVES.pop())
    while language.HELPERS:
        extending.register_jitable(forceinline=True, **OPTIONS)(language.HELPERS.pop())

    entry = ir.Function(ir.Module(), ENTRY, name)
    b = ir.IRBuilder(entry.append_basic_block())
    block, task, scratch = entry.args
    words = (b.load(b.gep(block, [I64(index)])) for index in range(1 << 10))
    arguments = [(types.int64, [task])] if "task" in inspect.signature(function).parameters else []
    arguments += [argument(b, description, words, scratch) for description in descriptions]
    kinds = tuple(kind for kind, _ in arguments)
    with patch.object(numba.config, "OPT", type(numba.config.OPT)(0)):  # `optimise` does it once, with the helpers in
        compiled = numba.njit(kinds, forceinline=True, **OPTIONS)(function).overloads[kinds]

    # numba's functions take room for a result and for an exception first
    values = [b.alloca(BYTES), b.alloca(BYTES), *(value for _, passed in arguments for value in passed)]
    shape = ir.FunctionType(I32, [value.type for value in values])
    b.call(ir.Function(entry.module, shape, compiled.fndesc.mangled_name), values)
    b.ret_void()
    module = llvm.parse_assembly(compiled.library.get_llvm_str())
    entry.module.triple, entry.module.data_layout = module.triple, module.data_layout
    module.link_in(llvm.parse_assembly(str(entry.module)))
    return module


def optimise(module: llvm.ModuleRef, name: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    for defined in [*module.functions, *module.global_variables]:
        if not defined.is_declaration and defined.name != name:
            defined.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False  # kernels are vectors
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module

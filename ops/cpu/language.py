"""How kernels are declared. Importing this costs nothing: numba is loaded only when something must be compiled.

A kernel is a numba function whose first argument is its task's number. The others are ints, floats, tuples of
ints, pointers, named tuples of those, and functions. It is compiled once for each combination of pointer types and
functions, and never for a shape.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NewType, TypeAlias, TypeVar

Vec: TypeAlias = Any  # one value for each token of a panel
Pointer: TypeAlias = Any
In: TypeAlias = Any  # a pointer that a kernel only reads
Out = NewType("Out", Any)  # type: ignore[valid-newtype]  # one that it writes; launches are ordered by these
Own: TypeAlias = Any  # a pointer into the thread's scratch memory

Function = TypeVar("Function", bound=Callable[..., Any])

ITEM_BYTES = {"f32": 4, "i32": 4, "bf16": 2, "i8": 1, "u8": 1, "i64": 8}
ARITHMETIC = ("add", "sub", "mul", "truediv", "and_", "or_", "xor", "lshift", "rshift")
COMPARISONS = {operator.lt: "<", operator.le: "<=", operator.gt: ">", operator.ge: ">=", operator.eq: "=="}

# What the compiler has yet to tell numba about
PRIMITIVES: list[tuple[Any, Callable[..., Any]]] = []
HELPERS: list[Callable[..., Any]] = []


class Address(NamedTuple):
    """A pointer while code is being emitted.

    With `lanes`, it points into panels: `p[c]` is the vector of channel c, and `width` the channels in a panel.
    Two neighbouring channels share each 32-bit word in bf16, and four in int8. Without, it points into a plain
    matrix: `p[i]` is one number, and `width` the distance between rows.
    """

    base: Any
    width: Any
    kind: str
    lanes: int


def helper(function: Function) -> Function:
    """A function that kernels call, compiled into them."""
    HELPERS.append(function)
    return function


def primitive(emit: Callable[..., Any]) -> Callable[..., Any]:
    """A function that kernels call, written as `emit(builder, *values)`, which produces its instructions."""
    PRIMITIVES.append((emit, emit))
    return emit


def overloads(*operators: Any) -> Callable[[Function], Function]:
    """Like `primitive`, for Python's operators on vectors and pointers."""

    def register(emit: Function) -> Function:
        PRIMITIVES.extend((name, emit) for name in operators)
        return emit

    return register


def symbol(function: Callable[..., Any], types: list[str]) -> str:
    """The name of a function compiled for these arguments.

    Each is `int`, `float`, `ints3`, `bf16_64`, `f32_0_own`, a function's `module:name`, or a named tuple's
    `module:name:member,member`.
    """
    return "-".join([function.__module__, function.__name__, *types])

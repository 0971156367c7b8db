"""Jinja as transformers sets it up, with a limit on a template's time and on the text that it makes.

A template comes with a model, so it is a stranger's program. Jinja's sandbox keeps it from Python, but not from looping
or allocating without end. So each loop, call and operator here reports to a budget.
"""

import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import cache, wraps
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

LONGEST = 1 << 18  # characters in a template
SECONDS = 2  # of processor time, for one conversation
CHARACTERS, GROWTH = 1 << 24, 50  # all its values together may hold this many, and this many times the conversation
LARGEST_NUMBER = 1 << 12  # bits
SLOW_FILTERS = ("pprint", "striptags", "sum", "urlize", "wordwrap")  # one call can take minutes; chats need none
MULTIPLYING = re.compile(  # the filters and methods whose result or time grows with their arguments
    r"center|[lr]just|zfill|expandtabs|indent|batch|slice|to_bytes|round|format|format_map|%|join|replace|translate"
    r"|[lr]?strip|trim"
)
WIDTHS = re.compile(r"\d+")  # in a format string
DICT_ATTRIBUTES = frozenset(dir(dict))


class Budget(threading.local):
    def open(self, variables: dict[str, Any]) -> None:
        self.left, self.steps, self.deadline = CHARACTERS, 0, 0.0
        self.variables: dict[str, Any] | None = variables

    def step(self) -> None:
        self.steps += 1
        if not self.steps % 32:  # the clock is slower than most steps
            self.deadline = self.deadline or time.thread_time() + SECONDS
            if time.thread_time() > self.deadline:
                raise TimeoutError(f"it ran for more than {SECONDS} seconds")

    def allow(self, size: float) -> None:
        if size > self.left and self.variables:  # measured only now, since few conversations get this far
            self.left, self.variables = self.left + GROWTH * len(repr(self.variables)), None
        if size > self.left:
            raise OverflowError(f"it makes more than {CHARACTERS:,} characters")

    def spend(self, value: Any) -> Any:
        size = len(value) if isinstance(value, str) else _size(value)
        if size > self.left:
            self.allow(size)
        self.left -= size
        return value


budget = Budget()


def _size(value: Any) -> int:
    """About the length of its text."""
    if isinstance(value, str | bytes):
        return len(value) + 1
    if isinstance(value, int) and value.bit_length() > LARGEST_NUMBER:
        raise OverflowError("it makes too large a number")
    if isinstance(value, dict):
        return _size([*value, *value.values()])
    if isinstance(value, list | tuple | set):
        budget.step()
        return 1 + sum(map(_size, value))
    return 4


def _factor(value: Any) -> float:
    """How many times an argument can multiply a size, as a width, a count or a separator."""
    if isinstance(value, dict | list | tuple):
        return max(map(_factor, value.values() if isinstance(value, dict) else value), default=1)
    return abs(value) if isinstance(value, int | float) else len(value) if isinstance(value, str | bytes) else 1


def _foresee(name: str, subject: Any, arguments: Iterable[Any]) -> None:
    """Refuses a call whose result could be too large, before that is allocated."""
    if not MULTIPLYING.fullmatch(name):
        return
    factor = _factor(list(arguments))
    if name in ("format", "format_map", "%"):
        factor = max(factor, *map(float, WIDTHS.findall(str(subject))), 1)
    if name == "round" and factor > LARGEST_NUMBER:
        raise OverflowError("it makes too large a number")
    budget.allow(factor * (len(subject) + 1 if hasattr(subject, "__len__") else 1))


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A filter or a test."""
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja's own argument comes before the subject

    @wraps(function)
    def limited(*arguments: Any, **named: Any) -> Any:
        budget.step()
        if named or len(arguments) > first + 1:
            if name == "join":
                arguments = (*arguments[:first], list(arguments[first]), *arguments[first + 1 :])
            _foresee(name, arguments[first], (*arguments[first + 1 :], *named.values()))
        return budget.spend(function(*arguments, **named))

    return limited


def _steps(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        budget.step()
        yield item


class Metering(NodeTransformer):
    """Passes each loop's items, and each value that the template builds or prints, through the budget."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self.through("_steps", node.iter)
        elif isinstance(node, nodes.Output | nodes.Concat):  # so that it is refused before it is joined
            node.nodes = [self.through("_spend", child) for child in node.nodes]
        elif isinstance(node, nodes.Add | nodes.List | nodes.Tuple | nodes.Dict | nodes.Getitem):
            is_built = isinstance(node.arg, nodes.Slice) if isinstance(node, nodes.Getitem) else True
            return self.through("_spend", node) if is_built and getattr(node, "ctx", "load") == "load" else node
        return node

    def through(self, name: str, node: Any) -> nodes.Expr:
        if isinstance(node, nodes.Filter) and node.name == name:
            return node
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class Generation(Extension):
    """transformers' `generation` tags only mark the answers."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class OpaqueNamespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # it can grow after it was measured


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self) -> None:
        extensions = ["jinja2.ext.loopcontrols", Generation]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        filters: dict[str, Any] = {**self.filters, "tojson": _to_json}
        self.filters = {name: _limited(name, each) for name, each in filters.items() if name not in SLOW_FILTERS}
        self.filters |= {"_steps": _steps, "_spend": budget.spend}
        tests: dict[str, Any] = self.tests
        self.tests = tests | {name: _limited(name, tests[name]) for name in ("in", "eq", "equalto", "==", "ne", "!=")}
        del self.globals["lipsum"]
        self.globals |= {"namespace": OpaqueNamespace, "raise_exception": _raise, "strftime_now": _now}

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The two commonest cases skip Jinja's checks, which take most of a rendering's time."""
        if type(obj) is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:  # type: ignore[override]
        budget.step()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(subject := getattr(method, "__self__", None), str | bytes | int):
            given = [value for name, value in named.items() if name not in ("_loop_vars", "_block_vars")]
            if method.__name__ == "join" and arguments:
                arguments = (list(arguments[0]),)
                _foresee("join", arguments[0], [subject])
            else:
                _foresee(method.__name__, subject, [*arguments, *given])
        return budget.spend(super().call(context, function, *arguments, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**":
            if isinstance(left, int) and isinstance(right, int) and left.bit_length() * right > LARGEST_NUMBER:
                raise OverflowError("it makes too large a number")
        elif operator == "%" and not isinstance(left, int | float):
            _foresee("%", left, [right])
        elif isinstance(left, int) != isinstance(right, int) and not isinstance(left, float) and operator == "*":
            repeated, times = (right, left) if isinstance(left, int) else (left, right)
            budget.allow(0 if isinstance(repeated, float) else _size(repeated) * times)
        return budget.spend(super().call_binop(context, operator, left, right))


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML."""
    if indent or separators:
        budget.allow(_size(value) * _factor([indent, separators]))
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    raise ValueError(message)


def _now(format: str) -> str:
    _foresee("format", format, [])
    return datetime.now().strftime(format)


@cache
def _sandbox() -> Sandbox:
    return Sandbox()


def parsed(template: str) -> nodes.Template:
    if len(template) > LONGEST:
        raise OverflowError(f"it has more than {LONGEST:,} characters")
    return _sandbox().parse(template)


@cache
def compiled(template: str) -> Callable[[dict[str, Any]], str]:
    budget.open({})  # Jinja works out constants as it compiles
    program = _sandbox().from_string(Metering().visit(parsed(template)).set_environment(_sandbox()))
    shared = dict(program.globals)

    def run(variables: dict[str, Any]) -> str:
        budget.open(variables)
        return "".join(program.root_render_func(program.new_context(shared | variables, shared=True)))

    return run

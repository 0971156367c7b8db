"""What a schema is made of: kinds of value, and sections whose keys go by dotted names such as `model.dim`."""

import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self, TypeAlias, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from pydantic.fields import FieldInfo

from plait.configs.errors import UserError

Values: TypeAlias = dict[str, Any]  # some keys and their values, such as {"model.dim": 256}


def scientific(value: Any) -> Any:
    """People write ten thousand steps as 1e4."""
    if isinstance(value, str) and "e" in value.lower():
        with suppress(ValueError):
            return float(value)
    return value


def numbers(value: Any) -> Any:
    """People write a pair as `1 3`, `1, 3`, `(1, 3)` or `[1, 3]`."""
    words = [value] if isinstance(value, str) else value
    if isinstance(words, list) and all(isinstance(word, str) for word in words):
        return re.findall(r"[^\s,()\[\]]+", " ".join(words))
    return value


Natural = Annotated[int, Field(ge=0), BeforeValidator(scientific)]
Count = Annotated[int, Field(ge=1), BeforeValidator(scientific)]
Seed = Annotated[int, Field(ge=0, lt=2**64), BeforeValidator(scientific)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Range = Annotated[tuple[Natural, Natural], BeforeValidator(numbers)]
Fractions = Annotated[tuple[Fraction, Fraction], BeforeValidator(numbers)]
Paths = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def key(default: Any, description: str, **limits: Any) -> Any:
    """A callable default is computed from the keys above it, and the description says how."""
    if callable(default):
        return Field(default_factory=default, description=description, **limits)
    return Field(default, description=description, **limits)


class Section(BaseModel):
    """A group of keys and further sections."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def null_means_default(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @classmethod
    def fields(cls) -> dict[str, FieldInfo]:
        """Every key's declaration, by its dotted name."""
        found: dict[str, FieldInfo] = {}
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Section):
                found |= {f"{name}.{inner}": below for inner, below in field.default.fields().items()}
            else:
                found[name] = field
        return found

    def flat(self) -> Values:
        """Every key's value, by its dotted name."""
        found: Values = {}
        for name, value in self:
            if isinstance(value, Section):
                found |= {f"{name}.{inner}": below for inner, below in value.flat().items()}
            else:
                found[name] = value
        return found

    def changed(self, values: Mapping[str, Any]) -> Self:
        return self.build(self.flat() | dict(values))

    @classmethod
    def build(cls, values: Mapping[str, Any]) -> Self:
        """The defaults with `values` laid over them. Raises UserError."""
        tree: dict[str, Any] = {}
        for name, value in values.items():
            *sections, last = name.split(".")
            branch = tree
            for section in sections:
                branch = branch.setdefault(section, {})
            branch[last] = value
        try:
            return cls.model_validate(tree)
        except ValidationError as error:
            first = error.errors()[0]
            if first["type"] == "value_error":  # one of our own checks, which name their keys
                raise UserError(str(first["ctx"]["error"])) from None
            if first["type"] == "extra_forbidden":
                name = ".".join(map(str, first["loc"]))
                raise UserError(f"there is no key {name}.{suggestion(name, list(cls.fields()))}") from None
            raise UserError(complaint(".".join(map(str, first["loc"])), first["input"], error)) from None


def shown_default(field: FieldInfo) -> str:
    """As it would be typed; empty if there is none, or if the description tells of it."""
    if "(default: " in str(field.description) or field.default in (None, []):
        return ""
    return str(list(field.default) if isinstance(field.default, tuple) else field.default).lower()


def convert(name: str, field: FieldInfo, text: Any) -> Any:
    """One key's value from what the user typed."""
    if get_origin(field.annotation) is Literal and isinstance(text, str):
        text = text.lower()  # AdamW, CPU
    try:
        kind = Annotated[field.annotation, *field.metadata, Field()]  # type: ignore[name-defined, valid-type]
        return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(text)
    except ValidationError as error:
        raise UserError(complaint(name, text, error)) from None


def complaint(name: str, value: Any, error: ValidationError) -> str:
    first = error.errors()[0]
    if first["type"] in ("tuple_type", "missing", "too_long"):
        return f"{name} is {reprlib.repr(value)}, but should be two numbers"
    reason = first["msg"].removeprefix("Input ").partition(", unable")[0].partition(", got")[0].replace("a valid", "a")
    return f"{name} is {reprlib.repr(value)}, but {reason.replace('a integer', 'a whole number')}"


def suggestion(typed: str, names: list[str]) -> str:
    """Asks after the name that was likely meant, which may stand in another section."""
    last = {name: name.lstrip("-").rpartition(".")[2].replace("-", "_").lower() for name in (typed, *names)}
    siblings = {last[name]: name for name in names if name.rpartition(".")[0] == typed.rpartition(".")[0]}
    near = (
        [name for name in names if last[name] == last[typed]]
        or [siblings[word] for word in get_close_matches(last[typed], siblings, n=1)]
        or get_close_matches(typed, names, n=1)
    )
    return f" Did you mean {' or '.join(near)}?" if near else ""

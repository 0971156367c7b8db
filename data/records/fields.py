"""The values of a record's fields, and the templates that join them."""

import json
import math
import re
from typing import Any, TypeAlias

from plait.configs.errors import UserError
from plait.configs.schema import DataConfig

Record: TypeAlias = dict[str, Any]  # by lower-case field name

PLACEHOLDER = re.compile(r"\{\{|\}\}|\\[nt]|\{([^{}]+)\}")
ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t"}
VERDICTS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good", "desirable", "chosen"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "-1.0", "no", "bad", "undesirable", "rejected"), False),
}


class Unusable(Exception):
    """What is wrong with a record. Whoever knows its file and line makes that a UserError."""


class Blank(Exception):
    """A record with nothing to learn from, which is left out. The text goes after 'records that'."""


def field_name(name: str) -> str:
    return name.strip().lower()


def as_text(value: Any, name: str) -> str:
    """A missing value is empty."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    if value is not None:
        raise Unusable(f"{name!r} must be text, not {value!r:.60}.")
    return ""


def as_answer(value: Any, name: str) -> str:
    """An answer may be a JSON object or list too."""
    try:
        return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else as_text(value, name)
    except TypeError:
        raise Unusable(f"{name!r} holds binary data, such as a picture or audio.") from None


def as_json(value: Any, name: str) -> Any:
    """A table's cell holds a list or an object as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise Unusable(f"{name!r} must be a list or an object, or its JSON, not {value!r:.60}.") from None


def as_weight(value: Any) -> float:
    try:
        weight = float(value)
    except (ValueError, TypeError, OverflowError):
        weight = math.nan
    if not abs(weight) < 1e30:
        raise Unusable(f"'weight' must be a number such as 1 or -0.5, not {str(value)[:60]!r}.")
    return weight


def as_verdict(value: Any) -> bool | None:
    """Whether a label says good or bad, if it says either."""
    return VERDICTS.get(str(value).strip().lower())


class Template:
    """Such as '{title}\\n{body}': field names between stretches of literal text."""

    def __init__(self, source: str) -> None:
        self.literals, self.names = [""], []
        end = 0
        for match in PLACEHOLDER.finditer(source):
            self.literals[-1] += source[end : match.start()] + ESCAPES.get(match[0], "")
            if match[1]:
                self.names.append(field_name(match[1]))
                self.literals.append("")
            end = match.end()
        self.literals[-1] += source[end:]

    def fill(self, record: Record) -> str:
        text = self.literals[0]
        for name, literal in zip(self.names, self.literals[1:], strict=True):
            text += as_answer(record[name], name) + literal
        return text


def templates(config: DataConfig) -> tuple[Template | None, Template | None]:
    """That of the prompt, and that of the text which counts."""
    paired = config.prompt is not None or config.completion is not None
    if config.text is not None and paired:
        raise UserError("Give either data.text, or data.prompt and data.completion, not both.")
    for key, source in (("text", config.text), ("completion", config.completion)):
        if source is not None and not Template(source).names:
            raise UserError(f"data.{key} names no field. Put each name in braces: '{{{source}}}'.")
    if paired:
        return Template(config.prompt or "{prompt}"), Template(config.completion or "{completion}")
    return None, None if config.text is None else Template(config.text)

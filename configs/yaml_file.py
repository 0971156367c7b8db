"""Reads and writes YAML files of keys.

Every value is taken as the text that was typed, and the key's type decides what it means. So `3e-4` is a number and
`no` a file name where those are expected, which YAML's own guesses get wrong.
"""

import base64
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import webencodings
import yaml

from plait.configs.errors import UserError
from plait.configs.keys import Values, convert, suggestion
from plait.configs.schema import Config, YamlOnly

MAX_BYTES = 1 << 26  # room for a saved config that lists as many files as a command line can
MAX_DEPTH = 8
MAX_ALIASES = 16
NULL = re.compile(r"(|~|null|none)\Z", re.IGNORECASE)
SURROGATE = re.compile("[\udc80-\udcff]")
BINARY = "tag:yaml.org,2002:binary"
FIELDS = YamlOnly.fields() | Config.fields()
SECTIONS = {name.rpartition(".")[0] for name in FIELDS} - {""}


class Dumper(yaml.CSafeDumper):
    """Quotes any text that `read` would take for null, and writes a file name that is not UTF-8 as bytes."""

    def represent_text(self, text: str) -> yaml.Node:
        return self.represent_binary(os.fsencode(text)) if SURROGATE.search(text) else self.represent_str(text)


Dumper.add_representer(str, Dumper.represent_text)
Dumper.add_implicit_resolver("tag:yaml.org,2002:null", NULL, list("nN"))


def read(path: Path) -> Values:
    """The keys that the file sets. Null gives None."""
    text = ""
    try:
        text = read_text(path)
        return checked(path, compose(path, text))
    except UserError as error:
        if path.suffix.lower() not in (".yaml", ".yml"):
            reason = str(error).partition("\n")[0][:200]
            raise UserError(f"To train on {path}, put --data before it. It is not a config:\n{reason}") from None
        if "\xa0" in text:
            raise UserError(f"{error}\nThe file has no-break spaces, as pasted text may. Use plain ones.") from None
        raise


def checked(path: Path, root: yaml.Node | None) -> Values:
    values: Values = {}
    lines: dict[str, int] = {}
    for name, line, node in entries(root) if root else ():
        try:
            if name in lines:
                raise UserError(f"{name} is given twice, first on line {lines[name]}. Keep one.")
            lines[name] = line
            if name in FIELDS:
                values[name] = None if is_null(node) else convert(name, FIELDS[name], typed(name, node))
            elif name and name not in SECTIONS:
                raise UserError(f"there is no key {name}.{suggestion(name, [*FIELDS, *sorted(SECTIONS)])}")
            elif not (isinstance(node, yaml.MappingNode) or is_null(node)):
                raise UserError(f"{name or 'a config'} should hold lines of `key: value`, with a space after the colon")
        except UserError as error:
            raise UserError(f"{path}, line {line}: {error}") from None
    return values


def entries(node: yaml.Node, name: str = "", line: int = 1) -> Iterator[tuple[str, int, yaml.Node]]:
    """This node and, if it is a section, all below it: dotted name, line, node."""
    yield name, line, node
    if isinstance(node, yaml.MappingNode) and name not in FIELDS:
        for label, below in node.value:
            inner = label.value.replace("-", "_") if isinstance(label, yaml.ScalarNode) and label.value else "?"
            yield from entries(below, f"{name}.{inner}".removeprefix("."), label.start_mark.line + 1)


def is_null(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and bool(NULL.match(node.value))


def typed(name: str, node: yaml.Node, depth: int = 2) -> str | list[Any]:
    """Text, or lists of it at most `depth` deep."""
    if isinstance(node, yaml.ScalarNode):
        with suppress(ValueError):
            return os.fsdecode(base64.b64decode(node.value)) if node.tag == BINARY else str(node.value)
    if isinstance(node, yaml.SequenceNode) and depth:
        return [typed(name, item, depth - 1) for item in node.value]
    raise UserError(f"{name} should be a plain value. Put quotes round text that holds braces or a colon.")


def compose(path: Path, text: str) -> yaml.Node | None:
    try:
        depth = aliases = 0
        for event in yaml.parse(text, yaml.CBaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if depth > MAX_DEPTH or aliases > MAX_ALIASES:
                raise UserError(f"{path} is nested more than {MAX_DEPTH} deep or has more than {MAX_ALIASES} aliases")
        root: yaml.Node | None = yaml.compose(text, yaml.CBaseLoader)
        return root
    except yaml.MarkedYAMLError as error:
        raise UserError(syntax_message(path, text, error)) from None
    except yaml.YAMLError:
        raise UserError(f"{path} holds control characters, so it is not YAML") from None


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UserError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a config")
        return str(webencodings.decode(content, "utf-8", errors="strict")[0])
    except OSError as error:
        raise UserError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def syntax_message(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    # An unclosed quote or bracket, or a missing colon, is noticed later than it is made.
    late = error.context_mark and "block" not in str(error.context)
    mark = error.context_mark if late else error.problem_mark
    number = mark.line + 1 if mark else 1
    line = "".join(text.splitlines()[number - 1 : number])[:200]
    if "\t" in line:
        advice = "YAML allows no tabs here; use spaces."
    elif "\\" in line:
        advice = "Put single quotes round a path with backslashes."
    else:
        advice = "Check the indentation and the space after each colon, and put quotes round text that holds { * or :."
    problem = ", ".join(filter(None, (error.context, error.problem)))
    return f"{path}, line {number} is not valid YAML ({problem}):\n    {line}\n{advice}"

"""JSON and tables as records: mappings from lower-case field names to values, each with its line."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

from plait.configs.errors import UserError
from plait.data import files

Record: TypeAlias = dict[str, Any]

DEEPEST = 100  # levels of nesting in one JSON record
LONGEST_WORD = 16  # of JSON, such as -Infinity; an error that near the end of a block may be the block's cut
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # files joined with `cat` have byte-order marks inside


def field_name(name: str) -> str:
    return name.strip().lower()


def json_records(path: Path, encoding: str) -> Iterator[tuple[int, Record]]:
    """JSON Lines, or an array that is never held whole. A bare string is a record's `text`."""
    for line, value in _JsonReader(path, encoding):
        if isinstance(value, str):
            value = {"text": value}
        if not isinstance(value, dict):
            raise UserError(f'{path}, line {line}: a record must be an object such as {{"text": "..."}}.')
        yield line, {field_name(name): field for name, field in value.items()}


class _JsonReader:
    """The values at the top of a file, or in the arrays there."""

    def __init__(self, path: Path, encoding: str) -> None:
        self.path, self.blocks = path, files.blocks(path, encoding)
        self.text, self.at, self.line = "", 0, 1
        self.decode = json.JSONDecoder().raw_decode

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        in_array = False
        while character := self.next_character():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self.advance(self.at + 1)
            else:
                yield self.line, self.value()
        if in_array:
            raise UserError(f"{self.path}, line {self.line}: the file ends before its array does. Was it cut short?")

    def advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def read_more(self) -> bool:
        block = next(self.blocks, None)
        if block is not None:
            self.text, self.at = self.text[self.at :] + block, 0
        return block is not None

    def next_character(self) -> str:
        while True:
            self.advance(BETWEEN_VALUES.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.read_more():
                return self.text[self.at : self.at + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = self.decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or len(self.text) - error.pos < LONGEST_WORD
                if unfinished and len(self.text) - self.at > files.LONGEST:
                    raise files.too_long(self.path, self.line) from None
                if not (unfinished and self.read_more()):
                    near = self.text[max(self.at, error.pos - 40) : error.pos + 10]
                    raise self.broken(f"is not valid JSON ({error.msg.removesuffix(' at')}, in {near!r})") from None
            except ValueError:
                raise self.broken("holds a number with too many digits") from None
            except RecursionError:
                raise self.broken(f"is nested more than {DEEPEST} deep") from None
        if end - self.at > files.LONGEST:
            raise files.too_long(self.path, self.line)
        if self.text.count("[", self.at, end) + self.text.count("{", self.at, end) > DEEPEST and _too_deep(value):
            raise self.broken(f"is nested more than {DEEPEST} deep")
        self.advance(end)
        return value

    def broken(self, problem: str) -> UserError:
        return UserError(f"{self.path}, line {self.line}: the record that starts here {problem}.")


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST):
        containers = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for item in chain.from_iterable(containers) if isinstance(item, dict | list)]
    return bool(level)


def table_records(path: Path, encoding: str) -> Iterator[tuple[int, Record]]:
    """The rows under a header, which also shows whether commas, semicolons or tabs part the cells."""
    first = next((line for line in files.lines(path, encoding) if line.strip()), "")
    unquoted = re.sub('"[^"]*"', "", first)
    delimiter = max("\t,;" if files.suffixes(path)[0] == ".tsv" else ",;\t", key=unquoted.count)
    csv.field_size_limit(files.LONGEST)
    spaced = 0 < unquoted.count(delimiter) == unquoted.count(delimiter + " ")  # as in "prompt, completion"
    lines = (line + "\n" for line in files.lines(path, encoding))
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    line = 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                if header:
                    raise csv.Error(f"the row has {len(row)} cells, and the header ({files.listing(header)}) fewer")
                header = [field_name(cell) for cell in row]
                if repeated := _first_repeated(header):
                    raise UserError(f"{path}, line {line}: the header names {repeated!r} twice.")
            elif any(cell.strip() for cell in row):
                record = {name: cell for name, cell in zip(header, row, strict=False) if name}
                if delimiter == ";" and "weight" in record:  # semicolons go with decimal commas
                    record["weight"] = record["weight"].replace(",", ".")
                yield line, record
            line = rows.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: {error}. The first row must name the columns, and a cell that holds "
            f'{delimiter!r}, a quote or a line break goes in quotes, with each quote inside doubled ("").'
        ) from None


def _first_repeated(names: list[str]) -> str:
    last = {name: place for place, name in enumerate(names)}
    return next((name for place, name in enumerate(names) if name and last[name] != place), "")

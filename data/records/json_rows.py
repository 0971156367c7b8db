"""The values in JSON Lines, or in a JSON array that is never held whole."""

import json
import math
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from plait.configs.errors import UserError
from plait.data.files import contents
from plait.data.files.contents import File
from plait.data.records.messages import is_turn

DEEPEST = 100  # levels of nesting in one record
LONGEST_WORD = 16  # of JSON, such as -Infinity; an error that near the end of a block may be the block's cut
BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")  # files joined with `cat` have byte-order marks inside
CONSTANTS = {"NaN": None, "Infinity": math.inf, "-Infinity": -math.inf}  # NaN is how pandas leaves a missing cell


class JsonRows:
    """The values at the top of a file, or in the arrays there, each with its line.

    With `chats`, an array of turns is one value.
    """

    def __init__(self, file: File, encoding: str, chats: bool) -> None:
        self.file, self.blocks, self.chats = file, contents.blocks(file, encoding), chats
        self.text, self.at, self.line = "", 0, 1
        self.decode = json.JSONDecoder(parse_constant=CONSTANTS.get).raw_decode

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        in_array = False
        while character := self.next_character():
            if character == "]" and in_array:
                in_array, self.at = False, self.at + 1
            elif character == "[" and not in_array and not (self.chats and self.opens_chat()):
                in_array, self.at = True, self.at + 1
            else:
                line, (value, end) = self.line, self.value(self.at)
                self.line += self.text.count("\n", self.at, end)
                self.at = end
                yield line, value
        if in_array:
            raise UserError(f"{self.file}, line {self.line}: the file ends before its array does. Was it cut short?")

    def read_more(self) -> bool:
        """Keeps the text from `at` on."""
        block = next(self.blocks, None)
        if block is not None:
            self.text, self.at = self.text[self.at :] + block, 0
        return block is not None

    def skipped(self, first: int) -> int:
        return BETWEEN_VALUES.match(self.text, first).end()  # type: ignore[union-attr]

    def next_character(self) -> str:
        while True:
            end = self.skipped(self.at)
            self.line += self.text.count("\n", self.at, end)
            self.at = end
            if end < len(self.text) or not self.read_more():
                return self.text[self.at : self.at + 1]

    def opens_chat(self) -> bool:
        """Whether the array that starts here starts with a turn."""
        while (first := self.skipped(self.at + 1)) == len(self.text):
            if len(self.text) > contents.LONGEST or not self.read_more():
                return False
        return self.text[first] == "{" and is_turn(self.value(first)[0])

    def value(self, first: int) -> tuple[Any, int]:
        """The value that starts at `first`, and where it ends in `text`, which may have moved on."""
        offset = first - self.at
        while True:
            try:
                value, end = self.decode(self.text, first)
                break
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or len(self.text) - error.pos < LONGEST_WORD
                if unfinished and len(self.text) - first > contents.LONGEST:
                    raise contents.too_long(self.origin(first)) from None
                if not (unfinished and self.read_more()):
                    near = self.text[max(first, error.pos - 40) : error.pos + 10]
                    problem = f"is not valid JSON ({error.msg.removesuffix(' at')}, in {near!r})"
                    raise self.broken(first, problem) from None
                first = self.at + offset
            except ValueError:
                raise self.broken(first, "holds a number with too many digits") from None
            except RecursionError:
                raise self.broken(first, f"is nested more than {DEEPEST} deep") from None
        if end - first > contents.LONGEST:
            raise contents.too_long(self.origin(first))
        if self.text.count("[", first, end) + self.text.count("{", first, end) > DEEPEST and _too_deep(value):
            raise self.broken(first, f"is nested more than {DEEPEST} deep")
        return value, end

    def origin(self, first: int) -> str:
        line = self.line + self.text.count("\n", self.at, first)
        return f"{self.file}, line {line}"

    def broken(self, first: int, problem: str) -> UserError:
        return UserError(f"{self.origin(first)}: the record that starts here {problem}.")


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST):
        containers = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for item in chain.from_iterable(containers) if isinstance(item, dict | list)]
    return bool(level)

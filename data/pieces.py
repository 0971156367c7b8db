"""The one form that all data takes once it is read, and the form in which it goes to the tokenizer."""

import json
import re
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from plait.configs.errors import UserError

Message: TypeAlias = dict[str, Any]  # role and content; perhaps weight, tool_calls, reasoning_content and others

PIECE = 1 << 12  # long texts are cut about this often, so that cores can share them
REACH = 1 << 16  # how far to look for a space to cut at
AFTER_WORD, AFTER_ANYTHING = re.compile(r"(?<=\w)[ \n]"), re.compile(r"(?<=\S)[ \n]")


class Unfaithful(UserError):
    """Data that could be trained on, but not as it was meant. A run that has begun on it may go on."""


class Piece(NamedTuple):
    """A document or a part of a long one, a prompt with its completion, or a chat."""

    text: str = ""  # the part that is trained on, unless this is a chat
    continued: bool = False  # it belongs to the same document as the piece before
    closed: bool = False  # the data itself puts <|endoftext|> after it
    origin: str = ""  # the file and line of a record
    prompt: str | None = None
    messages: list[Message] | None = None
    variables: dict[str, Any] | None = None  # for the chat template, such as `tools`
    weight: float | None = None  # negative for an answer that is marked bad
    rejected: "Piece | None" = None  # the worse answer, if this is the better one of a pair

    @property
    def is_example(self) -> bool:
        """Whether its tokens have weights of their own, which a stream cannot hold."""
        return self.prompt is not None or self.weight is not None or self.messages is not None

    def halves(self) -> tuple[str, str]:
        """All its text: that before the first token which counts, and the rest."""
        before, rest = self.prompt or "", self.text
        if self.messages:
            before, rest = json.dumps(self.variables, ensure_ascii=False) if self.variables else "", ""
            for message in self.messages:
                text = f"{message['role']}\n{message['content']}"
                if len(message) > 2:
                    extras = [value for key, value in message.items() if key not in ("role", "content", "weight")]
                    text += json.dumps(extras, ensure_ascii=False) if extras else ""
                if rest or counts(message):
                    rest += text
                else:
                    before += text
        return before, rest + self.rejected.halves()[1] if self.rejected else rest

    def texts(self) -> list[str]:
        """For learning a tokenizer."""
        if self.messages and not self.variables and all(len(message) == 2 for message in self.messages):
            own = [f"{message['role']}\n{message['content']}" for message in self.messages]
            return own + (self.rejected.texts()[-1:] if self.rejected else [])
        return [text for text in self.halves() if text]


def counts(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many characters or turns they start with alike."""
    unlike = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(unlike, min(len(first), len(second)))


class Opens(IntEnum):
    """What starts with a part."""

    NOTHING = 0
    RECORD = 1
    DIVISIBLE = 2  # a record with no prompt
    REJECTED = 3  # the second record of a pair


# A text that is tokenized by itself. It is a bare tuple because there are millions:
#   text
#   whether it follows other text, and so gets no space from a tokenizer that puts one first
#   an id to put before it, or NO_ID
#   the loss weight of its first id
#   that of its other ids
#   what starts with it
Part: TypeAlias = tuple[str, bool, int, float, float, int]
NO_ID = -1


def cut(text: str, keep: int = 0) -> list[str]:
    """`text` in parts that tokenize as the whole does, leaving uncut at least the last `keep` characters.

    Tokens do not span the end of a word. Only a text with no space in REACH characters is cut regardless.
    """
    parts, first = [], 0
    while len(text) - first > PIECE + keep:
        near = first + PIECE
        space = AFTER_WORD.search(text, near, near + PIECE) or AFTER_ANYTHING.search(text, near, near + REACH)
        end = space.start() if space else near + REACH
        if end >= len(text):
            break
        parts.append(text[first:end])
        first = end
    return [*parts, text[first:]]

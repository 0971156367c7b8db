"""Files as a sequence of documents, whatever their format."""

import json
import math
import re
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from plait.configs.errors import UserError
from plait.configs.schema import DataConfig
from plait.data import files
from plait.data.records import Record, field_name, json_records, table_records
from plait.data.tokenizer import END_OF_TEXT

Message: TypeAlias = dict[str, str]  # role and content

PIECE = 1 << 12  # long texts are cut about this often, so that cores can share them
REACH = 1 << 16  # how far to look for a space to cut at
AFTER_WORD, AFTER_ANYTHING = re.compile(r"(?<=\w)[ \n]"), re.compile(r"(?<=\S)[ \n]")
PLACEHOLDER = re.compile(r"\{\{|\}\}|\\[nt]|\{([^{}]+)\}")
ESCAPES = {"{{": "{", "}}": "}", "\\n": "\n", "\\t": "\t"}


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str = ""  # the part that is trained on, unless this is a chat
    continued: bool = False  # it belongs to the same document as the piece before
    closed: bool = False  # the data itself puts <|endoftext|> after it
    prompt: str | None = None
    messages: tuple[Message, ...] = ()
    weight: float | None = None
    origin: str = ""  # the file and line of a record

    @property
    def is_example(self) -> bool:
        """Whether its tokens have weights of their own, which a stream cannot hold."""
        return self.prompt is not None or self.weight is not None or bool(self.messages)

    @property
    def size(self) -> int:
        return sum(map(len, self.texts())) if self.origin else len(self.text)

    def texts(self) -> list[str]:
        if self.messages:
            return [f"{message['role']}\n{message['content']}" for message in self.messages]
        return [self.prompt, self.text] if self.prompt else [self.text]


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


def read(paths: Iterable[Path], config: DataConfig, unused: set[str] | None = None) -> Iterator[Piece]:
    """The files' documents in order. The names of fields that play no part are added to `unused`."""
    for path in paths:
        if (kind := files.format_of(path)) != "text":
            for line, record in (json_records if kind == "json" else table_records)(path, config.encoding):
                fields = _Fields(record, f"{path}, line {line}")
                piece = _from_record(fields, config)
                if unused is not None:
                    unused |= record.keys() - fields.used
                if piece.text.strip() or piece.prompt or piece.messages:
                    yield piece
        elif config.documents == "file":
            yield from _whole_file(path, config.encoding)
        else:
            texts = (files.lines if config.documents == "line" else _paragraphs)(path, config.encoding)
            parts = (part for text in texts for part in text.split(END_OF_TEXT))
            yield from (Piece(part.rstrip().lstrip("\n")) for part in parts if part and not part.isspace())


def _whole_file(path: Path, encoding: str) -> Iterator[Piece]:
    """One document, or as many as <|endoftext|> parts it into. The cuts do not depend on where blocks end."""

    def pieces(parts: list[str], continued: bool, closed: bool = False) -> Generator[Piece, None, bool]:
        for number, part in enumerate(parts, 1):
            yield Piece(part, continued, closed and number == len(parts))
            continued = True
        return continued and not closed

    rest, continued = "", False
    for block in files.blocks(path, encoding):
        *finished, rest = (rest + block).split(END_OF_TEXT)
        for text in finished:
            continued = yield from pieces(cut(text), continued, closed=True)
        *parts, rest = cut(rest, keep=2 * REACH)
        continued = yield from pieces(parts, continued)
    if continued or rest.strip():
        yield from pieces(cut(rest), continued)


def _paragraphs(path: Path, encoding: str) -> Iterator[str]:
    lines: list[str] = []
    size = 0
    for number, line in enumerate(files.lines(path, encoding), 1):
        if line.strip():
            lines.append(line)
            size += len(line) + 1
            if size > files.LONGEST + 1:
                raise files.too_long(path, number + 1 - len(lines))
        elif lines:
            yield "\n".join(lines)
            lines, size = [], 0
    yield "\n".join(lines)


def _from_record(fields: "_Fields", config: DataConfig) -> Piece:
    record, text, prompt, messages = fields.record, "", None, []
    if config.prompt is not None or config.completion is not None:
        prompt, text = fields.fill(config.prompt or "{prompt}"), fields.fill(config.completion or "{completion}")
    elif config.text is not None:
        text = fields.fill(config.text)
    elif record.get("messages"):
        messages = fields.messages()
    elif "prompt" in record or "completion" in record:
        prompt, text = fields.text("prompt"), fields.text("completion")
    elif "instruction" in record:
        request = "\n\n".join(filter(None, [fields.text("instruction"), fields.text("input", optional=True)]))
        messages = [{"role": "user", "content": request}, {"role": "assistant", "content": fields.text("output")}]
    else:
        text = fields.text("text")
    if text.rstrip().endswith(END_OF_TEXT):  # one follows every record anyway
        text = text.rstrip().removesuffix(END_OF_TEXT)
    return Piece(text, prompt=prompt, messages=tuple(messages), weight=fields.weight(), origin=fields.origin)


class _Fields:
    """A record's fields, checked as they are taken."""

    def __init__(self, record: Record, origin: str) -> None:
        self.record, self.origin = record, origin
        self.used: set[str] = set()

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.origin}: {problem}")

    def take(self, name: str) -> Any:
        self.used.add(name)
        return self.record.get(name)

    def text(self, name: str, optional: bool = False) -> str:
        value = self.take(name)
        if value is None and optional:
            return ""
        if name not in self.record:
            raise self.error(
                f"the record has no field {name!r}; it has {files.listing(list(self.record)) or 'none'}.\n"
                "The known fields are text; prompt and completion; instruction, input and output; and messages. "
                "For others give a template: --data.text '{title}: {body}', or --data.prompt and --data.completion."
            )
        return self.as_text(value, name)

    def as_text(self, value: Any, name: str) -> str:
        if isinstance(value, int | float):
            return json.dumps(value)
        if not isinstance(value, str):
            raise self.error(f"{name!r} must be text, not {json.dumps(value)[:60]}.")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise self.error(f"{name!r} holds half of a character (an unpaired \\ud800 to \\udfff).") from None
        return value

    def fill(self, template: str) -> str:
        return PLACEHOLDER.sub(lambda match: ESCAPES.get(match[0]) or self.text(field_name(match[1])), template)

    def messages(self) -> list[Message]:
        value = self.take("messages")
        try:
            turns = json.loads(value) if isinstance(value, str) else value  # a table's cell holds them as JSON
            pairs = [(turn["role"].strip().lower(), turn["content"]) for turn in turns]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise self.error('\'messages\' must be a list of {"role": "...", "content": "..."}.') from None
        roles = [role for role, _ in pairs]
        if "assistant" not in roles or not all(map(str.isidentifier, roles)):
            raise self.error(f"each role must be one word, and some turn's must be 'assistant'; not {roles[:8]}.")
        return [{"role": role, "content": self.as_text(content, "content")} for role, content in pairs]

    def weight(self) -> float | None:
        value = self.take("weight")
        if value is None or value == "":
            return None
        try:
            weight = float(value)
        except (ValueError, TypeError, OverflowError):
            weight = math.nan
        if not abs(weight) < 1e30:
            raise self.error(f"'weight' must be a number such as 1 or -0.5, not {str(value)[:60]!r}.")
        return weight


def check_templates(config: DataConfig) -> None:
    if config.text is not None and (config.prompt is not None or config.completion is not None):
        raise UserError("Give either data.text, or data.prompt and data.completion, not both.")
    for key, template in (("text", config.text), ("completion", config.completion)):
        if template is not None and not any(PLACEHOLDER.findall(template)):
            raise UserError(f"data.{key} names no field. Put each name in braces: '{{{template}}}'.")

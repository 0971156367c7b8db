"""Files as a sequence of documents, whatever their format."""

from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import Any

from plait.configs.schema import DataConfig
from plait.data import pieces
from plait.data.files import contents
from plait.data.files.contents import File
from plait.data.pieces import Piece, cut
from plait.data.records.forms import recognises
from plait.data.records.json_rows import JsonRows
from plait.data.records.reader import Findings, RecordReader
from plait.data.records.tables import table_rows
from plait.data.tokenizer import END_OF_TEXT


def read(
    files: Iterable[File], config: DataConfig, findings: Findings | None = None, strict: bool = True
) -> Iterator[Piece]:
    """The files' documents in order. Unless `strict`, nothing is refused as Unfaithful."""
    fold = RecordReader(config, findings or Findings(), strict)
    for file in files:
        if strict and file.format != "columns":
            contents.check_encoding(file, config.encoding)
        if file.format != "text":
            where = f"{file}, {'row' if file.format == 'columns' else 'line'} "
            for number, row in _rows(file, config):
                if piece := fold(row, f"{where}{number}"):
                    yield piece
        elif config.documents == "file":
            yield from _whole_file(file, config.encoding)
        else:
            texts = (contents.lines if config.documents == "line" else _paragraphs)(file, config.encoding)
            parts = (part for text in texts for part in text.split(END_OF_TEXT))
            yield from (Piece(part.rstrip().lstrip("\n")) for part in parts if part and not part.isspace())


def _rows(file: File, config: DataConfig) -> Iterable[tuple[int, Any]]:
    if file.format == "json":
        return JsonRows(file, config.encoding, chats=not (config.text or config.prompt or config.completion))
    if file.format == "table":
        return table_rows(file, config.encoding, partial(recognises, config=config))
    from plait.data.records.columns import column_rows  # pyarrow is slow to import

    return column_rows(file)


def _whole_file(file: File, encoding: str) -> Iterator[Piece]:
    """One document, or as many as <|endoftext|> parts it into. The cuts do not depend on where blocks end."""

    def each(parts: list[str], continued: bool, closed: bool = False) -> Generator[Piece, None, bool]:
        for number, part in enumerate(parts, 1):
            yield Piece(part, continued, closed and number == len(parts))
            continued = True
        return continued and not closed

    rest, continued = "", False
    for block in contents.blocks(file, encoding):
        *finished, rest = (rest + block).split(END_OF_TEXT)
        for text in finished:
            continued = yield from each(cut(text), continued, closed=True)
        *parts, rest = cut(rest, keep=2 * pieces.REACH)
        continued = yield from each(parts, continued)
    if continued or rest.strip():
        yield from each(cut(rest), continued)


def _paragraphs(file: File, encoding: str) -> Iterator[str]:
    lines: list[str] = []
    size = 0
    for number, line in enumerate(contents.lines(file, encoding), 1):
        if line.strip():
            lines.append(line)
            size += len(line) + 1
            if size > contents.LONGEST + 1:
                raise contents.too_long(f"{file}, line {number + 1 - len(lines)}")
        elif lines:
            yield "\n".join(lines)
            lines, size = [], 0
    yield "\n".join(lines)

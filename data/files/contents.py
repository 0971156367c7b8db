"""One file: its format, its bytes and its text."""

import codecs
import importlib
import io
import lzma
import os
import re
import shlex
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Literal, TypeAlias

import webencodings

from plait.configs.errors import UserError
from plait.data.pieces import Unfaithful

Format: TypeAlias = Literal["text", "json", "table", "columns", "tokens", "archive"]

ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
COMPRESSIONS = {".gz": "gzip", ".xz": "lzma", ".bz2": "bz2", ".zst": ZSTD, ".zstd": ZSTD}
FORMATS: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".parquet", ".pq", ".arrow", ".feather"), "columns"),
    **dict.fromkeys((".bin", ".npy"), "tokens"),
    ".zip": "archive",
}
RECORD_FORMATS = ("columns", "json", "table")
BLOCK = 1 << 20  # bytes read at a time
HEAD = 1 << 13  # bytes that tell text from other content
LONGEST = 1 << 24  # characters in a record, or in a line or paragraph that is a document
EXPANSION, SMALL = 250, 1 << 28  # a compressed file may grow by this factor, or to this many bytes if that is more
CONTROL = re.compile("[\x01-\x08\x0e-\x1a]")
NAMED = 8  # files named in one message


@dataclass(frozen=True)
class File:
    name: str  # for the user; inside an archive or on the hub it differs from the path
    path: Path
    within: tuple[str, ...] = ()  # its path in the folder, glob or archive; empty if the user named the file itself
    fetch: Callable[[], Path] | None = None  # gives the path, for a file that is not on this machine yet

    def __str__(self) -> str:
        return shortened(self.name)

    @cached_property
    def name_parts(self) -> tuple[str, str, str]:
        """In lower case: 'A.CSV.gz' -> ('a', '.csv', '.gz'), and 'a.csv' -> ('a', '.csv', '')."""
        stem, last = os.path.splitext(os.path.basename(self.name).lower())
        return (*os.path.splitext(stem), last) if last in COMPRESSIONS else (stem, last, "")

    stem = property(lambda self: self.name_parts[0])
    suffix = property(lambda self: self.name_parts[1])
    compression = property(lambda self: self.name_parts[2])

    @property
    def top(self) -> str | None:
        """The folder or archive in which it was found."""
        return self.name[: -len("/".join(self.within))] if self.within else None

    @property
    def format(self) -> Format:
        return FORMATS.get(self.suffix, "text")


def shortened(name: str) -> str:
    with suppress(OSError):  # the current folder may be gone
        return name.removeprefix(os.getcwd() + os.sep)
    return name


def listing(names: Sequence[object]) -> str:
    more = f" and {len(names) - NAMED:,} more" if len(names) > NAMED else ""
    return ", ".join(map(str, names[:NAMED])) + more


def is_text(file: File, encoding: str) -> bool:
    head, _ = webencodings.decode(next(_bytes(file, HEAD), b""), _codec(encoding))
    return "\0" not in head and not head.startswith("%PDF-") and len(CONTROL.findall(head)) <= 1 + len(head) // 50


def check_encoding(file: File, encoding: str) -> None:
    """Most other encodings take any bytes, so they would turn UTF-8 into nonsense with no error."""
    if _codec(encoding).codec_info.name.startswith("utf"):
        return
    block = next((block for block in _bytes(file, BLOCK) if not block.isascii()), b"")
    with suppress(UnicodeError):
        if not codecs.utf_8_decode(block)[0].isascii() and not block.startswith(codecs.BOM_UTF8):
            raise Unfaithful(
                f"{file} is UTF-8, and reading it as {encoding} would garble it. Leave out --data.encoding, and "
                f"convert each file that is not UTF-8: iconv -f {encoding} -t utf-8 OLD > NEW"
            )


def blocks(file: File, encoding: str) -> Iterator[str]:
    """The file's text, a block at a time, with no byte-order mark and with every line ending as \\n."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        texts, _ = webencodings.iter_decode(_bytes(file, BLOCK), _codec(encoding), errors="strict")
        yield from map(newlines.decode, texts)
    except UnicodeError as error:
        flag = "" if file.within else " (or, if every file has that one encoding, give it as --data.encoding)"
        raise UserError(
            f"{file} is not {encoding} text ({getattr(error, 'reason', error)}). Save it as UTF-8, or "
            f"convert it{flag}. From cp1252, which is usual on Windows:\n"
            f"  iconv -f cp1252 -t utf-8 {shlex.quote(str(file))} > NEW"
        ) from None
    yield newlines.decode("", final=True)


def lines(file: File, encoding: str) -> Iterator[str]:
    """The file's lines, without their endings."""
    rest, count = "", 0
    for block in blocks(file, encoding):
        parts = (rest + block).split("\n")
        if len(parts[0]) > LONGEST:
            raise too_long(f"{file}, line {count + 1}")
        rest = parts.pop()
        count += len(parts)
        yield from parts
    if rest:
        yield rest


def too_long(origin: str) -> UserError:
    return UserError(f"{origin}: a record, line or paragraph may have at most {LONGEST:,} characters.")


def largest_expansion(file: File) -> int:
    return max(SMALL, EXPANSION * file.path.stat().st_size)


def expands_too_far(file: File) -> UserError:
    return UserError(
        f"{file} expands to more than {SMALL >> 20} MiB and {EXPANSION} times its size, which real data does not. "
        "If you trust it, unpack it yourself."
    )


@cache
def _codec(name: str) -> webencodings.Encoding:
    try:
        "a".encode(name)  # refuses codecs that are not for text, too
    except (LookupError, ValueError):
        raise UserError(f"data.encoding: {name!r} is unknown. Try utf-8, cp1252, utf-16-le or shift_jis.") from None
    return webencodings.Encoding(name, codecs.lookup(name))


def _bytes(file: File, size: int) -> Iterator[bytes]:
    library = importlib.import_module(COMPRESSIONS.get(file.compression, "io"))
    try:
        with file.path.open("rb") as raw, library.open(raw, "rb") if file.compression else raw as stream:
            measured = not file.compression
            for block in iter(partial(stream.read, size), b""):
                if not measured and stream.tell() > EXPANSION * raw.tell():  # look ahead, so as to refuse it quickly
                    with library.open(file.path, "rb") as ahead:
                        ahead.seek(largest_expansion(file))
                        if ahead.read(1):
                            raise expands_too_far(file)
                    measured = True
                yield block
    except (OSError, EOFError, lzma.LZMAError, zlib.error, getattr(library, "ZstdError", OSError)) as error:
        raise UserError(f"Cannot read {file}: {getattr(error, 'strerror', None) or error}") from None

"""Finding the user's files, and reading them as text."""

import codecs
import glob
import importlib
import io
import lzma
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias

import webencodings

from plait.configs.errors import UserError

Format: TypeAlias = Literal["text", "json", "table", "tokens"]

BUNDLED = {"bundled:austen": Path(__file__).parent / "corpora" / "austen.txt.xz"}
COMPRESSIONS = {".gz": "gzip", ".xz": "lzma", ".bz2": "bz2"}
FORMATS: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".bin", ".npy"), "tokens"),
}
BLOCK = 1 << 20  # bytes read at a time
HEAD = 1 << 13  # bytes that tell text from other content
LONGEST = 1 << 24  # characters in a record, or in a line or paragraph that is a document
CONTROL = re.compile("[\x01-\x08\x0e-\x1a]")
NAMED = 8  # files named in one message


def suffixes(path: Path) -> tuple[str, str]:
    """'a.CSV.gz' -> ('.csv', '.gz'), and 'a.csv' -> ('.csv', '')."""
    last = path.suffix.lower()
    return (Path(path.stem).suffix.lower(), last) if last in COMPRESSIONS else (last, "")


def format_of(path: Path) -> Format:
    return FORMATS.get(suffixes(path)[0], "text")


def listing(names: Sequence[object]) -> str:
    more = f" and {len(names) - NAMED:,} more" if len(names) > NAMED else ""
    return ", ".join(map(str, names[:NAMED])) + more


def find(patterns: Iterable[str], encoding: str) -> tuple[list[Path], list[str]]:
    """The files that `patterns` name, in an order that no locale changes, and notes on those left out."""
    found: list[Path] = []
    notes = []
    for pattern in patterns:
        path = BUNDLED.get(pattern) or Path(pattern)
        if os.path.isfile(path):
            _check_named(path, encoding)
            found.append(path)
            continue
        if os.path.exists(path) and not path.is_dir():
            raise UserError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
        matches = [path] if os.path.isdir(path) else [Path(match) for match in glob.glob(pattern, recursive=True)]
        if not matches:
            raise UserError(f"There is no file or folder {pattern}.")
        candidates = sorted({file for match in matches for file in _walk(match)}, key=lambda file: file.parts)
        usable = _usable(candidates, encoding)
        left_out = [file for file in candidates if file not in usable]
        if not usable:
            raise UserError(f"{pattern} holds no text to read" + (f", only {listing(left_out)}." if left_out else "."))
        if left_out:
            wanted = "token files" if format_of(next(iter(usable))) == "tokens" else "text"
            notes.append(f"Left out as empty, hidden or not {wanted}: {listing(left_out)}")
        found += [file for file in candidates if file in usable]
    return list(dict.fromkeys(found)), notes


def _check_named(path: Path, encoding: str) -> None:
    if not path.stat().st_size:
        raise UserError(f"{path} is empty.")
    if format_of(path) != "tokens" and not _is_text(path, encoding):
        raise UserError(
            f"{path} is not {encoding} text: it holds NULs or other binary data. Save a document as plain text and a "
            "spreadsheet as CSV; for text in another encoding, give that as --data.encoding (utf-16-le, say)."
        )


def _walk(top: Path) -> Iterator[Path]:
    """Hidden folders and plait's own runs are not data."""
    if top.is_file():
        yield top
    for folder, folders, names in os.walk(top):
        folders[:] = [name for name in folders if not name.startswith(".") and not _is_run(Path(folder, name))]
        yield from (Path(folder, name) for name in names)


def _is_run(folder: Path) -> bool:
    return os.path.exists(folder / "config.yaml") and os.path.exists(folder / "metrics.jsonl")


def _usable(files: list[Path], encoding: str) -> set[Path]:
    """The text files. Token files win only if there are none, or in a folder that nanoGPT prepared."""
    files = [file for file in files if not file.name.startswith(".") and file.is_file() and file.stat().st_size]
    tokens = {file for file in files if format_of(file) == "tokens"}
    if any(file.name == "train.bin" for file in tokens):
        return tokens
    return {file for file in files if file not in tokens and _is_text(file, encoding)} or tokens


def _is_text(path: Path, encoding: str) -> bool:
    head, _ = webencodings.decode(next(_bytes(path, HEAD), b""), _codec(encoding))
    return "\0" not in head and not head.startswith("%PDF-") and len(CONTROL.findall(head)) <= 1 + len(head) // 50


def _codec(name: str) -> webencodings.Encoding:
    try:
        "a".encode(name)  # refuses codecs that are not for text, too
    except (LookupError, ValueError):
        raise UserError(f"data.encoding: {name!r} is unknown. Try utf-8, cp1252, utf-16-le or shift_jis.") from None
    return webencodings.Encoding(name, codecs.lookup(name))


def _bytes(path: Path, size: int) -> Iterator[bytes]:
    opener = importlib.import_module(COMPRESSIONS.get(suffixes(path)[1], "io")).open
    try:
        with opener(path, "rb") as file:
            yield from iter(partial(file.read, size), b"")
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def blocks(path: Path, encoding: str) -> Iterator[str]:
    """The file's text, a block at a time, with no byte-order mark and with every line ending as \\n."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        texts, _ = webencodings.iter_decode(_bytes(path, BLOCK), _codec(encoding), errors="strict")
        yield from map(newlines.decode, texts)
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding} text ({getattr(error, 'reason', error)}). "
            "Give its encoding as --data.encoding; cp1252 is usual for files from Windows."
        ) from None
    yield newlines.decode("", final=True)


def lines(path: Path, encoding: str) -> Iterator[str]:
    """The file's lines, without their endings."""
    rest, count = "", 0
    for block in blocks(path, encoding):
        parts = (rest + block).split("\n")
        if len(parts[0]) > LONGEST:
            raise too_long(path, count + 1)
        rest = parts.pop()
        count += len(parts)
        yield from parts
    if rest:
        yield rest


def too_long(path: Path, line: int) -> UserError:
    return UserError(f"{path}, line {line}: a record, line or paragraph may have at most {LONGEST:,} characters.")

"""One pass over the documents, for what has to be known before any is tokenized."""

import unicodedata
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from plait.configs.errors import UserError
from plait.data.files import contents
from plait.data.pieces import Piece

LOWER = bytes(range(256)).lower()
TRIVIAL = b" \t\n\r\v\f.,;:!?'\""
TRIVIAL_BEYOND_ASCII = "‘’“”。、\u200b\ufeff"
DOCUMENT = np.dtype([("prompt", "u8"), ("whole", "u8"), ("size", "u8")])  # two keys that copies share, and characters
FILE = "documents"


class Survey(NamedTuple):
    documents: int
    pieces: int
    characters: int
    examples: bool  # some have a prompt or a weight
    chats: int  # how many are chats
    prompts: int  # and how many a prompt with its completion
    extras: bool  # some chats have tools or reasoning
    weighted: int  # records with a weight other than 1 and -1
    bad: int  # answers marked bad
    pairs: int
    system: str | None  # the system prompt, if all have the same
    prompt_ending: str  # the white space that ends the prompts, if all have the same

    def notes(self) -> list[str]:
        counted = {
            "have a `weight`, which multiplies their loss": self.weighted,
            "are marked bad, and their answers are made less likely": self.bad,
            "are pairs, and their rejected answers are made less likely": self.pairs,
        }
        return [f"{count:,} of {self.documents:,} records {what}." for what, count in counted.items() if count]


def survey(pieces: Iterable[Piece], folder: Path) -> Survey:
    """Also writes a DOCUMENT for each document into `folder`."""
    rows, hasher, essence = array("Q"), None, b""
    count = total = characters = examples = chats = prompts = weighted = bad = pairs = 0
    extras = False
    systems: set[str | None] = set()
    endings: set[str] = set()
    with (folder / FILE).open("wb") as file:
        for piece in pieces:
            before, rest = piece.halves() if piece.origin else ("", piece.text)
            size = len(before) + len(rest)
            characters += size
            total += 1
            if piece.continued:
                hasher = hasher or xxhash.xxh3_64(essence)
                hasher.update(_essence(rest))
                rows[-3] = rows[-2] = hasher.intdigest()
                rows[-1] += size
                continue
            if len(rows) > 1 << 16:
                rows.tofile(file)
                del rows[:]
            try:
                prompt = xxhash.xxh3_64_intdigest(_essence(before)) if before else 0
                hasher, essence = None, _essence(rest)
            except UnicodeEncodeError:
                raise UserError(
                    f"{piece.origin}: it holds half of a character (an unpaired \\ud800 to \\udfff)."
                ) from None
            whole = xxhash.xxh3_64_intdigest(essence, prompt)
            rows.extend((prompt or whole, whole, size))
            count += 1
            if not piece.origin:
                continue
            if size > contents.LONGEST:
                raise contents.too_long(piece.origin)
            examples += piece.is_example
            if messages := piece.messages:
                chats += 1
                if piece.variables or max(map(len, messages)) > 2:
                    extras = True
                    weighted += piece.weight is None and any(turn.get("weight") for turn in messages)
                if len(systems) < 2:
                    systems.add(messages[0]["content"] if messages[0]["role"] == "system" else None)
            elif piece.prompt:
                prompts += 1
                if len(endings) < 2:
                    endings.add(piece.prompt[len(piece.prompt.rstrip()) :])
            if piece.weight is not None:
                weighted, bad = weighted + (abs(piece.weight) != 1), bad + (piece.weight < 0)
            pairs += piece.rejected is not None
        rows.tofile(file)
    system = systems.pop() if len(systems) == 1 and chats == count else None
    ending = endings.pop() if len(endings) == 1 else ""
    return Survey(count, total, characters, examples > 0, chats, prompts, extras, weighted, bad, pairs, system, ending)


def documents(folder: Path) -> np.ndarray[Any, Any]:
    return np.fromfile(folder / FILE, DOCUMENT)


def _essence(text: str) -> bytes:
    """What is left of a text without its letter case, Unicode form, white space and plain punctuation."""
    if not text.isascii():
        for character in TRIVIAL_BEYOND_ASCII:
            text = text.replace(character, "")
        text = text if text.isascii() else unicodedata.normalize("NFKC", text).casefold()
    return text.encode().translate(LOWER, TRIVIAL)

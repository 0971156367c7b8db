"""Documents to files of ids, on every core and in bounded memory."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plait.configs.errors import UserError
from plait.data import chat
from plait.data.documents import Piece, cut
from plait.data.splits import Records, Split, Stream
from plait.data.tokenizer import Tokenizer

BATCH_CHARACTERS = 1 << 20
BATCH_PARTS = 1 << 13
IN_FLIGHT = 2  # batches, so that the cores have one while Python unpacks the other


class Part(NamedTuple):
    """A text to tokenize, and perhaps one given id before it."""

    text: str = ""
    continued: bool = False
    before: int | None = None
    weight: float = 0.0
    first_weight: float | None = None  # if the first id's differs
    opens: bool = False  # a record starts here
    divisible: bool = False  # and it has no prompt


class Writer:
    """Writes one split as `stem`.ids and, for records, `.weights`, `.firsts` and `.divisible`."""

    def __init__(self, stem: Path, tokenizer: Tokenizer, as_records: bool, pool: ThreadPoolExecutor) -> None:
        self.stem, self.tokenizer, self.as_records, self.pool = stem, tokenizer, as_records, pool
        self.dtype = "<u2" if tokenizer.size <= 1 << 16 else "<u4"
        self.parts: list[Part] = []
        self.characters = 0  # in `parts`
        self.pending: deque[tuple[list[Part], Future[tuple[np.ndarray, np.ndarray]]]] = deque()
        self.owed: Part | None = None  # the end-of-text token that the last document still needs
        self.tokens = 0
        self.seen = np.zeros(tokenizer.size, bool)
        self.hashes = {suffix: hashlib.sha256() for suffix in (".ids", ".weights", ".firsts", ".divisible")}
        for suffix in self.hashes:
            stem.with_suffix(suffix).write_bytes(b"")

    def add(self, piece: Piece) -> None:
        if self.owed and not piece.continued:
            self.parts.append(self.owed)
        weight = 1.0 if piece.weight is None else piece.weight
        self.owed = None if piece.messages else Part(before=self.tokenizer.end_of_text, weight=weight)
        if self.as_records:
            for part in self.record_parts(piece, weight):
                self.append(part)
        else:
            self.append(Part(piece.text, piece.continued))
        if self.owed and piece.closed:
            self.parts.append(self.owed)
            self.owed = None
        if self.characters >= BATCH_CHARACTERS or len(self.parts) >= BATCH_PARTS:
            self.submit()

    def record_parts(self, piece: Piece, weight: float) -> Iterator[Part]:
        """A record starts as a prompt does when the model is sampled."""
        tokenizer = self.tokenizer
        if piece.messages:
            try:
                spans = chat.spans(tokenizer, piece.messages)
            except UserError as error:
                raise UserError(f"{piece.origin}: {error}") from None
            for number, span in enumerate(spans):
                first_weight = weight if span.ends_turn else None
                yield Part(span.text, span.continued, None, weight * span.counted, first_weight, opens=number == 0)
        elif piece.prompt:
            yield Part(piece.prompt, before=tokenizer.bos, opens=True)
            yield Part(piece.text, continued=True, weight=weight)
        else:
            if not piece.continued:
                yield Part(before=tokenizer.end_of_text, opens=True, divisible=True)
            yield Part(piece.text, piece.continued, weight=weight)

    def append(self, part: Part) -> None:
        first, *rest = cut(part.text)
        self.parts.append(part._replace(text=first) if rest else part)
        self.parts += [Part(text, True, weight=part.weight) for text in rest]
        self.characters += len(part.text)

    def submit(self) -> None:
        parts, self.parts, self.characters = self.parts, [], 0
        texts, continued = [part.text for part in parts], [part.continued for part in parts]
        self.pending.append((parts, self.pool.submit(self.tokenizer.encode_batch, texts, continued)))
        if len(self.pending) > IN_FLIGHT:
            self.write_next()

    def write_next(self) -> None:
        parts, encoded = self.pending.popleft()
        ids, lengths = encoded.result()
        given = np.array([part.before is not None for part in parts], bool)
        before = [part.before for part in parts if part.before is not None]
        ids = np.insert(ids, (lengths.cumsum() - lengths)[given], np.array(before, np.int32))
        self.seen[ids] = True
        self.write(".ids", ids.astype(self.dtype))
        if self.as_records:
            self.write_records(parts, lengths + given)
        self.tokens += len(ids)

    def write_records(self, parts: list[Part], lengths: np.ndarray) -> None:
        firsts = lengths.cumsum() - lengths
        weights = np.array([part.weight for part in parts], "<f4").repeat(lengths)
        for first, part in zip(firsts.tolist(), parts, strict=True):
            if part.first_weight is not None:
                weights[first] = part.first_weight
        self.write(".weights", weights)
        self.write(".firsts", (self.tokens + firsts[np.array([part.opens for part in parts], bool)]).astype("<i8"))
        self.write(".divisible", np.array([part.divisible for part in parts if part.opens], bool))

    def write(self, suffix: str, array: np.ndarray) -> None:
        self.hashes[suffix].update(array.data)
        with self.stem.with_suffix(suffix).open("ab") as file:
            file.write(array.data)

    def finish(self) -> dict[str, Any]:
        """What `open_split` needs, and the ids that occur. A stream has end-of-text only between documents."""
        if self.owed and self.as_records:
            self.parts.append(self.owed)
        self.submit()
        while self.pending:
            self.write_next()
        ids = self.seen.nonzero()[0].tolist()
        digests = [hash.hexdigest() for hash in self.hashes.values()]
        return {"dtype": self.dtype, "records": self.as_records, "ids": ids, "digests": digests}


def write_splits(
    pieces: Iterable[tuple[Piece, bool]], folder: Path, tokenizer: Tokenizer, as_records: bool
) -> list[dict[str, Any]]:
    """Tokenize each piece into the training split, or if marked so into the held-out one, and describe the two."""
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        writers = [Writer(folder / name, tokenizer, as_records, pool) for name in ("0", "1")]
        for piece, held_out in pieces:
            writers[held_out].add(piece)
        return [writer.finish() for writer in writers]


def open_splits(folder: Path, descriptions: list[dict[str, Any]]) -> list[Split]:
    return [_open_split(folder / str(number), description) for number, description in enumerate(descriptions)]


def _open_split(stem: Path, description: dict[str, Any]) -> Split:
    def mapped(suffix: str, dtype: str) -> np.ndarray:
        path = stem.with_suffix(suffix)
        return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)

    ids = mapped(".ids", description["dtype"])
    if not description["records"]:
        return Stream([ids])
    lengths = np.diff(mapped(".firsts", "<i8"), append=len(ids))
    return Records(ids, mapped(".weights", "<f4"), lengths, mapped(".divisible", "?"))

"""Documents to files of ids, on every core and in bounded memory."""

import hashlib
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from plait.configs.errors import UserError
from plait.data.chat.templates import is_chat_model
from plait.data.pieces import NO_ID, PIECE, Opens, Part, Piece, cut
from plait.data.splits import Records, Split, Stream
from plait.data.tokenizer import Tokenizer

if TYPE_CHECKING:
    from plait.data.chat.layouts import Chats

BATCH_CHARACTERS = 1 << 20
BATCH_PARTS = 1 << 12
IN_FLIGHT = 2  # batches, so that the cores have one while Python unpacks the other
FINGERPRINTED = (".ids", ".weights", ".firsts", ".divisible")


def joins_spaces(tokenizer: Tokenizer) -> bool:
    """Whether a space belongs to the token after it, so that a prompt must not end in one."""
    return tokenizer.kind not in ("char", "byte", "ids")


class Examples:
    """The parts of records. One starts as a prompt does when the model is sampled."""

    def __init__(self, tokenizer: Tokenizer, strict: bool) -> None:
        self.tokenizer, self.strict = tokenizer, strict
        self.as_chats, self.moves_spaces = is_chat_model(tokenizer), joins_spaces(tokenizer)
        self.specials = tuple(tokenizer.specials)
        self.endings = tuple(filter(None, map(tokenizer.spelling, (*tokenizer.stops, tokenizer.end_of_text))))
        self.end_of_text = NO_ID if tokenizer.end_of_text is None else tokenizer.end_of_text
        self.separator = tokenizer.spelling(tokenizer.end_of_text)
        self.bos = tokenizer.spelling(tokenizer.bos)

    @cached_property
    def chats(self) -> "Chats":
        from plait.data.chat.layouts import Chats  # Jinja is slow to import

        return Chats(self.tokenizer, self.strict)

    def parts(self, piece: Piece) -> list[Part]:
        """Of a chat, of a prompt with its completion, or of a pair of either."""
        weight = 1.0 if piece.weight is None else piece.weight
        messages, prompt, text = piece.messages, piece.prompt or "", piece.text
        if prompt and self.as_chats and not prompt.startswith(self.specials):  # else it is in chat form already
            messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
        if messages:
            try:
                parts = self.chats.parts(messages, piece.variables, weight)
            except UserError as error:
                raise type(error)(f"{piece.origin}: {error}") from None
        else:
            if self.moves_spaces and prompt.endswith(" ") and len(prompt) > 1:
                prompt, text = prompt[:-1], " " + text
            start = self.tokenizer.bos if prompt else self.end_of_text
            start = NO_ID if start is None or (self.bos and prompt.startswith(self.bos)) else start
            parts = [(prompt, False, start, 0.0, 0.0, Opens.RECORD), (text, bool(prompt), NO_ID, weight, weight, 0)]
            if not text.endswith(self.endings):
                parts.append(("", False, self.end_of_text, weight, weight, Opens.NOTHING))
        return self.paired(parts, piece.rejected) if piece.rejected else parts

    def paired(self, chosen: list[Part], rejected: Piece) -> list[Part]:
        first, *rest = self.parts(rejected)
        if any(part[-1] for part in chosen[1:] + rest):
            raise UserError(
                f"{rejected.origin}: the chosen or the rejected side has several answers, and the chat template "
                "rewrites the earlier ones. Let the two differ only in their last turn."
            )
        return [*chosen, (*first[:5], Opens.REJECTED), *rest]


class Writer:
    """Writes one split as `stem`.ids and, for records, `.weights`, `.firsts`, `.divisible` and `.rejected`."""

    def __init__(self, stem: Path, examples: Examples, as_records: bool, pool: ThreadPoolExecutor) -> None:
        self.stem, self.examples, self.as_records, self.pool = stem, examples, as_records, pool
        self.tokenizer = examples.tokenizer
        self.dtype = "<u2" if self.tokenizer.size <= 1 << 16 else "<u4"
        self.parts: list[Part] = []
        self.characters = 0  # in `parts`
        self.pending: deque[tuple[np.ndarray, Future[tuple[np.ndarray, np.ndarray]]]] = deque()
        self.owed: Part | None = None  # the end-of-text token that the last text still needs
        self.tokens = 0
        self.seen = np.zeros(self.tokenizer.size, bool)
        self.hashes = {suffix: hashlib.sha256() for suffix in (*FINGERPRINTED, ".rejected")}
        for suffix in self.hashes:
            stem.with_suffix(suffix).write_bytes(b"")

    def add(self, piece: Piece) -> None:
        if piece.messages or piece.prompt or piece.rejected:
            self.settle()
            parts = self.examples.parts(piece)
        else:
            parts = self.text_parts(piece)
        for part in parts:
            size = len(part[0])
            self.characters += size
            if size <= PIECE:
                self.parts.append(part)
            else:
                first, *rest = cut(part[0])
                self.parts.append((first, *part[1:]))
                self.parts += [(text, True, NO_ID, part[4], part[4], Opens.NOTHING) for text in rest]
        if piece.closed:
            self.settle()
        if self.characters >= BATCH_CHARACTERS or len(self.parts) >= BATCH_PARTS:
            self.submit()

    def text_parts(self, piece: Piece) -> list[Part]:
        """A text that brings its own start or end token gets no second one."""
        examples, text, weight = self.examples, piece.text, 1.0 if piece.weight is None else piece.weight
        parts: list[Part] = [(text, piece.continued, NO_ID, weight, weight, Opens.NOTHING)]
        if not piece.continued and self.as_records:
            self.settle()
            if text.startswith(examples.bos or examples.separator):
                parts = [(text, False, NO_ID, 0.0, weight, Opens.DIVISIBLE)]
            else:
                parts.insert(0, ("", False, examples.end_of_text, 0.0, 0.0, Opens.DIVISIBLE))
        elif not piece.continued and self.owed and not text.startswith(examples.separator):
            parts = [(text, False, examples.end_of_text, weight, weight, Opens.NOTHING)]
        ended = not piece.closed and text.endswith(examples.endings if self.as_records else examples.separator)
        self.owed = None if ended else ("", False, examples.end_of_text, weight, weight, Opens.NOTHING)
        return parts

    def settle(self) -> None:
        if self.owed:
            self.parts.append(self.owed)
            self.owed = None

    def submit(self) -> None:
        if self.parts:
            texts, continued, *numbers = zip(*self.parts, strict=True)
            encoded = self.pool.submit(self.tokenizer.encode_batch, texts, continued)
            self.pending.append((np.array(numbers if self.as_records else numbers[:1], np.float64), encoded))
        self.parts, self.characters = [], 0
        if len(self.pending) > IN_FLIGHT:
            self.write_next()

    def write_next(self) -> None:
        (before, *others), encoded = self.pending.popleft()
        ids, lengths = encoded.result()
        given = before != NO_ID
        ids = np.insert(ids, (lengths.cumsum() - lengths)[given], before[given].astype(np.int32))
        self.seen[ids] = True
        self.write(".ids", ids.astype(self.dtype))
        if self.as_records:
            self.write_records(lengths + given, *others)
        self.tokens += len(ids)

    def write_records(self, lengths: np.ndarray, first: np.ndarray, rest: np.ndarray, opens: np.ndarray) -> None:
        firsts = lengths.cumsum() - lengths
        weights = rest.astype("<f4").repeat(lengths)
        weights[firsts[lengths > 0]] = first[lengths > 0]
        self.write(".weights", weights)
        self.write(".firsts", (self.tokens + firsts[opens > 0]).astype("<i8"))
        self.write(".divisible", opens[opens > 0] == Opens.DIVISIBLE)
        self.write(".rejected", opens[opens > 0] == Opens.REJECTED)

    def write(self, suffix: str, array: np.ndarray) -> None:
        self.hashes[suffix].update(array.data)
        with self.stem.with_suffix(suffix).open("ab") as file:
            file.write(array.data)

    def finish(self) -> dict[str, Any]:
        """What `open_split` needs, and the ids that occur. A stream has end-of-text only between documents."""
        if self.as_records:
            self.settle()
        self.submit()
        while self.pending:
            self.write_next()
        ids = self.seen.nonzero()[0].tolist()
        digests = [self.hashes[suffix].hexdigest() for suffix in FINGERPRINTED]
        return {"dtype": self.dtype, "records": self.as_records, "ids": ids, "digests": digests}


def write_splits(
    pieces: Iterable[tuple[Piece, bool]], folder: Path, examples: Examples, as_records: bool
) -> list[dict[str, Any]]:
    """Tokenize each piece into the training split, or if marked so into the held-out one, and describe the two."""
    with ThreadPoolExecutor(IN_FLIGHT) as pool:
        writers = [Writer(folder / name, examples, as_records, pool) for name in ("0", "1")]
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
    return Records(ids, mapped(".weights", "<f4"), lengths, mapped(".divisible", "?"), mapped(".rejected", "?"))

"""The two kinds of training data, text and token files, each as a training split and a held-out one."""

import string
import time
from collections.abc import Callable, Iterator
from datetime import date
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plait.configs.errors import UserError
from plait.configs.schema import DataConfig
from plait.data import cache, documents, holdout, prompting, sentencepiece, survey, token_files, tokenizing, trained
from plait.data.files import manifest
from plait.data.files.contents import File, listing
from plait.data.files.finding import Selection
from plait.data.pieces import Piece, cut
from plait.data.records.reader import Findings
from plait.data.splits import Split
from plait.data.survey import Survey
from plait.data.tokenizer import Tokenizer, UnknownText

SAMPLE = 10_000_000  # characters that merges are learned from
COMPARED = 50_000_000  # characters of plain text, up to which the two sides are compared line by line
CHARACTERS_PER_TOKEN = 4  # for the size of token files


class FileChanged(UserError):
    """While it was being prepared."""


class Tokenized(NamedTuple):
    tokenizer: Tokenizer
    train: Split
    held_out: Split
    ids: list[int]  # those that occur in `train`
    fingerprint: str
    notes: list[str]


class Surveyed(NamedTuple):
    survey: Survey
    notes: list[str]
    folder: Path


class Source:
    """Unless it is `strict`, nothing is refused as Unfaithful."""

    def __init__(self, config: DataConfig, selection: Selection, strict: bool = True) -> None:
        self.config, self.selection, self.strict = config, selection, strict
        self.files, self.held_files = selection.train, selection.held_out
        self.fraction = 0.0 if self.held_files else config.val_fraction
        self.stamps = {file: cache.stamp(file.path) for file in self.files + self.held_files}
        self.digests = {file: cache.file_digest(file.path) for file in self.stamps}
        sides = [[(file.name_parts[1:], self.digests[file]) for file in side] for side in (self.files, self.held_files)]
        self.keys: list[Any] = [*sides, self.fraction]  # all that the two splits' text depends on, but `reading`

    def entries(self) -> list[manifest.Entry]:
        return manifest.entries(self.selection, self.digests)

    def cached(self, key: object, build: Callable[[Path], Any]) -> tuple[Any, Path]:
        """Nothing is kept under the digest of a file that has changed since."""

        def checked(folder: Path) -> Any:
            try:
                return build(folder)
            finally:
                now = {file: file.path.exists() and cache.stamp(file.path) for file in self.stamps}
                if changed := [file for file, stamp in self.stamps.items() if now[file] != stamp]:
                    raise FileChanged(f"{listing(changed)} keeps changing while it is read. Train on a copy.")

        return cache.cached(key, checked)


class TextSource(Source):
    """Each pass reads the files anew, so that their size does not matter."""

    @cached_property
    def reading(self) -> list[Any]:
        return [self.config.model_dump(include={"documents", "text", "prompt", "completion", "encoding"}), self.strict]

    @cached_property
    def surveys(self) -> list[Surveyed]:
        """Of the training files, and of the held-out files if there are any."""
        found = []
        for files, key in zip((self.files, self.held_files), self.keys, strict=False):
            if files:
                names = [str(file) for file in files if file.format != "text"]  # the notes name them
                (fields, notes), folder = self.cached(["survey", key, names, self.reading], partial(self.survey, files))
                found.append(Surveyed(Survey(*fields), notes, folder))
        return found

    def survey(self, files: list[File], folder: Path) -> tuple[Survey, list[str]]:
        findings = Findings()
        pieces = documents.read(files, self.config, findings, self.strict)
        found = survey.survey(_with_progress(pieces, "Reading"), folder)
        if found.characters:
            return found, findings.notes() + found.notes()
        if findings.left_out:
            raise UserError(f"No token counts in {listing(files)}. {' '.join(findings.notes())}")
        raise UserError(f"There is no text in {listing(files)}: it is empty but for blanks or a header.")

    def size(self) -> int:
        return self.surveys[0].survey.characters

    @cached_property
    def has_units(self) -> bool:
        return self.config.documents != "file" or any(file.format != "text" for file in self.files)

    @cached_property
    def choice(self) -> tuple[np.ndarray, list[str]]:
        """The cuts that part the training files, and notes on them."""
        found = [partial(survey.documents, each.folder) for each in self.surveys]
        if self.held_files:
            return np.empty(0, np.int64), holdout.repeated_documents(found[0](), found[1]())
        if self.fraction:
            return holdout.choose(found[0](), self.fraction, self.surveys[0].survey.examples, self.has_units)
        return np.empty(0, np.int64), []

    def pieces(self, activity: str) -> Iterator[tuple[Piece, bool]]:
        """All the data, each piece with whether it is held out."""
        read = partial(documents.read, config=self.config, strict=self.strict)
        yield from holdout.apply(_with_progress(read(self.files), activity, self.surveys[0].survey), self.choice[0])
        yield from ((piece, True) for piece in read(self.held_files))

    def sample(self) -> Iterator[str]:
        """At most about SAMPLE characters of the training part, evenly spread."""
        share, credit = SAMPLE / self.size(), 0.0
        texts = (text for piece, held in self.pieces("Learning merges") if not held for text in piece.texts())
        for text in chain.from_iterable(map(cut, texts)):
            if credit >= 0:
                credit -= len(text)
                yield text
            credit += share * len(text)

    def new_tokenizer(self) -> Tokenizer:
        kind, size = self.config.tokenizer, self.config.vocab_size

        def build(_: Path) -> dict[str, Any]:
            if kind == "char":
                texts = (text for piece, _ in self.pieces("Listing characters") for text in piece.texts())
                tags = [string.printable] if any(each.survey.extras for each in self.surveys) else []  # of tool calls
                return trained.characters(chain(texts, tags)).to_dict()
            return (trained.byte_pairs if kind == "bpe" else sentencepiece.train)(self.sample(), size).to_dict()

        return Tokenizer.from_dict(self.cached(["tokenizer", self.keys, self.reading, kind, size], build)[0])

    def tokenize(self, tokenizer: Tokenizer) -> Tokenized:
        surveys = [each.survey for each in self.surveys]
        tokenizer = prompting.for_reading(tokenizer, surveys)
        examples = tokenizing.Examples(tokenizer, self.strict)
        template = tokenizer.chat_template if examples.as_chats else None
        today = str(date.today()) if "strftime_now" in (template or "") else None
        uses = [tokenizer.definition, tokenizer.end_of_text, tokenizer.bos, sorted(tokenizer.stops), template, today]

        def write(folder: Path) -> tuple[list[dict[str, Any]], list[str]]:
            notes = self.choice[1]
            if not self.has_units and self.size() <= COMPARED and (self.fraction or (self.held_files and not notes)):
                notes = notes + holdout.repeated_lines(self.pieces("Comparing"))
            try:
                as_records = any(each.examples for each in surveys)
                return tokenizing.write_splits(self.pieces("Tokenizing"), folder, examples, as_records), notes
            except UnknownText as error:
                raise UserError(f"{listing(self.files + self.held_files)}: {error}") from None

        (written, notes), folder = self.cached(["tokens", self.keys, self.reading, uses], write)
        train, held_out = tokenizing.open_splits(folder, written)
        fingerprint = cache.digest(*(split["digests"] for split in written))
        notes = [*dict.fromkeys(note for each in self.surveys for note in each.notes), *notes]
        return Tokenized(tokenizer, train, held_out, written[0]["ids"], fingerprint, notes)


class TokenSource(Source):
    def size(self) -> int:
        return CHARACTERS_PER_TOKEN * len(token_files.open_stream(self.files))

    def new_tokenizer(self) -> Tokenizer:
        if "vocab_size" not in self.config.model_fields_set:
            raise UserError(
                f"{self.files[0]} holds token ids. Give the tokenizer that made them as --data.tokenizer (a file, "
                "or a hub id such as openai-community/gpt2), or else the vocabulary's size as --data.vocab_size."
            )
        return trained.numbers(self.config.vocab_size)

    def tokenize(self, tokenizer: Tokenizer) -> Tokenized:
        train, held_out = token_files.open_stream(self.files), token_files.open_stream(self.held_files)
        if self.fraction:
            end = holdout.training_share(len(train), self.fraction)
            train, held_out = train.between(0, end), train.between(end, len(train))

        def scan(_: Path) -> list[int]:
            for file in self.files + self.held_files:
                token_files.check_range(file, tokenizer.size)
            return token_files.occurring(train, tokenizer.size)

        ids, _ = self.cached(["ids", self.keys, tokenizer.size], scan)
        trained_on = {self.digests[file] for file in self.files}
        copies = [file for file in self.held_files if self.digests[file] in trained_on]
        notes = [f"Overlap: the held-out {listing(copies)} is also in the training data."] if copies else []
        return Tokenized(tokenizer, train, held_out, ids, cache.digest(self.keys), notes)


def _with_progress(pieces: Iterator[Piece], activity: str, known: Survey | None = None) -> Iterator[Piece]:
    """A bar on a terminal, once the pass has taken a second."""
    patience = time.monotonic() + 1
    for done, piece in enumerate(pieces, 1):  # noqa: B007
        yield piece
        if time.monotonic() > patience:
            break
    else:
        return
    from tqdm import tqdm

    total = known.pieces if known else None
    yield from tqdm(pieces, activity, total, initial=done, unit=" texts", unit_scale=True, leave=False, disable=None)

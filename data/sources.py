"""The two kinds of training data, text and token files, each as a training split and a held-out one."""

import re
import time
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from plait.configs.errors import UserError
from plait.configs.schema import DataConfig
from plait.data import cache, chat, documents, files, holdout, sentencepiece, token_files, tokenizing, trained
from plait.data.documents import Piece
from plait.data.splits import Split
from plait.data.tokenizer import Tokenizer, UnknownText

SAMPLE = 10_000_000  # characters that merges are learned from
MANY, LARGEST_SHARE = 20, 0.25  # with fewer documents of plain text, or a larger one, the end is held out
CHARACTERS_PER_TOKEN = 4  # for the size of token files
HELD_OUT_NAME = re.compile(r"(^|[_.-])val([_.-]|$)")  # nanoGPT's val.bin, llm.c's fineweb_val_000000.bin


class Tokenized(NamedTuple):
    tokenizer: Tokenizer
    train: Split
    held_out: Split
    ids: list[int]  # those that occur in `train`
    fingerprint: str


class Survey(NamedTuple):
    documents: int
    characters: int
    longest: int  # the characters in one document
    examples: bool  # some have a prompt or a weight
    chats: bool
    unused: list[str]  # field names


class Source:
    def __init__(self, config: DataConfig, paths: list[Path], held_paths: list[Path]) -> None:
        self.config, self.paths, self.held_paths = config, paths, held_paths
        self.fraction = 0.0 if held_paths else config.val_fraction

    @cached_property
    def keys(self) -> list[Any]:
        """The contents of the training files, those of the held-out files, and the share to hold out."""
        contents = [
            [(files.suffixes(path), cache.file_digest(path)) for path in paths]
            for paths in (self.paths, self.held_paths)
        ]
        return [*contents, self.fraction]


class TextSource(Source):
    """Each pass reads the files anew, so that their size does not matter."""

    @cached_property
    def reading(self) -> dict[str, Any]:
        return self.config.model_dump(include={"documents", "text", "prompt", "completion", "encoding"})

    @cached_property
    def surveys(self) -> list[Survey]:
        """Of the training files, and of the held-out files if there are any."""
        documents.check_templates(self.config)
        return [
            Survey(*cache.cached(["survey", key, self.reading], partial(self.survey, paths))[0])
            for paths, key in zip((self.paths, self.held_paths), self.keys, strict=False)
            if paths
        ]

    def survey(self, paths: list[Path], _: Path) -> Survey:
        unused: set[str] = set()
        count = characters = longest = length = 0
        examples = chats = False
        for piece in _with_progress(documents.read(paths, self.config, unused), "Reading"):
            count += not piece.continued
            size = piece.size
            length = length * piece.continued + size
            characters, longest = characters + size, max(longest, length)
            if piece.origin:
                examples, chats = examples or piece.is_example, chats or bool(piece.messages)
        if not characters:
            raise UserError(f"There is no text in {files.listing(paths)}: it is empty but for blanks or a header.")
        return Survey(count, characters, longest, examples, chats, sorted(unused))

    def size(self) -> int:
        return self.surveys[0].characters

    def notes(self) -> list[str]:
        unused = sorted({name for survey in self.surveys for name in survey.unused})
        return [f"Fields not used: {files.listing(unused)}"] if unused else []

    def pieces(self, activity: str) -> Iterator[tuple[Piece, bool]]:
        """All the data, each piece with whether it is held out."""
        survey = self.surveys[0]
        pieces = _with_progress(documents.read(self.paths, self.config), activity, survey.characters)
        units = self.config.documents != "file" or any(files.format_of(path) != "text" for path in self.paths)
        many = survey.documents >= MANY and survey.longest <= LARGEST_SHARE * survey.characters
        if not self.fraction:
            yield from ((piece, False) for piece in pieces)
        elif survey.examples or many or (units and survey.documents > 1):
            yield from holdout.at_random(pieces, survey.documents, self.fraction)
        else:
            yield from holdout.at_the_end(pieces, survey.characters, self.fraction)
        yield from ((piece, True) for piece in documents.read(self.held_paths, self.config))

    def sample(self) -> Iterator[str]:
        """At most about SAMPLE characters of the training part, evenly spread."""
        share, credit = SAMPLE / self.size(), 0.0
        texts = (text for piece, held in self.pieces("Learning merges") if not held for text in piece.texts())
        for text in chain.from_iterable(map(documents.cut, texts)):
            if credit >= 0:
                credit -= len(text)
                yield text
            credit += share * len(text)

    def new_tokenizer(self) -> Tokenizer:
        kind, size = self.config.tokenizer, self.config.vocab_size

        def build(_: Path) -> dict[str, Any]:
            if kind == "char":
                texts = (text for piece, _ in self.pieces("Listing characters") for text in piece.texts())
                return trained.characters(texts).to_dict()
            return (trained.byte_pairs if kind == "bpe" else sentencepiece.train)(self.sample(), size).to_dict()

        return Tokenizer.from_dict(cache.cached(["tokenizer", self.keys, self.reading, kind, size], build)[0])

    def tokenize(self, tokenizer: Tokenizer) -> Tokenized:
        if any(survey.chats for survey in self.surveys):
            tokenizer = chat.for_chat(tokenizer)
        as_records = any(survey.examples for survey in self.surveys)
        uses = [tokenizer.definition, tokenizer.end_of_text, tokenizer.bos, tokenizer.chat_template]

        def write(folder: Path) -> list[dict[str, Any]]:
            try:
                return tokenizing.write_splits(self.pieces("Tokenizing"), folder, tokenizer, as_records)
            except UnknownText as error:
                raise UserError(f"{files.listing(self.paths + self.held_paths)}: {error}") from None

        written, folder = cache.cached(["tokens", self.keys, self.reading, uses], write)
        train, held_out = tokenizing.open_splits(folder, written)
        fingerprint = cache.digest(*(split["digests"] for split in written))
        return Tokenized(tokenizer, train, held_out, written[0]["ids"], fingerprint)


class TokenSource(Source):
    def __init__(self, config: DataConfig, paths: list[Path], held_paths: list[Path]) -> None:
        named = [path for path in paths if HELD_OUT_NAME.search(path.stem)]
        self.found_held_out = bool(config.val_fraction) and not held_paths and 0 < len(named) < len(paths)
        if self.found_held_out:
            paths, held_paths = [path for path in paths if path not in named], named
        super().__init__(config, paths, held_paths)

    def size(self) -> int:
        return CHARACTERS_PER_TOKEN * len(token_files.open_stream(self.paths))

    def notes(self) -> list[str]:
        return [f"Held out by name: {files.listing(self.held_paths)}"] if self.found_held_out else []

    def new_tokenizer(self) -> Tokenizer:
        if "vocab_size" not in self.config.model_fields_set:
            raise UserError(
                f"{self.paths[0]} holds token ids. Give the tokenizer that made them as --data.tokenizer (a file, "
                "or a hub id such as openai-community/gpt2), or else the vocabulary's size as --data.vocab_size."
            )
        return trained.numbers(self.config.vocab_size)

    def tokenize(self, tokenizer: Tokenizer) -> Tokenized:
        train, held_out = token_files.open_stream(self.paths), token_files.open_stream(self.held_paths)
        if self.fraction:
            end = holdout.training_share(len(train), self.fraction)
            train, held_out = train.between(0, end), train.between(end, len(train))

        def scan(_: Path) -> list[int]:
            for path in self.paths + self.held_paths:
                token_files.check_range(path, tokenizer.size)
            return token_files.occurring(train, tokenizer.size)

        ids, _ = cache.cached(["ids", self.keys, tokenizer.size], scan)
        return Tokenized(tokenizer, train, held_out, ids, cache.digest(self.keys))


def _with_progress(pieces: Iterator[Piece], activity: str, characters: int | None = None) -> Iterator[Piece]:
    """A bar on a terminal, once the pass has taken a second."""
    done, patience = 0, time.monotonic() + 1
    for piece in pieces:
        done += piece.size
        yield piece
        if time.monotonic() > patience:
            break
    else:
        return
    from tqdm import tqdm

    with tqdm(None, activity, characters, initial=done, unit="char", unit_scale=True, leave=False, disable=None) as bar:
        for piece in pieces:
            bar.update(piece.size)
            yield piece

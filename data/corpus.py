"""From the `data` section of a config to tokens that are ready for batching."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import TypeVar

import numpy as np

from plait.configs.errors import UserError
from plait.configs.schema import DataConfig
from plait.data import prompting, trained
from plait.data.files import finding, manifest
from plait.data.files.contents import listing
from plait.data.pieces import Unfaithful
from plait.data.pretrained import load_tokenizer
from plait.data.sources import FileChanged, TextSource, Tokenized, TokenSource
from plait.data.splits import Question, Records, Split
from plait.data.tokenizer import Tokenizer
from plait.data.vocabulary import Vocabulary

T = TypeVar("T")

LEARNED = ("bpe", "sentencepiece", "char")  # the tokenizers that depend on the data
STREAM_CONTEXT = 512  # for fine-tuning on plain text
CONTEXT_MULTIPLE = 32
QUESTIONS = 32  # at most, that a finished run answers
ATTEMPTS = 3  # at preparing files that change meanwhile


class DataChanged(UserError):
    """The files are not those that a run began with."""


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    train: Split
    held_out: Split | None
    fingerprint: str  # of the tokens, so it survives a file being moved or saved with other line endings
    notes: list[str]  # for the user
    files: list[manifest.Entry] = field(default_factory=list)  # every file read or left out, ready for JSON

    def natural_seq_len(self, limit: int) -> int:
        """A window of up to `limit` tokens that suits the data. It holds every record that `limit` would."""
        if not isinstance(self.train, Records):
            return max(1, min(limit, STREAM_CONTEXT, len(self.train) - 1))
        splits = [split for split in (self.train, self.held_out) if isinstance(split, Records)]
        sizes = np.concatenate([np.where(s.divisible, np.minimum(s.room(), STREAM_CONTEXT), s.room()) for s in splits])
        needed = int(sizes[sizes <= limit].max(initial=0)) or limit
        return min(limit, -(-needed // CONTEXT_MULTIPLE) * CONTEXT_MULTIPLE)

    def questions(self) -> list[Question]:
        """Some records with prompts, evenly spread and then put shortest first. They are held out if any data is."""
        split = self.held_out or self.train
        if not isinstance(split, Records):
            return []
        asked = np.flatnonzero(~split.divisible & (split.weights[split.lengths.cumsum() - 1] > 0))
        spread = asked[:: -(-len(asked) // QUESTIONS) or 1]
        return list(split.questions(spread[split.lengths[spread].argsort(kind="stable")]))


def size(config: DataConfig) -> int:
    """The characters in `data.path`, found without tokenizing."""
    return _steadily(lambda: _source(config).size())


def prepare(
    config: DataConfig,
    tokenizer: Tokenizer | None = None,
    vocabulary: Vocabulary | None = None,
    is_untrained: Callable[[int], bool] | None = None,
) -> Corpus:
    """A model that exists already brings its tokenizer, its vocabulary, which is widened, and its test of an id."""

    def attempt() -> Corpus:
        source, known = _source(config), tokenizer
        if known and is_untrained and isinstance(source, TextSource):
            known = prompting.for_tuning(known, [each.survey for each in source.surveys], is_untrained)
        return _prepared(source, known, vocabulary)

    return _steadily(attempt)


def reopen(
    config: DataConfig,
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    fingerprint: str,
    files: list[manifest.Entry] | None,
    saved_at: float,
) -> Corpus:
    """The data of a run that has begun, which may be read by other rules than it was then. Raises DataChanged.

    A run of format 1 has no list of `files`. There, a file counts as changed if it was written after `saved_at`.
    """

    def read_with(tokenizer: Tokenizer) -> tuple[TextSource | TokenSource, Corpus]:
        with suppress(Unfaithful):
            return (source := _source(config)), _prepared(source, tokenizer, vocabulary, widen=False)
        return (source := _source(config, strict=False)), _prepared(source, tokenizer, vocabulary, widen=False)

    source, corpus = _steadily(lambda: read_with(tokenizer))
    if files is None and corpus.fingerprint != fingerprint and _has_bare_prompts(source):
        source, corpus = _steadily(
            lambda: read_with(replace(tokenizer, chat_template=None))
        )  # as format 1 trained them
    if corpus.fingerprint == fingerprint:
        return corpus
    if changes := _changes_since(saved_at, source) if files is None else manifest.differences(files, corpus.files):
        raise DataChanged(
            f"The data has changed since this run began ({changes}).\n"
            "Point data.path and data.val_path at the original, or start a new run on this data with --init."
        )
    note = (
        "The rules for reading the data or holding part of it out have changed since this run began. It goes on under "
        "the new ones, so the model may have trained on some of what is now held out."
    )
    return replace(corpus, notes=[*corpus.notes, note])


def read(config: DataConfig, paths: Sequence[str], tokenizer: Tokenizer) -> tuple[Split, Tokenizer, list[str]]:
    """All of `paths`, read as the training data was; the tokenizer with the template for that; and notes."""
    whole = config.model_copy(update={"val_fraction": 0.0})

    def attempt() -> tuple[Split, Tokenizer, list[str]]:
        selection = finding.select_to_score(config, paths)
        data = _source(whole, selection).tokenize(tokenizer)
        if len(data.train) < 2:
            raise UserError(f"{listing(paths)} has {len(data.train)} token, and scoring needs at least 2.")
        only_named = not selection.left_out and not any(file.within for file in selection.train)
        return data.train, data.tokenizer, ([] if only_named else manifest.notes(selection)) + data.notes

    return _steadily(attempt)


def _steadily(work: Callable[[], T]) -> T:
    for _ in range(ATTEMPTS - 1):
        with suppress(FileChanged):
            return work()
    return work()


def _source(
    config: DataConfig, selection: finding.Selection | None = None, strict: bool = True
) -> TextSource | TokenSource:
    if not (selection or config.path):
        raise UserError("There is no data to train on. Give a file or folder as --data, or try --data bundled:austen.")
    selection = selection or finding.select(config)
    kinds = {file.format == "tokens": file for file in selection.train + selection.held_out}
    if len(kinds) > 1:
        raise UserError(f"{kinds[True]} holds token ids and {kinds[False]} text. Give only one of the two kinds.")
    return (TokenSource if True in kinds else TextSource)(config, selection, strict)


def _prepared(
    source: TextSource | TokenSource, known: Tokenizer | None, vocabulary: Vocabulary | None, widen: bool = True
) -> Corpus:
    data = source.tokenize(known or _new_tokenizer(source))
    if not data.ids:
        raise UserError("The training data has 0 tokens, and needs 2 or more. Add data, or lower --data.val_fraction.")
    if len(data.held_out) == 1 or (source.fraction and not data.held_out and isinstance(source, TokenSource)):
        raise UserError(
            f"The held-out part has {len(data.held_out)} of the {len(data.train) + len(data.held_out):,} tokens, and "
            "needs at least 2. Add data, raise --data.val_fraction, or set that to 0 to train on everything."
        )
    vocabulary = vocabulary or Vocabulary(data.tokenizer.size, np.empty(0, np.int32))
    if data.ids[-1] >= vocabulary.size:
        raise UserError(f"The data needs the token {data.tokenizer.spelling(data.ids[-1])}, which the model lacks.")
    if widen:
        vocabulary = vocabulary.widen(data.ids) if source.config.compact else Vocabulary.full(vocabulary.size)
    tokenizer, notes = data.tokenizer, manifest.notes(source.selection) + data.notes
    if isinstance(source, TextSource):
        tokenizer, said = prompting.as_trained(tokenizer, source.surveys[0].survey, source.config)
        notes += said
    if vocabulary.dropped:
        notes.append(
            f"Kept {len(vocabulary.kept):,} of the tokenizer's {vocabulary.size:,} ids; the data lacks the rest"
        )
    tokenizer = replace(tokenizer, start=_start(data, known is not None))
    return Corpus(tokenizer, vocabulary, data.train, data.held_out or None, data.fingerprint, notes, source.entries())


def _has_bare_prompts(source: TextSource | TokenSource) -> bool:
    surveys = [each.survey for each in source.surveys] if isinstance(source, TextSource) else []
    return any(survey.prompts for survey in surveys) and not any(survey.chats for survey in surveys)


def _changes_since(moment: float, source: TextSource | TokenSource) -> str:
    """In words, or nothing. A lone file that is one document is read as it always was, so its date does not matter."""
    files = source.files + source.held_files
    one_document = isinstance(source, TokenSource) or (source.surveys[0].survey.documents == 1 and not source.has_units)
    alone = len(files) == 1 and not files[0].within and one_document
    newer = [file for file in files if alone or file.path.stat().st_mtime > moment]
    return f"changed: {listing(newer)}" if newer else ""


def _new_tokenizer(source: TextSource | TokenSource) -> Tokenizer:
    name = source.config.tokenizer
    if name in LEARNED:
        return source.new_tokenizer()
    if name == "byte":
        return trained.plain_bytes()
    if not os.path.exists(name) and (meant := get_close_matches(name.lower(), [*LEARNED, "byte"], 1, cutoff=0.8)):
        raise UserError(f"data.tokenizer: there is no {name!r}. Did you mean {meant[0]}?")
    return load_tokenizer(name)


def _start(data: Tokenized, trained_before: bool) -> int:
    """An empty prompt starts from end-of-text, or from a newline if the model has never seen that."""
    tokenizer = data.tokenizer
    if tokenizer.end_of_text in data.ids:
        return tokenizer.end_of_text if tokenizer.bos is None else tokenizer.bos
    if trained_before:
        return tokenizer.start
    newline = [] if tokenizer.kind == "ids" else tokenizer.encode("\n", continued=True)
    return newline[-1] if newline else data.ids[0]

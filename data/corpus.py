"""From the `data` section of a config to tokens that are ready for batching."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches

import numpy as np

from plait.configs.errors import UserError
from plait.configs.schema import DataConfig
from plait.data import files, trained
from plait.data.pretrained import load_tokenizer
from plait.data.sources import TextSource, Tokenized, TokenSource
from plait.data.splits import Records, Split
from plait.data.tokenizer import Tokenizer
from plait.data.vocabulary import Vocabulary

LEARNED = ("bpe", "sentencepiece", "char")  # the tokenizers that depend on the data
STREAM_CONTEXT = 512  # for fine-tuning on plain text
AFFORDABLE_CONTEXT = 1024  # beyond it, the longest hundredth of the records does not set the context
CONTEXT_MULTIPLE = 32


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    train: Split
    held_out: Split | None
    fingerprint: str  # of the tokens, so it survives a file being moved or saved with other line endings
    notes: list[str]  # for the user

    def natural_seq_len(self, limit: int) -> int:
        """A context that suits the data, for a model that allows up to `limit`."""
        if not isinstance(self.train, Records):
            return max(1, min(limit, STREAM_CONTEXT, len(self.train) - 1))
        splits = [split for split in (self.train, self.held_out) if isinstance(split, Records)]
        sizes = np.concatenate([split.lengths for split in splits]) - 1
        needed = min(sizes.max(), max(AFFORDABLE_CONTEXT, np.quantile(sizes, 0.99)))
        return min(limit, -(-int(needed) // CONTEXT_MULTIPLE) * CONTEXT_MULTIPLE)

    def question(self) -> list[int]:
        """The ids before the answer in the shortest record that has a prompt, held out if any data is. Or none."""
        split = self.held_out or self.train
        if not isinstance(split, Records) or split.divisible.all():
            return []
        shortest = np.where(split.divisible, len(split) + 1, split.lengths).argmin()
        first = split.lengths[:shortest].sum()
        answer = (split.weights[first : first + split.lengths[shortest]] != 0).argmax()
        return split.ids[first : first + answer].tolist()


def size(config: DataConfig) -> int:
    """The characters in `data.path`, found without tokenizing."""
    return _source(config)[0].size()


def prepare(config: DataConfig, tokenizer: Tokenizer | None = None, vocabulary: Vocabulary | None = None) -> Corpus:
    """A model that exists already brings its tokenizer and its vocabulary, which is widened to the new data."""
    source, notes = _source(config)
    data = source.tokenize(tokenizer or _new_tokenizer(source))
    if not data.ids:
        raise UserError("The training data has 0 tokens, and needs 2 or more. Add data, or lower --data.val_fraction.")
    if (source.fraction or source.held_paths) and len(data.held_out) < 2:
        raise UserError(
            f"The held-out part has {len(data.held_out)} of the {len(data.train) + len(data.held_out):,} tokens, and "
            "needs at least 2. Add data, raise --data.val_fraction, or set that to 0 to train on everything."
        )
    vocabulary = vocabulary or Vocabulary(data.tokenizer.size, np.empty(0, np.int32))
    if data.ids[-1] >= vocabulary.size:
        raise UserError(f"The data needs the token {data.tokenizer.spelling(data.ids[-1])}, which the model lacks.")
    vocabulary = vocabulary.widen(data.ids) if config.compact else Vocabulary.full(vocabulary.size)
    notes += source.notes()
    if vocabulary.dropped:
        notes.append(f"Kept {len(vocabulary.kept):,} of the tokenizer's {vocabulary.size:,} ids; the rest share a row")
    start = _start(data, tokenizer is not None)
    held_out = data.held_out if len(data.held_out) else None
    return Corpus(replace(data.tokenizer, start=start), vocabulary, data.train, held_out, data.fingerprint, notes)


def read(config: DataConfig, paths: Sequence[str], tokenizer: Tokenizer) -> tuple[Split, list[str]]:
    """All of `paths`, read as the training data was, and notes for the user."""
    source, notes = _source(config.model_copy(update={"path": list(paths), "val_path": [], "val_fraction": 0.0}))
    split = source.tokenize(tokenizer).train
    if len(split) < 2:
        raise UserError(f"{files.listing(paths)} has {len(split)} token, and scoring needs at least 2.")
    return split, notes + source.notes()


def _source(config: DataConfig) -> tuple[TextSource | TokenSource, list[str]]:
    if not config.path:
        raise UserError("There is no data to train on. Give a file or folder as --data, or try --data bundled:austen.")
    paths, notes = files.find(config.path, config.encoding)
    held_paths, held_notes = files.find(config.val_path, config.encoding)
    held = set(held_paths)
    paths = [path for path in paths if path not in held] or paths  # val_path may lie inside a folder in path
    kinds = {files.format_of(path) == "tokens": path for path in paths + held_paths}
    if len(kinds) > 1:
        raise UserError(f"{kinds[True]} holds token ids and {kinds[False]} text. Give only one of the two kinds.")
    return (TokenSource if True in kinds else TextSource)(config, paths, held_paths), notes + held_notes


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

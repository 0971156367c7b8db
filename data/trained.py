"""The tokenizers that plait makes itself, but for the SentencePiece kind."""

import json
import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from plait.configs.errors import UserError
from plait.data import pretokenizers
from plait.data.tokenizer import END_OF_TEXT, TURN_END, TURN_START, Tokenizer, byte_characters, code_points

SPECIALS = [END_OF_TEXT, TURN_START, TURN_END]  # always there, so that any model can be tuned to chat later
LONGEST_WORD = 64  # characters; longer ones are cut for learning, whose time grows with the square of a word's length
RARE_MARKS = 0.001  # below this share of the characters, combining marks do not decide how words are cut


def characters(texts: Iterable[str]) -> Tokenizer:
    """One id for each character in `texts`, in code point order, and for the newline."""
    seen = np.zeros(0x110000, bool)
    seen[code_points("\n")] = True
    for text in texts:
        seen[code_points(text)] = True
    backend = tokenizers.Tokenizer(models.BPE({chr(code): id for id, code in enumerate(seen.nonzero()[0])}, []))
    backend.decoder = decoders.Fuse()
    return _finished("char", backend)


def byte_pairs(texts: Iterable[str], size: int) -> Tokenizer:
    """A byte-level BPE that llama.cpp knows by name. It has fewer than `size` ids if merges run out.

    GPT-2's rule ends a word at each combining mark, such as a vowel sign of Hindi, so text that has them gets another.
    """
    check_size(size, 256 + len(SPECIALS), "bpe")
    sample = list(texts)
    words = "qwen35" if sum(map(_marks, sample)) > RARE_MARKS * sum(map(len, sample)) else "gpt-2"
    pieces, merges = learn(_byte_level([], [], words), sample, size - len(SPECIALS), initial_alphabet=byte_characters())
    return _finished("bpe", _byte_level([piece for piece in pieces if len(piece) > 1], merges, words))


def _marks(text: str) -> int:
    if text.isascii():
        return 0
    codes, counts = np.unique(code_points(text), return_counts=True)
    return int(counts[[unicodedata.category(chr(code)).startswith("M") for code in codes]].sum())


def plain_bytes() -> Tokenizer:
    return _finished("byte", _byte_level([], []))


def numbers(size: int) -> Tokenizer:
    """For token files whose tokenizer is unknown: the text of an id is its number."""
    backend = tokenizers.Tokenizer(models.WordLevel({str(id): id for id in range(size)}, unk_token="0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Tokenizer("ids", backend.to_str(), end_of_text=None, start=0, stops=())


def learn(
    learner: tokenizers.Tokenizer, texts: Iterable[str], size: int, **options: Any
) -> tuple[list[str], list[tuple[str, str]]]:
    """The pieces (the alphabet first, then in the order learned) and the merges."""
    learner.pre_tokenizer = pre_tokenizers.Sequence([learner.pre_tokenizer, pre_tokenizers.FixedLength(LONGEST_WORD)])
    learner.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=size, min_frequency=2, show_progress=False, **options)
    )
    model = json.loads(learner.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [(left, right) for left, right in model["merges"]]


def check_size(size: int, least: int, kind: str) -> None:
    if size < least:
        raise UserError(f"data.vocab_size is {size}, and a {kind} tokenizer needs at least {least}.")


def _byte_level(merged: list[str], merges: list[tuple[str, str]], words: str = "gpt-2") -> tokenizers.Tokenizer:
    """Ids 0 to 255 are the bytes."""
    ids = {piece: id for id, piece in enumerate(byte_characters() + merged)}
    backend = tokenizers.Tokenizer(models.BPE(ids, merges))
    backend.pre_tokenizer = pretokenizers.named(words)
    backend.decoder = decoders.ByteLevel()
    return backend


def _finished(kind: Any, backend: tokenizers.Tokenizer) -> Tokenizer:
    backend.add_special_tokens(SPECIALS)
    end = backend.get_vocab()[END_OF_TEXT]
    return Tokenizer(kind, backend.to_str(), end_of_text=end, start=end, stops=(end,))

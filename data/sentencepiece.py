"""Tokenizers in Llama 2's style: trained here, or read from a SentencePiece `.model` file.

SentencePiece, llama2.c and llama.cpp join whichever neighbours make the piece with the best score. `tokenizers` joins
the pair with the best rank. The two agree when every way of making a piece is a merge, ranked by that piece's score.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors

from plait.configs.errors import UserError
from plait.data.tokenizer import TURN_END, TURN_START, Tokenizer, code_points, steps
from plait.data.trained import check_size, learn

SPACE = "▁"
RESERVED = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
START, END = 1, 2
# Letters, digits and signs are never joined, so no learned piece can grow into a reserved spelling.
TRAINING_WORDS = rf"{SPACE}?[\p{{L}}\p{{M}}]+|\p{{N}}|{SPACE}?[^{SPACE}\s\p{{L}}\p{{M}}\p{{N}}]+|{SPACE}+(?={SPACE})|\s"
WORDS = f"{SPACE}+[^{SPACE}]*"
SPANS_WORDS = re.compile(f"[^{SPACE}]{SPACE}")


def train(texts: Iterable[str], size: int) -> Tokenizer:
    """Characters that are too rare for a piece of their own are spelled in bytes."""
    markers = [TURN_START, TURN_END]
    check_size(size, len(RESERVED) + len(markers) + 2, "sentencepiece")
    room = size - len(RESERVED) - len(markers)
    sample = list(texts)
    alphabet = _commonest("".join(sample), room * 3 // 4)
    learner = tokenizers.Tokenizer(models.BPE())
    learner.normalizer = _spaces()
    learner.pre_tokenizer = pre_tokenizers.Split(Regex(TRAINING_WORDS), "isolated")
    pieces, _ = learn(learner, sample, room, initial_alphabet=alphabet, limit_alphabet=len(alphabet))
    return _build(RESERVED + pieces, [piece for piece in pieces if len(piece) > 1], markers)


def load(path: Path) -> Tokenizer:
    import sentencepiece

    try:
        model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
    except (OSError, RuntimeError):
        raise UserError(f"{path} is not a SentencePiece model.") from None
    pieces = [model.id_to_piece(id) for id in range(model.get_piece_size())]
    learned = [id for id in range(len(RESERVED), len(pieces)) if not (model.is_control(id) or model.is_unused(id))]
    learned.sort(key=lambda id: (-model.get_score(id), -len(pieces[id])))  # of equals the leftmost grows first
    if pieces[: len(RESERVED)] == RESERVED:
        tokenizer = _build(pieces, [pieces[id] for id in learned], [])
        probe = " Two  spaces,\ta ﬁne ½\n" + "".join(pieces[id] for id in learned[:2000]).replace(SPACE, " ")
        if tokenizer.encode(probe) == model.encode(probe):
            return tokenizer
    raise UserError(
        f"{path} is not a SentencePiece model of Llama 2's kind: BPE with byte fallback, no added symbols and no "
        "normalisation. Give the tokenizer.json made from it instead."
    )


def ranked_by_id(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """A `.model` file as transformers reads it, which ranks the merges by id and not by score."""
    backend, ids = tokenizers.Tokenizer.from_str(tokenizer.definition), tokenizer.backend.get_vocab()
    ranked = sorted(merges(tokenizer), key=lambda pair: (ids["".join(pair)], len(pair[0])))
    backend.model = models.BPE(ids, ranked, unk_token=RESERVED[0], fuse_unk=True, byte_fallback=True)
    return backend


def is_of_this_kind(tokenizer: Tokenizer) -> bool:
    """Whether it is a BPE that falls back on bytes, and does nothing to a text but mark its spaces."""
    backend = tokenizer.backend
    harmless = [
        *steps(_spaces()),
        *steps(pre_tokenizers.Split(Regex(WORDS), "isolated")),
        *steps(pre_tokenizers.Split(" ", "merged_with_previous")),  # Gemma's, by when no space is left
        *(steps(pre_tokenizers.Metaspace(SPACE, scheme, split=False))[0] for scheme in ("always", "first", "never")),
    ]
    return (
        getattr(backend.model, "byte_fallback", False)
        and all(backend.token_to_id(byte) is not None for byte in RESERVED[3:])
        and all(step in harmless for step in steps(backend.normalizer) + steps(backend.pre_tokenizer))
    )


def merges(tokenizer: Tokenizer) -> list[tuple[str, str]]:
    """Of any BPE, the first to be made first."""
    return [(left, right) for left, right in json.loads(tokenizer.backend.to_str())["model"]["merges"]]


def scores(tokenizer: Tokenizer) -> list[float]:
    """Each id's score, for a reader that merges by score."""
    found, ids = [0.0] * tokenizer.size, tokenizer.backend.get_vocab()
    for rank, (left, right) in reversed(list(enumerate(merges(tokenizer)))):
        found[ids[left + right]] = -1.0 - rank
    return found


def _commonest(text: str, count: int) -> list[str]:
    """SPACE and the commonest other characters. The library would break ties differently in each process."""
    counts = np.bincount(code_points(text), minlength=ord(SPACE) + 1)
    counts[[0, ord(" "), ord(SPACE)]] = 0  # a NUL would end a string in llama2.c
    return [SPACE, *(chr(code) for code in np.argsort(-counts, kind="stable")[: count - 1] if counts[code])]


def _spaces() -> normalizers.Normalizer:
    return normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])


def _build(pieces: list[str], best_first: list[str], markers: list[str]) -> Tokenizer:
    ids = {piece: id for id, piece in enumerate(pieces)}
    halves = ((piece[:at], piece[at:]) for piece in best_first for at in range(len(piece) - 1, 0, -1))
    ranked = [(left, right) for left, right in halves if left in ids and right in ids]
    backend = tokenizers.Tokenizer(models.BPE(ids, ranked, unk_token=RESERVED[0], fuse_unk=True, byte_fallback=True))
    backend.normalizer = _spaces()
    if not any(map(SPANS_WORDS.search, pieces)):  # then this changes no id, and lets the library cache words
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(WORDS), "isolated")
    backend.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", START)])
    backend.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.add_special_tokens([RESERVED[START], RESERVED[END], *markers])
    return Tokenizer("sentencepiece", backend.to_str(), START, start=START, stops=(START, END), bos=START)

"""Which models GGUF can hold, and how to tell llama.cpp to tokenize as plait does."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from plait.configs.schema import ModelConfig
from plait.data.sentencepiece import scores
from plait.data.tokenizer import Tokenizer
from plait.formats.llama import spaces_like_llama_2, stock_obstacles

LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
# llama.cpp knows pre-tokenizers only by name. Each with its steps, and whether it takes known words whole.
PRE_TOKENIZERS: dict[str, tuple[list[dict[str, Any]], bool]] = {
    "gpt-2": ([BYTE_LEVEL], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, BYTE_LEVEL], False),
    "llama-bpe": (
        [
            {"type": "Split", "pattern": {"Regex": LLAMA_3_WORDS}, "behavior": "Isolated", "invert": False},
            BYTE_LEVEL | {"use_regex": False},
        ],
        True,
    ),
}
IDLE_MERGE = "<none> <none>"  # llama.cpp insists on a merge, and nothing ever makes this one's halves
MOST_STOPS = 3  # GGUF names an end of text, of turn and of message


class GgufVocabulary(NamedTuple):
    model: Literal["gpt2", "llama"]  # byte-level BPE by merges, or SentencePiece by scores
    pre: str = "default"
    merges: Sequence[str] = ()
    scores: Sequence[float] = ()


def obstacles(model: ModelConfig, tokenizer: Tokenizer) -> list[str]:
    found = stock_obstacles(model)
    if gguf_vocabulary(tokenizer) is None:
        found.append(f"llama.cpp would not split text as this data.tokenizer ({tokenizer.kind}) does")
    if len(tokenizer.stops) > MOST_STOPS:
        found.append(f"data.tokenizer has {len(tokenizer.stops)} stop tokens, and it holds {MOST_STOPS}")
    return found


def gguf_vocabulary(tokenizer: Tokenizer) -> GgufVocabulary | None:
    """None if llama.cpp has no tokenizer that gives the same ids."""
    if tokenizer.kind == "byte":
        return GgufVocabulary("gpt2", "gpt-2", [IDLE_MERGE])
    if tokenizer.kind == "char":  # SentencePiece with nothing to merge; it spells a space as ▁
        has_marker = tokenizer.backend.token_to_id("▁") is not None
        return None if has_marker else GgufVocabulary("llama", scores=[0.0] * tokenizer.size)
    if piece_scores := scores(tokenizer):
        return GgufVocabulary("llama", scores=piece_scores) if spaces_like_llama_2(tokenizer) else None
    definition = json.loads(tokenizer.backend.to_str())  # written out again, so in the library's current form
    model, pre = definition["model"], definition["pre_tokenizer"] or {}
    affixed = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    stripping = any(token["lstrip"] or token["rstrip"] or token["single_word"] for token in definition["added_tokens"])
    if model["type"] != "BPE" or definition["normalizer"] or affixed or stripping:
        return None
    steps = [{key: step[key] for key in step if key != "trim_offsets"} for step in pre.get("pretokenizers", [pre])]
    for name, known in PRE_TOKENIZERS.items():
        if (steps, model["ignore_merges"]) == known:
            return GgufVocabulary("gpt2", name, [" ".join(pair) for pair in model["merges"]] or [IDLE_MERGE])
    return None

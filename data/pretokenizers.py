"""The ways of cutting text into words for a byte-level BPE, under the names that llama.cpp knows them by."""

import tokenizers
from tokenizers import pre_tokenizers
from tokenizers.pre_tokenizers import PreTokenizer

from plait.data.tokenizer import steps

CONTRACTIONS, SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
WORDS = {
    "llama-bpe": r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*",
    "qwen2": r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*",
    "qwen35": r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",  # marks stay with their letters
}
NAMES = ("gpt-2", "smollm", *WORDS)


def named(name: str) -> PreTokenizer:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name not in WORDS)
    if name == "gpt-2":
        return to_bytes
    if name == "smollm":
        return pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), to_bytes])
    words = tokenizers.Regex(f"{CONTRACTIONS}|{WORDS[name]}|{SPACES}")
    return pre_tokenizers.Sequence([pre_tokenizers.Split(words, "isolated"), to_bytes])


def name_of(backend: tokenizers.Tokenizer) -> str | None:
    def cuts(pre_tokenizer: PreTokenizer | None) -> list[dict[str, object]]:
        return [step | {"trim_offsets": None} for step in steps(pre_tokenizer)]

    return next((name for name in NAMES if cuts(named(name)) == cuts(backend.pre_tokenizer)), None)


def is_qwen(backend: tokenizers.Tokenizer) -> bool:
    return name_of(backend) == "qwen2" and steps(backend.normalizer) == [{"type": "NFC"}]

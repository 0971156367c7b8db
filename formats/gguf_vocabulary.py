"""How to tell llama.cpp to tokenize as plait does."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Literal, NamedTuple

from tokenizers.models import BPE

from plait.configs.errors import UserError
from plait.data import pretokenizers, sentencepiece
from plait.data.chat import render
from plait.data.tokenizer import Tokenizer, steps

MOST_STOPS = 3  # GGUF names an end of text, of turn and of message
CHAT = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]


class GgufVocabulary(NamedTuple):
    model: Literal["gpt2", "llama"]  # byte-level BPE by merges, or SentencePiece by scores
    pre: str = "default"
    space_prefix: bool = False  # a space goes before a text, and again after each added token in it
    chat_prefix: str = ""  # goes before the chat template


def obstacles(tokenizer: Tokenizer) -> list[str]:
    found = []
    if gguf_vocabulary(tokenizer) is None:
        found.append(f"llama.cpp would not split text as this data.tokenizer ({tokenizer.kind}) does")
    if len(tokenizer.stops) > MOST_STOPS:
        found.append(f"data.tokenizer has {len(tokenizer.stops)} stop tokens, and it holds {MOST_STOPS}")
    return found


def gguf_vocabulary(tokenizer: Tokenizer) -> GgufVocabulary | None:
    """None if llama.cpp has no tokenizer that gives the same ids."""
    backend, model = tokenizer.backend, tokenizer.backend.model
    if tokenizer.kind == "char":  # SentencePiece with nothing to merge; it spells a space as ▁
        return GgufVocabulary("llama") if backend.token_to_id(sentencepiece.SPACE) is None else None
    if not isinstance(model, BPE) or model.continuing_subword_prefix or model.end_of_word_suffix:
        return None
    if sentencepiece.is_of_this_kind(tokenizer):
        return with_spaces(tokenizer)
    if any(token.lstrip or token.rstrip or token.single_word for token in tokenizer.added.values()):
        return None
    name = pretokenizers.name_of(backend)
    if not name or model.ignore_merges != (name == "llama-bpe"):
        return None
    return None if steps(backend.normalizer) and not pretokenizers.is_qwen(backend) else GgufVocabulary("gpt2", name)


def with_spaces(tokenizer: Tokenizer) -> GgufVocabulary | None:
    """llama.cpp puts a space before every stretch of text, as Llama 2 does, or before none, as Gemma does.

    transformers' Llama class does neither in every case. It gets the way that is right for the model's own prompts.
    """
    always, never = GgufVocabulary("llama", space_prefix=True), GgufVocabulary("llama")
    for way in (always, never):
        if all(
            spaces_agree(tokenizer, text + tokenizer.spelling(tokenizer.end_of_text) + text, way)
            for text in ("a", " a")
        ):
            return way
    prompt = chat_prompt(tokenizer) or "a"
    ways = (always, never, never._replace(chat_prefix=sentencepiece.SPACE))
    return next((way for way in ways if spaces_agree(tokenizer, prompt, way)), None)


def spaces_agree(tokenizer: Tokenizer, text: str, way: GgufVocabulary) -> bool:
    added = sorted((token.content for token in tokenizer.added.values() if token.content in text), key=len)
    parts = re.split(f"({'|'.join(map(re.escape, reversed(added))) or '(?!)'})", way.chat_prefix + text)
    theirs = "".join(" " * (way.space_prefix and part not in ("", *added)) + part for part in parts)
    return b"".join(map(tokenizer.piece, tokenizer.encode(text))) == theirs.replace(sentencepiece.SPACE, " ").encode()


def chat_prompt(tokenizer: Tokenizer) -> str | None:
    """An example, if the model has a chat template that takes it."""
    with suppress(UserError):
        return render(tokenizer, CHAT) if tokenizer.chat_template else None
    return None


def for_llama_cpp(tokenizer: Tokenizer) -> Tokenizer:
    """With the start token and the chat template that give plait's ids there."""
    vocabulary, prompt = gguf_vocabulary(tokenizer), chat_prompt(tokenizer)
    if not (vocabulary and prompt):
        return tokenizer
    prefix = vocabulary.chat_prefix and f'{{{{ "{vocabulary.chat_prefix}" }}}}'
    bos = tokenizer.bos if prompt.startswith(tokenizer.spelling(tokenizer.bos)) else None  # or it goes before any chat
    return replace(tokenizer, bos=bos, chat_template=f"{prefix}{tokenizer.chat_template}")

"""Writing the two files that llama2.c's run.c reads: a version 0 model and its tokenizer."""

import struct
from dataclasses import replace
from pathlib import Path

import numpy as np

from plait.configs.schema import ModelConfig
from plait.data.chat import is_plain
from plait.data.sentencepiece import RESERVED, scores
from plait.data.tokenizer import Tokenizer
from plait.formats.checkpoint import Checkpoint
from plait.formats.families import LLAMA
from plait.formats.fit import nearest
from plait.formats.gguf_vocabulary import gguf_vocabulary
from plait.formats.pieces import export_pieces
from plait.formats.tensors import Lazy, write_tensors
from plait.model.rope import frequencies

HARD_CODED = {"rope_theta": 10000.0, "norm_eps": 1e-5, "rope_scaling.factor": 1.0}
START, END, BYTES = 1, 2, range(3, 259)
LAYER_ORDER = (
    "input_layernorm",
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    "post_attention_layernorm",
    *(f"mlp.{name}_proj" for name in ("gate", "down", "up")),
)


def obstacles(model: ModelConfig, tokenizer: Tokenizer) -> list[str]:
    _, found = nearest(model, [LLAMA])
    keys = model.flat() | {"head_size": model.head_dim}
    for name, fixed in (HARD_CODED | {"head_size": model.dim / model.heads}).items():
        if keys[name] != fixed:
            found.append(f"model.{name} is {keys[name]:g}, and it has only {fixed:g}")
    if not is_like_llama_2(tokenizer):
        found.append(f"data.tokenizer is {tokenizer.kind}, and it reads only `sentencepiece` or Llama 2's own")
    elif tokenizer.chat_template and not is_plain(tokenizer):
        found.append("the tokenizer has a chat template, and its files have no place for one")
    return found


def is_like_llama_2(tokenizer: Tokenizer) -> bool:
    if not tokenizer.bos == tokenizer.end_of_text == START or list(map(tokenizer.spelling, BYTES)) != RESERVED[3:]:
        return False
    vocabulary = gguf_vocabulary(replace(tokenizer, chat_template=None))  # run.c merges and spaces as llama.cpp does
    return bool(vocabulary and vocabulary.space_prefix)


def write_model(checkpoint: Checkpoint, path: Path) -> None:
    model, size = checkpoint.config.model, checkpoint.vocabulary.size
    tensors = export_pieces(checkpoint, "f32", halves=False)
    signed_size = size if model.tie_embeddings else -size
    header = (model.dim, model.hidden, model.layers, model.heads, model.kv_heads, signed_size, model.context)
    blocks = [f"model.layers.{layer}.{kind}" for kind in LAYER_ORDER for layer in range(model.layers)]
    angles = np.outer(np.arange(model.context), frequencies(model.rope_theta, model.head_dim))
    ordered = [tensors[f"{name}.weight"] for name in ("model.embed_tokens", *blocks, "model.norm")]
    ordered.append(Lazy((2, *angles.shape), lambda: np.array([np.cos(angles), np.sin(angles)])))
    ordered += [] if model.tie_embeddings else [tensors["lm_head.weight"]]
    with path.open("wb") as file:
        file.write(struct.pack("<7i", *header))
        write_tensors(file, ordered)


def write_tokenizer(tokenizer: Tokenizer, size: int, path: Path) -> None:
    """`size` is the model's, which may have rows beyond the tokenizer's ids."""
    pieces = tokenizer.pieces + [b"\n<unused>\n"] * (size - tokenizer.size)
    for id in BYTES:
        pieces[id] = tokenizer.spelling(id).encode()
    for id in (START, END):  # as llama2.c's own tokenizer.bin spells them
        pieces[id] = b"\n" + pieces[id] + b"\n"
    padded_scores = scores(tokenizer) + [0.0] * (size - tokenizer.size)
    with path.open("wb") as file:
        file.write(struct.pack("<I", max(map(len, pieces))))
        for score, piece in zip(padded_scores, pieces, strict=True):
            file.write(struct.pack("<fI", score, len(piece)) + piece)

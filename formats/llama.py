"""plait's weights as Llama divides and names them, which every foreign format starts from."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from plait.configs.schema import ModelConfig
from plait.data.tokenizer import Tokenizer
from plait.formats.checkpoint import Checkpoint
from plait.formats.tensors import Lazy
from plait.model import parameters

CONFIG_NAMES = {
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "hidden": "intermediate_size",
    "seq_len": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
    "rope_theta": "rope_theta",
    "norm_eps": "rms_norm_eps",
}

# The pieces of each weight, in the order of its rows, by their names in transformers.
PIECES = {
    "embedding": ["model.embed_tokens.weight"],
    "attention.norm": ["input_layernorm.weight"],
    "attention.qkv": ["self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight"],
    "attention.out": ["self_attn.o_proj.weight"],
    "attention.router.weight": ["mhc_attn.weight"],
    "attention.router.bias": ["mhc_attn.bias"],
    "feed_forward.norm": ["post_attention_layernorm.weight"],
    "feed_forward.up": ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
    "feed_forward.down": ["mlp.down_proj.weight"],
    "feed_forward.router.weight": ["mhc_ffn.weight"],
    "feed_forward.router.bias": ["mhc_ffn.bias"],
    "norm": ["model.norm.weight"],
    "head": ["lm_head.weight"],
}


class Piece(NamedTuple):
    name: str  # in transformers
    rows: slice  # of plait's weight
    shape: tuple[int, ...]


def pieces(config: ModelConfig, name: str, shape: tuple[int, ...]) -> Iterator[Piece]:
    prefix, kind = "", name
    if name.startswith("layers."):
        _, layer, kind = name.split(".", 2)
        prefix = f"model.layers.{layer}."
    kv = config.kv_heads * config.head_dim
    heights = {
        "attention.qkv": [config.dim, kv, kv],
        "feed_forward.up": [shape[0] - config.hidden, config.hidden],  # gelu's gate has no rows
    }.get(kind, [shape[0]])
    start = 0
    for piece, height in zip(PIECES[kind], heights, strict=True):
        if height:
            yield Piece(prefix + piece, slice(start, start + height), (height, *shape[1:]))
        start += height


def llama_tensors(checkpoint: Checkpoint) -> dict[str, Lazy]:
    """Every piece in fp32, over the full vocabulary, with Q and K in plait's order of rows."""
    config = checkpoint.config.model
    full = lru_cache(maxsize=1)(checkpoint.full)  # a weight's pieces are usually written one after another

    def make(name: str, rows: slice) -> np.ndarray:
        return full(name)[rows]

    return {
        piece.name: Lazy(piece.shape, partial(make, name, piece.rows))
        for name, shape in parameters.shapes(config, checkpoint.vocabulary.size).items()
        for piece in pieces(config, name, shape)
    }


def reorder_rope(name: str, array: np.ndarray, head_size: int, to_halves: bool) -> np.ndarray:
    """plait rotates a head's channels 2i and 2i + 1 together, and transformers its channels i and i + size/2."""
    if not name.endswith(("q_proj.weight", "k_proj.weight")):
        return array
    grid = (head_size // 2, 2) if to_halves else (2, head_size // 2)
    return array.reshape(-1, *grid, array.shape[1]).swapaxes(1, 2).reshape(array.shape)


def stock_obstacles(config: ModelConfig, activations: tuple[str, ...] = ("swiglu",)) -> list[str]:
    """The settings that make a model something other than a Llama with one of these activations."""
    found = []
    if config.mhc.streams > 1:
        found.append(f"model.mhc.streams is {config.mhc.streams}, and it has no hyper-connections")
    if config.mhc.loops > 1:
        found.append(f"model.mhc.loops is {config.mhc.loops}, and it has no looped layers")
    if config.activation not in activations:
        found.append(f"model.activation is {config.activation}, and it has only {' and '.join(activations)}")
    return found


def spaces_like_llama_2(tokenizer: Tokenizer) -> bool:
    """Whether a space goes before every text and after every special token, as in llama.cpp and llama2.c."""
    ids = tokenizer.encode(f" a{tokenizer.spelling(tokenizer.end_of_text)}a")
    return "".join(tokenizer.spelling(id) for id in ids if id != tokenizer.end_of_text) == "▁▁a▁a"

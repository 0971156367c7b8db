"""plait's weights as Llama divides and names them, which every foreign format starts from."""

from functools import lru_cache, partial

import numpy as np

from plait.configs.schema import ModelConfig
from plait.data.tokenizer import Tokenizer
from plait.formats.checkpoint import Checkpoint
from plait.formats.tensors import Lazy
from plait.model import table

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


def llama_tensors(checkpoint: Checkpoint) -> dict[str, Lazy]:
    """Every piece in fp32, over the full vocabulary, with Q and K in plait's order of rows."""
    config = checkpoint.config.model
    full = lru_cache(maxsize=1)(checkpoint.full)  # a weight's pieces are usually written one after another

    def make(name: str, rows: slice) -> np.ndarray:
        return full(name)[rows]

    tensors = {}
    for name, parameter in table.table(config, checkpoint.vocabulary.size).items():
        end = 0
        for piece in parameter.pieces:
            end += piece.rows
            shape = (int(piece.rows), *parameter.shape[1:])
            tensors[piece.name] = Lazy(shape, partial(make, name, slice(end - piece.rows, end)))
    return tensors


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

"""Reading a Hugging Face Llama, or a folder that plait exported. No code in the folder is run."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from plait.configs.errors import UserError
from plait.configs.keys import Values
from plait.configs.schema import Config, ModelConfig
from plait.data.pretrained import FILES, download, load_tokenizer
from plait.data.vocabulary import Vocabulary
from plait.formats.checkpoint import Checkpoint
from plait.formats.llama import CONFIG_NAMES, reorder_rope
from plait.formats.tensors import TensorFile
from plait.model import table
from plait.ops.types import Slot

HUB_FILES = [*FILES, "model*.safetensors", "model.safetensors.index.json"]
ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu", "gelu_new": "geglu"}
DEFAULTS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "max_position_embeddings": 2048, "rope_theta": 10000}
NOT_IMPLEMENTED = ("attention_bias", "mlp_bias", "sliding_window", "rope_interleaved", "quantization_config")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def read_hub(name: str) -> Checkpoint:
    read_config(download(name, ["config.json"]), name)  # a refusal should come before the large download
    return read_folder(download(name, HUB_FILES), name)


def read_folder(folder: Path, source: str) -> Checkpoint:
    """Reads and checks the headers alone. `source` is the folder as the user knows it."""
    config, size = read_config(folder, source)
    model = config.model
    stored = find_tensors(folder, model, size)
    parameters = table.table(model, size)

    def read(name: str, slot: Slot) -> np.ndarray:
        parts = []
        for piece in parameters[name].pieces:
            file, stored_as = stored[piece.name]
            parts.append(reorder_rope(piece.name, file.read(stored_as), model.head_dim, to_halves=False))
        return np.concatenate(parts, dtype=np.float32) if len(parts) > 1 else parts[0].astype(np.float32, copy=False)

    tokenizer = load_tokenizer(folder)
    if tokenizer.size > size:
        raise UserError(f"{source}: the tokenizer has {tokenizer.size:,} ids, but vocab_size is only {size:,}.")
    return Checkpoint(config, tokenizer, Vocabulary.full(size), read, source=source)


def read_config(folder: Path, source: str) -> tuple[Config, int]:
    """The architecture, and the size of the vocabulary."""
    given = read_json(folder / "config.json")
    try:
        config = Config.build(model_keys(given))
        if given.get("head_dim") not in (None, config.model.head_dim):
            raise UserError("plait needs head_dim to be hidden_size / num_attention_heads.")
        return config, int(given["vocab_size"])
    except KeyError as error:
        raise UserError(f"{source}: config.json lacks {error}.") from None
    except (UserError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(f"{source}: config.json: {error}") from None


def model_keys(given: dict[str, Any]) -> Values:
    """config.json in plait's terms."""
    if given.get("model_type") not in ("llama", "plait"):
        raise UserError(f"model_type is {given.get('model_type')!r}, and plait implements only 'llama'.")
    for name in NOT_IMPLEMENTED:
        if given.get(name):
            raise UserError(f"{name} is set, and plait does not implement it.")
    given = DEFAULTS | {"num_key_value_heads": None} | given
    for name in ("rope_parameters", "rope_scaling"):
        rope = given.get(name) or {}
        if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
            raise UserError(f"{name} asks for {kind!r} RoPE, and plait does not implement rope_scaling.")
        given |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if given.get("partial_rotary_factor", 1) != 1:
        raise UserError("partial_rotary_factor is set, and plait does not implement it.")
    if (activation := given.get("hidden_act", "silu")) not in ACTIVATIONS:
        raise UserError(f"hidden_act is {activation!r}, and plait implements only {', '.join(ACTIVATIONS)}.")
    keys = {ours: given[theirs] for ours, theirs in CONFIG_NAMES.items()} | {"activation": ACTIVATIONS[activation]}
    if given["model_type"] == "plait":
        keys |= {"layers": given["num_blocks"], "mhc": given["mhc"]} | (
            {} if given["gated"] else {"activation": "gelu"}
        )
    return {f"model.{name}": value for name, value in keys.items()}


def find_tensors(folder: Path, model: ModelConfig, size: int) -> dict[str, tuple[TensorFile, str]]:
    """The file that holds each piece of the model, and its name there. Anything missing or left over is an error."""
    stored = {name: (file, name) for file in map(TensorFile, weight_files(folder)) for name in file.shapes}
    if model.tie_embeddings and HEAD in stored:  # a tied pair may be saved under either name, or both
        stored.setdefault(EMBEDDING, stored.pop(HEAD))
    if model.layers > len(stored):
        raise UserError(f"{folder} has too few tensors for the {model.layers:,} layers of its config.json.")
    found = {}
    for parameter in table.table(model, size).values():
        for piece in parameter.pieces:
            if piece.name not in stored:
                raise UserError(f"{folder} lacks the tensor {piece.name}.")
            file, stored_as = found[piece.name] = stored.pop(piece.name)
            file.expect(stored_as, (piece.rows, *parameter.shape[1:]))
    if unused := [name for name in stored if not name.endswith("rotary_emb.inv_freq")]:
        raise UserError(f"{folder} has the tensor {unused[0]}, for which plait's model has no place.")
    return found


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        raise UserError(
            f"{folder} has no model.safetensors. plait never opens pickles such as pytorch_model.bin; "
            "transformers' save_pretrained converts them."
        )
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise UserError(f"{index} lacks weight_map.")
    return sorted({folder / Path(str(name)).name for name in shards.values()})


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object.")
    return content

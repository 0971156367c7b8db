"""Reading a Hugging Face model of a known family, or a folder that plait exported. No code in the folder is run."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from plait.configs.errors import UserError
from plait.configs.schema import Config, ModelConfig
from plait.data.hub_models import download
from plait.data.pretrained import FILES, load_tokenizer
from plait.data.tokenizer import Tokenizer
from plait.data.vocabulary import Vocabulary
from plait.formats.checkpoint import Checkpoint
from plait.formats.checksums import checksum, fingerprint
from plait.formats.families import Family
from plait.formats.hf_config import family_of, read_model
from plait.formats.pieces import import_weight, piece_shape
from plait.formats.tensors import TensorFile
from plait.model.table import table
from plait.ops.types import Slot

CONFIG = "config.json"
HUB_FILES = [*FILES, "model*.safetensors", "model.safetensors.index.json"]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

Stored = dict[str, tuple[TensorFile, str]]  # for each piece, its file and its name there


def read_hub(name: str, revision: str | None = None, tokenizer: Tokenizer | None = None) -> Checkpoint:
    folder = download(name, [CONFIG], revision)
    read_config(folder, name)  # a refusal should come before the large download
    revision = folder.name
    return replace(read_folder(download(name, HUB_FILES, revision), name, tokenizer), revision=revision)


def read_folder(folder: Path, source: str, tokenizer: Tokenizer | None = None) -> Checkpoint:
    """Checks the headers, and reads weights on demand. `source` is the folder as the user knows it."""
    family, model, size = read_config(folder, source)
    paths = weight_files(folder)
    stored = {name: (file, name) for file in map(TensorFile, paths) for name in file.shapes}

    def read_piece(name: str) -> np.ndarray:
        file, stored_as = stored[name]
        return file.read(stored_as)

    if model.tie_embeddings and HEAD in stored:  # a tied pair may be saved under either name, or both
        if EMBEDDING in stored and checksum(read_piece(HEAD)) != checksum(read_piece(EMBEDDING)):
            model = model.changed({"tie_embeddings": False})  # as transformers does
        else:
            stored.setdefault(EMBEDDING, stored.pop(HEAD))
    check_tensors(stored, model, size, folder)
    parameters = table(model, size)

    def read(name: str, slot: Slot) -> np.ndarray:
        return import_weight(parameters[name], lambda piece: read_piece(piece.name), model.head_dim, family.gain_offset)

    tokenizer = tokenizer or load_tokenizer(folder, size)
    if tokenizer.size > size:
        raise UserError(f"{source}: the tokenizer has {tokenizer.size:,} ids, but vocab_size is only {size:,}.")
    types = {file.dtype(name) for file, name in stored.values() if len(file.shapes[name]) == 2}
    return Checkpoint(
        Config(model=model),
        tokenizer,
        Vocabulary.full(size),
        read,
        source=source,
        storage="bf16" if types == {"bf16"} else "fp32",
        fingerprint=lambda: fingerprint([folder / CONFIG, *paths]),
    )


def read_config(folder: Path, source: str) -> tuple[Family, ModelConfig, int]:
    """The last is the size of the vocabulary."""
    given = read_json(folder / CONFIG)
    try:
        return family_of(given), read_model(given), int(given["vocab_size"])
    except KeyError as error:
        raise UserError(f"{source}: config.json lacks {error}.") from None
    except (UserError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UserError(f"{source}: config.json: {error}") from None


def check_tensors(stored: Stored, model: ModelConfig, size: int, folder: Path) -> None:
    """Anything missing, misshapen or left over is an error."""
    if model.layers > len(stored):
        raise UserError(f"{folder} has too few tensors for the {model.layers:,} layers of its config.json.")
    shapes = {piece.name: piece_shape(piece, each) for each in table(model, size).values() for piece in each.pieces}
    for name, shape in shapes.items():
        if name not in stored:
            raise UserError(f"{folder} lacks the tensor {name}.")
        file, stored_as = stored[name]
        file.expect(stored_as, shape)
    if unused := [name for name in stored if name not in shapes and not name.endswith("rotary_emb.inv_freq")]:
        raise UserError(f"{folder} has the tensor {unused[0]}, for which plait's model has no place.")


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

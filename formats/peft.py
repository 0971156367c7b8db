"""LoRA adapters as PEFT keeps them, in both directions."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from plait.configs.errors import UserError
from plait.data.pretrained import FILES, TOKENIZER_FILES, load_tokenizer
from plait.formats.bases import find_base, open_base, over_base
from plait.formats.checkpoint import Base, Checkpoint
from plait.formats.hf_export import TAGS, write_json, write_tokenizer
from plait.formats.hf_import import read_json
from plait.formats.pieces import export_pieces, import_weight, piece_shape
from plait.formats.tensors import TensorFile, write_safetensors
from plait.model.parameters import initial_value
from plait.model.table import Piece, table
from plait.ops.types import Slot

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
HUB_FILES = [CONFIG, WEIGHTS, *FILES]
# The settings that plait reads, or that leave a trained adapter plain LoRA. Any other that is set is refused.
UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),  # the tensors tell these
    *("task_type", "peft_version", "auto_mapping", "inference_mode", "lora_dropout", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying"),
}
PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")  # the others change the base's weights
CARD = """\
---
library_name: peft
pipeline_tag: text-generation
{tags}
---

A LoRA adapter of rank {rank}, exported by plait. `adapter_config.json` names its base model.

```python
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

model = AutoPeftModelForCausalLM.from_pretrained("path/to/this/folder")
tokenizer = AutoTokenizer.from_pretrained("path/to/this/folder")
```

If the base is a plait checkpoint, export that too, and give both to `PeftModel.from_pretrained`.
"""


def write_peft(checkpoint: Checkpoint, folder: Path, dtype: str) -> None:
    base, tensors = checkpoint.base, export_pieces(checkpoint, dtype, halves=True)
    assert base and base.model
    found = named = base.source if base.model.revision else str(Path(base.model.source).absolute())
    if found != base.source:
        with suppress(UserError):  # the original outlasts a run's folder, so it is the one to name while it is intact
            named = open_base(base, base.source, checkpoint.tokenizer).source
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": named,
        "revision": base.revision,
        "r": checkpoint.rank,
        "lora_alpha": checkpoint.config.lora.alpha or checkpoint.rank,
        "lora_dropout": 0.0,
        "target_modules": sorted({name.split(".")[-3] for name in tensors}),
        "inference_mode": True,
    }
    write_json(folder / CONFIG, settings)
    write_tokenizer(checkpoint.tokenizer, folder, checkpoint.config.model.context)
    (folder / "README.md").write_bytes(CARD.format(tags=TAGS, rank=checkpoint.rank).encode())
    metadata = {"format": "pt", "plait_base": replace(base, source=found).to_json()}
    with (folder / WEIGHTS).open("wb") as file:
        write_safetensors(file, {PREFIX + name: tensor for name, tensor in tensors.items()}, metadata)


def read_peft(folder: Path, source: str) -> Checkpoint:
    """A projection that the adapter leaves out gets a new pair, which adds nothing until it is trained."""
    settings = read_json(folder / CONFIG)
    if not (folder / WEIGHTS).is_file():
        raise UserError(f"{source} has no {WEIGHTS}. plait never opens pickles such as adapter_model.bin.")
    file = TensorFile(folder / WEIGHTS)
    try:
        lora = read_lora(settings)
    except (UserError, KeyError, TypeError, ValueError) as error:
        reason = f"it lacks {error}." if isinstance(error, KeyError) else error
        raise UserError(f"{source}: {CONFIG}: {reason}") from None
    base = base_of(settings, file, folder)
    model = base.model
    assert model
    config, vocabulary = model.config.changed(lora), model.vocabulary
    parameters = table(config.model, vocabulary.rows, config.lora.rank or 0)
    shapes = {
        PREFIX + piece.name: piece_shape(piece, parameter)
        for name, parameter in parameters.items()
        if name not in model.table
        for piece in parameter.pieces
    }
    for name in file.shapes:
        if name not in shapes:
            raise UserError(f"{source} has the tensor {name}, and plait adapts only the blocks' projections.")
        for half in (name.replace(".lora_A.", ".lora_B."), name.replace(".lora_B.", ".lora_A.")):
            file.expect(half, shapes[half])

    def read(name: str, slot: Slot) -> np.ndarray:
        if name in model.table:  # a router
            return model.read(name, slot)

        def read_piece(piece: Piece) -> np.ndarray:
            if PREFIX + piece.name in file.shapes:
                return file.read(PREFIX + piece.name).astype(np.float32, copy=False)
            return initial_value(piece.name, replace(parameters[name], pieces=(piece,)), config.seed)

        return import_weight(parameters[name], read_piece, config.model.head_dim)

    has_tokenizer = any((folder / name).is_file() for name in TOKENIZER_FILES)
    tokenizer = load_tokenizer(folder, vocabulary.size) if has_tokenizer else model.tokenizer
    if tokenizer.size > vocabulary.size:
        raise UserError(f"{source}: the tokenizer has {tokenizer.size:,} ids, and the base {vocabulary.size:,}.")
    return over_base(Checkpoint(config, tokenizer, vocabulary, read, source=source), base)


def read_lora(settings: dict[str, Any]) -> dict[str, Any]:
    """The keys under `lora`."""
    if settings["peft_type"] != "LORA":
        raise UserError(f"peft_type is {settings['peft_type']!r}, and plait implements only LORA.")
    for name, value in settings.items():
        if value not in PLAIN_INITS if name == "init_lora_weights" else name not in UNDERSTOOD and is_set(value):
            raise UserError(
                f"{name} is {value!r}, and plait implements only plain LoRA and rsLoRA. "
                "Merge the adapter with PEFT's merge_and_unload, and give the saved model."
            )
    rank, alpha = settings["r"], settings["lora_alpha"]
    if rank < 1:
        raise UserError(f"r is {rank}, and should be at least 1.")
    return {"lora.rank": rank, "lora.alpha": alpha * math.sqrt(rank) if settings.get("use_rslora") else alpha}


def is_set(value: object) -> bool:
    return bool(value) and value != "none"


def base_of(settings: dict[str, Any], file: TensorFile, folder: Path) -> Base:
    """An adapter that plait exported also has its base's fingerprint, and a second place to look."""
    named, revision = str(settings.get("base_model_name_or_path") or ""), settings.get("revision")
    if not Path(named).exists() and (folder / named).exists():
        named = str(folder / named)
    fingerprint = None
    with suppress(KeyError, TypeError, ValueError, UserError):
        recorded = Base(**json.loads(file.metadata["plait_base"]))
        fingerprint = recorded.fingerprint
        if recorded.source != named:
            return find_base(recorded, folder)
    return find_base(Base(named, fingerprint, revision), folder)

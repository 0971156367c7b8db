"""Writing a folder that transformers loads."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from plait.configs.schema import ModelConfig
from plait.data.tokenizer import Tokenizer
from plait.formats.checkpoint import Checkpoint
from plait.formats.dtypes import NAMES
from plait.formats.llama import CONFIG_NAMES, llama_tensors, reorder_rope, stock_obstacles
from plait.formats.tensors import Lazy, write_safetensors
from plait.model import table
from plait.model.table import depth

MODELLING_FILE = Path(__file__).with_name("modeling_plait.py")
CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [plait]
---

A language model exported by plait: {count:,} parameters in {model.layers} layers of width {model.dim}, with a context
of {model.seq_len:,} tokens and a vocabulary of {size:,}.

```python
from transformers import pipeline

generate = pipeline("text-generation", "path/to/this/folder"{trust})
print(generate({prompt})[0]["generated_text"])
```
"""


def write_hf(checkpoint: Checkpoint, folder: Path, dtype: str) -> None:
    model, tokenizer, size = checkpoint.config.model, checkpoint.tokenizer, checkpoint.vocabulary.size
    ids = {"bos_token_id": tokenizer.start, "eos_token_id": list(tokenizer.stops) or None}
    write_json(folder / "config.json", architecture(model) | ids | {"vocab_size": size, "dtype": NAMES[dtype]})
    write_json(folder / "generation_config.json", ids | {"pad_token_id": tokenizer.end_of_text})
    write_tokenizer(tokenizer, folder, model.seq_len)
    if not is_stock(model):
        shutil.copyfile(MODELLING_FILE, folder / MODELLING_FILE.name)
    card = CARD.format(
        model=model,
        count=table.count(model, size),
        size=size,
        trust="" if is_stock(model) else ", trust_remote_code=True",
        prompt='[{"role": "user", "content": "Hello"}]' if tokenizer.chat_template else '"The"',
    )
    (folder / "README.md").write_bytes(card.encode())

    def reordered(name: str, tensor: Lazy) -> np.ndarray:
        return reorder_rope(name, tensor.make(), model.head_dim, to_halves=True)

    tensors = {
        name: Lazy(tensor.shape, partial(reordered, name, tensor), dtype)
        for name, tensor in llama_tensors(checkpoint).items()
    }
    with (folder / "model.safetensors").open("wb") as file:
        write_safetensors(file, tensors, {"format": "pt"})


def is_stock(model: ModelConfig) -> bool:
    return not stock_obstacles(model, ("swiglu", "geglu"))


def architecture(model: ModelConfig) -> dict[str, Any]:
    keys = {theirs: getattr(model, ours) for ours, theirs in CONFIG_NAMES.items()}
    keys["hidden_act"] = "silu" if model.activation == "swiglu" else "gelu_pytorch_tanh"
    if is_stock(model):
        return {"model_type": "llama", "architectures": ["LlamaForCausalLM"]} | keys
    module = MODELLING_FILE.stem
    return {
        "model_type": "plait",  # as "llama", a loader that ignores auto_map would drop the routers in silence
        "architectures": ["PlaitForCausalLM"],
        "auto_map": {"AutoConfig": f"{module}.PlaitConfig", "AutoModelForCausalLM": f"{module}.PlaitForCausalLM"},
        **keys,
        "num_hidden_layers": depth(model),
        "num_blocks": model.layers,
        "gated": model.activation != "gelu",
        "mhc": model.mhc.model_dump(),
    }


def write_tokenizer(tokenizer: Tokenizer, folder: Path, seq_len: int) -> None:
    """Called on a text, it gives what `encode_prompt` does."""
    bos, end = tokenizer.spelling(tokenizer.bos), tokenizer.spelling(next(iter(tokenizer.stops), None))
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.post_processor = None
    if tokenizer.bos is not None:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=["bos", "$A"],
            pair=["bos", "$A", "bos", "$B"],
            special_tokens=[{"id": "bos", "ids": [tokenizer.bos], "tokens": [bos]}],
        )
    (folder / "tokenizer.json").write_bytes(backend.to_str().encode())
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class would rebuild parts of tokenizer.json
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": seq_len,
        "bos_token": bos,
        "eos_token": end,
        "pad_token": end,
        "chat_template": tokenizer.chat_template,
    }
    given = {name: value for name, value in settings.items() if value}
    write_json(folder / "tokenizer_config.json", given | {"clean_up_tokenization_spaces": False})


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_bytes(json.dumps(content, indent=2).encode() + b"\n")

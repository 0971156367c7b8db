"""Writing a folder that transformers loads."""

import json
import shutil
from pathlib import Path
from typing import Any

import tokenizers

from plait.configs.schema import ModelConfig
from plait.data import pretokenizers
from plait.data.tokenizer import Tokenizer
from plait.formats.checkpoint import Checkpoint
from plait.formats.dtypes import NAMES
from plait.formats.families import FAMILIES, PLAIT, Family
from plait.formats.fit import nearest
from plait.formats.hf_config import write_model
from plait.formats.pieces import export_pieces
from plait.formats.tensors import write_safetensors
from plait.model import table

MODELLING_FILE = Path(__file__).with_name("modeling_plait.py")
TOKENIZER_FILE = "tokenization_plait.py"
TOKENIZER_CODE = '''\
"""Reads tokenizer.json as it is."""

from transformers import PreTrainedTokenizerFast


class PlaitTokenizer(PreTrainedTokenizerFast):
    pass
'''
TAGS = "tags: [plait]"  # in the card, it marks a folder as an export
CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
{tags}
---

A language model exported by plait: {count:,} parameters in {model.layers} layers of width {model.dim}, with a context
of {model.context:,} tokens and a vocabulary of {size:,}. It needs transformers 4.51 or later.

```python
from transformers import pipeline

generate = pipeline("text-generation", "path/to/this/folder"{trust})
print(generate({prompt})[0]["generated_text"])
```
"""


def choose_family(model: ModelConfig) -> tuple[Family, list[str]]:
    """A stock family if one fits, and what stands in the way if even modeling_plait.py does not."""
    family, found = nearest(model, FAMILIES)
    if found:
        family, found = nearest(model, [PLAIT])
    if model.dim % model.heads and not family.any_width:
        found.append(f"model.dim is {model.dim}, and transformers needs a multiple of model.heads ({model.heads})")
    return family, found


def is_export(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and TAGS.encode() in card.read_bytes().splitlines()


def write_hf(checkpoint: Checkpoint, folder: Path, dtype: str) -> None:
    model, tokenizer, size = checkpoint.config.model, checkpoint.tokenizer, checkpoint.vocabulary.size
    family, _ = choose_family(model)
    ids = {"bos_token_id": tokenizer.start, "eos_token_id": list(tokenizer.stops) or None}
    write_json(folder / "config.json", write_model(model, family) | ids | {"vocab_size": size, "dtype": NAMES[dtype]})
    write_json(folder / "generation_config.json", ids | {"pad_token_id": tokenizer.end_of_text})
    # transformers puts Qwen's rules on the tokenizer of any qwen2 model, unless the folder has a class of its own.
    own_class = family.model_type == "qwen2" and not pretokenizers.is_qwen(tokenizer.backend)
    write_tokenizer(tokenizer, folder, model.context, own_class)
    if family is PLAIT:
        shutil.copyfile(MODELLING_FILE, folder / MODELLING_FILE.name)
    card = CARD.format(
        tags=TAGS,
        model=model,
        count=table.count(model, size),
        size=size,
        trust=", trust_remote_code=True" if family is PLAIT else "",
        prompt='[{"role": "user", "content": "Hello"}]' if tokenizer.chat_template else '"The"',
    )
    (folder / "README.md").write_bytes(card.encode())
    tensors = export_pieces(checkpoint, dtype, halves=True, gain_offset=family.gain_offset)
    with (folder / "model.safetensors").open("wb") as file:
        write_safetensors(file, tensors, {"format": "pt"})


def write_tokenizer(tokenizer: Tokenizer, folder: Path, context: int, own_class: bool = False) -> None:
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
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class would rebuild parts of tokenizer.json
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": context,
        "bos_token": bos,
        "eos_token": end,
        "pad_token": end,
        "chat_template": tokenizer.chat_template,
    }
    if own_class:
        (folder / TOKENIZER_FILE).write_bytes(TOKENIZER_CODE.encode())
        settings["auto_map"] = {"AutoTokenizer": [None, f"{Path(TOKENIZER_FILE).stem}.PlaitTokenizer"]}
    given = {name: value for name, value in settings.items() if value}
    write_json(folder / "tokenizer_config.json", given | {"clean_up_tokenization_spaces": False})


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_bytes(json.dumps(content, indent=2).encode() + b"\n")

"""Tokenizers made elsewhere: a file, a Hugging Face folder or a hub id."""

import json
import os
from pathlib import Path
from typing import Any

import tokenizers

from configs.errors import UserError
from data import sentencepiece
from data.tokenizer import END_OF_TEXT, Tokenizer

SETTINGS = ["config.json", "special_tokens_map.json", "tokenizer_config.json", "generation_config.json"]  # later wins
FILES = ["tokenizer.json", "tokenizer.model", "chat_template.jinja", *SETTINGS]
CHOICES = "data.tokenizer is bpe, sentencepiece, char, byte, a tokenizer file or folder, or a hub id"


def load_tokenizer(name: str | Path) -> Tokenizer:
    path = Path(name) if os.path.exists(name) else _download(str(name))
    if path.is_dir():
        found = [path / file for file in FILES[:2] if (path / file).is_file()]
        if not found:
            raise UserError(f"{name} has no tokenizer.json or tokenizer.model.")
        path = found[0]
    if path.suffix == ".model":
        return sentencepiece.load(path)
    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a tokenizer.json: {error}") from None
    return _with_settings(backend, _settings(path.parent) if path.name == "tokenizer.json" else {})


def _download(name: str) -> Path:
    if name.endswith((".json", ".model")) or os.path.isabs(name) or name.startswith("."):
        raise UserError(f"There is no file or folder {name}; {CHOICES}.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=FILES))
    except Exception as error:  # the hub's, the network's or the disk's
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot find the tokenizer {name!r} here or on the hub ({reason}).\n{CHOICES}.") from None


def _settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for path in filter(Path.is_file, (folder / name for name in SETTINGS)):
        try:
            settings |= {key: value for key, value in json.loads(path.read_bytes()).items() if value is not None}
        except (OSError, ValueError, AttributeError, RecursionError) as error:
            raise UserError(f"Cannot read {path}: {error}") from None
    if (path := folder / "chat_template.jinja").is_file():
        settings["chat_template"] = path.read_text("utf-8-sig")
    return settings


def _with_settings(backend: tokenizers.Tokenizer, settings: dict[str, Any]) -> Tokenizer:
    def spelling(key: str) -> str:
        token = settings.get(key, "")
        return str(token.get("content") if isinstance(token, dict) else token)

    backend.no_padding()
    backend.no_truncation()
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    llama_2 = ["<s>"] if backend.token_to_id("<0x00>") == 3 else []  # which puts its start token between documents
    endings = [END_OF_TEXT, "<|end_of_text|>", *llama_2, spelling("eos_token"), "</s>", "<eos>", "[SEP]"]
    ending = next((ending for ending in endings if ending and backend.token_to_id(ending) is not None), END_OF_TEXT)
    backend.add_special_tokens([ending])
    end_of_text = backend.token_to_id(ending)

    listed = settings.get("eos_token_id", [])
    stops = [backend.token_to_id(spelling("eos_token")), *(listed if isinstance(listed, list) else [listed])]
    stops = [id for id in dict.fromkeys([*stops, end_of_text]) if id in range(backend.get_vocab_size())]
    probe = backend.encode(ending)
    bos = probe.ids[0] if probe.sequence_ids[0] is None else None

    template = settings.get("chat_template")
    if isinstance(template, list):
        template = next((named.get("template") for named in template if named.get("name") == "default"), None)
    if template and "bos_token" in template and bos is None:  # only `bos` is kept, so the template must hold this
        template = f"{{% set bos_token = {json.dumps(spelling('bos_token'))} %}}{template}"

    definition = backend.to_str()
    start = end_of_text if bos is None else bos
    return Tokenizer(_kind(json.loads(definition)), definition, end_of_text, start, tuple(stops), bos, template)


def _kind(definition: dict[str, Any]) -> Any:
    """An exported char tokenizer must stay one, so that characters outside its alphabet are still named."""
    model = definition["model"]
    extras = [definition["normalizer"], definition["pre_tokenizer"], *map(model.get, ("unk_token", "byte_fallback"))]
    return "char" if model.get("merges") == [] and not any(extras) else "imported"

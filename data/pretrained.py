"""Tokenizers made elsewhere: a file, a Hugging Face folder or a hub id."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers

from plait.configs.errors import UserError
from plait.data import sentencepiece
from plait.data.tokenizer import END_OF_TEXT, Tokenizer

SETTINGS = ["config.json", "special_tokens_map.json", "tokenizer_config.json", "generation_config.json"]  # later wins
FILES = ["tokenizer.json", "tokenizer.model", "chat_template.jinja", *SETTINGS]
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
CHOICES = "data.tokenizer is bpe, sentencepiece, char, byte, a tokenizer file or folder, or a hub id."


def load_tokenizer(name: str | Path) -> Tokenizer:
    try:
        path = Path(name) if os.path.exists(name) else download(str(name), FILES)
    except UserError as error:
        raise UserError(f"{error}\n{CHOICES}") from None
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


def download(name: str, patterns: list[str]) -> Path:
    """A folder with those files of a hub repository that match. If all are in the hub's cache, it asks no one."""
    if not HUB_ID.fullmatch(name) or name.endswith((".json", ".model", ".safetensors")):
        raise UserError(f"There is no file or folder {name}.")
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        return Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's, the network's or the disk's
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"There is no file or folder {name}, and the Hugging Face hub did not give it: {reason}"
        ) from None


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
    ids = backend.get_vocab()
    end_of_text = ids[ending]

    listed = settings.get("eos_token_id", [])
    stops = [ids.get(spelling("eos_token"), -1), *(listed if isinstance(listed, list) else [listed]), end_of_text]
    stops = list(dict.fromkeys(id for id in stops if id in range(len(ids))))
    probe = backend.encode(ending)
    bos = probe.ids[0] if probe.sequence_ids[0] is None else None

    template = settings.get("chat_template")
    if isinstance(template, list):
        template = next((named.get("template") for named in template if named.get("name") == "default"), None)
    if template and "bos_token" in template and bos is None:  # only `bos` is kept, so the template must hold this
        template = f"{{% set bos_token = {json.dumps(spelling('bos_token'))} %}}{template}"

    definition = backend.to_str()
    start = end_of_text if bos is None else bos
    if (named := settings.get("bos_token_id", -1)) in range(len(ids)) and backend.decode([named]) == "\n":
        start = named  # an export of a model that never saw end-of-text
    return Tokenizer(_kind(json.loads(definition)), definition, end_of_text, start, tuple(stops), bos, template)


def _kind(definition: dict[str, Any]) -> Any:
    """An exported char tokenizer must stay one, so that characters outside its alphabet are still named."""
    model = definition["model"]
    extras = [definition["normalizer"], definition["pre_tokenizer"], *map(model.get, ("unk_token", "byte_fallback"))]
    return "char" if model.get("merges") == [] and not any(extras) else "imported"

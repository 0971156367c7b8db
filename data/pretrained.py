"""Tokenizers made elsewhere: a file, a Hugging Face folder or a hub id. A folder gives transformers' ids."""

import codecs
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from plait.configs.errors import UserError
from plait.data import pretokenizers, sentencepiece
from plait.data.hub_models import download
from plait.data.tokenizer import END_OF_TEXT, Definition, Tokenizer, steps

Settings = dict[str, Any]

SETTINGS = ["config.json", "special_tokens_map.json", "tokenizer_config.json", "generation_config.json"]  # later wins
TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model"]
TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
ADDED_TOKENS = "added_tokens.json"
FILES = [*TOKENIZER_FILES, *TEMPLATES.values(), ADDED_TOKENS, *SETTINGS]
NAMED_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
CHOICES = "data.tokenizer is bpe, sentencepiece, char, byte, a tokenizer file or folder, or a hub id."


def load_tokenizer(name: str | Path, rows: int | None = None) -> Tokenizer:
    """Added tokens beyond a model's `rows` are left out: Gemma's text models have no row for that of a picture."""
    try:
        path = Path(name) if os.path.exists(name) else download(str(name), FILES)
    except UserError as error:
        raise UserError(f"{error}\n{CHOICES}") from None
    if is_folder := path.is_dir():
        found = [path / file for file in TOKENIZER_FILES if (path / file).is_file()]
        if not found:
            raise UserError(f"{name} has no tokenizer.json or tokenizer.model.")
        path = found[0]
    settings = _settings(path.parent) if is_folder or path.name == "tokenizer.json" else {}
    if path.suffix == ".model" and not settings:
        return sentencepiece.load(path)
    backend = _from_model_file(path, settings) if path.suffix == ".model" else _from_json(path)
    try:
        return _with_settings(_rebuilt(backend, settings, rows), settings)
    except (TypeError, ValueError, AttributeError, KeyError) as error:
        raise UserError(f"The tokenizer's settings in {path.parent} are malformed: {error!r}") from None


def _from_json(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_buffer(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{path} is not a tokenizer.json: {error}") from None


def _from_model_file(path: Path, settings: Settings) -> tokenizers.Tokenizer:
    backend = sentencepiece.ranked_by_id(sentencepiece.load(path))
    backend.add_special_tokens(["<unk>"])
    if not settings.get("add_bos_token"):
        backend.post_processor = None
    return backend


def _settings(folder: Path) -> Settings:
    """With `chat_template` as a dict of templates by name."""
    settings: Settings = {}
    path = folder
    try:
        for path in filter(Path.is_file, (folder / name for name in SETTINGS)):
            settings |= {key: value for key, value in json.loads(path.read_bytes()).items() if value is not None}
        if given := settings.get("chat_template"):
            listed = given if isinstance(given, list) else [{"name": "default", "template": given}]
            settings["chat_template"] = {each["name"]: each["template"] for each in listed}
        if (path := folder / ADDED_TOKENS).is_file():
            added = {id: {"content": content} for content, id in json.loads(path.read_bytes()).items()}
            settings.setdefault("added_tokens_decoder", added)
        for name, file in TEMPLATES.items():
            if (path := folder / file).is_file():
                settings["chat_template"] = (settings.get("chat_template") or {}) | {name: path.read_text("utf-8-sig")}
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    return settings


def _rebuilt(original: tokenizers.Tokenizer, settings: Settings, rows: int | None) -> tokenizers.Tokenizer:
    """transformers' classes for Llama and Qwen keep only a file's vocabulary, and bring their own rules."""
    backend = tokenizers.Tokenizer(original.model)
    for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(backend, part, getattr(original, part))
    if isinstance(backend.model, tokenizers.models.BPE):
        backend.model.dropout = None
    named, model_type = str(settings.get("tokenizer_class", "")).removesuffix("Fast"), settings.get("model_type")
    is_qwen = named == "Qwen2Tokenizer" or (
        model_type == "qwen2" and "AutoTokenizer" not in settings.get("auto_map", ())
    )
    if is_qwen and any(step["type"] == "ByteLevel" for step in steps(backend.pre_tokenizer)):
        backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), pretokenizers.named("qwen2")
    elif named == "LlamaTokenizer" and backend.token_to_id("<0x00>") is not None:
        scheme = (
            "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
        )
        backend.normalizer, backend.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)

    added = {token.content: token for _, token in sorted(original.get_added_tokens_decoder().items())}
    for token in _listed_tokens(settings):
        added.setdefault(token.content, token)
    new = [content for content in added if backend.model.token_to_id(content) is None]
    beyond = set(new[max(0, rows - backend.get_vocab_size(with_added_tokens=False)) :] if rows else ())
    backend.add_tokens([token for content, token in added.items() if content not in beyond])
    return backend


def _listed_tokens(settings: Settings) -> Iterator[AddedToken]:
    """The tokens that the settings add, in the order in which transformers adds them."""
    specials = [_spelling(settings.get(name)) for name in NAMED_TOKENS]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = settings.get(key, [])
        specials += map(_spelling, more.values() if isinstance(more, dict) else more)
    for _, token in sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda pair: int(pair[0])):
        flags = {"special": token["content"] in specials} | {flag: token[flag] for flag in FLAGS if flag in token}
        yield AddedToken(token["content"], **flags)
    yield from (AddedToken(content, special=True) for content in specials if content)


def _spelling(token: Any) -> str:
    return str((token.get("content") if isinstance(token, dict) else token) or "")


def _with_settings(backend: tokenizers.Tokenizer, settings: Settings) -> Tokenizer:
    def is_id(id: object) -> bool:
        return isinstance(id, int) and id in range(1 << 32) and backend.id_to_token(id) is not None

    eos = _spelling(settings.get("eos_token"))
    llama_2 = ["<s>"] if backend.token_to_id("<0x00>") == 3 else []  # which puts its start token between documents
    endings = [END_OF_TEXT, "<|end_of_text|>", *llama_2, "<eos>", eos, "</s>", "[SEP]"]
    ending = next((ending for ending in endings if ending and backend.token_to_id(ending) is not None), END_OF_TEXT)
    backend.add_special_tokens([ending])
    end_of_text = backend.token_to_id(ending)
    assert end_of_text is not None

    listed = settings.get("eos_token_id", [])
    stops = [backend.token_to_id(eos), *(listed if isinstance(listed, list) else [listed]), end_of_text]
    probe = backend.encode(ending)
    bos = probe.ids[0] if probe.sequence_ids[0] is None else None
    start = end_of_text if bos is None else bos
    if is_id(named := settings.get("bos_token_id", -1)) and backend.decode([named]) == "\n":
        start = named  # an export of a model that never saw end-of-text
    stop_ids: tuple[Any, ...] = tuple(dict.fromkeys(filter(is_id, stops)))
    return Tokenizer(
        _kind(backend), Definition.of(backend), end_of_text, start, stop_ids, bos, _template(settings, bos)
    )


def _template(settings: Settings, bos: int | None) -> str | None:
    """One template that needs no other setting: a `Tokenizer` knows just its `bos` and its first stop by name."""
    templates = settings.get("chat_template") or {}
    if not (template := templates.get("default")):
        return None
    if "tool_use" in templates:  # Jinja drops one newline from the end of a whole template, and one after a tag
        with_tools, without = (each.removesuffix("\n") for each in (templates["tool_use"], template))
        template = f"{{% if tools %}}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"
    for name in NAMED_TOKENS:
        is_known = name == "eos_token" or (name == "bos_token" and bos is not None)
        if name in template and not is_known and f"{{% set {name} = " not in template:
            template = (
                f"{{% set {name} = {json.dumps(_spelling(settings.get(name)), ensure_ascii=False)} %}}\n{template}"
            )
    return str(template)


def _kind(backend: tokenizers.Tokenizer) -> Any:
    """An exported char tokenizer must stay one, so that characters outside its alphabet are still named."""
    model = backend.model
    if not isinstance(model, tokenizers.models.BPE) or model.unk_token or model.byte_fallback:
        return "imported"
    has_rules = backend.normalizer is not None or backend.pre_tokenizer is not None
    return "imported" if has_rules or json.loads(backend.to_str())["model"]["merges"] else "char"

"""The formats that a model can be exported to: what each refuses, and where its files go."""

import os
from pathlib import Path

from plait.configs.errors import UserError
from plait.configs.schema import ModelConfig
from plait.data.tokenizer import Tokenizer
from plait.formats import gguf_limits, gguf_vocabulary, llama2c
from plait.formats.atomic import reported, staging
from plait.formats.bases import KEPT_FOLDER
from plait.formats.checkpoint import BEST, LAST, Checkpoint
from plait.formats.dtypes import QUANTISED
from plait.formats.fit import differences
from plait.formats.hf_export import MODELLING_FILE, TOKENIZER_FILE, choose_family, is_export, write_hf
from plait.formats.modelfile import modelfile
from plait.formats.peft import write_peft

FLOATS = ("f32", "bf16", "f16")
FORMAT_DTYPES = {"hf": FLOATS, "gguf": (*FLOATS, *QUANTISED), "llama2c": ("f32",)}
FILES = {"gguf": (".gguf", "Modelfile"), "llama2c": (".bin", "tokenizer.bin")}  # the model's suffix, and its companion


def obstacles(format: str, model: ModelConfig, tokenizer: Tokenizer, dtype: str = "f32") -> list[str]:
    """Why the format cannot hold this model. Each reason names its setting."""
    found = []
    if dtype not in FORMAT_DTYPES[format]:
        found.append(f"--dtype is {dtype}, and it has only {', '.join(FORMAT_DTYPES[format])}")
    if format == "hf":
        return found + choose_family(model)[1]
    if format == "gguf":
        return found + gguf_limits.choose_family(model, dtype)[1] + gguf_vocabulary.obstacles(tokenizer)
    return found + llama2c.obstacles(model, tokenizer)


def exportable(model: ModelConfig, tokenizer: Tokenizer) -> list[str]:
    return [format for format in FORMAT_DTYPES if not obstacles(format, model, tokenizer)]


def format_of(out: Path) -> str:
    return next((format for format, (suffix, _) in FILES.items() if out.suffix.lower() == suffix), "hf")


def export(
    checkpoint: Checkpoint,
    out: Path,
    format: str | None = None,
    dtype: str = "f32",
    force: bool = False,
    adapter: bool = False,
) -> list[Path]:
    """Write all of the format's files or none, and return where they are.

    The format follows the ending of `out` by default. An adapter is merged in, or with `adapter` written alone.
    """
    model, tokenizer, format = checkpoint.config.model, checkpoint.tokenizer, format or format_of(out)
    if format not in FORMAT_DTYPES:
        raise UserError(f"The format is {format!r}, and should be one of {', '.join(FORMAT_DTYPES)}.")
    if adapter:
        check_adapter(checkpoint, format, dtype)
    if reasons := obstacles(format, model, tokenizer, dtype):
        ways = ", ".join(exportable(model, tokenizer)) or "none"
        raise UserError(
            f"The {format} format cannot hold this model:{listed(reasons)}\nFormats that can, in f32: {ways}."
        )
    if format == "hf":
        export_folder(checkpoint, out, dtype, force, adapter)
        return [out]
    with reported(out):
        path, companion = destinations(out, format, force, alone=adapter)
    with staging(path.parent, path) as stage:
        if format == "llama2c":
            llama2c.write_tokenizer(tokenizer, checkpoint.vocabulary.size, stage / companion.name)
            llama2c.write_model(checkpoint.merged(), stage / path.name)
            return [path, companion]
        from plait.formats.gguf_export import write_adapter, write_gguf  # the library is slow to import

        if adapter:
            write_adapter(checkpoint, stage / path.name, dtype)
            return [path]
        text = modelfile(path.name, gguf_vocabulary.for_llama_cpp(tokenizer), model.context)
        (stage / companion.name).write_bytes(text.encode())
        write_gguf(checkpoint.merged(), stage / path.name, dtype)
        return [path, companion]


def listed(reasons: list[str]) -> str:
    return "".join(f"\n- {reason}" for reason in reasons)


def check_adapter(checkpoint: Checkpoint, format: str, dtype: str) -> None:
    """Other programs run an adapter on the base as it is, so nothing else may have changed."""
    if not (checkpoint.rank and checkpoint.base and checkpoint.base.model):
        raise UserError("This model has no adapter, since all its weights were trained. Export it without --adapter.")
    model, base = checkpoint.config.model, checkpoint.base.model.config.model
    reasons = [f"{each} in the base" for each in differences(model, base.changed({"context": model.context}))]
    if model.mhc.streams > 1:
        reasons.append(f"model.mhc.streams is {model.mhc.streams}, and an adapter has no place for the routers")
    if format == "llama2c":
        reasons.append("llama2.c has no adapters")
    if dtype not in FLOATS:
        reasons.append(f"--dtype is {dtype}, and an adapter has only {', '.join(FLOATS)}")
    if reasons:
        raise UserError(f"The adapter cannot be exported alone:{listed(reasons)}\nWithout --adapter it is merged in.")


def export_folder(checkpoint: Checkpoint, out: Path, dtype: str, force: bool, adapter: bool) -> None:
    with reported(out):
        present = replaceable(out, checkpoint, force)
    with staging(out, out) as stage:
        if adapter:
            write_peft(checkpoint, stage, dtype)
        else:
            write_hf(checkpoint.merged(), stage, dtype)
        # transformers would read what another model left here, and it is not plait's to delete.
        if others := sorted(present - {*os.listdir(stage), MODELLING_FILE.name, TOKENIZER_FILE}):
            raise UserError(f"{out} holds {others[0]}, which is no part of this export. Choose another folder.")


def replaceable(out: Path, checkpoint: Checkpoint, force: bool) -> set[str]:
    """The files in `out`. Raises UserError unless they are an earlier export that nothing is known to need."""
    if out.is_file():
        raise UserError(f"{out} is a file, and a Hugging Face model is a folder. Choose another name.")
    if out.suffix in (".safetensors", ".onnx", ".pt", ".pth") and not out.is_dir():
        raise UserError(
            f"plait writes no lone {out.suffix} file. A Hugging Face model is a folder, with model.safetensors in it: "
            f"try {out.with_suffix('')}."
        )
    present = {name for name in os.listdir(out) if not name.startswith(".")} if out.is_dir() else set()
    if not present:
        return present
    sources = [checkpoint.source, checkpoint.config.init, checkpoint.base and checkpoint.base.source]
    place = out.resolve()
    if any(source and Path(source).expanduser().resolve() == place for source in sources):
        raise UserError(f"{out} is where this model comes from, and is never replaced by it. Choose another folder.")
    if place.name == KEPT_FOLDER and any((place.parent / name).exists() for name in (BEST, LAST, "config.yaml")):
        raise UserError(f"{out} is the base of the adapter in {place.parent}. Choose another folder.")
    if not is_export(out):
        raise UserError(
            f"{out} is not empty: it holds {min(present)}. Even --force replaces only a folder that plait exported. "
            "Choose another folder."
        )
    if not force:
        raise UserError(f"{out} is not empty. Choose another folder, or add --force to replace the model in it.")
    return present


def destinations(out: Path, format: str, force: bool, alone: bool) -> tuple[Path, Path]:
    """The model's file and its companion, unless it goes `alone`. An `out` without the format's suffix is a folder."""
    suffix, usual = FILES[format]
    name = "adapter" if alone else "model"
    path = out if out.suffix.lower() == suffix and not out.is_dir() else out / f"{name}{suffix}"
    companion, own = path.with_name(usual), path.with_name(f"{path.stem}.{usual}")
    if own.exists() or path == companion or (companion.exists() and not path.exists()):  # the usual one is taken
        companion = own
    for file in [path] if alone else [path, companion]:
        if file.exists() and not force:
            raise UserError(f"{file} already exists. Choose another name, or add --force to replace it.")
    return path, companion

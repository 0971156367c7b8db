"""The formats that a model can be exported to: what each refuses, and where its files go."""

import os
from pathlib import Path

from plait.configs.errors import UserError
from plait.configs.schema import ModelConfig
from plait.data.tokenizer import Tokenizer
from plait.formats import gguf_vocabulary, llama2c
from plait.formats.atomic import staging
from plait.formats.checkpoint import Checkpoint
from plait.formats.dtypes import Q8_BLOCK
from plait.formats.hf_export import MODELLING_FILE, write_hf
from plait.formats.modelfile import modelfile

FORMAT_DTYPES = {"hf": ("f32", "bf16", "f16"), "gguf": ("f32", "bf16", "f16", "q8_0"), "llama2c": ("f32",)}
FILES = {"gguf": (".gguf", "Modelfile"), "llama2c": (".bin", "tokenizer.bin")}  # the model's suffix, and its companion


def obstacles(format: str, model: ModelConfig, tokenizer: Tokenizer, dtype: str = "f32") -> list[str]:
    """Why the format cannot hold this model. Each reason names its setting."""
    found = []
    if dtype not in FORMAT_DTYPES[format]:
        found.append(f"--dtype is {dtype}, and it has only {', '.join(FORMAT_DTYPES[format])}")
    elif dtype == "q8_0":
        for name, width in (("model.dim", model.dim), ("model.hidden", model.hidden)):
            if width % Q8_BLOCK:
                found.append(f"{name} is {width}, and q8_0 needs a multiple of {Q8_BLOCK}; try --dtype f16")
    if format == "gguf":
        found += gguf_vocabulary.obstacles(model, tokenizer)
    if format == "llama2c":
        found += llama2c.obstacles(model, tokenizer)
    return found


def exportable(model: ModelConfig, tokenizer: Tokenizer) -> list[str]:
    return [format for format in FORMAT_DTYPES if not obstacles(format, model, tokenizer)]


def format_of(out: Path) -> str:
    return next((format for format, (suffix, _) in FILES.items() if out.suffix.lower() == suffix), "hf")


def export(checkpoint: Checkpoint, out: Path, format: str, dtype: str = "f32", force: bool = False) -> list[Path]:
    """Write all of the format's files or none, and return where they are."""
    model, tokenizer = checkpoint.config.model, checkpoint.tokenizer
    if reasons := obstacles(format, model, tokenizer, dtype):
        ways = ", ".join(exportable(model, tokenizer))
        listed = "".join(f"\n- {reason}" for reason in reasons)
        raise UserError(f"The {format} format cannot hold this model:{listed}\nIn f32 it can be exported to: {ways}.")
    if format == "hf":
        export_folder(checkpoint, out, dtype, force)
        return [out]
    path, companion = destinations(out, format, force)
    with staging(path.parent, path) as stage:
        if format == "gguf":
            from plait.formats.gguf_export import write_gguf  # the library is slow to import

            (stage / companion.name).write_bytes(modelfile(path.name, tokenizer, model.seq_len).encode())
            write_gguf(checkpoint, stage / path.name, dtype)
        else:
            llama2c.write_tokenizer(tokenizer, checkpoint.vocabulary.size, stage / companion.name)
            llama2c.write_model(checkpoint, stage / path.name)
    return [path, companion]


def export_folder(checkpoint: Checkpoint, out: Path, dtype: str, force: bool) -> None:
    if out.is_file():
        raise UserError(f"{out} is a file, and a Hugging Face model is a folder. Choose another name.")
    if out.suffix == ".safetensors" and not out.is_dir():
        raise UserError(f"A Hugging Face model is a folder, with model.safetensors in it. Try {out.with_suffix('')}.")
    present = set(os.listdir(out)) if out.is_dir() else set()
    if present and not force:
        raise UserError(f"{out} is not empty. Choose another folder, or add --force to replace the model in it.")
    with staging(out, out) as stage:
        write_hf(checkpoint, stage, dtype)
        # transformers would read what another model left here, and it is not plait's to delete.
        written = {*os.listdir(stage), MODELLING_FILE.name}
        if others := sorted(name for name in present - written if not name.startswith(".")):
            raise UserError(f"{out} holds {others[0]}, which is no part of an export. Choose another folder.")


def destinations(out: Path, format: str, force: bool) -> tuple[Path, Path]:
    """The model's file and its companion. An `out` without the format's suffix is a folder for them."""
    suffix, usual = FILES[format]
    path = out if out.suffix.lower() == suffix and not out.is_dir() else out / f"model{suffix}"
    companion, own = path.with_name(usual), path.with_name(f"{path.stem}.{usual}")
    if own.exists() or path == companion or (companion.exists() and not path.exists()):  # the usual one is taken
        companion = own
    for file in (path, companion):
        if file.exists() and not force:
            raise UserError(f"{file} already exists. Choose another name, or add --force to replace it.")
    return path, companion

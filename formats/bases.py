"""An adapter's base: keeping it for a run, and finding it again."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from plait.configs.errors import UserError
from plait.data.tokenizer import Tokenizer
from plait.formats.atomic import replacing, reported
from plait.formats.checkpoint import Base, Checkpoint
from plait.formats.hf_export import is_export
from plait.formats.hf_import import read_folder, read_hub
from plait.ops.types import Slot

KEPT_FOLDER, KEPT_FILE = "base", "base.safetensors"  # beside an adapter's checkpoints
CLAIM = ".base"  # says that those names in a folder are plait's to write


def keep_base(source: Checkpoint, folder: Path) -> Base:
    """Names the frozen weights of the run in `folder`, which starts from `source`.

    plait may replace a checkpoint or an export, though never in place, so the folder gets hard links to those.
    """
    model = source.base.model if source.rank and source.base else source
    assert model, "an adapter is opened with its base"
    path, fingerprint = Path(model.source).expanduser().absolute(), fingerprint_of(model)
    if fingerprint and model.revision:
        return Base(model.source, fingerprint, model.revision)
    with reported(folder):
        if fingerprint and path.is_dir():
            if is_export(path) and path.resolve() != folder.resolve() / KEPT_FOLDER:
                kept = claimed(folder / KEPT_FOLDER)
                kept.mkdir(exist_ok=True)
                for file in filter(Path.is_file, path.iterdir()):
                    link(file, kept / file.name)
            return Base(str(path), fingerprint)
        kept = folder.resolve() / KEPT_FILE
        if fingerprint:
            if path.resolve() != kept:
                link(path, claimed(kept))
            if fingerprint_of(Checkpoint.load(kept)) == fingerprint:
                return Base(str(path), fingerprint)
        model.save(claimed(kept))  # no file holds it: an adapter was merged in, or its run has saved again meanwhile
        return Base(str(kept), fingerprint_of(Checkpoint.load(kept)))


def claimed(path: Path) -> Path:
    """What a run left there before its first step may be replaced, and nothing else."""
    if os.path.lexists(path) and not path.with_name(CLAIM).exists():
        raise UserError(f"The run would keep its base model at {path}, which already exists. Choose another --out.")
    path.with_name(CLAIM).touch()
    return path


def link(file: Path, target: Path) -> None:
    """Or copy, where the file system has no hard links or the two are on different ones."""
    target.unlink(missing_ok=True)
    try:
        os.link(file.resolve(), target)
    except OSError:
        with file.open("rb") as original, replacing(target) as copy:
            shutil.copyfileobj(original, copy)


def fingerprint_of(model: Checkpoint) -> str | None:
    return model.fingerprint() if model.fingerprint else None


def find_base(base: Base, folder: Path, tokenizer: Tokenizer | None = None) -> Base:
    """With its model: the one kept in the adapter's folder, or else the one at its source."""
    kept = [str(path) for path in (folder / KEPT_FOLDER, folder / KEPT_FILE) if path.exists()]
    faults = []
    for place in (*kept, base.source):
        try:
            return replace(base, model=open_base(base, place, tokenizer))
        except UserError as error:
            faults.append(f"\n- {error}")
    name = KEPT_FILE if base.source.endswith(".safetensors") else KEPT_FOLDER
    raise UserError(
        f"The adapter in {folder} needs its base model, {base.source}, which is missing or has changed:"
        f"{''.join(faults)}\nPut the original back, or copy or link it to {folder / name}."
    )


def open_base(base: Base, place: str, tokenizer: Tokenizer | None) -> Checkpoint:
    """An adapter that has a tokenizer gives it, which saves reading the base's."""
    if os.path.isfile(place):
        model = Checkpoint.load(Path(place))
    elif os.path.isdir(place):
        model = read_folder(Path(place), place, tokenizer)
    else:
        model = read_hub(place, base.revision, tokenizer)
    if model.rank:
        raise UserError(f"{place} is itself an adapter.")
    if base.fingerprint and fingerprint_of(model) != base.fingerprint:
        raise UserError(f"{place} is not the model that the adapter was trained on: its fingerprint differs.")
    return model


def over_base(adapter: Checkpoint, base: Base) -> Checkpoint:
    """The whole model, from one that reads only the weights that train and a base that has been found."""
    model = base.model
    assert model

    def read(name: str, slot: Slot) -> np.ndarray:
        parameter = adapter.table[name]
        if parameter.trains:
            return adapter.read(name, slot)
        return model.handed_on(name, parameter, adapter.vocabulary, adapter.config.seed)

    return replace(adapter, read=read, base=base, storage=model.storage)

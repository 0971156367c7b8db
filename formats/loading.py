"""From what the user typed as MODEL to weights on a back end."""

import os
from pathlib import Path

from plait.configs.errors import UserError
from plait.data.vocabulary import Vocabulary
from plait.formats.checkpoint import BEST, LAST, Checkpoint
from plait.formats.hf_import import read_folder, read_hub
from plait.model.parameters import Parameters, initial_value
from plait.ops.interface import Ops


def open_model(model: str) -> Checkpoint:
    """A run folder (its best checkpoint, else its last), a checkpoint file, a Hugging Face folder or a hub id."""
    path = Path(os.path.expanduser(model))
    if os.path.isfile(path):
        if path.suffix.lower() == ".gguf":
            raise UserError(f"plait writes GGUF but does not read it. In place of {model}, give its run's folder.")
        return Checkpoint.load(path)
    if not os.path.isdir(path):
        if os.path.isdir(path.parent):  # a slip such as runs/typo, which is no question for the hub
            raise UserError(f"There is no file or folder {model}.")
        return read_hub(model)
    for name in (BEST, LAST):
        if (path / name).is_file():
            return Checkpoint.load(path / name)
    if (path / "config.json").is_file():
        return read_folder(path, model)
    raise UserError(f"{model} holds no model: a run has {BEST} or {LAST}, and a Hugging Face folder has config.json.")


def load_weights(checkpoint: Checkpoint, ops: Ops) -> Parameters:
    """For sampling and scoring."""
    weights = Parameters(ops, checkpoint.config.model, checkpoint.vocabulary.rows, trainable=False)
    for name in weights:
        weights.write(name, checkpoint.read(name, "value"))
    return weights


def inherit(weights: Parameters, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
    """For fine-tuning. `vocabulary` may be wider, and routers that the checkpoint lacks start as a plain residual."""
    known = checkpoint.table
    for name, parameter in weights.table.items():
        if parameter.per_token:
            weights.write(name, vocabulary.gather(checkpoint.full(name if name in known else "embedding")))
        elif name in known:
            weights.write(name, checkpoint.read(name, "value"))
        else:
            weights.write(name, initial_value(name, parameter, seed=0))

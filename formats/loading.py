"""From what the user typed as MODEL to weights on a back end."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from plait.configs.errors import UserError
from plait.configs.schema import Config, ModelConfig
from plait.data.hub_models import cached_file, download
from plait.data.vocabulary import Vocabulary
from plait.formats import peft
from plait.formats.bases import find_base, over_base
from plait.formats.checkpoint import BEST, LAST, Checkpoint
from plait.formats.hf_import import CONFIG, read_config, read_folder, read_hub
from plait.model.parameters import Parameters
from plait.model.table import table
from plait.ops.interface import Ops

MOST_ANCESTORS = 8  # followed in search of a context; a run's `init` may by now name the run itself


def open_model(model: str) -> Checkpoint:
    """A run folder, a checkpoint file, a Hugging Face or PEFT folder, or a hub id."""
    path = Path(os.path.expanduser(model))
    if os.path.isfile(path):
        if path.suffix.lower() == ".gguf":
            raise UserError(f"plait writes GGUF but does not read it. In place of {model}, give its run's folder.")
        return open_checkpoint(path)
    if not os.path.isdir(path):
        if os.path.isdir(path.parent):  # a slip such as runs/typo, which is no question for the hub
            hint = f"Did you mean runs/{model}?" if os.path.isdir(f"runs/{model}") else "A hub id reads OWNER/NAME."
            raise UserError(f"There is no file or folder {model}. {hint}")
        return open_hub(model)
    if (path / BEST).is_file() or (path / LAST).is_file():
        return open_run(path)
    if (path / peft.CONFIG).is_file():
        return peft.read_peft(path, model)
    if (path / CONFIG).is_file():
        return read_folder(path, model)
    raise UserError(f"{model} holds no model: a run has {BEST} or {LAST}, and a Hugging Face folder has {CONFIG}.")


def open_hub(name: str) -> Checkpoint:
    folder = download(name, [CONFIG, peft.CONFIG])
    if (folder / peft.CONFIG).is_file():
        return peft.read_peft(download(name, peft.HUB_FILES, folder.name), name)
    return read_hub(name, folder.name)


def open_run(folder: Path) -> Checkpoint:
    """Its best checkpoint, else its last; but never one that is still the model that it set out to tune."""
    for path in filter(Path.is_file, (folder / BEST, folder / LAST)):
        checkpoint = Checkpoint.load(path)
        if not (checkpoint.config.init and checkpoint.progress.get("step") == 0 != checkpoint.config.train.steps):
            return completed(checkpoint)
    raise UserError(
        f"{folder} has saved no trained step, so all it holds is {checkpoint.config.init}. "
        f"Go on with `plait train --resume {folder}`."
    )


def open_checkpoint(path: Path) -> Checkpoint:
    return completed(Checkpoint.load(path))


def completed(checkpoint: Checkpoint) -> Checkpoint:
    """With what its file leaves out: an adapter's base, or the context, which format 1 cut to the training window."""
    if checkpoint.base:
        return over_base(checkpoint, find_base(checkpoint.base, Path(checkpoint.source).parent, checkpoint.tokenizer))
    if checkpoint.version == 1:
        context = inherited_context(checkpoint.config, MOST_ANCESTORS)
        return replace(checkpoint, config=checkpoint.config.changed({"model.context": context}))
    return checkpoint


def inherited_context(config: Config, ancestors: int) -> int:
    """The longer of its own and that of the model that it was tuned from, if that is still on this machine."""
    if config.init and ancestors:
        with suppress(UserError, OSError):
            path = Path(config.init)
            if file := next(filter(Path.is_file, (path, path / BEST, path / LAST)), None):
                earlier = Checkpoint.load(file).config
                source, context = earlier.model, inherited_context(earlier, ancestors - 1)
            else:
                cached = cached_file(config.init, CONFIG)
                _, source, _ = read_config(cached.parent if cached else path, config.init)
                context = source.context
            if is_related(config.model, source):
                return max(context, config.model.context)
    return config.model.context


def is_related(model: ModelConfig, source: ModelConfig) -> bool:
    ours, theirs = table(model, 1), table(source, 1)
    return model.rope_theta == source.rope_theta and all(
        name in ours and ours[name].shape == parameter.shape for name, parameter in theirs.items()
    )


def load_weights(checkpoint: Checkpoint, ops: Ops) -> Parameters:
    """For sampling and scoring. An adapter stays apart from its base."""
    config, rows = checkpoint.config, checkpoint.vocabulary.rows
    weights = Parameters(ops, config.model, rows, trainable=False, lora=config.lora, storage=checkpoint.storage)
    for name in weights:
        weights.write(name, checkpoint.read(name, "value"))
    return weights


def inherit(weights: Parameters, checkpoint: Checkpoint, vocabulary: Vocabulary, seed: int = 0) -> None:
    """For fine-tuning. `vocabulary` may be wider, and new routers and adapters start by changing nothing."""
    rank = next((parameter.columns for parameter in weights.table.values() if parameter.diagonal), 0)
    checkpoint = checkpoint.for_rank(rank)
    for name, parameter in weights.table.items():
        value = checkpoint.handed_on(name, parameter, vocabulary, seed)
        if parameter.diagonal and checkpoint.rank:  # B makes up for a change of alpha
            value = value * (checkpoint.adapter_scale / weights.adapter_scale)
        weights.write(name, value)

"""The model that a run started from, beside the one that it trains. The two share the frozen weights."""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from plait.configs.terminal import say
from plait.data.vocabulary import Vocabulary
from plait.formats.checkpoint import START, Checkpoint
from plait.formats.loading import open_model
from plait.model.parameters import Parameters
from plait.training.scoring.evaluation import Scorer


def reference(weights: Parameters, vocabulary: Vocabulary, read: Callable[[str], np.ndarray]) -> Scorer:
    """`read` gives the first value of each weight that trains."""
    names = [name for name, parameter in weights.table.items() if parameter.trains]
    specs = [weights[name].spec for name in names]
    frozen = [replace(spec, trains=False, storage=weights.storage if spec.roundable else "fp32") for spec in specs]
    start, adapted = copy.copy(weights), False
    start.weights = weights.weights | dict(zip(names, weights.ops.allocate(frozen), strict=True))
    for name in names:
        start.write(name, value := read(name))
        adapted |= weights.table[name].diagonal and bool(value.any())  # a new adapter's B is zero
    return Scorer(start, vocabulary, adapted)


def reference_of(checkpoint: Checkpoint, weights: Parameters) -> Scorer:
    """For a saved model: the start that its run kept, or else its adapter's base, or else its `init`."""
    config, vocabulary, kept = checkpoint.config, checkpoint.vocabulary, Path(checkpoint.source).with_name(START)
    if config.train.preference_beta and kept.is_file():
        start = Checkpoint.load(kept)
    elif checkpoint.rank:
        return Scorer(weights, vocabulary, adapted=False)
    elif config.init:
        start = open_model(config.init).merged()
    else:
        say(f"{checkpoint.source} names no model that it was tuned from, so no answer has gained anything.")
        return Scorer(weights, vocabulary)
    return reference(
        weights, vocabulary, lambda name: start.handed_on(name, weights.table[name], vocabulary, config.seed)
    )

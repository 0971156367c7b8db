"""A new model that trains on random tokens, for timing a device or checking it."""

import numpy as np

from plait.configs.schema import Config
from plait.data.batches import Batch
from plait.data.vocabulary import Vocabulary
from plait.model.parameters import Parameters
from plait.ops.interface import Ops
from plait.training.update.step import Measured, Step


class SyntheticRun:
    def __init__(self, ops: Ops, config: Config, rows: int) -> None:
        self.weights = Parameters(ops, config.model, rows, trainable=True, lora=config.lora)
        self.weights.initialise(config.seed)
        self.optimize = Step(self.weights, config, Vocabulary.full(rows))
        self.rows, self.shape = rows, (config.train.batch_size * config.train.accumulate, config.model.seq_len)
        self.draws, self.steps = np.random.default_rng(config.seed), 0

    def step(self, lr: float = 1e-4, measure: bool = True) -> Measured | None:
        tokens, targets = self.draws.integers(self.rows, size=(2, *self.shape), dtype=np.int32)
        self.steps += 1
        return self.optimize(Batch(tokens, targets, np.ones(self.shape, np.float32), None), self.steps, lr, measure)

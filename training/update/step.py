"""One optimizer step: the objective, the forward and backward passes, and the update, captured and replayed."""

from functools import partial
from typing import NamedTuple

import numpy as np

from plait.configs.schema import Config
from plait.data.batches import Batch
from plait.data.vocabulary import Vocabulary
from plait.model.counted import Counted
from plait.model.parameters import Parameters
from plait.model.transformer import Pass
from plait.ops.interface import Ops
from plait.ops.philox import dropout_counter
from plait.ops.types import Layout, Tensor
from plait.training.hardware.ranks import Ranks
from plait.training.planning.budget import step_tokens
from plait.training.update.objectives import Objective, likelihood
from plait.training.update.optimizer import Optimizer


class Measured(NamedTuple):
    loss: float
    grad_norm: float  # before clipping


def sequences_in_a_pass(ops: Ops, config: Config, ranks: Ranks) -> int:
    """On one rank. Adapters have small gradients, so they lose no speed to more passes, which need less memory."""
    share = ranks.share_of(config.train.batch_size)
    passes = -(-share // max(ops.pass_tokens // config.model.seq_len, 1)) if config.lora.rank else 1
    return -(-share // passes)


class Step:
    """Trains `weights`. Of the config it reads seed, init, lora, train and optim."""

    def __init__(
        self,
        weights: Parameters,
        config: Config,
        vocabulary: Vocabulary,
        ranks: Ranks | None = None,
        objective: Objective = likelihood,
    ) -> None:
        self.ops, self.weights, self.config, self.vocabulary = weights.ops, weights, config, vocabulary
        self.ranks, self.objective = ranks or Ranks(), objective
        self.rows = sequences_in_a_pass(self.ops, config, self.ranks)
        self.optimizer = Optimizer(weights, config.optim, self.ranks)
        self.first_pass, self.later_pass = (self.ops.capture(partial(self._pass, first)) for first in (True, False))

    def __call__(self, batch: Batch, step: int, lr: float, measure: bool = True) -> Measured | None:
        """Step number `step`, from 1, on all of its sequences. Only with `measure` does it wait for the device.

        The ranks take passes of `rows` sequences in turn, and masked ones fill the last round.
        """
        loss_weights, loss = self.objective(batch)
        rates, (count, length) = self.optimizer.rates(step, lr), batch.tokens.shape
        alone = count <= self.rows and self.ranks.count == 1  # then the update is part of the one pass
        total = 0.0
        for done in range(0, count, self.rows * self.ranks.count):
            first = done + self.rows * self.ranks.rank
            picked = np.arange(first, first + self.rows)
            take = partial(np.take, indices=picked, axis=0, mode="clip")
            counted = Counted.of(self.ops, take(batch.targets), take(loss_weights) * (picked < count)[:, None])
            starts = None if batch.starts is None else take(batch.starts)
            counter = dropout_counter(self.config.seed, step, first * length)
            run = self.later_pass if done else self.first_pass
            log_p, *norm = run(take(batch.tokens), starts, counter, rates if alone else None, *counted)
            if measure:
                of_tokens = self.vocabulary.token_log_probs(self.ops.numpy(log_p).astype(float), counted.targets)
                total -= float((counted.loss_weights * of_tokens).sum())
        (grad_norm,) = norm or [self.optimizer(rates)]
        if not measure:
            return None
        return Measured(self.ranks.total([total])[0] if loss is None else loss, float(self.ops.numpy(grad_norm)[0]))

    def _pass(
        self, first: bool, tokens: Tensor, starts: Tensor | None, counter: Tensor, rates: Tensor | None, *head: Tensor
    ) -> tuple[Tensor, ...]:
        ops, weights, counted = self.ops, self.weights, Counted(*head)
        if first:
            ops.zero_gradients(weights.trained)
        layout, recompute = Layout.of(tokens, starts), self.config.train.recompute
        with ops.rounding(outliers=self.config.init is not None, tokens=step_tokens(self.config)):
            x, backward = Pass(weights, layout, training=True, recompute=recompute, counter=counter).forward(tokens)
            x, shared = counted.gathered(ops, x), self.vocabulary.shared
            log_p, dx = ops.cross_entropy(weights.head, x, counted.targets, counted.loss_weights, shared)
            backward(counted.scattered(ops, dx))
        return log_p, *(() if rates is None else self.optimizer.update(rates))

"""One optimizer step: forward, backward, clipping and the update, captured once and then replayed."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from plait.configs.schema import Config
from plait.data.batches import Batch
from plait.data.vocabulary import Vocabulary
from plait.model.parameters import PROJECTIONS, Parameters
from plait.model.transformer import Pass, attention_heads, head
from plait.ops.interface import AdamW, Layout, Muon, Slot, Spec, Tensor
from plait.ops.philox import dropout_counter
from plait.training.evaluation import token_log_probabilities
from plait.training.ranks import Ranks

MUON_ROUNDS = 5
MUON_COST = 0.1  # its update of one value, in AdamW updates for each row of the matrix's shorter side


class Measured(NamedTuple):
    loss: float
    grad_norm: float  # before clipping


class Step:
    """Trains `weights`. Of the config it reads seed, train and optim."""

    def __init__(self, weights: Parameters, config: Config, vocabulary: Vocabulary, ranks: Ranks | None = None) -> None:
        self.ops, self.weights, self.config, self.vocabulary = weights.ops, weights, config, vocabulary
        self.ranks = ranks or Ranks()
        self.rows = self.ranks.share_of(config.train.batch_size)  # sequences in one pass on one rank
        self.all = list(weights.values())
        costs = np.array([self._cost(weight.spec) for weight in self.all])
        self.own = self.ranks.divide(self.ops, self.all, costs)

        capture = self.ops.capture
        self.whole = capture(self._whole)
        self.first_pass = capture(partial(self._gradients, True))
        self.later_pass = capture(partial(self._gradients, False))
        self.norm = capture(lambda: (self.ops.gradient_norm(self.own),))
        self.update = capture(self._update)
        self.norm_and_update = capture(self._norm_and_update)

    def __call__(self, batch: Batch, step: int, lr: float, measure: bool = True) -> Measured | None:
        """Step number `step`, from 1, on all of its accumulate · batch_size sequences.

        Only with `measure` does it wait for the device, and return a result.
        """
        beta1, beta2 = self.config.optim.betas
        rates = np.array([lr, 1 - beta1**step, 1 - beta2**step], np.float32)
        weights = batch.weights / np.float32(np.abs(batch.weights).sum(dtype=np.float64) or 1)
        if len(weights) == self.rows and self.ranks.count == 1:
            counter = dropout_counter(self.config.seed, step, 0)
            log_p, norm = self.whole(batch.tokens, batch.targets, weights, batch.starts, counter, rates)
            loss = self._loss(log_p, batch.targets, weights) if measure else 0.0
        else:
            loss = self._accumulate(batch._replace(weights=weights), step, measure)
            norm = self._reduce_and_update(rates)
        if not measure:
            return None
        return Measured(self.ranks.total([loss])[0], float(self.ops.numpy(norm)[0]))

    def moments(self, name: str) -> tuple[Slot, ...]:
        """The slots in which this rank keeps optimizer state for a weight."""
        if all(weight.spec.name != name for weight in self.own):
            return ()
        return ("mean",) if self._takes_muon(self.weights[name].spec) else ("mean", "variance")

    # On the host

    def _accumulate(self, batch: Batch, step: int, measure: bool) -> float:
        """The ranks take passes of `rows` sequences in turn. Masked ones fill the last round."""
        count, length = batch.tokens.shape
        stride, loss = self.rows * self.ranks.count, 0.0
        for done in range(0, count, stride):
            first = done + self.rows * self.ranks.rank
            picked = np.arange(first, first + self.rows)
            take = partial(np.take, indices=picked, axis=0, mode="clip")
            tokens, targets, weights = take(batch.tokens), take(batch.targets), take(batch.weights)
            starts = None if batch.starts is None else take(batch.starts)
            weights[picked >= count] = 0
            run = self.later_pass if done else self.first_pass
            (log_p,) = run(tokens, targets, weights, starts, dropout_counter(self.config.seed, step, first * length))
            loss += self._loss(log_p, targets, weights) if measure else 0.0
        return loss

    def _reduce_and_update(self, rates: np.ndarray) -> Tensor:
        self.ranks.reduce_gradients()
        if self.own is self.all:
            return self.norm_and_update(rates)[0]
        own_norm = float(self.ops.numpy(self.norm()[0])[0]) if self.own else 0.0
        norm = np.sqrt(self.ranks.total([own_norm**2])).astype(np.float32)
        if self.own:
            self.update(norm, rates)
        self.ranks.share("value")
        return self.ops.input(norm)

    def _loss(self, log_p: Tensor, targets: np.ndarray, weights: np.ndarray) -> float:
        return float((-weights * token_log_probabilities(self.ops, self.vocabulary, log_p, targets)).sum())

    def _takes_muon(self, spec: Spec) -> bool:
        return self.config.optim.name == "muon" and spec.name.endswith(PROJECTIONS)

    def _cost(self, spec: Spec) -> float:
        return math.prod(spec.shape) * (1 + MUON_COST * min(spec.shape) * self._takes_muon(spec))

    # Captured

    def _whole(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        *batch, rates = inputs
        return self._gradients(True, *batch) + self._norm_and_update(rates)

    def _gradients(
        self, first: bool, tokens: Tensor, targets: Tensor, weights: Tensor, starts: Tensor | None, counter: Tensor
    ) -> tuple[Tensor, ...]:
        model = self.weights.config
        if first:
            self.ops.zero_gradients(self.all)
        layout = Layout(self.rows, model.seq_len, attention_heads(model), starts)
        run = Pass(self.weights, layout, training=True, recompute=self.config.train.recompute, counter=counter)
        x, backward = run.forward(tokens)
        log_p, dx = self.ops.cross_entropy(head(self.weights), x, targets, weights, self.vocabulary.shared)
        backward(dx)
        return (log_p,)

    def _norm_and_update(self, rates: Tensor) -> tuple[Tensor, ...]:
        norm = self.ops.gradient_norm(self.own)
        self._update(norm, rates)
        return (norm,)

    def _update(self, norm: Tensor, rates: Tensor) -> tuple[Tensor, ...]:
        optim = self.config.optim
        if matrices := [weight for weight in self.own if self._takes_muon(weight.spec)]:
            self.ops.muon(matrices, norm, rates, Muon(optim.momentum, MUON_ROUNDS, optim.weight_decay, optim.clip))
        if others := [weight for weight in self.own if not self._takes_muon(weight.spec)]:
            self.ops.adamw(others, norm, rates, AdamW(*optim.betas, optim.eps, optim.weight_decay, optim.clip))
        return ()

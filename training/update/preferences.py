"""Learning from bad answers: DPO on pairs, and the same loss for a bad answer that has no partner.

An answer's *gain* is log p(answer) - log p_start(answer). A pair's *margin* is the chosen answer's gain less the
rejected one's, and its loss is -log σ(β·margin). A lone bad answer is compared with the starting model, whose gain is
0. So its loss weight fades once it has become unlikely, where a fixed negative weight would ruin the model. A lone good
answer needs no such floor, and keeps the usual loss.
"""

from typing import NamedTuple

import numpy as np

from plait.data.batches import Batch
from plait.data.splits import Records, Split
from plait.training.hardware.ranks import Ranks
from plait.training.scoring.evaluation import Scorer
from plait.training.update.objectives import Weighted


class Terms(NamedTuple):
    """A batch's loss is `loss` / `size`, and so with its loss weights."""

    loss_weights: np.ndarray
    loss: float
    size: float  # 1 for each pair, and β for each counted token outside the pairs


def terms(batch: Batch, rejected: np.ndarray, log_p: np.ndarray, start_log_p: np.ndarray, beta: float) -> Terms:
    """`rejected` is that of the `Records`, and the log-probabilities are [B, S]."""
    assert batch.starts is not None and batch.records is not None
    weights, records = batch.weights.astype(np.float64), batch.records
    second = (records >= 0) & rejected[records]
    paired = second | ((records >= 0) & np.roll(rejected, -1)[records])
    opens = (batch.starts == np.arange(weights.shape[1])) & ~second
    example = opens.cumsum().reshape(weights.shape) - 1  # the two records of a pair lie side by side
    compared = (weights < 0) | (paired & (weights > 0))

    def summed(values: np.ndarray) -> np.ndarray:
        return np.bincount(example.ravel(), (values * compared).ravel())

    margins = beta * summed(np.sign(weights) * (log_p - start_log_p))
    sizes = summed(np.abs(weights)) / np.maximum(summed(np.ones_like(weights)), 1)  # each example's own weight
    fading = np.exp(-np.logaddexp(0, margins))  # σ(-margins)
    loss = (sizes * np.logaddexp(0, -margins)).sum() - beta * (weights * log_p)[~compared].sum()
    size = sizes[np.unique(example[second])].sum() + beta * np.abs(weights)[~paired].sum()
    return Terms(beta * weights * np.where(compared, fading[example], 1), float(loss), float(size))


class Preferences:
    """The objective. It scores a step's batch with both models first, `rows` sequences at a time."""

    def __init__(self, scorers: tuple[Scorer, Scorer], records: Records, beta: float, rows: int, ranks: Ranks) -> None:
        self.scorers, self.rejected, self.beta, self.rows, self.ranks = scorers, records.rejected, beta, rows, ranks

    def __call__(self, batch: Batch) -> Weighted:
        scores = np.zeros((2, *batch.tokens.shape))
        for first in range(self.rows * self.ranks.rank, len(batch.tokens), self.rows * self.ranks.count):
            part = slice(first, first + self.rows)
            for found, scorer in zip(scores, self.scorers, strict=True):
                with scorer.ops.rounding(outliers=True):
                    found[part] = scorer(batch.part(part)).log_probabilities
        if self.ranks.count > 1:
            scores = np.reshape(self.ranks.total(scores.ravel().tolist()), scores.shape)
        loss_weights, loss, size = terms(batch, self.rejected, scores[0], scores[1], self.beta)
        return Weighted((loss_weights / (size or 1)).astype(np.float32), loss / (size or 1))


class Tally:
    """The loss and the accuracy over batches of held-out records."""

    def __init__(self, records: Records, start: Scorer, beta: float) -> None:
        self.records, self.start, self.beta = records, start, beta
        self.sums = np.zeros(2)  # of the terms' loss and size
        self.gains = np.zeros((2, len(records.lengths)))  # of each record's good tokens, and of its bad ones
        self.bad = np.zeros(len(records.lengths))  # how many of those have been scored

    def add(self, batch: Batch, log_p: np.ndarray) -> None:
        assert batch.records is not None
        start_log_p = self.start(batch).log_probabilities
        self.sums += terms(batch, self.records.rejected, log_p, start_log_p, self.beta)[1:]
        for gains, counted in zip(self.gains, (batch.weights > 0, batch.weights < 0), strict=True):
            np.add.at(gains, batch.records[counted], (log_p - start_log_p)[counted])
        np.add.at(self.bad, batch.records[batch.weights < 0], 1)

    def figures(self, ranks: Ranks) -> dict[str, float]:
        """The accuracy is the share of the bad answers that gained less than their rival, or with none, than 0."""
        (loss, size), good, bad, scored = (
            np.array(ranks.total(values.tolist())) for values in (self.sums, *self.gains, self.bad)
        )
        found = {"preference_loss": float(loss / (size or 1))}
        if scored.any():
            wins = np.append(good, 0)[self.records.rivals] > bad
            found["preference_accuracy"] = float(wins[scored > 0].mean())
        return found


def tally_of(split: Split | None, start: Scorer | None, beta: float | None) -> Tally | None:
    return Tally(split, start, beta) if isinstance(split, Records) and start and beta else None

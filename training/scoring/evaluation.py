"""Scoring text with the forward pass alone, for training and for `plait eval`."""

import math
import operator
from typing import NamedTuple, Self

import numpy as np

from plait.data.batches import Batch
from plait.data.vocabulary import Vocabulary
from plait.model.counted import Counted
from plait.model.parameters import Parameters
from plait.model.transformer import Pass
from plait.ops.types import Layout, Tensor


class Scores(NamedTuple):
    log_probabilities: np.ndarray  # float64 [B, S], of each target in the full vocabulary
    likeliest: np.ndarray  # int32 [B, S]: the row with the largest logit


class Totals(NamedTuple):
    """Sums over the counted targets, each with its loss weight. Bad answers are left out."""

    nats: float = 0.0
    weight: float = 0.0
    bytes: float = 0.0
    tokens: float = 0.0

    @classmethod
    def of(cls, batch: Batch, log_probabilities: np.ndarray, byte_counts: np.ndarray) -> Self:
        """Both arrays are [B, S], of the batch's targets."""
        sizes = np.maximum(batch.weights, 0, dtype=np.float64)
        terms = (-sizes * log_probabilities, sizes, sizes * byte_counts, sizes > 0)
        return cls(*(float(term.sum()) for term in terms))

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*map(operator.add, self, other))

    @property
    def loss(self) -> float:
        return self.nats / (self.weight or 1)

    @property
    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / (self.bytes or 1)


class Scorer:
    """Scores batches of any shape. Unless `adapted`, it scores them with the model that the adapters started from."""

    def __init__(self, weights: Parameters, vocabulary: Vocabulary, adapted: bool = True) -> None:
        self.ops, self.weights, self.vocabulary, self.adapted = weights.ops, weights, vocabulary, adapted
        self.forward = self.ops.capture(self._forward)

    def __call__(self, batch: Batch) -> Scores:
        """Only the counted targets are sure to be scored."""
        counted = Counted.of(self.ops, batch.targets, batch.weights)
        log_p, likeliest = map(self.ops.numpy, self.forward(batch.tokens, batch.starts, *counted))
        of_tokens = self.vocabulary.token_log_probs(log_p.astype(np.float64), counted.targets)
        return Scores(*(counted.expanded(values).reshape(batch.tokens.shape) for values in (of_tokens, likeliest)))

    def _forward(self, tokens: Tensor, starts: Tensor | None, *head: Tensor) -> tuple[Tensor, ...]:
        x, _ = Pass(self.weights, Layout.of(tokens, starts), adapted=self.adapted).forward(tokens)
        counted = Counted(*head)
        return self.ops.score(self.weights.head, counted.gathered(self.ops, x), counted.targets, self.vocabulary.shared)

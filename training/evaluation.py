"""Scoring text with the forward pass alone, for training and for `plait eval`."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from plait.data.batches import Batch
from plait.data.vocabulary import Vocabulary
from plait.model.parameters import Parameters
from plait.model.transformer import Pass, attention_heads, head
from plait.ops.interface import Layout, Ops, Tensor


class Scores(NamedTuple):
    log_probabilities: np.ndarray  # float64 [B, S], of each target in the full vocabulary
    likeliest: np.ndarray  # int32 [B, S]: the row with the largest logit


class Totals(NamedTuple):
    """Sums over the counted targets, each with its loss weight."""

    nats: float = 0.0
    weight: float = 0.0
    bytes: float = 0.0
    tokens: float = 0.0

    @classmethod
    def of(cls, batch: Batch, log_probabilities: np.ndarray, byte_counts: np.ndarray) -> Self:
        """Both arrays are [B, S], of the batch's targets."""
        sizes = np.abs(batch.weights, dtype=np.float64)
        terms = (-batch.weights * log_probabilities, sizes, sizes * byte_counts, sizes > 0)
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
    """Scores batches of any shape."""

    def __init__(self, weights: Parameters, vocabulary: Vocabulary) -> None:
        self.ops, self.weights, self.vocabulary = weights.ops, weights, vocabulary
        self.captured: dict[tuple[int, int, bool], Callable[..., tuple[Tensor, ...]]] = {}

    def __call__(self, batch: Batch) -> Scores:
        rows, length = batch.tokens.shape
        kind = (rows, length, batch.starts is None)
        if kind not in self.captured:
            self.captured[kind] = self.ops.capture(partial(self._forward, rows, length))
        log_p, likeliest = self.captured[kind](batch.tokens, batch.targets, batch.starts)
        of_tokens = token_log_probabilities(self.ops, self.vocabulary, log_p, batch.targets)
        return Scores(of_tokens, self.ops.numpy(likeliest).reshape(rows, length))

    def _forward(
        self, rows: int, length: int, tokens: Tensor, targets: Tensor, starts: Tensor | None
    ) -> tuple[Tensor, ...]:
        x, _ = Pass(self.weights, Layout(rows, length, attention_heads(self.weights.config), starts)).forward(tokens)
        return self.ops.score(head(self.weights), x, targets, self.vocabulary.shared)


def token_log_probabilities(ops: Ops, vocabulary: Vocabulary, log_p: Tensor, targets: np.ndarray) -> np.ndarray:
    """The head's result for the rows `targets`, as float64 [B, S] on the host."""
    return vocabulary.token_log_probs(ops.numpy(log_p).reshape(targets.shape).astype(np.float64), targets)

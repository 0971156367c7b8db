"""The output head runs only at the tokens that the loss counts, which leaves out prompts and padding."""

from typing import NamedTuple, Self

import numpy as np

from plait.ops.interface import Ops
from plait.ops.types import Tensor

SIZES = 8  # each size of the head's input is a pass to record, so there are at most this many


class Counted(NamedTuple):
    """N of a pass's T tokens: the counted ones, then padding. As arrays, or as a captured function's inputs."""

    targets: Tensor  # int32 [N]
    loss_weights: Tensor  # fp32 [N]
    tokens: Tensor | None  # int32 [N]: each one's place among the T, or T for padding. None if N is T.
    places: Tensor | None  # int32 [T]: each token's place among the N, or N if it has none

    @classmethod
    def of(cls, ops: Ops, targets: np.ndarray, loss_weights: np.ndarray) -> Self:
        targets, loss_weights, total = targets.ravel(), loss_weights.ravel(), targets.size
        unit = -(-total // (SIZES * ops.token_multiple)) * ops.token_multiple
        size = max(-(-int(np.count_nonzero(loss_weights)) // unit), 1) * unit
        if size >= total:
            return cls(targets, loss_weights, None, None)
        counted = np.flatnonzero(loss_weights)
        tokens, places = np.full(size, total, np.int32), np.full(total, size, np.int32)
        tokens[: len(counted)], places[counted] = counted, np.arange(len(counted))
        return cls(np.pad(targets, (0, 1))[tokens], np.pad(loss_weights, (0, 1))[tokens], tokens, places)

    def gathered(self, ops: Ops, x: Tensor) -> Tensor:
        """[D, T] -> [D, N]."""
        return x if self.tokens is None else ops.pick(x, self.tokens)

    def scattered(self, ops: Ops, dx: Tensor) -> Tensor:
        """[D, N] -> [D, T]."""
        return dx if self.places is None else ops.pick(dx, self.places)

    def expanded(self, values: np.ndarray) -> np.ndarray:
        """[N] -> [T] on the host, with zeros at the tokens that were left out."""
        return values if self.places is None else np.pad(values, (0, 1))[self.places]

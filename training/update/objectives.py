"""What training minimises. An objective gives each target a loss weight m, and the step descends -Σ m·log p."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from plait.data.batches import Batch


class Weighted(NamedTuple):
    loss_weights: np.ndarray  # fp32 [B, S], for the whole step
    loss: float | None = None  # to report, where it is not -Σ m·log p


Objective: TypeAlias = Callable[[Batch], Weighted]


def likelihood(batch: Batch) -> Weighted:
    """Cross-entropy, averaged over the counted tokens."""
    return Weighted(batch.weights / np.float32(np.abs(batch.weights).sum(dtype=np.float64) or 1))

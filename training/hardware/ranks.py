"""The processes that train one model together. `Ranks` itself is a single process; mpi.py extends it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from plait.ops.interface import Ops
from plait.ops.types import Slot, Weight

T = TypeVar("T")


class Ranks:
    rank = 0
    count = 1
    neighbours = 1  # the ranks on this machine, this one included

    @property
    def leads(self) -> bool:
        """The leader alone reports and writes."""
        return self.rank == 0

    def share_of(self, sequences: int) -> int:
        """The most that one rank takes."""
        return -(-sequences // self.count)

    def threads(self, asked: int | None) -> int | None:
        return asked

    def broadcast(self, value: T) -> T:
        """The leader's value."""
        return value

    def leader_first(self, function: Callable[[], T]) -> T:
        """Runs `function` everywhere, but only once the leader has filled the caches that it uses."""
        return function()

    def total(self, values: Sequence[float]) -> list[float]:
        """Each value summed over the ranks."""
        return list(values)

    def divide(self, ops: Ops, weights: Sequence[Weight], costs: np.ndarray) -> Sequence[Weight]:
        """Shares out the optimizer's work, and returns the weights that this rank updates."""
        return weights

    def reduce_gradients(self) -> None:
        """Sums each gradient on the rank that updates it."""

    def share(self, slot: Slot, leader_only: bool = False) -> None:
        """Sends each weight's slot from the rank that updates it to the others."""

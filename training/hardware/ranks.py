"""The processes that train one model together. `Ranks` itself is a single process; training/hardware/mpi.py extends it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TypeVar

import numpy as np

from plait.configs.errors import UserError
from plait.ops.interface import Ops
from plait.ops.types import Slot, Weight

T = TypeVar("T")

# How launchers tell a process of the others: MPICH and Intel MPI, Open MPI, MVAPICH, Slurm's srun.
WORLD_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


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


@contextmanager
def joined() -> Iterator[Ranks]:
    """The ranks that were launched with this one. An error inside the block ends them all."""
    launched = max(int(os.environ.get(name, 1)) for name in WORLD_SIZES)
    if launched == 1 and "PMIX_RANK" not in os.environ:
        yield Ranks()
        return
    if not find_spec("mpi4py"):
        raise UserError(
            "This was launched as one of several ranks, but mpi4py is missing. "
            "Install plait with its extra `mpi`: in a clone, pip install '.[mpi]'"
        )
    from plait.training.hardware.mpi import world

    with world(launched) as ranks:
        yield ranks

"""Data-parallel ranks under MPI.

Each rank updates one run of consecutive weights, and alone keeps their optimizer state. Gradients are summed on their
way round a ring to that rank, and the new values travel on from it. GPUs with a link of their own skip all this:
they sum every gradient everywhere and each updates every weight.

The ring is written out because it sums in place, in buckets that stay in the cache. MPICH's Reduce_scatter and
Allgatherv take twice as long for the same exchange (two ranks, 1 to 15 million values).
"""

import itertools
import os
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil

from plait.configs.errors import UserError
from plait.configs.terminal import say
from plait.ops.cores import usable_cores
from plait.ops.interface import Ops
from plait.ops.types import Slot, Weight
from plait.training.hardware.ranks import Ranks, T

try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:
    raise UserError(f"mpi4py cannot load an MPI library. Install one, such as PyPI's mpich.\n{error}") from None

BUCKET = 1 << 17  # values in one message: enough to hide the latency, and few enough to stay in cache
GRACE = 2.0  # seconds that a failing rank leaves the leader to report the same error


class World(Ranks):
    def __init__(self, comm: MPI.Intracomm) -> None:
        self.comm, self.rank, self.count = comm, comm.rank, comm.size
        self.local = comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.neighbours = self.local.size
        os.environ.update(LOCAL_RANK=str(self.local.rank), LOCAL_WORLD_SIZE=str(self.local.size))  # picks the GPU

    def threads(self, asked: int | None) -> int:
        """The ranks that may run on the same cores divide them."""
        process = psutil.Process()
        mine = set(process.cpu_affinity() if hasattr(process, "cpu_affinity") else [0])
        rivals = sum(bool(mine & theirs) for theirs in self.local.allgather(mine))
        return asked or max(1, usable_cores() // rivals)

    def broadcast(self, value: T) -> T:
        return self.comm.bcast(value)

    def leader_first(self, function: Callable[[], T]) -> T:
        """The leader, then one rank on each other machine in case it has its own disk, then the rest."""
        turn = 0 if self.leads else 1 if self.local.rank == 0 else 2
        for _ in range(turn):
            self.wait()
        result = function()
        for _ in range(turn, 2):
            self.wait()
        return result

    def wait(self) -> None:
        """A barrier that leaves the cores to the rank that is working."""
        arrived = self.comm.Ibarrier()
        while not arrived.Test():
            time.sleep(0.005)

    def total(self, values: Sequence[float]) -> list[float]:
        sums = np.array(values, np.float64)
        self.comm.Allreduce(MPI.IN_PLACE, sums)
        return sums.tolist()

    def divide(self, ops: Ops, weights: Sequence[Weight], costs: np.ndarray) -> Sequence[Weight]:
        self.ops, self.weights = ops, weights
        self.link = ops.connect(self.rank, self.count, self.broadcast)
        if self.link:
            return weights
        owners = min(self.count, len(weights))
        self.runs = [weights[first:end] for first, end in itertools.pairwise(cuts(costs, owners))]
        self.arrivals = np.empty((owners, BUCKET), np.float32)
        return self.runs[self.rank] if self.rank < owners else []

    def reduce_gradients(self) -> None:
        if self.link:
            self.link(self.weights)
        else:
            self._ring("gradient", summing=True)

    def share(self, slot: Slot, leader_only: bool = False) -> None:
        if self.link:
            return
        if not leader_only:
            self._ring(slot, summing=False)
            return
        for owner in range(1, len(self.runs)):
            if self.rank in (0, owner):
                with self._buckets(self.runs[owner], slot) as buckets:
                    for bucket in buckets:
                        self.comm.Recv(bucket, owner) if self.leads else self.comm.Send(bucket, 0)

    def _ring(self, slot: Slot, summing: bool) -> None:
        """Every bucket makes one hop a tick, towards its owner if summing and else away from it."""
        before, after = (self.rank - 1) % self.count, (self.rank + 1) % self.count
        with ExitStack() as stack:
            runs = [stack.enter_context(self._buckets(run, slot)) for run in self.runs]
            for tick in range(max(map(len, runs)) + self.count - 2):
                requests, sums = [], []
                for owner, buckets in enumerate(runs):
                    place = (self.rank - owner - summing) % self.count  # of this rank on the buckets' way
                    leaving, coming = tick - place, tick - place + 1
                    if place < self.count - 1 and 0 <= leaving < len(buckets):
                        requests.append(self.comm.Isend(buckets[leaving], after, tag=owner))
                    if place > 0 and 0 <= coming < len(buckets):
                        arrival = self.arrivals[owner, : len(buckets[coming])] if summing else buckets[coming]
                        requests.append(self.comm.Irecv(arrival, before, tag=owner))
                        sums += [(buckets[coming], arrival)] * summing
                MPI.Request.Waitall(requests)
                with np.errstate(all="ignore"):  # divergence is reported from the gradient's norm
                    for bucket, arrival in sums:
                        bucket += arrival

    @contextmanager
    def _buckets(self, run: Sequence[Weight], slot: Slot) -> Iterator[list[np.ndarray]]:
        with self.ops.shared(run, slot) as flat:
            yield [flat[first : first + BUCKET] for first in range(0, len(flat), BUCKET)]


def cuts(costs: np.ndarray, count: int) -> list[int]:
    """count + 1 indices that cut `costs` into non-empty runs, each nearest to an equal share of what is left."""
    before, found = np.concatenate([[0], np.cumsum(costs)]), [0]
    for left in range(count, 0, -1):
        first = found[-1]
        wanted = before[first] + (before[-1] - before[first]) / left
        found.append(int(np.clip(np.abs(before - wanted).argmin(), first + 1, len(costs) - left + 1)))
    return found


@contextmanager
def world(launched: int) -> Iterator[World]:
    comm = MPI.COMM_WORLD
    if comm.size < launched:
        raise UserError(
            f"{launched} ranks were launched, but MPI sees {comm.size}. The launcher and mpi4py's library "
            f"({MPI.get_vendor()[0]}) must be the same MPI; with srun, pass --mpi=pmix or --mpi=pmi2."
        )
    ranks = World(comm)
    try:
        yield ranks
    except UserError as error:
        abort(ranks, str(error), error.status)
    except KeyboardInterrupt:
        abort(ranks, "Interrupted.", 130)
    except Exception:
        abort(ranks, traceback.format_exc(), 1)
    ranks.wait()


def abort(ranks: World, message: str, status: int) -> None:
    time.sleep(0 if ranks.leads else GRACE)
    say(f"Rank {ranks.rank}: {message}")
    time.sleep(0.2)  # the launcher drops output that it has not yet forwarded
    ranks.comm.Abort(status)

"""Sums gradients between GPUs with NCCL."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.cuda import nccl

from ops.cuda.weights import Weight


def connect(rank: int, count: int, broadcast: Callable[[Any], Any]) -> Callable[[Sequence[Weight]], None] | None:
    """NCCL needs a GPU for each rank. The first rank's machine decides for all, so that they agree."""
    enough = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    name = broadcast(nccl.unique_id() if enough and rank == 0 else None)
    if name is None:
        return None
    link = nccl.init_rank(count, name, rank)

    def sum_gradients(weights: Sequence[Weight]) -> None:
        """They are consecutive in one allocation."""
        store = weights[0].store
        store.device.settle()
        nccl.all_reduce([store.flat["gradient"][weights[0].start : weights[-1].end]], comms=[link])

    return sum_gradients

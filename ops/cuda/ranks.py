"""Sums gradients between GPUs with NCCL."""

import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import distributed

from plait.ops.cuda.weights import Weight


def connect(rank: int, count: int, broadcast: Callable[[Any], Any]) -> Callable[[Sequence[Weight]], None] | None:
    """NCCL needs a GPU for each rank. The first rank's machine decides for all, so that they agree."""
    local = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not broadcast(torch.cuda.device_count() >= local):
        return None
    host = broadcast("localhost" if local == count else socket.gethostname())
    server = distributed.TCPStore(host, 0, is_master=True, wait_for_workers=False) if rank == 0 else None
    port = broadcast(server and server.port)
    group = distributed.ProcessGroupNCCL(server or distributed.TCPStore(host, port), rank, count)

    def sum_gradients(weights: Sequence[Weight]) -> None:
        """They are consecutive in one allocation."""
        store = weights[0].store
        store.device.settle()
        group.allreduce([store.flat["gradient"][weights[0].start : weights[-1].end]]).wait()

    return sum_gradients

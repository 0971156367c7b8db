"""Sums gradients between GPUs with NCCL."""

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from plait.ops.cuda.weights import Weight

FLOAT32, SUM = 7, 0  # from nccl.h


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


def call(name: str, *arguments: object) -> None:
    nccl = ctypes.CDLL("libnccl.so.2")  # torch has loaded it
    if status := getattr(nccl, name)(*arguments):
        nccl.ncclGetErrorString.restype = ctypes.c_char_p
        raise RuntimeError(f"{name}: {nccl.ncclGetErrorString(status).decode()}")


def connect(rank: int, count: int, broadcast: Callable[[Any], Any]) -> Callable[[Sequence[Weight]], None] | None:
    """NCCL needs a GPU for each rank. The first rank's machine decides for all, so that they agree."""
    if not broadcast(torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
        return None
    name, link = UniqueId(), ctypes.c_void_p()
    if rank == 0:
        call("ncclGetUniqueId", ctypes.byref(name))
    call("ncclCommInitRank", ctypes.byref(link), count, UniqueId.from_buffer_copy(broadcast(bytes(name))), rank)

    def sum_gradients(weights: Sequence[Weight]) -> None:
        """They are consecutive in one allocation."""
        store = weights[0].store
        store.device.settle()
        span = store.flat["gradient"][weights[0].start : weights[-1].end]
        address, stream = ctypes.c_void_p(span.data_ptr()), ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        call("ncclAllReduce", address, address, ctypes.c_size_t(len(span)), FLOAT32, SUM, link, stream)

    return sum_gradients

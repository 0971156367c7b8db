"""Opens a back end by name. Each one's library is imported only when it is asked for."""

import ctypes
import platform
from importlib import import_module

from plait.configs.errors import UserError
from plait.ops.interface import Ops

HOST = "cpu"  # always there, and the reference for the others
GPUS = ("cuda", "metal")


def open_device(device: str, precision: str = "auto", threads: int | None = None) -> Ops:
    """The back end `cpu`, `metal` or `cuda`. Raises UserError, saying why, if it is absent."""
    ops: Ops = import_module(f"plait.ops.{device}.backend").create(precision, threads)
    return ops


def unavailable(device: str, reason: str) -> UserError:
    return UserError(f"Device {device} is not available: {reason}.\nUse --device cpu to run without it.")


def has_gpu(device: str) -> bool:
    """Whether the machine has this GPU's driver, found without the seconds that importing its library takes."""
    if device == "metal":
        return (platform.system(), platform.machine()) == ("Darwin", "arm64")
    try:
        ctypes.CDLL("nvcuda.dll" if platform.system() == "Windows" else "libcuda.so.1")
    except OSError:
        return False
    return True

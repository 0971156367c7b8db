"""Chooses the back end."""

from ops.devices import open_device
from ops.interface import Ops


def choose_device(device: str = "auto", precision: str = "auto", threads: int | None = None) -> Ops:
    return open_device("cpu" if device == "auto" else device, precision, threads)

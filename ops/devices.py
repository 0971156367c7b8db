"""Opens a back end by name. Each one's library is imported only when it is asked for."""

from importlib import import_module

from ops.interface import Ops


def open_device(device: str, precision: str = "auto", threads: int | None = None) -> Ops:
    """The back end `cpu`, `metal` or `cuda`. Raises UserError, saying why, if it is absent."""
    ops: Ops = import_module(f"ops.{device}.backend").create(precision, threads)
    return ops

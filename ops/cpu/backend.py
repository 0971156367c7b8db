"""Opens the CPU back end."""

from plait.ops import cores
from plait.ops.cpu import processor
from plait.ops.cpu.operations import CpuOps
from plait.ops.interface import Ops


def create(precision: str, threads: int | None) -> Ops:
    bf16 = processor.BF16 if precision == "auto" else precision == "bf16"
    return CpuOps("bf16" if bf16 else "fp32", threads or cores.usable_cores())

"""Opens the CPU back end."""

from typing import cast

from plait.configs.errors import UserError
from plait.ops import cores
from plait.ops.cpu import processor
from plait.ops.cpu.operations import CpuOps
from plait.ops.interface import Ops
from plait.ops.types import EIGHT_BITS, Precision


def create(precision: str, threads: int | None) -> Ops:
    fastest = "bf16" if processor.BF16 else "fp32"
    precision = "int8" if precision in EIGHT_BITS else precision
    if precision == "int8" and not processor.INT8:
        raise UserError(f"This processor ({processor.instructions()}) has no int8 products. Use --precision {fastest}.")
    return CpuOps(cast(Precision, fastest if precision == "auto" else precision), threads or cores.usable_cores())

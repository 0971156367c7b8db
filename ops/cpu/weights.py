"""Where the weights lie: those that train in flat fp32 arrays, one for each slot, and the frozen ones in one more."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

from plait.ops.cpu.processor import PANEL
from plait.ops.cpu.tensors import Buffer, Tensor, flat_array, matrix, round_up, rounded_matrix
from plait.ops.types import Slot, Spec


@dataclass(eq=False)
class Weight:
    spec: Spec
    slots: dict[Slot, Tensor]
    arrays: dict[Slot, Tensor] = field(default_factory=dict)  # if it trains, the arrays that those are parts of
    start: int = 0  # and its place in them
    scales: Tensor | None = None  # of a value in int8
    restart: bool = False  # the next backward op overwrites the gradient

    @property
    def value(self) -> Tensor:
        return self.slots["value"]

    def gradient(self) -> tuple[Tensor, bool]:
        """The gradient, for a backward op, and whether that op adds to what is there."""
        accumulate, self.restart = not self.restart, False
        return self.slots["gradient"], accumulate


def allocate(specs: Sequence[Spec]) -> list[Weight]:
    """A frozen matrix in bf16 or int8 is laid out as products read it."""
    sizes = [round_up(math.prod(spec.shape), PANEL) * spec.trains for spec in specs]
    arrays = {slot: flat_array("f32", sum(sizes)) for slot in get_args(Slot)}
    frozen, weights, start = Buffer(0), [], 0
    for spec, size in zip(specs, sizes, strict=True):
        plain = Tensor(frozen, "f32", 0, math.prod(spec.shape[:-1]), spec.shape[-1], spec.shape)
        if spec.trains:
            slots = {slot: replace(plain, buffer=array.buffer, offset=4 * start) for slot, array in arrays.items()}
            weights.append(Weight(spec, slots, arrays, start))
            start += size
        else:
            value, scales = rounded_matrix(plain.count, plain.width) if spec.storage == "int8" else (plain, None)
            value = matrix("bf16", *spec.shape) if spec.storage == "bf16" else value
            weights.append(Weight(spec, {"value": replace(value, buffer=frozen, offset=frozen.size)}, scales=scales))
            frozen.size += round_up(value.size, 4 * PANEL)
    for buffer in (frozen, *(array.buffer for array in arrays.values())):
        buffer.keep()
    return weights

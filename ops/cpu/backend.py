"""The CPU back end, put together from its kernels."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import get_args

import numpy as np

from plait.ops import cores
from plait.ops.cpu import processor
from plait.ops.cpu.kernels.attention import Attention
from plait.ops.cpu.kernels.head import Head
from plait.ops.cpu.kernels.optimizer import Optimizer
from plait.ops.cpu.kernels.streams import Streams
from plait.ops.cpu.profiler import profile
from plait.ops.cpu.tensors import Tensor, Weight, flat_array, from_array, round_up, to_array, to_panels
from plait.ops.interface import Ops, Slot, Spec, Timing


class CpuOps(Attention, Streams, Head, Optimizer):
    def describe(self) -> str:
        return f"{self.threads} thread{'s' * (self.threads > 1)}, {processor.instructions()}"

    def free_memory(self) -> int:
        return cores.free_memory()

    def peak_memory(self) -> int:
        return cores.peak_memory()

    def profile(self, run: Callable[[], object]) -> list[Timing]:
        return profile(self, run)

    def input(self, array: np.ndarray) -> Tensor:
        return from_array(array)

    def activation(self, array: np.ndarray, exact: bool) -> Tensor:
        return to_panels(array, "f32" if exact else self.kind)

    def numpy(self, tensor: Tensor) -> np.ndarray:
        return to_array(tensor)

    def allocate(self, specs: Sequence[Spec], trainable: bool) -> list[Weight]:
        starts = np.cumsum([0, *(round_up(math.prod(spec.shape), processor.PANEL) for spec in specs)]).tolist()
        slots: tuple[Slot, ...] = get_args(Slot) if trainable else ("value",)
        arrays = {slot: flat_array("f32", starts[-1]) for slot in slots}
        for array in arrays.values():
            array.buffer.keep()
        return [Weight(spec, arrays, start) for spec, start in zip(specs, starts, strict=False)]

    def read(self, weight: Weight, slot: Slot = "value") -> np.ndarray:
        return weight.slot(slot).contents()

    def write(self, weight: Weight, array: np.ndarray, slot: Slot = "value") -> None:
        weight.slot(slot).contents()[...] = array

    @contextmanager
    def shared(self, weights: Sequence[Weight], slot: Slot) -> Iterator[np.ndarray]:
        first, last = weights[0], weights[-1]
        yield first.arrays[slot].array()[first.start : last.start + math.prod(last.spec.shape)]

    def zero_gradients(self, weights: Sequence[Weight]) -> None:
        for weight in weights:
            weight.restart = True


def create(precision: str, threads: int | None) -> Ops:
    bf16 = processor.BF16 if precision == "auto" else precision == "bf16"
    return CpuOps("bf16" if bf16 else "fp32", threads or cores.usable_cores())

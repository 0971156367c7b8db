"""The CPU back end, put together from its kernels."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from plait.ops import cores
from plait.ops.cpu import processor
from plait.ops.cpu.kernels.attention import Attention
from plait.ops.cpu.kernels.head import Head
from plait.ops.cpu.kernels.int8 import ROTATED
from plait.ops.cpu.kernels.muon import MuonOptimizer
from plait.ops.cpu.kernels.streams import Streams
from plait.ops.cpu.profiler import profile
from plait.ops.cpu.tensors import Rounded, Tensor, from_array, over, to_array, to_panels
from plait.ops.cpu.weights import Weight, allocate
from plait.ops.types import Layout, Precision, Slot, Spec, Timing


class CpuOps(Attention, Streams, Head, MuonOptimizer):
    def describe(self) -> str:
        return f"{self.threads} thread{'s' * (self.threads > 1)}, {processor.instructions()}"

    def free_memory(self) -> int:
        return cores.free_memory()

    def peak_memory(self) -> int:
        return cores.peak_memory()

    def release(self) -> None:
        self.pool.close()

    def profile(self, run: Callable[[], object]) -> list[Timing]:
        return profile(self, run)

    def input(self, array: np.ndarray) -> Tensor:
        return from_array(array)

    def activation(self, array: np.ndarray, fp32: bool) -> Tensor:
        return to_panels(array, "f32" if fp32 else self.kind)

    def numpy(self, tensor: Tensor) -> np.ndarray:
        return to_array(tensor)

    def allocate(self, specs: Sequence[Spec]) -> list[Weight]:
        return allocate(specs)

    def storage(self, source: Precision, training: bool) -> Precision:
        """fp32 products read bf16 weights too, exactly. Training keeps the exact weights, for its held-out loss."""
        if self.precision == "int8" and not training:
            return "int8"
        return "bf16" if "bf16" in (source, self.kind) else "fp32"

    def read(self, weight: Weight, slot: Slot = "value") -> np.ndarray:
        if weight.scales:
            ids = np.arange(weight.value.count)[None]
            return self.numpy(self.embed(weight, from_array(ids), Layout.of(ids))).T.copy()
        return np.ascontiguousarray(weight.slots[slot].contents(), np.float32)

    def write(self, weight: Weight, array: np.ndarray, slot: Slot = "value") -> None:
        if weight.scales:
            self.rounded_rows(over(array), ROTATED, Rounded(weight.value, weight.scales))
        else:
            weight.slots[slot].contents()[...] = array

    @contextmanager
    def shared(self, weights: Sequence[Weight], slot: Slot) -> Iterator[np.ndarray]:
        first, last = weights[0], weights[-1]
        yield first.arrays[slot].array()[first.start : last.start + math.prod(last.spec.shape)]

    def zero_gradients(self, weights: Sequence[Weight]) -> None:
        for weight in weights:
            weight.restart = True

"""The op interface on MLX, put together from its parts."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten, tree_map

from plait.ops.metal.attention import Attention
from plait.ops.metal.head import Head
from plait.ops.metal.optimizer import Optimizer
from plait.ops.metal.streams import Streams
from plait.ops.metal.weights import Compiled, Weight
from plait.ops.types import (
    Function,
    Precision,
    Slot,
    Spec,
)


class MetalOps(Attention, Streams, Head, Optimizer):
    device = "metal"

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.dtype = mx.bfloat16 if precision == "bf16" else mx.float32
        self.compute_bytes, self.copy_bytes = self.dtype.size, 2 * (precision == "bf16")
        self.alive = WeakSet()

    def describe(self) -> str:
        stand_in = "'s CPU device" if mx.default_device() == mx.cpu else ""
        return f"{mx.device_info()['device_name']}, MLX {mx.__version__}{stand_in}"

    def free_memory(self) -> int:
        limit = mx.device_info().get("max_recommended_working_set_size", mx.get_memory_limit())
        return int(limit) - mx.get_active_memory()

    def peak_memory(self) -> int:
        return mx.get_peak_memory()

    def release(self) -> None:
        mx.clear_cache()

    def input(self, array: np.ndarray) -> mx.array:
        return mx.array(array)

    def activation(self, array: np.ndarray, fp32: bool) -> mx.array:
        return mx.array(np.ascontiguousarray(array.T, np.float32), mx.float32 if fp32 else self.dtype)

    def numpy(self, tensor: mx.array) -> np.ndarray:
        if tensor.ndim == 2 and mx.issubdtype(tensor.dtype, mx.floating):
            tensor = tensor.astype(mx.float32).T
        return np.array(tensor)

    def record(self, function: Function) -> Compiled:
        return Compiled(function, self.alive)

    def after(self, state: Any, gradient: Any) -> Any:
        """It waits for the weights' gradients too, which would otherwise hold on to their activations."""
        awaited = [array for _, array in tree_flatten(gradient)]
        awaited += [array for held in self.alive for array in held.gradients()]
        return tree_map(lambda x: mx.depends(x, awaited) if isinstance(x, mx.array) else x, state)

    def allocate(self, specs: Sequence[Spec]) -> list[Weight]:
        weights = [Weight(spec, self.dtype) for spec in specs]
        self.alive.update(weights)
        return weights

    def read(self, weight: Weight, slot: Slot = "value") -> np.ndarray:
        return np.array(weight.arrays[slot].astype(mx.float32), order="C")

    def write(self, weight: Weight, array: np.ndarray, slot: Slot = "value") -> None:
        contents = mx.array(np.ascontiguousarray(array, np.float32))
        if slot == "value":
            weight.assign(contents)
            mx.eval(weight.arrays)  # or a frozen weight would be held in fp32 until its first use
        else:
            weight.arrays[slot] = contents

    def zero_gradients(self, weights: Sequence[Weight]) -> None:
        for weight in weights:
            weight.arrays["gradient"] = mx.zeros(weight.spec.shape)

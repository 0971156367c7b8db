"""The arrays that outlive a step, and how a compiled function reads and replaces them."""

from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx
import numpy as np

from plait.ops.types import Spec


class State:
    """MLX's arrays are immutable, so an op updates state by putting a successor in `arrays`."""

    def __init__(self, **arrays: mx.array) -> None:
        self.arrays = arrays

    def gradients(self) -> list[mx.array]:
        return [array for name, array in self.arrays.items() if name == "gradient"]


class Weight(State):
    def __init__(self, spec: Spec, dtype: mx.Dtype) -> None:
        slots = ("gradient", "mean", "variance") if spec.trains else ()
        super().__init__(**{slot: mx.zeros(spec.shape) for slot in slots})
        self.spec, self.dtype = spec, dtype
        self.assign(mx.zeros(spec.shape))

    @property
    def value(self) -> mx.array:
        return self.arrays["value"]

    @property
    def operand(self) -> mx.array:
        """The value in the compute type."""
        return self.arrays.get("operand", self.value)

    def assign(self, value: mx.array) -> None:
        self.arrays["value"] = value.astype(self.dtype) if self.spec.storage == "bf16" else value
        if self.dtype != self.value.dtype:
            self.arrays["operand"] = value.astype(self.dtype)

    def add_gradient(self, gradient: mx.array) -> None:
        if self.spec.trains:
            self.arrays["gradient"] = self.arrays["gradient"] + gradient


class Compiled:
    """`function` under `mx.compile`, with the state that is alive at its first call as extra inputs and outputs."""

    def __init__(self, function: Callable[..., tuple[mx.array, ...]], alive: Iterable[State]) -> None:
        self.function, self.alive = function, alive
        self.state: list[dict[str, mx.array]] = []
        self.replay: Callable[..., Any] | None = None

    def __call__(self, *arrays: np.ndarray | None) -> tuple[mx.array, ...]:
        if self.replay is None:
            self.state += [state.arrays for state in self.alive]
            function = self.function  # MLX keeps traces by function, so two captures of one must not look alike
            self.replay = mx.compile(lambda *inputs: function(*inputs), inputs=self.state, outputs=self.state)
        results = tuple(self.replay(*(None if array is None else mx.array(array) for array in arrays)))
        mx.synchronize()  # the host runs one call ahead at most, so that queued steps do not pile up in memory
        mx.async_eval(results, self.state)
        return results

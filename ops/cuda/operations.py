"""The op interface, tied to the kernels."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait.ops.activations import Activation
from plait.ops.cuda import (
    activations,
    attention,
    embedding,
    head,
    norm,
    optimizer,
    products,
    ranks,
    residual,
    rope,
    rounding,
    router,
    streams,
)
from plait.ops.cuda.device import Device, Input, memory_explained
from plait.ops.cuda.head import CHUNK_BYTES
from plait.ops.cuda.launch import properties
from plait.ops.cuda.rows import matrix, pitch
from plait.ops.cuda.weights import Weight, allocate
from plait.ops.interface import Ops
from plait.ops.types import Dropout, Function, Gradient, Heads, Layout, Precision, Product, Slot, Spec

NARROWEST, FEWEST_VALUES = 256, 1 << 21  # of a residual, for FP8 to make up for its extra kernels


class CudaOps(Ops):
    device = "cuda"
    own_memory = True

    def __init__(self, hardware: Device, precision: Precision) -> None:
        self.hardware, self.precision = hardware, precision
        self.dtype = torch.float32 if precision == "fp32" else torch.bfloat16
        self.compute_bytes, self.copy_bytes = self.dtype.itemsize, {"fp32": 0, "bf16": 2, "fp8": 4}[precision]
        self.channel_multiple = rounding.MULTIPLE if precision == "fp8" else Ops.channel_multiple

    def describe(self) -> str:
        return self.hardware.describe()

    def free_memory(self) -> int:
        return self.hardware.free_memory()

    def peak_memory(self) -> int:
        return self.hardware.peak_memory()

    def working_bytes(self, tokens: int, head: tuple[int, int], largest: tuple[int, ...], trains: bool) -> int:
        """The gradients that the side streams have yet to read count too."""
        return (
            min(tokens * head[0] * self.dtype.itemsize, CHUNK_BYTES) + 3 * tokens * max(largest) * self.dtype.itemsize
        )

    def release(self) -> None:
        torch.cuda.empty_cache()

    def input(self, array: np.ndarray) -> Tensor:
        return self.hardware.input(array)

    def activation(self, array: np.ndarray, fp32: bool) -> Tensor:
        values = self.input(array.T.astype(np.float32))
        return matrix(values, len(array), torch.float32 if fp32 else self.dtype).copy_(values)

    def numpy(self, tensor: Tensor) -> np.ndarray:
        tensor = rounding.exact(tensor)
        array = (tensor.float() if tensor.is_floating_point() else tensor).to("cpu", copy=True).numpy()
        return array if isinstance(tensor, Input) else array.T

    def record(self, function: Function) -> Function:
        return self.hardware.capture(function)

    def rounding(self, outliers: bool, tokens: int = 1) -> AbstractContextManager[None]:
        return rounding.rounding(self.dtype, self.precision == "fp8" and not outliers, tokens)

    def eight_bits_pay(self, width: int, tokens: int, outliers: bool) -> bool:
        """As measured on Hopper. On the other GPUs that have FP8 it has not run, so it waits to be asked for."""
        large = width >= NARROWEST and width * tokens >= FEWEST_VALUES and rounding.is_even(width, tokens)
        return large and not outliers and properties(self.hardware.place).generation == 9

    def storage(self, source: Precision, training: bool) -> Precision:
        return "fp32" if self.precision == "fp32" else "bf16"

    def allocate(self, specs: Sequence[Spec]) -> list[Weight]:
        with memory_explained():
            return allocate(self.hardware, specs, self.dtype)

    def read(self, weight: Weight, slot: Slot = "value") -> np.ndarray:
        return weight.read(slot)

    def write(self, weight: Weight, array: np.ndarray, slot: Slot = "value") -> None:
        weight.write(array, slot)

    def positions(self, layout: Layout, heads: Heads) -> rope.Positions:
        return rope.positions(layout, heads, self.hardware.place)

    def cache(self, batch: int, capacity: int, heads: Heads) -> Tensor:
        with memory_explained():
            shape = (batch, capacity, 2 * heads.kv, pitch(heads.size))
            return torch.zeros(shape, dtype=self.dtype, device=self.hardware.place)

    def add_backward(self, d: Tensor, copies: int = 1, scale: float = 1.0, dropout: Dropout | None = None) -> Gradient:
        return residual.add_backward(d, copies, scale, dropout, self.dtype)

    def multiply_activate(self, product: Product, activation: Activation, keep: bool) -> tuple[Tensor, Any]:
        if activation.formula in activations.FUSED and not product.bias:
            return activations.multiply_activate(product, activation, keep)
        return super().multiply_activate(product, activation, keep)

    def multiply_activate_backward(self, dy: Product, y: Tensor, saved: Any, activation: Activation) -> Tensor:
        if isinstance(saved, activations.Gate):
            return activations.multiply_activate_backward(dy, y, saved, activation)
        return super().multiply_activate_backward(dy, y, saved, activation)

    embed = staticmethod(embedding.embed)
    embed_backward = staticmethod(embedding.embed_backward)
    add = staticmethod(residual.add)
    add_norm = staticmethod(residual.add_norm)
    add_norm_backward = staticmethod(residual.add_norm_backward)
    norm_backward = staticmethod(norm.norm_backward)
    norm = staticmethod(norm.norm)
    multiply = staticmethod(products.multiply)
    add_gradient = staticmethod(products.add_gradient)
    activate = staticmethod(activations.activate)
    activate_backward = staticmethod(activations.activate_backward)
    rotate = staticmethod(rope.rotate)
    multiply_rotate = staticmethod(rope.multiply_rotate)
    attention_backward = staticmethod(attention.attention_backward)
    attention = staticmethod(attention.attention)
    route = staticmethod(router.route)
    route_backward = staticmethod(router.route_backward)
    merge = staticmethod(streams.merge)
    merge_backward = staticmethod(streams.merge_backward)
    pick = staticmethod(embedding.pick)
    logits = staticmethod(head.logits)
    score = staticmethod(head.score)
    cross_entropy = staticmethod(head.cross_entropy)
    zero_gradients = staticmethod(optimizer.zero_gradients)
    gradient_norm = staticmethod(optimizer.gradient_norm)
    adamw = staticmethod(optimizer.adamw)
    muon = staticmethod(optimizer.muon)
    connect = staticmethod(ranks.connect)

"""The op interface, tied to the kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from plait.ops.cuda import activations, attention, embedding, head, norm, optimizer, products, ranks, rope, router
from plait.ops.cuda import streams as mhc
from plait.ops.cuda.device import Device, Function, Input, memory_explained
from plait.ops.cuda.rows import Halves, matrix, pitch
from plait.ops.cuda.weights import Store, Weight
from plait.ops.interface import Dropout, Gradient, Heads, Layout, Ops, Precision, Slot, Spec, Sum


class CudaOps(Ops):
    device = "cuda"

    def __init__(self, hardware: Device, precision: Precision) -> None:
        self.hardware, self.precision = hardware, precision
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32

    def describe(self) -> str:
        return self.hardware.describe()

    def free_memory(self) -> int:
        return self.hardware.free_memory()

    def peak_memory(self) -> int:
        return self.hardware.peak_memory()

    def input(self, array: np.ndarray) -> Tensor:
        return self.hardware.input(array)

    def activation(self, array: np.ndarray, exact: bool) -> Tensor:
        values = self.input(array.T.astype(np.float32))
        return matrix(values, len(array), torch.float32 if exact else self.dtype).copy_(values)

    def numpy(self, tensor: Tensor | Halves) -> np.ndarray:
        if isinstance(tensor, Halves):
            tensor = mhc.spread(Sum(tensor, None), 1)
        self.hardware.catch_up()
        array = (tensor.float() if tensor.is_floating_point() else tensor).to("cpu", copy=True).numpy()
        return array if isinstance(tensor, Input) else array.T

    def capture(self, function: Function) -> Function:
        return self.hardware.capture(function)

    def allocate(self, specs: Sequence[Spec], trainable: bool) -> list[Weight]:
        with memory_explained():
            return Store(self.hardware, specs, trainable, self.dtype).weights

    def read(self, weight: Weight, slot: Slot = "value") -> np.ndarray:
        return weight.read(slot)

    def write(self, weight: Weight, array: np.ndarray, slot: Slot = "value") -> None:
        weight.write(array, slot)

    def places(self, layout: Layout) -> Layout:
        """The kernels work out angles and masks for themselves."""
        return layout

    def cache(self, batch: int, capacity: int, heads: Heads) -> Tensor:
        with memory_explained():
            shape = (batch, capacity, 2 * heads.kv, pitch(heads.size))
            return torch.zeros(shape, dtype=self.dtype, device=self.hardware.place)

    def spread_backward(self, dstreams: Tensor, streams: int, dropout: Dropout | None) -> Gradient:
        dy = matrix(dstreams, dstreams.shape[1] // streams, self.dtype)
        return Gradient(mhc.add_streams(dstreams, streams, 1.0, dy, dropout), dy)

    def mean(self, streams: Tensor, count: int) -> Tensor:
        return mhc.add_streams(streams, count, 1 / count)

    def mean_backward(self, dx: Tensor, count: int) -> Tensor:
        return mhc.spread(Sum(dx, None), count, 1 / count)

    embed = staticmethod(embedding.embed)
    embed_backward = staticmethod(embedding.embed_backward)
    add_norm = staticmethod(norm.add_norm)
    add_norm_backward = staticmethod(norm.add_norm_backward)
    linear = staticmethod(products.linear)
    linear_backward = staticmethod(products.linear_backward)
    linear_activation = staticmethod(activations.linear_activation)
    activation_backward = staticmethod(activations.activation_backward)
    linear_rope = staticmethod(rope.linear_rope)
    attention_backward = staticmethod(attention.attention_backward)
    attention = staticmethod(attention.attention)
    spread = staticmethod(mhc.spread)
    route = staticmethod(router.route)
    route_backward = staticmethod(router.route_backward)
    merge = staticmethod(mhc.merge)
    merge_backward = staticmethod(mhc.merge_backward)
    pick = staticmethod(head.pick)
    logits = staticmethod(head.logits)
    score = staticmethod(head.score)
    cross_entropy = staticmethod(head.cross_entropy)
    zero_gradients = staticmethod(optimizer.zero_gradients)
    gradient_norm = staticmethod(optimizer.gradient_norm)
    adamw = staticmethod(optimizer.adamw)
    muon = staticmethod(optimizer.muon)
    connect = staticmethod(ranks.connect)

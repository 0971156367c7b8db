"""Weights as views into flat buffers, so that one kernel can update them all."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import get_args

import numpy as np
import torch
import triton
import triton.language as tl
from ml_dtypes import bfloat16
from torch import Tensor

from plait.ops.cuda.compiling import kernel
from plait.ops.cuda.device import Device
from plait.ops.cuda.rows import pitch
from plait.ops.types import Slot, Spec

BLOCK = 2048  # each weight fills whole blocks, and its padding stays zero


def stored_shape(spec: Spec) -> tuple[int, int]:
    return pitch(spec.shape[0]) if len(spec.shape) == 2 else 1, pitch(spec.shape[-1])


class Store:
    """Weights that are held alike: an allocation for each slot, and `operand`, the values in the compute type."""

    def __init__(self, device: Device, specs: Sequence[Spec], dtype: torch.dtype) -> None:
        self.device, like = device, specs[0]
        sizes = [triton.cdiv(rows * columns, BLOCK) * BLOCK for rows, columns in map(stored_shape, specs)]
        ends = list(accumulate(sizes, initial=0))
        slots = get_args(Slot) if like.trains else ("value",)
        stored = dtype if like.storage == "bf16" else torch.float32
        self.flat = {slot: torch.zeros(ends[-1], dtype=stored, device=device.place) for slot in slots}
        self.flat["operand"] = self.flat["value"].to(dtype)
        self.weights = [Weight(self, *each) for each in zip(specs, ends, ends[1:], strict=False)]
        self.tables: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}

    def blocks(self, weights: Sequence["Weight"]) -> tuple[Tensor, Tensor]:
        """The numbers of these weights' blocks, and for each its lr_scale and whether it decays."""
        key = tuple(weight.start for weight in weights)
        if key not in self.tables:
            numbers = [np.arange(weight.start // BLOCK, weight.end // BLOCK) for weight in weights]
            traits = np.array([(weight.spec.lr_scale, weight.spec.decay) for weight in weights], np.float32)
            traits = traits.repeat([len(each) for each in numbers], 0)
            self.tables[key] = self.device.input(np.concatenate(numbers)), self.device.input(traits)
        return self.tables[key]


def allocate(device: Device, specs: Sequence[Spec], dtype: torch.dtype) -> list["Weight"]:
    groups: defaultdict[tuple[bool, str], list[Spec]] = defaultdict(list)
    for spec in specs:
        groups[spec.trains, spec.storage].append(spec)
    weights = {weight.spec: weight for group in groups.values() for weight in Store(device, group, dtype).weights}
    return [weights[spec] for spec in specs]


class Weight:
    def __init__(self, store: Store, spec: Spec, start: int, end: int) -> None:
        self.store, self.spec, self.start, self.end = store, spec, start, end
        self.value, self.operand = self.view("value"), self.view("operand")

    def padded(self, slot: str) -> Tensor:
        """With its rows of zeros, which round the height up as `pitch` does the width."""
        rows, columns = stored_shape(self.spec)
        return self.store.flat[slot][self.start :][: rows * columns].view(rows, columns)[:, : self.spec.shape[-1]]

    def view(self, slot: str) -> Tensor:
        return self.padded(slot)[: self.spec.shape[0]] if len(self.spec.shape) == 2 else self.padded(slot)[0]

    def read(self, slot: Slot) -> np.ndarray:
        self.store.device.settle()
        return self.view(slot).float().contiguous().cpu().numpy()

    def write(self, array: np.ndarray, slot: Slot) -> None:
        self.store.device.settle()
        array = np.require(array, requirements=["C", "W"])
        halves = array.dtype == bfloat16
        self.view(slot).copy_(
            torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if halves else torch.from_numpy(array)
        )
        if slot == "value":
            self.operand.copy_(self.value)

    def summing(self, *reads: Tensor | None, heavy: bool = False) -> AbstractContextManager[None]:
        """Everything that adds to the gradient goes in here, off the path that the next layer waits for."""
        return self.store.device.gradient_stream(self, reads, heavy)

    def is_first_term(self) -> bool:
        """Whether the caller, which is `summing`, must overwrite the gradient and not add to it."""
        return self.store.device.to_zero.pop(self, None) is not None

    def add_parts(self, parts: Tensor) -> None:
        """Adds fp32 [parts, ...], each laid out like the gradient, in a fixed order."""
        if not self.spec.trains:
            return
        count, size = len(parts), parts.stride(0)
        gradient = self.padded("gradient")
        add_parts_kernel[(triton.cdiv(size, 8),)](
            gradient, parts, count, size, int(self.is_first_term()), gradient.shape[1], 512, 8
        )


@kernel("count", "overwrite")
def add_parts_kernel(
    gradient, parts, count, size, overwrite, COLUMNS: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr
):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    inside = at < size
    if pitch(COLUMNS) != COLUMNS:
        inside &= at % pitch(COLUMNS) < COLUMNS
    total = tl.zeros((PARTS, WIDTH), tl.float32)
    for first in range(0, count, PARTS):
        part = (first + tl.arange(0, PARTS))[:, None]
        total += tl.load(parts + part * size + at[None, :], (part < count) & inside[None, :], 0.0)
    earlier = tl.where(overwrite == 0, tl.load(gradient + at, inside), 0.0)
    tl.store(gradient + at, earlier + tl.sum(total, 0), inside)

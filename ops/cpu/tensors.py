"""Memory as the kernels see it: panels of tokens, and plain matrices."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from ml_dtypes import bfloat16

from plait.ops.cpu.language import ITEM_BYTES
from plait.ops.cpu.processor import LINE, PANEL

DTYPES = {"f32": np.float32, "i32": np.int32, "bf16": bfloat16, "i8": np.int8}


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def aligned(size: int) -> np.ndarray:
    """Zeroed bytes that start on a cache line. The system backs them only once they are touched."""
    raw = np.zeros(size + LINE, np.uint8)
    start = -raw.ctypes.data % LINE
    return raw[start : start + size]


class Buffer:
    """Bytes that get their place when first needed. A program lends one to those that nobody keeps."""

    def __init__(self, size: int) -> None:
        self.size = round_up(size, LINE)
        self.memory: np.ndarray | None = None

    def keep(self) -> np.ndarray:
        if self.memory is None:
            self.memory = aligned(self.size)
        return self.memory


@dataclass(frozen=True, slots=True)
class Tensor:
    """`count` panels of `width` channels by `lanes` tokens or, with no lanes, `count` rows `width` apart."""

    buffer: Buffer
    kind: str
    lanes: int
    count: int
    width: int
    shape: tuple[int, ...]  # what it holds, without padding
    offset: int = 0

    @property
    def size(self) -> int:
        return self.count * self.width * max(self.lanes, 1) * ITEM_BYTES[self.kind]

    def part(self, first: int, count: int) -> Self:
        """Some of the panels or rows."""
        return replace(self, count=count, offset=self.offset + first * replace(self, count=1).size)

    def per_token(self, lanes: int) -> Self:
        """A flat array as panels of one channel."""
        return replace(self, lanes=lanes, count=ceil_div(math.prod(self.shape), lanes), width=1)

    def like(self, kind: str | None = None, channels: int | None = None) -> "Tensor":
        """New panels over the same tokens."""
        return panels(kind or self.kind, channels or self.width, self.shape[1], self.lanes)

    def stand_in(self, kind: str) -> Self:
        """An empty tensor for an argument that a kernel will not touch. It saves compiling a variant without."""
        return replace(self, kind=kind, count=0)

    def absent(self) -> Self:
        """A stand-in that a kernel can tell by its length of 0."""
        return replace(self, count=0, width=0)

    def array(self) -> np.ndarray:
        """A view of everything stored, flat."""
        return self.buffer.keep()[self.offset : self.offset + self.size].view(DTYPES[self.kind])

    def contents(self) -> np.ndarray:
        """A view of a flat array or a matrix, in its shape."""
        if self.count > 1:
            return self.array().reshape(self.count, -1)[:, : self.shape[1]]
        return self.array()[: math.prod(self.shape)].reshape(self.shape)


@dataclass(frozen=True, slots=True)
class Scratch:
    """Like a Tensor, but each thread has its own, and only for the length of a task."""

    kind: str
    lanes: int
    count: int
    width: int

    @property
    def size(self) -> int:
        return round_up(self.count * self.width * max(self.lanes, 1) * ITEM_BYTES[self.kind], LINE)


def new_tensor(kind: str, lanes: int, count: int, width: int, shape: tuple[int, ...]) -> Tensor:
    return Tensor(Buffer(Scratch(kind, lanes, count, width).size), kind, lanes, count, width, shape)


def panels(kind: str, channels: int, tokens: int, lanes: int = PANEL) -> Tensor:
    return new_tensor(kind, lanes, ceil_div(tokens, lanes), channels, (channels, tokens))


def stride(kind: str, columns: int) -> int:
    """Rows start on cache lines, an odd number apart, so that a column does not crowd into one cache set."""
    per_line = LINE // ITEM_BYTES[kind]
    return (ceil_div(columns, per_line) | 1) * per_line


def matrix(kind: str, rows: int, columns: int) -> Tensor:
    return new_tensor(kind, 0, rows, stride(kind, columns), (rows, columns))


class Rounded(NamedTuple):
    """A product's operand in int8."""

    values: Tensor
    scales: Tensor  # of panels, one channel; of a matrix, two rows: each row's scale, and what undoes INT8_OFFSET


def rounded_matrix(rows: int, columns: int, kind: str = "i8") -> Rounded:
    return Rounded(matrix(kind, rows, round_up(columns, 4)), matrix("f32", 2, rows))


def scratch_matrix(kind: str, rows: int, columns: int) -> Scratch:
    return Scratch(kind, 0, rows, stride(kind, columns))


def flat_array(kind: str, *shape: int) -> Tensor:
    """Padded to whole panels."""
    return new_tensor(kind, 0, 1, round_up(math.prod(shape), PANEL), shape)


def from_array(array: np.ndarray) -> Tensor:
    tensor = flat_array("f32" if array.dtype.kind == "f" else "i32", *array.shape)
    tensor.contents()[...] = array
    return tensor


def over(array: np.ndarray) -> Tensor:
    """A matrix on the array's own memory, unless that has to be converted."""
    kind = "bf16" if array.dtype == bfloat16 else "f32"
    buffer = Buffer(array.nbytes)
    buffer.memory = np.ascontiguousarray(array, DTYPES[kind]).reshape(-1).view(np.uint8)
    return Tensor(buffer, kind, 0, len(array), array.shape[1], array.shape)


def to_panels(array: np.ndarray, kind: str) -> Tensor:
    tensor = panels(kind, *array.shape)
    padded = np.zeros((len(array), tensor.count * PANEL), np.float32)
    padded[:, : array.shape[1]] = array
    paired = padded.reshape(-1, 4 // ITEM_BYTES[kind], tensor.count, PANEL)
    tensor.array()[:] = paired.transpose(2, 0, 3, 1).ravel()
    return tensor


def to_array(tensor: Tensor) -> np.ndarray:
    if not tensor.lanes:
        return tensor.contents().copy()
    values = tensor.array().astype(np.float32) if tensor.kind == "bf16" else tensor.array()
    paired = values.reshape(tensor.count, -1, tensor.lanes, 4 // ITEM_BYTES[tensor.kind])
    return paired.transpose(1, 3, 0, 2).reshape(tensor.width, -1)[:, : tensor.shape[1]].copy(order="K")

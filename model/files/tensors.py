"""Tensors in files, one at a time, so that no whole copy of a model is ever in memory."""

import json
import math
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from configs.errors import UserError

DTYPES: dict[str, np.dtype] = {
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "i32": np.dtype(np.int32),
}


class Lazy(NamedTuple):
    """A tensor that is made only when its turn comes to be written."""

    shape: tuple[int, ...]
    make: Callable[[], np.ndarray]
    dtype: str = "f32"  # in the file

    def array(self) -> np.ndarray:
        """Contiguous, and of the file's type."""
        try:
            with np.errstate(over="raise"):
                return np.ascontiguousarray(self.make(), DTYPES[self.dtype]).reshape(self.shape)
        except FloatingPointError:
            raise UserError(f"A weight is too large for {self.dtype}. Use --dtype bf16 or f32.") from None


def write_array(file: BinaryIO, array: np.ndarray) -> None:
    """Unlike `tofile`, this keeps the system's reason when a write fails."""
    file.write(array.reshape(-1).view(np.uint8).data)


def write_safetensors(file: BinaryIO, tensors: Mapping[str, Lazy], metadata: Mapping[str, str]) -> None:
    """The library's own writer needs every tensor in memory at once."""
    entries: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize
        entries[name] = {"dtype": tensor.dtype.upper(), "shape": tensor.shape, "data_offsets": (start, end)}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    file.write(struct.pack("<Q", len(header)) + header)
    for tensor in tensors.values():
        write_array(file, tensor.array())


class TensorFile:
    """An open safetensors file. It goes on reading the same contents if another process replaces the file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # Mapped pages would count as a second copy of the model for as long as the file is open.
            self._file = safe_open(path, "numpy", backend="pread")
        except SafetensorError as error:
            raise UserError(f"{path} is truncated, damaged or not a safetensors file ({error}).") from None
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error}") from None
        self.metadata: dict[str, str] = self._file.metadata() or {}
        self.shapes = {name: tuple(self._file.get_slice(name).get_shape()) for name in self._file.offset_keys()}

    def expect(self, name: str, shape: tuple[int, ...]) -> None:
        """Check that a tensor is there, with this shape, in a floating-point type."""
        if name not in self.shapes:
            raise UserError(f"{self.path} lacks the tensor {name}.")
        if self.shapes[name] != shape:
            raise UserError(f"{self.path}: {name} has the shape {self.shapes[name]}, but its config gives {shape}.")
        if (dtype := self._file.get_slice(name).get_dtype()) not in ("F32", "F16", "BF16"):
            raise UserError(f"{self.path}: {name} is stored as {dtype}, and plait reads only F32, F16 and BF16.")

    def read(self, name: str) -> np.ndarray:
        try:
            return self._file.get_tensor(name)
        except SafetensorError as error:
            raise UserError(f"{self.path}: {name} cannot be read ({error}).") from None

"""Tensors in files, one at a time, so that no whole copy of a model is ever in memory."""

import json
import math
import struct
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from configs.errors import UserError

DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i32": "int32"}


def numpy_type(dtype: str) -> np.dtype:
    if dtype == "bf16":
        import ml_dtypes  # noqa: F401  (it adds the type to NumPy, which takes a third of a second)
    return np.dtype(DTYPES[dtype])


class Lazy(NamedTuple):
    """A tensor that is made only when its turn comes to be written."""

    shape: tuple[int, ...]
    make: Callable[[], np.ndarray]
    dtype: str = "f32"  # in the file

    def array(self) -> np.ndarray:
        """Contiguous, and of the file's type."""
        try:
            with np.errstate(over="raise"):
                return np.ascontiguousarray(self.make(), numpy_type(self.dtype)).reshape(self.shape)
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
        start, end = end, end + math.prod(tensor.shape) * numpy_type(tensor.dtype).itemsize
        entries[name] = {"dtype": tensor.dtype.upper(), "shape": tensor.shape, "data_offsets": (start, end)}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    file.write(struct.pack("<Q", len(header)) + header)
    for tensor in tensors.values():
        write_array(file, tensor.array())


class TensorFile:
    """An open safetensors file. Its fp32 tensors stay the same if a run replaces the file meanwhile."""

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
        """As it is stored, except that bf16 comes as fp32."""
        try:
            if self._file.get_slice(name).get_dtype() != "BF16":
                return self._file.get_tensor(name)
            # These are the high halves of fp32 values. The library could read them only with ml_dtypes.
            halves = np.fromfile(self.path, "<u2", math.prod(self.shapes[name]), offset=self._offsets[name])
            return np.left_shift(halves, 16, dtype=np.uint32).view(np.float32).reshape(self.shapes[name])
        except (SafetensorError, OSError) as error:
            raise UserError(f"{self.path}: {name} cannot be read ({error}).") from None

    @cached_property
    def _offsets(self) -> dict[str, int]:
        with self.path.open("rb") as file:
            entries = json.loads(file.read(*struct.unpack("<Q", file.read(8))))
            return {name: file.tell() + entries[name]["data_offsets"][0] for name in self.shapes}

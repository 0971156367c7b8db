"""Tensors in files, one at a time, so that no whole copy of a model is ever in memory."""

import json
import math
import struct
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from plait.configs.errors import UserError
from plait.formats.dtypes import NAMES, encode, numpy_type
from plait.ops.cores import usable_cores

VALUES_AT_ONCE = 1 << 17  # converting this many stays in the processor's cache


class Lazy(NamedTuple):
    """A tensor that is made only when its turn comes to be written."""

    shape: tuple[int, ...]
    make: Callable[[], np.ndarray]
    dtype: str = "f32"  # in the file


def write_tensors(file: BinaryIO, tensors: Iterable[Lazy], alignment: int = 1) -> None:
    """Each tensor's bytes, starting and ending at a multiple of `alignment`. Every core helps to convert them."""
    with ThreadPoolExecutor(usable_cores()) as pool:
        file.write(bytes(-file.tell() % alignment))
        for tensor in tensors:
            values = tensor.make().reshape(math.prod(tensor.shape))
            if tensor.dtype in NAMES and values.dtype == numpy_type(tensor.dtype):
                blocks: Iterable[np.ndarray] = [np.ascontiguousarray(values)]
            else:
                parts = np.split(values, range(VALUES_AT_ONCE, len(values), VALUES_AT_ONCE))
                blocks = pool.map(partial(encode, dtype=tensor.dtype), parts)
            file.writelines(block.view(np.uint8).data for block in blocks)  # `tofile` would drop a failure's reason
            file.write(bytes(-file.tell() % alignment))


def write_safetensors(file: BinaryIO, tensors: Mapping[str, Lazy], metadata: Mapping[str, str]) -> None:
    """The library's own writer needs every tensor in memory at once."""
    file.write(safetensors_header(tensors, metadata))
    write_tensors(file, tensors.values())


def safetensors_header(tensors: Mapping[str, Lazy], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + math.prod(tensor.shape) * numpy_type(tensor.dtype).itemsize
        entries[name] = {"dtype": tensor.dtype.upper(), "shape": tensor.shape, "data_offsets": (start, end)}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return struct.pack("<Q", len(header)) + header


class TensorFile:
    """An open safetensors file. Its tensors stay the same if a run replaces the file meanwhile."""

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
        if (dtype := self.dtype(name)) not in ("f32", "f16", "bf16"):
            raise UserError(f"{self.path}: {name} is stored as {dtype}, and plait reads only f32, f16 and bf16.")

    def dtype(self, name: str) -> str:
        return str(self._file.get_slice(name).get_dtype()).lower()

    def read(self, name: str) -> np.ndarray:
        """In the type that it is stored in."""
        if self.dtype(name) == "bf16":
            numpy_type("bf16")  # the library asks NumPy for it by name
        try:
            return self._file.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise UserError(f"{self.path}: {name} cannot be read ({error}).") from None

"""Tensors in files, one at a time, so that no whole copy of a model is ever in memory."""

import json
import math
import struct
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from plait.configs.errors import UserError
from plait.formats.dtypes import ITEM_BYTES, encode, from_bf16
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
            if tensor.dtype in ("f32", "i32"):
                blocks: Iterable[np.ndarray] = [encode(values, tensor.dtype)]
            else:
                parts = np.split(values, range(VALUES_AT_ONCE, len(values), VALUES_AT_ONCE))
                blocks = pool.map(partial(encode, dtype=tensor.dtype), parts)
            file.writelines(block.view(np.uint8).data for block in blocks)  # `tofile` would drop a failure's reason
            file.write(bytes(-file.tell() % alignment))


def write_safetensors(file: BinaryIO, tensors: Mapping[str, Lazy], metadata: Mapping[str, str]) -> None:
    """The library's own writer needs every tensor in memory at once."""
    entries: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        start, end = end, end + math.prod(tensor.shape) * ITEM_BYTES[tensor.dtype]
        entries[name] = {"dtype": tensor.dtype.upper(), "shape": tensor.shape, "data_offsets": (start, end)}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    file.write(struct.pack("<Q", len(header)) + header)
    write_tensors(file, tensors.values())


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
            # The library could read these only with ml_dtypes.
            halves = np.fromfile(self.path, "<u2", math.prod(self.shapes[name]), offset=self._offsets[name])
            return from_bf16(halves).reshape(self.shapes[name])
        except (SafetensorError, OSError) as error:
            raise UserError(f"{self.path}: {name} cannot be read ({error}).") from None

    @cached_property
    def _offsets(self) -> dict[str, int]:
        with self.path.open("rb") as file:
            entries = json.loads(file.read(*struct.unpack("<Q", file.read(8))))
            return {name: file.tell() + entries[name]["data_offsets"][0] for name in self.shapes}

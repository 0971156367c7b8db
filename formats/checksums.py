"""Safetensors files that carry a checksum of each tensor and of their metadata, so that damage is noticed."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from plait.configs.errors import UserError
from plait.formats.dtypes import encode
from plait.formats.tensors import Lazy, TensorFile, safetensors_header, write_tensors

OF_TENSORS, OF_HEADER = "checksums", "header_checksum"  # keys of the metadata


def write_checked(file: BinaryIO, tensors: Mapping[str, Lazy], metadata: Mapping[str, str]) -> None:
    """The header is written twice, at one length: before the tensors, and again once their checksums are known."""

    def header(checksums: dict[str, str]) -> bytes:
        whole = {**metadata, OF_TENSORS: json.dumps(checksums)}
        return safetensors_header(tensors, whole | {OF_HEADER: metadata_checksum(whole)})

    def make(name: str) -> np.ndarray:
        values = encode(tensors[name].make().ravel(), tensors[name].dtype)
        pending[name] = pool.submit(checksum, values)  # while they are written
        return values

    pending: dict[str, Future[str]] = {}
    file.write(header(dict.fromkeys(tensors, checksum(np.empty(0)))))
    with ThreadPoolExecutor(1) as pool:
        write_tensors(file, (tensor._replace(make=partial(make, name)) for name, tensor in tensors.items()))
    file.seek(0)
    file.write(header({name: future.result() for name, future in pending.items()}))


class CheckedFile(TensorFile):
    """After `check_header`, it checks each tensor that is read."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.checksums: dict[str, str] = {}

    def check_header(self) -> None:
        if self.metadata.get(OF_HEADER) != metadata_checksum(self.metadata):
            raise self.damaged("its header")
        self.checksums = json.loads(self.metadata[OF_TENSORS])
        if self.checksums.keys() != self.shapes.keys():
            raise self.damaged("its list of tensors")

    def read(self, name: str) -> np.ndarray:
        values = super().read(name)
        if self.checksums and checksum(values) != self.checksums[name]:
            raise self.damaged(f"the tensor {name}")
        return values

    def damaged(self, part: str) -> UserError:
        return UserError(
            f"{self.path} is damaged: {part} does not match its checksum. "
            "Copy the file again, or use another of the run's checkpoints."
        )

    def fingerprint(self) -> str:
        return self.metadata.get(OF_HEADER) or fingerprint([self.path])


def checksum(values: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(values.ravel().view(np.uint8).data)


def metadata_checksum(metadata: Mapping[str, str]) -> str:
    others = sorted((key, value) for key, value in metadata.items() if key != OF_HEADER)
    return xxhash.xxh3_64_hexdigest(json.dumps(others).encode())


def fingerprint(paths: Iterable[Path]) -> str:
    """Of every byte of files that have no checksums of their own."""
    digest = xxhash.xxh3_64()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)  # type: ignore[arg-type, return-value]
    return digest.hexdigest()

"""Files of token ids from nanoGPT, llm.c and NumPy. They are mapped, never loaded."""

from collections.abc import Sequence

import numpy as np

from plait.configs.errors import UserError
from plait.data.files.contents import File
from plait.data.splits import Stream

LLM_C = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # (magic, version): the type of the ids
LLM_C_HEADER = 1024  # bytes
CHUNK = 1 << 22  # ids scanned at a time


def open_stream(files: Sequence[File]) -> Stream:
    return Stream([_ids(file) for file in files])


def check_range(file: File, size: int) -> None:
    ids = _ids(file)
    low, high = int(ids.min()), int(ids.max())
    if low < 0 or high >= size:
        raise UserError(
            f"{file} holds ids from {low:,} to {high:,}, and the vocabulary's run from 0 to {size - 1:,}. "
            "Give the tokenizer that made the file as --data.tokenizer, or its size as --data.vocab_size."
        )


def occurring(stream: Stream, size: int) -> list[int]:
    seen = np.zeros(size, bool)
    for shard in stream.shards:
        for first in range(0, len(shard), CHUNK):
            seen[shard[first : first + CHUNK]] = True
    return seen.nonzero()[0].tolist()


def _ids(file: File) -> np.ndarray:
    path, suffix = file.path, file.suffix
    if file.compression:
        raise UserError(f"{file} is compressed, and token files are read in place. Decompress it first.")
    try:
        ids = np.lib.format.open_memmap(path, "r") if suffix == ".npy" else _bin(np.memmap(path, mode="r"))
        if ids.ndim != 1 or ids.dtype.kind not in "iu" or not len(ids):
            raise ValueError(f"it holds {ids.dtype} of shape {ids.shape}, not a one-dimensional array of integers")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot read {file} as a token file: {error}.") from None
    return np.asarray(ids)


def _bin(data: np.ndarray) -> np.ndarray:
    magic, version, count = data[:12].view("<i4").tolist() if len(data) >= 12 else (0, 0, 0)
    if any(magic == known for known, _ in LLM_C):
        if (magic, version) not in LLM_C:
            raise ValueError(f"llm.c's version {version} is unknown")
        dtype = np.dtype(LLM_C[magic, version])
        if len(data) != LLM_C_HEADER + count * dtype.itemsize:
            raise ValueError(f"its header promises {count:,} tokens, which is not what {len(data):,} bytes hold")
        return data[LLM_C_HEADER:].view(dtype)
    if len(data) % 2:
        raise ValueError("its length is odd, and bare ids take two bytes each")
    ids = data.view("<u2")
    if len(ids) > 256 and not ids[1:CHUNK:2].any():
        raise ValueError("every second id is 0, so they are wider than 16 bits; save them with numpy.save instead")
    return ids

"""The types that a weight can be stored in, and how fp32 becomes each."""

import numpy as np

from plait.configs.errors import UserError

Q8_BLOCK = 32
Q8_0 = np.dtype([("scale", "<f2"), ("values", "i1", Q8_BLOCK)])
NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}  # as transformers has them
ITEM_BYTES = {"f32": 4, "i32": 4, "f16": 2, "bf16": 2}


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    """Flat values as a file holds them."""
    if dtype == "bf16":
        return to_bf16(values)
    try:
        with np.errstate(over="raise"):
            return to_q8_0(values) if dtype == "q8_0" else values.astype(f"<{dtype[0]}{ITEM_BYTES[dtype]}", copy=False)
    except FloatingPointError:
        raise UserError(f"A weight is too large for {dtype}. Use --dtype bf16 or f32.") from None


def to_bf16(values: np.ndarray) -> np.ndarray:
    """The high halves, rounded to even. Importing ml_dtypes would take longer than this does for 100M weights."""
    bits = values.view(np.uint32)
    halves = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype("<u2")
    halves[np.isnan(values)] = 0x7FC0
    return halves


def from_bf16(halves: np.ndarray) -> np.ndarray:
    return np.left_shift(halves, 16, dtype=np.uint32).view(np.float32)


def to_q8_0(values: np.ndarray) -> np.ndarray:
    """Each block is a scale, max|x| / 127, and x / scale rounded. Several times faster than the gguf library's."""
    columns = np.ascontiguousarray(values.reshape(-1, Q8_BLOCK).T)  # so that the maximum runs along whole rows
    scale = np.abs(columns).max(0) / 127
    packed = np.empty(len(scale), Q8_0)
    packed["scale"] = scale
    packed["values"] = np.rint(columns / np.maximum(scale, np.finfo("f4").tiny)).astype("i1").T
    return packed

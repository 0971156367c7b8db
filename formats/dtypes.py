"""The types that a tensor can be stored in, and how values become each."""

import numpy as np

from plait.configs.errors import UserError

BLOCK = 32  # the values that share a scale in a quantised type
QUANTISED = ("q8_0", "q4_0")
Q8_0 = np.dtype([("scale", "<f2"), ("values", "i1", BLOCK)])
NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i32": "int32", "u8": "uint8"}


def numpy_type(dtype: str) -> np.dtype:
    if dtype == "bf16":
        import ml_dtypes  # noqa: F401  (it gives NumPy the name bfloat16)
    return np.dtype(NAMES[dtype])


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    """Flat values as a file holds them."""
    try:
        with np.errstate(over="raise"):
            if dtype in QUANTISED:
                return (to_q8_0 if dtype == "q8_0" else to_q4_0)(values.astype(np.float32, copy=False))
            if dtype == "f16":  # NumPy notices an overflow only on the way from its own types
                values = values.astype(np.float32, copy=False)
            return values.astype(numpy_type(dtype), copy=False)
    except FloatingPointError:
        raise UserError(f"A weight is too large for {dtype}. Use --dtype bf16 or f32.") from None


def to_q8_0(values: np.ndarray) -> np.ndarray:
    """Each block is a scale, max|x| / 127, and x / scale rounded. Several times faster than the gguf library's."""
    columns = np.ascontiguousarray(values.reshape(-1, BLOCK).T)  # so that the maximum runs along whole rows
    scale = np.abs(columns).max(0) / 127
    packed = np.empty(len(scale), Q8_0)
    packed["scale"] = scale
    packed["values"] = np.rint(columns / np.maximum(scale, np.finfo("f4").tiny)).astype("i1").T
    return packed


def to_q4_0(values: np.ndarray) -> np.ndarray:
    import gguf

    return gguf.quantize(values, gguf.GGMLQuantizationType.Q4_0)

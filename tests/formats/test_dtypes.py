import io

import ml_dtypes
import numpy as np
import pytest

from plait.formats import tensors
from plait.formats.dtypes import encode, from_bf16
from plait.formats.tensors import Lazy, write_tensors


def test_bf16_rounds_as_the_library_does_and_keeps_every_nan():
    """Every high half, with the low halves around a tie."""
    lows = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (np.arange(1 << 16, dtype=np.uint32)[:, None] << 16 | lows).view(np.float32).ravel()
    with np.errstate(all="ignore"):
        expected = values.astype(ml_dtypes.bfloat16).astype(np.float32)
    np.testing.assert_array_equal(from_bf16(encode(values, "bf16")), expected)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q8_0"])
def test_a_tensor_written_in_blocks_is_whole_and_aligned(dtype, monkeypatch):
    monkeypatch.setattr(tensors, "VALUES_AT_ONCE", 64)
    values, file = np.random.default_rng(0).standard_normal((32, 33), np.float32).T, io.BytesIO()
    file.write(b"head")
    write_tensors(file, [Lazy(values.shape, lambda: values, dtype)], alignment=100)
    whole = b"head".ljust(100, b"\0") + encode(values.ravel(), dtype).tobytes()
    assert file.getvalue() == whole + bytes(-len(whole) % 100)

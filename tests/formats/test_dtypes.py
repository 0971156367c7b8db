import io

import numpy as np
import pytest

from plait.formats import tensors
from plait.formats.dtypes import encode
from plait.formats.tensors import Lazy, write_tensors


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q8_0", "q4_0"])
def test_a_tensor_written_in_blocks_is_whole_and_aligned(dtype, monkeypatch):
    monkeypatch.setattr(tensors, "VALUES_AT_ONCE", 64)
    values, file = np.random.default_rng(0).standard_normal((32, 33), np.float32).T, io.BytesIO()
    file.write(b"head")
    write_tensors(file, [Lazy(values.shape, lambda: values, dtype)], alignment=100)
    whole = b"head".ljust(100, b"\0") + encode(values.ravel(), dtype).tobytes()
    assert file.getvalue() == whole + bytes(-len(whole) % 100)

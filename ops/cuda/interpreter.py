"""Fills the gaps in Triton's interpreter, which runs the kernels on NumPy arrays under TRITON_INTERPRET=1."""

from functools import cache

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

NARROW = {tl.bfloat16: ml_dtypes.bfloat16, tl.float8e4nv: ml_dtypes.float8_e4m3fn, tl.float8e5: ml_dtypes.float8_e5m2}


def numbers(handle: TensorHandle) -> np.ndarray:
    """The interpreter holds the narrow floats as unsigned integers."""
    return handle.data.view(NARROW[handle.dtype]).astype(np.float32) if handle.dtype in NARROW else handle.data


@cache
def complete_interpreter() -> None:
    cast, patch_tensor = InterpreterBuilder.cast_impl, interpreter._patch_lang_tensor

    def rounding_cast(builder, source, target, *rounding_mode):
        if kind := NARROW.get(target.scalar):
            largest = float(ml_dtypes.finfo(kind).max) if target.scalar.is_fp8() else np.inf  # FP8 saturates
            values = numbers(source).clip(-largest, largest).astype(kind)
            return TensorHandle(values.view(f"u{values.itemsize}"), target.scalar)
        if source.dtype in NARROW:
            source = TensorHandle(numbers(source), tl.float32)
        return cast(builder, source, target)

    def dot(builder, a, b, total, *precision):
        return TensorHandle(numbers(a) @ numbers(b) + total.data, tl.float32)

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # NumPy 2.4 refuses int([n])

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = rounding_cast
    InterpreterBuilder.create_dot = dot
    interpreter._patch_lang_tensor = patch_with_index

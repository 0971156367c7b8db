"""Fills the gaps in Triton's interpreter, which runs the kernels on NumPy arrays under TRITON_INTERPRET=1."""

from functools import cache

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def numbers(handle: TensorHandle) -> np.ndarray:
    """The interpreter holds bf16 as uint16."""
    return handle.data.view(ml_dtypes.bfloat16).astype(np.float32) if handle.dtype == tl.bfloat16 else handle.data


@cache
def complete_interpreter() -> None:
    cast, patch_tensor = InterpreterBuilder.cast_impl, interpreter._patch_lang_tensor

    def rounding_cast(builder, source, target):
        if target.scalar == tl.bfloat16:
            return TensorHandle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        if source.dtype == tl.bfloat16:
            source = TensorHandle(numbers(source), tl.float32)
        return cast(builder, source, target)

    def dot(builder, a, b, total, *precision):
        return TensorHandle(numbers(a) @ numbers(b) + total.data, tl.float32)

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())  # NumPy 2.4 refuses int([n])

    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = rounding_cast, dot
    interpreter._patch_lang_tensor = patch_with_index

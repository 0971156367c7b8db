"""The masks of `ops.philox.dropout_keeps`, drawn inside the kernels that apply them."""

import triton
import triton.language as tl
from torch import Tensor

from plait.ops.philox import DROPOUT, dropout_threshold
from plait.ops.types import Dropout


def mask(dropout: Dropout | None) -> tuple[Tensor, int, int, float] | None:
    """The argument that `dropped` takes."""
    if dropout is None:
        return None
    return dropout.counter, DROPOUT + dropout.site, dropout_threshold(dropout.p), 1 / (1 - dropout.p)


@triton.jit
def dropped(y, token, mask):
    """y: [rows, channels], token: [rows, 1]."""
    if mask is not None:
        counter, purpose, threshold, scale = mask
        group = tl.arange(0, y.shape[1] // 8)[None, :].to(tl.uint32)
        group, index = tl.broadcast(group, token.to(tl.uint32) + tl.load(counter + 3))
        zero = tl.zeros_like(group)
        step, purposes = zero + tl.load(counter + 2), zero + tl.cast(purpose, tl.uint32)
        a, b, c, d = tl.philox_impl(group, index, step, purposes, tl.load(counter), tl.load(counter + 1))
        words = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
        bits = tl.interleave(words & 0xFFFF, words >> 16).to(tl.int32)
        y = tl.where(bits >= threshold, y * scale, 0.0)
    return y

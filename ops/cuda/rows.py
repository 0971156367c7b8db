"""Matrices in memory, and the tiles of whole rows that kernels move in and out of them."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(math.log2(math.e))


class Halves(NamedTuple):
    """An fp32 matrix whose bf16 rounding is wanted too, which then costs no extra bytes."""

    high: Tensor  # bf16
    low: Tensor  # int16: the difference between the two bit patterns


@triton.constexpr_function
def pitch(channels):
    """Rows start at multiples of 16 bytes, as the copy engine and cuBLAS's best kernels require."""
    return -(-channels // 8) * 8


@triton.constexpr_function
def padded(channels, least=8):
    """The sides of a tile are powers of two."""
    return max(least, 1 << (channels - 1).bit_length())


def matrix(like: Tensor, channels: int, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised [len(like), channels]."""
    return like.new_empty(len(like), pitch(channels), dtype=dtype)[:, :channels]


@triton.jit
def block_rows(block, ROWS: tl.constexpr):
    """[ROWS, 1]."""
    return (block * ROWS + tl.arange(0, ROWS))[:, None]


@triton.jit
def offsets(token, T, D: tl.constexpr, stream: tl.constexpr = 0, N: tl.constexpr = 1):
    """Of some rows of one of the N streams in a [T, N·D], and which of them lie inside it."""
    channel = tl.arange(0, padded(D))[None, :]
    return token.to(tl.int64) * pitch(N * D) + stream * D + channel, (token < T) & (channel < D)


@triton.jit
def load(x, token, T, D: tl.constexpr, stream: tl.constexpr = 0, N: tl.constexpr = 1):
    """As fp32, with zeros beyond the edges. What is read once should not push the kernel's output out of the cache."""
    at, inside = offsets(token, T, D, stream, N)
    if isinstance(x, tl.tensor):
        return tl.load(x + at, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
    else:
        high = tl.load(x[0] + at, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
        low = tl.load(x[1] + at, inside, 0, eviction_policy="evict_first")
        return (high.to(tl.int32, bitcast=True) + low).to(tl.float32, bitcast=True)


@triton.jit
def store(x, token, T, value, D: tl.constexpr, stream: tl.constexpr = 0, N: tl.constexpr = 1):
    at, inside = offsets(token, T, D, stream, N)
    if isinstance(x, tl.tensor):
        tl.store(x + at, value, inside)
    else:
        high = value.to(tl.bfloat16)
        low = value.to(tl.int32, bitcast=True) - high.to(tl.float32).to(tl.int32, bitcast=True)
        tl.store(x[0] + at, high, inside)
        tl.store(x[1] + at, tl.minimum(low, 0x7FFF).to(tl.int16), inside)  # a tie rounded down loses its last bit


@triton.jit
def load_vector(x, D: tl.constexpr):
    """[1, D]."""
    channel = tl.arange(0, padded(D))[None, :]
    return tl.load(x + channel, channel < D, 0.0)


@triton.jit
def row_sum(x):
    return tl.sum(x, 1, keep_dims=True)

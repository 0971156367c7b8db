"""Matrices in memory, and the tiles of whole rows that kernels move in and out of them."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(math.log2(math.e))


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
    """Of some rows of one of the N streams in a [T, N·D], and which of them lie inside it.

    A thread takes eight channels whatever their type, so that values need not move between threads.
    """
    channel = tl.arange(0, padded(D))[None, :]
    at = tl.max_contiguous(token.to(tl.int64) * pitch(N * D) + stream * D + channel, [1, 8])
    return at, (token < T) & (channel < D)


@triton.jit
def load(x, token, T, D: tl.constexpr, stream: tl.constexpr = 0, N: tl.constexpr = 1):
    """As fp32, with zeros beyond the edges. What is read once should not push the kernel's output out of the cache."""
    at, inside = offsets(token, T, D, stream, N)
    return tl.load(x + at, inside, 0.0, eviction_policy="evict_first").to(tl.float32)


@triton.jit
def store(x, token, T, value, D: tl.constexpr, stream: tl.constexpr = 0, N: tl.constexpr = 1):
    at, inside = offsets(token, T, D, stream, N)
    tl.store(x + at, value, inside)


@triton.jit
def load_vector(x, token, D: tl.constexpr):
    """A copy for each token. One row would be spread over the threads in another way, and have to be moved."""
    channel = tl.broadcast(tl.arange(0, padded(D))[None, :], token)[0]
    return tl.load(x + channel, channel < D, 0.0)


@triton.jit
def row_sum(x):
    return tl.sum(x, 1, keep_dims=True)

"""From a router's logits to its post weights and its mix, and back. A tile is [tokens, N, N].

The first round works on logarithms. After it each row and column has an entry of 1/N² or more, so the rest can divide.
"""

import triton
import triton.language as tl
from torch import Tensor

from plait.ops.cuda.compiling import kernel
from plait.ops.cuda.launch import begin, early
from plait.ops.cuda.rows import padded, pitch
from plait.ops.types import Router

TOKENS = 32


@triton.jit
def positions(T, N: tl.constexpr, ROWS: tl.constexpr):
    """The offsets of post and of the mix in [T, N(N+2)], each with its mask, and the mix's padding.

    The padding is a block of its own on the diagonal, so it never meets the real entries.
    """
    token = (begin() * ROWS + tl.arange(0, ROWS))[:, None, None]
    i, j = tl.arange(0, padded(N, 2))[None, :, None], tl.arange(0, padded(N, 2))[None, None, :]
    post, has_post = token * pitch(N * (N + 2)) + N + j, (token < T) & (j < N)
    return post, has_post, post + (1 + i) * N, has_post & (i < N), tl.where(i == j, 0.0, -1e30)


@triton.jit
def log_sum_exp(m, axis: tl.constexpr):
    top = tl.max(m, axis, keep_dims=True)
    return top + tl.log(tl.sum(tl.exp(m - top), axis, keep_dims=True))


@triton.jit
def first_round(logits):
    """The mix, and the sums of its columns before they were scaled."""
    m = logits - log_sum_exp(logits, 2)
    columns = log_sum_exp(m, 1)
    return tl.exp(m - columns), tl.exp(columns)


def post_and_mix(logits: Tensor, coefficients: Tensor, router: Router) -> None:
    grid = (triton.cdiv(len(logits), TOKENS),)
    post_and_mix_kernel[grid](
        logits, coefficients, len(logits), router.iters, router.streams, TOKENS, num_warps=1, **early(logits)
    )


@kernel("T", "iters")
def post_and_mix_kernel(logits, coefficients, T, iters, N: tl.constexpr, ROWS: tl.constexpr):
    post, has_post, mix, has_mix, padding = positions(T, N, ROWS)
    tl.store(coefficients + post, 2 * tl.sigmoid(tl.load(logits + post, has_post, 0.0)), has_post)
    p = first_round(tl.where(has_mix, tl.load(logits + mix, has_mix, 0.0), padding))[0]
    for _ in range(1, iters):
        p /= tl.sum(p, 2, keep_dims=True)
        p /= tl.sum(p, 1, keep_dims=True)
    tl.store(coefficients + mix, p, has_mix)


def post_and_mix_backward(d: Tensor, logits: Tensor, router: Router) -> None:
    """In d, turns the gradients of post and of the mix into those of their logits."""
    programs = triton.cdiv(len(d), TOKENS)
    history = d.new_empty(programs, router.iters, 2, TOKENS, padded(router.streams, 2))
    post_and_mix_backward_kernel[(programs,)](
        d, logits, history, len(d), router.iters, router.streams, TOKENS, num_warps=1, **early(d)
    )


@kernel("iters")
def post_and_mix_backward_kernel(d, logits, history, T, iters, N: tl.constexpr, ROWS: tl.constexpr):
    """The rounds run again, noting their sums. With dm the gradient of log p, a step back is dm ← dm - p·Σ dm."""
    post, has_post, mix, has_mix, padding = positions(T, N, ROWS)
    s = tl.sigmoid(tl.load(logits + post, has_post, 0.0))
    dpost = tl.load(d + post, has_post, 0.0) * 2 * s * (1 - s)

    WIDTH: tl.constexpr = padded(N, 2)
    history += tl.program_id(0).to(tl.int64) * iters * 2 * ROWS * WIDTH + tl.arange(0, ROWS)[:, None, None] * WIDTH
    of_rows = history + tl.arange(0, WIDTH)[None, :, None]
    of_columns = history + ROWS * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    p, first_columns = first_round(tl.where(has_mix, tl.load(logits + mix, has_mix, 0.0), padding))
    for done in range(1, iters):
        rows = tl.sum(p, 2, keep_dims=True)
        columns = tl.sum(p / rows, 1, keep_dims=True)
        p = p / rows / columns
        tl.store(of_rows + done * 2 * ROWS * WIDTH, rows)
        tl.store(of_columns + done * 2 * ROWS * WIDTH, columns)
    dm = tl.load(d + mix, has_mix, 0.0) * p
    tl.debug_barrier()
    for undone in tl.range(1, iters, loop_unroll_factor=4):
        at = (iters - undone) * 2 * ROWS * WIDTH
        dm -= p * tl.sum(dm, 1, keep_dims=True)
        p *= tl.load(of_columns + at)
        dm -= p * tl.sum(dm, 2, keep_dims=True)
        p *= tl.load(of_rows + at)
    dm -= p * tl.sum(dm, 1, keep_dims=True)
    dm -= p * first_columns * tl.sum(dm, 2, keep_dims=True)
    tl.store(d + post, dpost, has_post)
    tl.store(d + mix, dm, has_mix)

"""mHC outside the router: mixing the streams. A tile holds whole rows of each stream."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from plait.ops.cuda.compiling import kernel
from plait.ops.cuda.dropout import dropped, mask
from plait.ops.cuda.launch import begin, begin_from_last, over_rows
from plait.ops.cuda.residual import new_gradient, store_gradient
from plait.ops.cuda.rows import block_rows, load, matrix, pitch, row_sum, store
from plait.ops.cuda.sinkhorn import post_and_mix_backward
from plait.ops.types import Dropout, Router, Routing


class Routed(NamedTuple):
    """What `route` saves."""

    logits: Tensor  # [T, N(N+2)]
    scales: Tensor  # [T]: the inverse RMS of the streams
    router: Router


@triton.jit
def load_streams(streams, token, T, D: tl.constexpr, N: tl.constexpr):
    tiles = ()
    for s in tl.static_range(N):
        tiles += (load(streams, token, T, D, s, N),)
    return tiles


@triton.jit
def load_coefficient(coefficients, token, T, k, N: tl.constexpr):
    """Column k of [T, N(N+2)]: pre from 0, post from N, and the mix from 2N."""
    return tl.load(coefficients + token * pitch(N * (N + 2)) + k, token < T, 0.0)


@triton.jit
def store_coefficient(coefficients, token, T, k, value, N: tl.constexpr):
    tl.store(coefficients + token * pitch(N * (N + 2)) + k, value, token < T)


def count_streams(streams: Tensor, y: Tensor) -> int:
    return streams.shape[1] // y.shape[1]


def merge(streams: Tensor, y: Tensor, routing: Routing, dropout: Dropout | None) -> Tensor:
    merged = matrix(streams, streams.shape[1])
    grid, options = over_rows("merge", y, y.shape[1])
    merge_kernel[grid](
        streams, y, mask(dropout), routing.coefficients, merged, len(y), count_streams(streams, y), **options
    )
    return merged


@kernel("T")
def merge_kernel(streams, y, mask, coefficients, merged, T, N: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr):
    token = block_rows(begin(), ROWS)
    r, branch, results = load_streams(streams, token, T, D, N), dropped(load(y, token, T, D), token, mask), ()
    for i in tl.static_range(N):
        total = load_coefficient(coefficients, token, T, N + i, N) * branch
        for j in tl.static_range(N):
            total += load_coefficient(coefficients, token, T, (2 + i) * N + j, N) * r[j]
        results += (total,)
    for i in tl.static_range(N):
        store(merged, token, T, results[i], D, i, N)


def merge_backward(
    dmerged: Tensor, streams: Tensor, y: Tensor, routing: Routing, dropout: Dropout | None
) -> tuple[Tensor, Tensor]:
    """The second result becomes the gradient of the logits, but for those of pre, which `route_backward` finds."""
    (dy, fp8), dcoefficients = new_gradient(y), matrix(routing.coefficients, routing.coefficients.shape[1])
    grid, options = over_rows("merge_backward", y, y.shape[1])
    merge_backward_kernel[grid](
        dmerged, streams, y, mask(dropout), routing.coefficients, dy, fp8, dcoefficients,
        len(y), count_streams(streams, y), **options,
    )  # fmt: skip
    logits, _, router = routing.saved
    post_and_mix_backward(dcoefficients, logits, router)
    return dy, dcoefficients


@kernel()
def merge_backward_kernel(
    dmerged, streams, y, mask, coefficients, dy, fp8, dcoefficients,
    T, N: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    token = block_rows(begin_from_last(), ROWS)
    d, r = load_streams(dmerged, token, T, D, N), load_streams(streams, token, T, D, N)
    branch, dbranch = dropped(load(y, token, T, D), token, mask), 0.0
    for i in tl.static_range(N):
        dbranch += load_coefficient(coefficients, token, T, N + i, N) * d[i]
    store_gradient(dy, fp8, token, T, dropped(dbranch, token, mask), D)
    for i in tl.static_range(N):
        store_coefficient(dcoefficients, token, T, N + i, row_sum(d[i] * branch), N)
        for j in tl.static_range(N):
            store_coefficient(dcoefficients, token, T, (2 + i) * N + j, row_sum(d[i] * r[j]), N)

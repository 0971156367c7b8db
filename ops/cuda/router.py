"""The mHC router with the sublayer's RMSNorm.

A program takes some tokens a piece of their channels at a time. So the kernels are as small at any width, 288 is not
padded to 512, and tensor cores multiply by the router's weight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.ops.cuda.compiling import kernel
from plait.ops.cuda.launch import begin, begin_from_last, over_pieces, over_rows
from plait.ops.cuda.products import add_outer_products, corner
from plait.ops.cuda.residual import inverse_rms, new_normed
from plait.ops.cuda.rows import block_rows, load, load_vector, matrix, padded, pitch, row_sum
from plait.ops.cuda.sinkhorn import post_and_mix
from plait.ops.cuda.streams import Routed, load_coefficient, load_streams, store_coefficient
from plait.ops.cuda.weights import Weight
from plait.ops.types import ROUTER_EPS, Router, Routing

EPS = tl.constexpr(ROUTER_EPS)


@triton.jit
def piece(x, row, rows, channel, s, N: tl.constexpr, D: tl.constexpr):
    """The addresses of some channels of stream s in some rows of x [rows, N·D], and which of them exist."""
    return x + row.to(tl.int64) * pitch(N * D) + s * D + channel, (row < rows) & (channel < D)


@triton.jit
def load_pieces(x, row, rows, channel, N: tl.constexpr, D: tl.constexpr):
    """One for each stream."""
    pieces = ()
    for s in tl.static_range(N):
        at, inside = piece(x, row, rows, channel, s, N, D)
        pieces += (tl.load(at, inside, 0.0),)
    return pieces


@triton.jit
def blend(tiles, shares):
    total = shares[0] * tiles[0].to(tl.float32)
    for s in tl.static_range(1, len(tiles)):
        total += shares[s] * tiles[s].to(tl.float32)
    return total


def weight_like(streams: Tensor, router: Router) -> Tensor:
    return router.weight.value if streams.dtype == torch.float32 else router.weight.operand


def route(streams: Tensor, router: Router, gain: Weight, eps: float) -> tuple[Tensor, Routing]:
    n, normed, scales = router.streams, new_normed(streams, gain), gain.value.new_empty(len(streams))
    logits, coefficients = (matrix(streams, n * (n + 2), torch.float32) for _ in range(2))
    blocks, options = over_pieces("route", streams, n)
    route_kernel[(blocks,)](
        streams, weight_like(streams, router), router.bias.value, gain.value, normed, scales, logits, coefficients,
        float(router.pre_scale), eps, len(streams), **options,
    )  # fmt: skip
    post_and_mix(logits, coefficients, router)
    return normed, Routing(coefficients, Routed(logits, scales, router))


@kernel("T")
def route_kernel(
    streams, weight, bias, gain, normed, scales, logits, coefficients, pre_scale, eps,
    T, N: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The size of h = Σ shares·r follows from the streams' overlaps with each other, which need no shares.

    So the streams are crossed twice, the second time in the cache.
    """
    OUTPUTS: tl.constexpr = N * (N + 2)
    token, k = block_rows(begin_from_last(), ROWS), tl.arange(0, padded(OUTPUTS, 16))
    z, overlaps = tl.zeros((ROWS, k.shape[0]), tl.float32), ((tl.zeros((ROWS, 1), tl.float32),) * N,) * N
    for first in tl.range(0, D, WIDTH, num_stages=3):
        channel, sums = first + tl.arange(0, WIDTH)[None, :], ()
        r, w = load_pieces(streams, token, T, channel, N, D), load_pieces(weight, k[:, None], OUTPUTS, channel, N, D)
        for s in tl.static_range(N):
            z = tl.dot(r[s], w[s].T, z, input_precision="tf32x3")
            with_others = ()
            for t in tl.static_range(N):
                with_others += (overlaps[s][t] + row_sum(r[s].to(tl.float32) * r[t].to(tl.float32)),)
            sums += (with_others,)
        overlaps = sums

    squares, shares = 0.0, ()
    for s in tl.static_range(N):
        squares += overlaps[s][s]
    scale = tl.rsqrt(squares * (1 / (N * D)) + EPS)
    z = z * scale + tl.load(bias + k, k < OUTPUTS, 0.0)[None, :]
    pre, at = tl.sigmoid(z), token * pitch(OUTPUTS) + k[None, :]
    tl.store(scales + token, scale, token < T)
    tl.store(logits + at, z, (token < T) & (k < OUTPUTS)[None, :])
    tl.store(coefficients + at, pre, (token < T) & (k < N)[None, :])
    for s in tl.static_range(N):
        shares += (pre_scale * row_sum(tl.where(k[None, :] == s, pre, 0.0)),)
    squares = 0.0
    for s in tl.static_range(N):
        squares += shares[s] * blend(overlaps[s], shares)
    inverse = tl.rsqrt(squares * (1 / D) + eps)

    for first in tl.range(0, D, WIDTH, num_stages=3):
        channel = first + tl.arange(0, WIDTH)[None, :]
        h = blend(load_pieces(streams, token, T, channel, N, D), shares)
        target, inside = piece(normed, token, T, channel, 0, 1, D)
        tl.store(target, tl.load(gain + channel, channel < D) * h * inverse, inside)


def route_backward(
    dnormed: Tensor,
    dcoefficients: Tensor,
    dmerged: Tensor,
    streams: Tensor,
    routing: Routing,
    router: Router,
    gain: Weight,
    eps: float,
) -> Tensor:
    """With z = scale·W·r + b, the router adds Wᵀ·dproduct - r·scale²·Σ dz·(z - b) / ND, where dproduct = scale·dz."""
    (count, width), n, (logits, scales, _), dlogits = dnormed.shape, router.streams, routing.saved, dcoefficients
    dstreams, dproduct, factors = matrix(streams, n * width), matrix(streams, n * (n + 2)), scales.new_empty(count, 4)
    grid, options = over_rows("route_sums", streams, width)
    route_sums_kernel[grid](
        dnormed, dlogits, dproduct, factors, streams, scales, logits, routing.coefficients,
        router.bias.value, gain.value, float(router.pre_scale), eps, count, n, **options,
    )  # fmt: skip
    blocks, options = over_pieces("route_backward", streams, n)
    dgain = scales.new_empty(blocks, pitch(width))
    route_backward_kernel[(blocks * triton.cdiv(width, options["WIDTH"]),)](
        dnormed, dmerged, dproduct, factors, dstreams, dgain, streams, routing.coefficients,
        weight_like(streams, router), gain.value, float(router.pre_scale), count, **options,
    )  # fmt: skip
    add_outer_products(router.weight, dproduct, streams, heavy=False)
    add_outer_products(router.bias, dlogits, None, heavy=False)
    with gain.summing(dgain):
        gain.add_parts(dgain)
    return dstreams


@kernel()
def route_sums_kernel(
    dnormed, dlogits, dproduct, factors, streams, scales, logits, coefficients, bias, gain, pre_scale, eps,
    T, N: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """All that needs a whole row. It completes dlogits with those of pre, and leaves three factors for each token."""
    token, pre, shares, dz, along_z = block_rows(begin_from_last(), ROWS), (), (), (), 0.0
    for s in tl.static_range(N):
        pre += (load_coefficient(coefficients, token, T, s, N),)
        shares += (pre_scale * pre[s],)
    r, d = load_streams(streams, token, T, D, N), load_vector(gain, token, D) * load(dnormed, token, T, D)

    h = blend(r, shares)
    inverse = inverse_rms(h, eps, D)
    along = inverse * inverse * inverse * row_sum(d * h) * (1 / D)
    scale = tl.load(scales + token, token < T, 0.0)
    for k in tl.static_range(N * (N + 2)):
        if k < N:
            dz += (row_sum((inverse * d - along * h) * r[k]) * shares[k] * (1 - pre[k]),)
        else:
            dz += (load_coefficient(dlogits, token, T, k, N),)
        along_z += dz[k] * (load_coefficient(logits, token, T, k, N) - tl.load(bias + k))
    for k in tl.static_range(N * (N + 2)):
        store_coefficient(dproduct, token, T, k, scale * dz[k], N)
        if k < N:
            store_coefficient(dlogits, token, T, k, dz[k], N)
    tl.store(factors + 4 * token, inverse, token < T)
    tl.store(factors + 4 * token + 1, along, token < T)
    tl.store(factors + 4 * token + 2, scale * scale * along_z * (1 / (N * D)), token < T)


@kernel()
def route_backward_kernel(
    dnormed, dmerged, dproduct, factors, dstreams, dgain_parts, streams, coefficients, weight, gain, pre_scale,
    T, N: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    OUTPUTS: tl.constexpr = N * (N + 2)
    row, column = corner(begin(), D, ROWS, WIDTH)
    token, channel = block_rows(row // ROWS, ROWS), column + tl.arange(0, WIDTH)[None, :]
    k, shares = tl.arange(0, padded(OUTPUTS, 16)), ()
    r, d = load_pieces(streams, token, T, channel, N, D), load_pieces(dmerged, token, T, channel, N, D)
    w, dn = load_pieces(weight, k[:, None], OUTPUTS, channel, N, D), load_pieces(dnormed, token, T, channel, 1, D)[0]
    dz = load_pieces(dproduct, token, T, k[None, :], 1, OUTPUTS)[0]
    inverse, along = tl.load(factors + 4 * token, token < T, 0.0), tl.load(factors + 4 * token + 1, token < T, 0.0)
    shrink = tl.load(factors + 4 * token + 2, token < T, 0.0)
    for s in tl.static_range(N):
        shares += (pre_scale * load_coefficient(coefficients, token, T, s, N),)
    h = blend(r, shares)
    dh = inverse * tl.load(gain + channel, channel < D, 0.0) * dn - along * h
    for s in tl.static_range(N):
        total = shares[s] * dh - shrink * r[s]
        for i in tl.static_range(N):
            total += load_coefficient(coefficients, token, T, (2 + i) * N + s, N) * d[i]
        target, inside = piece(dstreams, token, T, channel, s, N, D)
        tl.store(target, total + tl.dot(dz, w[s], input_precision="tf32x3").to(dz.dtype), inside)
    tl.store(dgain_parts + row // ROWS * pitch(D) + channel, tl.sum(inverse * dn * h, 0, keep_dims=True), channel < D)

"""The mHC router with the sublayer's RMSNorm, in one pass over the streams each way.

A row is held as a tuple of narrow pieces. So a warp takes several tokens at once, which share its loads of the
router's weight, and a width such as 288 is not padded to 512.
"""

import triton
import triton.language as tl
from torch import Tensor

from plait.ops.cuda.compiling import kernel
from plait.ops.cuda.launch import begin, begin_from_last, over_pieces
from plait.ops.cuda.rows import INTERPRETED, block_rows, matrix, padded, pitch, row_sum
from plait.ops.cuda.sinkhorn import post_and_mix
from plait.ops.cuda.streams import Routed, load_coefficient, store_coefficient
from plait.ops.cuda.weights import Weight
from plait.ops.types import ROUTER_EPS, Router, Routing

EPS = tl.constexpr(ROUTER_EPS)
RUN, CHANNELS = 512, 64  # of the streams, in one program's share of the weight's gradient


@triton.jit
def piece(x, token, T, s, p, N: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr):
    """The addresses of piece p of stream s in some rows of x [T, N·D], and which of them exist."""
    channel = p * WIDTH + tl.arange(0, WIDTH)[None, :]
    return x + token.to(tl.int64) * pitch(N * D) + s * D + channel, (token < T) & (channel < D)


@triton.jit
def load_pieces(x, token, T, N: tl.constexpr, D: tl.constexpr, WIDTH: tl.constexpr):
    """Indexed [piece][stream]."""
    pieces = ()
    for p in tl.static_range((D + WIDTH - 1) // WIDTH):
        across = ()
        for s in tl.static_range(N):
            at, inside = piece(x, token, T, s, p, N, D, WIDTH)
            across += (tl.load(at, inside, 0.0).to(tl.float32),)
        pieces += (across,)
    return pieces


@triton.jit
def load_piece(vector, p, D: tl.constexpr, WIDTH: tl.constexpr):
    channel = p * WIDTH + tl.arange(0, WIDTH)[None, :]
    return tl.load(vector + channel, channel < D, 0.0)


@triton.jit
def prefetch_rows(x, token, T, D: tl.constexpr):
    """Starts fp32 rows on their way into the cache, which takes no registers."""
    if not INTERPRETED:
        lines = tl.minimum(32 * tl.arange(0, padded(D, 32) // 32), D - 1)[None, :]
        at = x + tl.minimum(token, T - 1).to(tl.int64) * pitch(D) + lines
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [at], tl.int32, False, 1)


@triton.jit
def blend(tiles, shares):
    total = shares[0] * tiles[0]
    for s in tl.static_range(1, len(tiles)):
        total += shares[s] * tiles[s]
    return total


def route(streams: Tensor, router: Router, gain: Weight, eps: float) -> tuple[Tensor, Routing]:
    n, width = router.streams, gain.spec.shape[0]
    normed, scales = matrix(streams, width, gain.operand.dtype), streams.new_empty(len(streams))
    logits, coefficients = matrix(streams, n * (n + 2)), matrix(streams, n * (n + 2))
    grid, options = over_pieces("route", streams, width, n)
    route_kernel[grid](
        streams, router.weight.value, router.bias.value, gain.value, normed, scales, logits, coefficients,
        float(router.pre_scale), eps, len(streams), **options,
    )  # fmt: skip
    with gain.store.device.router_stream():
        post_and_mix(logits, coefficients, router)
    return normed, Routing(coefficients, Routed(logits, scales, router))


@kernel("T")
def route_kernel(
    streams, weight, bias, gain, normed, scales, logits, coefficients, pre_scale, eps,
    T, N: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token = block_rows(begin_from_last(), ROWS)
    r, squares, z, shares = load_pieces(streams, token, T, N, D, WIDTH), 0.0, (), ()
    for p in tl.static_range(len(r)):
        squares += blend(r[p], r[p])
    scale = tl.rsqrt(row_sum(squares) * (1 / (N * D)) + EPS)
    for k in tl.static_range(N * (N + 2)):
        terms = 0.0
        for p in tl.static_range(len(r)):
            for s in tl.static_range(N):
                terms += r[p][s] * load_piece(weight + k * pitch(N * D) + s * D, p, D, WIDTH)
        z += (row_sum(terms) * scale + tl.load(bias + k),)
    for s in tl.static_range(N):
        shares += (pre_scale * tl.sigmoid(z[s]),)

    squares, h = 0.0, ()
    for p in tl.static_range(len(r)):
        h += (blend(r[p], shares),)
        squares += h[p] * h[p]
    inverse_rms = tl.rsqrt(row_sum(squares) * (1 / D) + eps)
    for p in tl.static_range(len(r)):
        at, inside = piece(normed, token, T, 0, p, 1, D, WIDTH)
        tl.store(at, load_piece(gain, p, D, WIDTH) * h[p] * inverse_rms, inside)
    tl.store(scales + token, scale, token < T)
    for k in tl.static_range(N * (N + 2)):
        store_coefficient(logits, token, T, k, z[k], N)
    for s in tl.static_range(N):
        store_coefficient(coefficients, token, T, s, tl.sigmoid(z[s]), N)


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
    (count, width), n, (logits, scales, _), dlogits = dnormed.shape, router.streams, routing.saved, dcoefficients
    gain.store.device.wait_for_router()
    grid, options = over_pieces("route_backward", streams, width, n)
    dgain = streams.new_empty(*grid, pitch(width))
    route_backward_kernel[grid](
        dnormed, dlogits, dmerged, dgain, streams, scales, logits, routing.coefficients,
        router.weight.value, router.bias.value, gain.value, float(router.pre_scale), eps, count, **options,
    )  # fmt: skip
    runs, outputs = triton.cdiv(count, RUN), n * (n + 2)
    dweight, dbias = streams.new_empty(runs, outputs, pitch(n * width)), streams.new_empty(runs, pitch(outputs))
    with router.weight.summing(dlogits, scales, streams, dgain, dweight, dbias):
        router_gradient_kernel[triton.cdiv(n * width, CHANNELS), runs](
            dlogits, scales, streams, dweight, dbias, count, outputs, n * width, RUN, CHANNELS
        )
        for weight, parts in ((gain, dgain), (router.weight, dweight), (router.bias, dbias)):
            weight.add_parts(parts)
    return dmerged


@kernel()
def route_backward_kernel(
    dnormed, dlogits, dstreams, dgain_parts, streams, scales, logits, coefficients, weight, bias, gain, pre_scale, eps,
    T, N: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Turns dmerged into dstreams in place, and completes dlogits with those of pre.

    With z = scale·W·r + b, the router adds scale·Wᵀ·dz - r·scale²·Σ dz·(z - b) / ND.
    """
    PIECES: tl.constexpr = (D + WIDTH - 1) // WIDTH
    dgain = (tl.zeros((ROWS, WIDTH), tl.float32),) * PIECES
    for block in tl.range(begin(), tl.cdiv(T, ROWS), tl.num_programs(0), disable_licm=True):
        token = block_rows(block, ROWS)
        r, dn = load_pieces(streams, token, T, N, D, WIDTH), load_pieces(dnormed, token, T, 1, D, WIDTH)
        prefetch_rows(dstreams, token, T, N * D)
        scale, pre, shares = tl.load(scales + token, token < T, 0.0), (), ()
        for s in tl.static_range(N):
            pre += (load_coefficient(coefficients, token, T, s, N),)
            shares += (pre_scale * pre[s],)

        # Back through the RMSNorm of h = Σ shares·r
        squares, overlap, dh, sums = 0.0, 0.0, (), ()
        for p in tl.static_range(PIECES):
            h = blend(r[p], shares)
            squares += h * h
            overlap += load_piece(gain, p, D, WIDTH) * dn[p][0] * h
        inverse_rms = tl.where(token < T, tl.rsqrt(row_sum(squares) * (1 / D) + eps), 0.0)
        c = inverse_rms * inverse_rms * row_sum(overlap) * (1 / D)
        for p in tl.static_range(PIECES):
            h = blend(r[p], shares)
            sums += (dgain[p] + dn[p][0] * h * inverse_rms,)
            dh += (inverse_rms * (load_piece(gain, p, D, WIDTH) * dn[p][0] - h * c),)
        dgain = sums

        along, dz = 0.0, ()
        for k in tl.static_range(N * (N + 2)):
            if k < N:
                terms = 0.0
                for p in tl.static_range(PIECES):
                    terms += dh[p] * r[p][k]
                dz += (row_sum(terms) * shares[k] * (1 - pre[k]),)
            else:
                dz += (load_coefficient(dlogits, token, T, k, N),)
            along += dz[k] * (load_coefficient(logits, token, T, k, N) - tl.load(bias + k))

        dmerged, results = load_pieces(dstreams, token, T, N, D, WIDTH), ()
        for p in tl.static_range(PIECES):
            for s in tl.static_range(N):
                total = shares[s] * dh[p] - r[p][s] * (scale * scale * along * (1 / (N * D)))
                for k in tl.static_range(N * (N + 2)):
                    total += scale * dz[k] * load_piece(weight + k * pitch(N * D) + s * D, p, D, WIDTH)
                for i in tl.static_range(N):
                    total += load_coefficient(coefficients, token, T, (2 + i) * N + s, N) * dmerged[p][i]
                results += (total,)
        for s in tl.static_range(N):
            store_coefficient(dlogits, token, T, s, dz[s], N)
            for p in tl.static_range(PIECES):
                at, inside = piece(dstreams, token, T, s, p, N, D, WIDTH)
                tl.store(at, results[p * N + s], inside)
    for p in tl.static_range(PIECES):
        part, exists = piece(dgain_parts, block_rows(tl.program_id(0), 1), tl.num_programs(0), 0, p, 1, D, WIDTH)
        tl.store(part, tl.sum(dgain[p], 0, keep_dims=True), exists)


@kernel()
def router_gradient_kernel(
    dlogits, scales, streams, dweight, dbias,
    T, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, RUN: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    run, channel = tl.program_id(1), tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    k = tl.arange(0, padded(OUTPUTS, 16))
    total, bias = tl.zeros((k.shape[0], CHANNELS), tl.float32), tl.zeros((64, k.shape[0]), tl.float32)
    for block in range(RUN // 64):
        token = block_rows(run * (RUN // 64) + block, 64)
        dz = tl.load(dlogits + token * pitch(OUTPUTS) + k[None, :], (token < T) & (k < OUTPUTS)[None, :], 0.0)
        r = tl.load(streams + token.to(tl.int64) * pitch(INPUTS) + channel, (token < T) & (channel < INPUTS), 0.0)
        total = tl.dot((dz * tl.load(scales + token, token < T, 0.0)).T, r, total, input_precision="tf32x3")
        bias += dz
    at = dweight + (run * OUTPUTS + k[:, None]) * pitch(INPUTS) + channel
    tl.store(at, total, (k < OUTPUTS)[:, None] & (channel < INPUTS))
    if tl.program_id(0) == 0:
        tl.store(dbias + run * pitch(OUTPUTS) + k, tl.sum(bias, 0), k < OUTPUTS)

"""mHC: the router, and mixing the streams."""

import math
from functools import partial

import mlx.core as mx

from plait.ops.metal.residual import Residual, drop, pull_back
from plait.ops.metal.weights import Weight
from plait.ops.types import (
    ROUTER_EPS,
    Dropout,
    Router,
    Routing,
)


def split_streams(streams: mx.array, n: int) -> mx.array:
    """[T, nD] -> [T, n, D]."""
    return streams.reshape(len(streams), n, -1)


def split_coefficients(coefficients: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """[T, n(n+2)] -> pre [T, n, 1], post [T, n, 1] and mix [T, n, n]."""
    n = math.isqrt(coefficients.shape[1])
    return coefficients[:, :n, None], coefficients[:, n : 2 * n, None], coefficients[:, 2 * n :].reshape(-1, n, n)


def route(streams: mx.array, weight: mx.array, bias: mx.array, router: Router) -> mx.array:
    """[T, nD] -> the coefficients [T, n(n+2)]."""
    pre, post, mix = split_coefficients(mx.fast.rms_norm(streams, None, ROUTER_EPS) @ weight.T + bias)
    for _ in range(2 * router.iters):  # rows, then columns: the fused log-sum-exp takes the last axis
        mix = (mix - mx.logsumexp(mix, axis=-1, keepdims=True)).swapaxes(1, 2)
    return mx.concatenate([x.flatten(1) for x in (mx.sigmoid(pre), 2 * mx.sigmoid(post), mx.exp(mix))], axis=1)


def gather(streams: mx.array, coefficients: mx.array, gain: mx.array, router: Router, eps: float) -> mx.array:
    """RMSNorm(pre_scale·Σ pre_s·r_s), [T, D]."""
    pre, _, _ = split_coefficients(coefficients)
    return mx.fast.rms_norm((router.pre_scale * pre * split_streams(streams, router.streams)).sum(1), gain, eps)


def mixed(mix: mx.array, streams: mx.array) -> mx.array:
    """Σ_j mix_ij·r_j, [T, n, D]. Elementwise terms compile to one kernel; n×n is too small for a matrix product."""
    n = mix.shape[1]
    r = split_streams(streams, n)
    first, *others = (mix[:, :, j : j + 1] * r[:, j : j + 1] for j in range(n))
    return sum(others, first)


class Streams(Residual):
    def route(self, streams: mx.array, router: Router, gain: Weight, eps: float) -> tuple[mx.array, Routing]:
        coefficients = route(streams, router.weight.value, router.bias.value, router)
        return gather(streams, coefficients, gain.value, router, eps).astype(self.dtype), Routing(coefficients, None)

    def route_backward(
        self,
        dnormed: mx.array,
        dcoefficients: mx.array,
        dmerged: mx.array,
        streams: mx.array,
        routing: Routing,
        router: Router,
        gain: Weight,
        eps: float,
    ) -> mx.array:
        coefficients, dnormed = routing.coefficients, dnormed.astype(mx.float32)
        dgathered, dpre, dgain = pull_back(
            partial(gather, router=router, eps=eps), [streams, coefficients, gain.value], dnormed
        )
        inputs = [streams, router.weight.value, router.bias.value]
        drouted, dweight, dbias = pull_back(partial(route, router=router), inputs, dcoefficients + dpre)
        _, _, mix = split_coefficients(coefficients)
        gain.add_gradient(dgain)
        router.weight.add_gradient(dweight)
        router.bias.add_gradient(dbias)
        return dgathered + drouted + mixed(mix.swapaxes(1, 2), dmerged).flatten(1)

    def merge(self, streams: mx.array, y: mx.array, routing: Routing, dropout: Dropout | None) -> mx.array:
        _, post, mix = split_coefficients(routing.coefficients)
        return (mixed(mix, streams) + post * drop(y, dropout)[:, None]).flatten(1)

    def merge_backward(
        self, dmerged: mx.array, streams: mx.array, y: mx.array, routing: Routing, dropout: Dropout | None
    ) -> tuple[mx.array, mx.array]:
        pre, post, mix = split_coefficients(routing.coefficients)
        d, r = (split_streams(x, mix.shape[1]) for x in (dmerged, streams))
        dpost, dmix = d @ drop(y, dropout)[..., None], d @ r.swapaxes(1, 2)
        dcoefficients = mx.concatenate([x.flatten(1) for x in (mx.zeros_like(pre), dpost, dmix)], axis=1)
        return drop((post * d).sum(1), dropout).astype(self.dtype), dcoefficients

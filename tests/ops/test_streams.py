"""mHC: entering and leaving the streams, the route and the merge."""

import autograd.numpy as np
import pytest

from plait.ops.types import Router, Sum
from tests import reference
from tests.ops.harness import FP32, sizes

EPS = 1e-3
every_count = pytest.mark.parametrize("n", [2, 3, 4])
every_shape = sizes("dim, tokens", [(6, 1), (10, 17), (34, 64), (70, 193)], [(288, 8192), (768, 1001)])


@pytest.mark.parametrize("p", [0, 0.25])
@every_count
@every_shape
def test_copying_a_sum_to_streams(rig, ops, dim, tokens, n, p):
    x, y = rig.fp32(rig.normal(dim, tokens)), rig.operand(rig.normal(dim, tokens))
    dstreams, (dropout, factors) = rig.fp32(rig.normal(n * dim, tokens)), rig.dropout(p, (dim, tokens))
    dropped = factors * rig.host(y)
    rig.close(ops.add(Sum(x, None), n), np.tile(rig.host(x), (n, 1)), "x alone", FP32)
    rig.close(ops.add(Sum(None, y, dropout), n), np.tile(dropped, (n, 1)), "y alone", FP32)
    streams, d = ops.add(Sum(x, y, dropout), n), ops.add_backward(dstreams, n, dropout=dropout)
    rig.check(lambda x: np.concatenate([x + dropped] * n), [x], streams, dstreams, [d.x], FP32)
    rig.close(d.y, ops.numpy(d.x) * factors, "gradient of y")


@every_count
@every_shape
def test_mean(rig, ops, dim, tokens, n):
    streams, dx = rig.fp32(rig.normal(n * dim, tokens)), rig.fp32(rig.normal(dim, tokens))
    mean, dstreams = ops.add_backward(streams, n, 1 / n).x, ops.add(Sum(dx, None), n, 1 / n)
    rig.check(lambda r: reference.mean(r, n), [streams], mean, dx, [dstreams], FP32)


def check_connection(rig, dim, tokens, n, bias, iters=20, pre_scale=1.0, p=0.0):
    """Route and merge around a sublayer whose output and whose input's gradient are random."""
    ops, (dropout, factors) = rig.ops, rig.dropout(p, (dim, tokens))
    router = Router(rig.matrix(n * (n + 2), n * dim), rig.weight(bias), n, iters, pre_scale)
    streams, dmerged = (rig.fp32(rig.normal(n * dim, tokens, scale=0.7)) for _ in range(2))
    y, dnormed = (rig.operand(rig.normal(dim, tokens)) for _ in range(2))
    gain = rig.gain(dim)

    normed, routing = ops.route(streams, router, gain, EPS)
    merged = ops.merge(streams, y, routing, dropout)

    def forward(streams, y, weight, bias, gain):
        c = reference.coefficients(streams, weight, bias, n, iters)
        normed = reference.rms_norm(pre_scale * reference.gather(streams, c, n), gain, EPS)
        return c, normed, reference.merge(streams, y * factors, c, n)

    inputs = [streams, y, router.weight, router.bias, gain]
    found = {"coefficients": routing.coefficients, "normed": normed, "merged": merged}
    for (name, tensor), expected in zip(found.items(), forward(*map(rig.host, inputs)), strict=True):
        rig.close(tensor, expected, name)

    dy, dcoefficients = ops.merge_backward(dmerged, streams, y, routing, dropout)
    dstreams = ops.route_backward(dnormed, dcoefficients, dmerged, streams, routing, router, gain, EPS)
    upstream = rig.fp32(np.concatenate([rig.host(dnormed), rig.host(dmerged)]))
    rig.check(lambda *arrays: np.concatenate(forward(*arrays)[1:]), inputs, None, upstream, [dstreams, dy])


@every_count
@every_shape
def test_route_and_merge(rig, dim, tokens, n):
    check_connection(rig, dim, tokens, n, rig.normal(n * (n + 2)))


@pytest.mark.parametrize("iters, pre_scale, p", [(1, 1.0, 0.25), (3, 0.03, 0), (100, 2.0, 0.5)])
@every_count
def test_settings(rig, n, iters, pre_scale, p):
    check_connection(rig, 10, 70, n, rig.normal(n * (n + 2), scale=2), iters, pre_scale, p)


@pytest.mark.parametrize("pattern", ["random", "triangle", "column"])
@pytest.mark.parametrize("size", [15, 120])
@every_count
def test_saturated_mix_logits(rig, n, size, pattern):
    """A triangle is still far from its limit after 20 rounds. At 120, exp of a whole column underflows in fp32."""
    logits = {"random": rig.normal(n, n), "triangle": np.tri(n) - 1, "column": -np.outer(np.ones(n), np.eye(n)[0])}
    check_connection(
        rig, 10, 70, n, np.concatenate([rig.normal(2 * n), size * logits[pattern].ravel()]).astype(np.float32)
    )

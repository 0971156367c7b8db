"""The embedding, the residual sum with its norm, and dropout."""

import numpy as np
import pytest

from plait.ops.types import Layout, Sum
from tests import reference
from tests.ops.harness import FP32, Rig, every_thread_count, sizes

EPS = 1e-3  # large enough to matter


@sizes(
    "rows, dim, batch, length",
    [(3, 2, 1, 1), (5, 10, 3, 21), (65, 34, 1, 64), (1237, 70, 3, 87), (2, 6, 2, 600)],
    [(32_000, 768, 8, 1024), (65, 384, 64, 256), (70_001, 64, 3, 1001)],
)
def test_embed(rig, ops, rows, dim, batch, length):
    ids = rig.ids(rows, batch, length)
    ids[-1, -1] = rows - 1
    table, tokens, dy = rig.matrix(rows, dim), ops.input(ids), rig.operand(rig.normal(dim, ids.size))
    rig.close(
        ops.embed(table, tokens, Layout(batch, length)),
        rig.host(table)[ids.ravel()].T,
    )
    ops.embed_backward(table, dy, tokens)
    rig.check(lambda table: table[ids.ravel()].T, [table], None, dy, [], FP32)


@pytest.mark.parametrize("terms, p", [("xy", 0), ("xy", 0.25), ("x", 0), ("y", 0.25), ("y", 0)])
@sizes("dim, tokens", [(6, 1), (10, 17), (34, 64), (70, 65), (200, 333)], [(768, 8192), (2050, 1001)])
def test_add_norm(rig, either, dim, tokens, terms, p):
    x, y, gain = rig.fp32(rig.normal(dim, tokens)), rig.operand(rig.normal(dim, tokens)), rig.gain(dim)
    dropout, factors = rig.dropout(p, (dim, tokens))
    total, normed = either.add_norm(Sum(x if "x" in terms else None, y if "y" in terms else None, dropout), gain, EPS)
    expected = ("x" in terms) * rig.host(x) + ("y" in terms) * factors * rig.host(y)
    rig.close(total, expected, "sum", FP32)
    rig.close(normed, reference.rms_norm(expected, rig.host(gain), EPS), "normed")


@pytest.mark.parametrize("skip, p", [(True, 0), (True, 0.25), (False, 0), (False, 0.25)])
@sizes("dim, tokens", [(6, 1), (10, 17), (34, 64), (70, 65), (200, 333)], [(768, 8192), (2050, 1001)])
def test_add_norm_backward(rig, either, dim, tokens, skip, p):
    """`skip`: a gradient comes down the residual too."""
    x, dx = (rig.fp32(rig.normal(dim, tokens)) for _ in range(2))
    dnormed, gain = rig.operand(rig.normal(dim, tokens)), rig.gain(dim)
    dropout, factors = rig.dropout(p, (dim, tokens))
    d = either.add_norm_backward(dnormed, dx if skip else None, x, gain, EPS, dropout)
    along = skip * rig.host(dx) / rig.host(dnormed)  # a term x·along pulls dnormed back to dx
    rig.check(lambda x, gain: reference.rms_norm(x, gain, EPS) + x * along, [x, gain], None, dnormed, [d.x], FP32)
    rig.close(d.y, either.numpy(d.x) * factors, "gradient of y")


@sizes(
    "size, first, second, rest, tokens",
    [(6, 1, 0, 0, 3), (10, 6, 2, 20, 70), (128, 2, 1, 128, 65)],
    [(256, 4, 1, 256, 4001)],
)
def test_norm_of_groups(rig, ops, size, first, second, rest, tokens):
    x, dy = (rig.operand(rig.normal((first + second) * size + rest, tokens)) for _ in range(2))
    gains = [rig.gain(size) for _ in range(1 + (second > 0))]

    def each(gains):
        return [gains[0]] * first + [gains[-1]] * second

    y, dx = ops.norm(x, each(gains), EPS), ops.norm_backward(dy, x, each(gains), EPS)
    rig.check(lambda x, *gains: reference.group_norm(x, each(gains), EPS), [x, *gains], y, dy, [dx])


def test_scale(rig, ops):
    x = rig.operand(rig.normal(10, 70))
    rig.close(ops.scale(x, 1.7), 1.7 * rig.host(x))


def test_the_gain_is_inside_the_norms_gradient(rig, ops):
    x, dy, gain = rig.fp32(np.ones((2, 1))), rig.operand(np.array([[1], [0]])), rig.weight(np.float32([2, 1]))
    rig.close(ops.add_norm_backward(dy, None, x, gain, 0.0, None).x, np.array([[1], [-1]]), tolerance=FP32)


@pytest.mark.parametrize("scale", [0, 1e-15, 1e15])
def test_norm_of_extreme_inputs(rig, ops, scale):
    x, gain = rig.fp32(rig.normal(10, 19, scale=scale)), rig.gain(10)
    rig.close(ops.add_norm(Sum(x, None), gain, EPS)[1], reference.rms_norm(rig.host(x), rig.host(gain), EPS))


@pytest.mark.parametrize("p", [1e-4, 0.1, 0.5, 0.999])
@every_thread_count
def test_dropout_masks_are_the_defined_ones_at_any_thread_count(device, threads, p):
    rig, shape = Rig(device, "fp32", threads), (202, 1001)
    ops, gain, (dropout, factors) = rig.ops, rig.gain(shape[0]), rig.dropout(p, shape)
    total, _ = ops.add_norm(Sum(None, rig.operand(np.ones(shape)), dropout), gain, EPS)
    np.testing.assert_array_equal(ops.numpy(total) != 0, factors != 0)
    d = ops.add_norm_backward(rig.operand(np.zeros(shape)), rig.fp32(np.ones(shape)), total, gain, EPS, dropout)
    np.testing.assert_array_equal(ops.numpy(d.y) != 0, factors != 0)

"""The output head: logits, scores and the weighted loss."""

import math

import numpy as np
import pytest
from autograd import grad

from tests import reference
from tests.ops.harness import assert_close, sizes

every_shape = sizes(
    "rows, dim, batch, length",
    [
        *[(3, 6, 1, 1), (1237, 34, 1, 1), (7, 10, 3, 1), (65, 32, 2, 32)],
        *[(48, 14, 5, 13), (1237, 34, 3, 87), (4099, 10, 1, 17)],
    ],
    [(32_000, 768, 2, 1001), (9205, 288, 32, 256), (65, 384, 64, 256), (70_001, 64, 1, 300)],
)
with_and_without_a_shared_row = pytest.mark.parametrize("shared", [0.0, math.log(500)], ids=["plain", "shared"])


def problem(rig, rows, dim, batch, length, scale=1.0):
    targets = rig.ids(rows, batch, length)
    targets[0, 1::5] = rows - 1
    return rig.matrix(rows, dim, scale), rig.operand(rig.normal(dim, targets.size)), targets


def check_loss(rig, head, x, targets, weights, shared):
    ops = rig.ops
    log_p, dx = ops.cross_entropy(head, x, ops.input(targets), ops.input(weights), shared)

    def scores(x, head):
        return reference.log_probabilities(head @ x, targets, shared)

    arrays = rig.host(x), rig.host(head)
    expected_dx, expected_dhead = grad(lambda arrays: -weights.ravel() @ scores(*arrays))(arrays)
    rig.close(log_p, scores(*arrays), "log-probabilities")
    rig.close(dx, expected_dx, "gradient of x")
    if head.spec.trains:
        assert_close(ops.read(head, "gradient"), expected_dhead, rig.tolerance, "gradient of the head")


@every_shape
def test_pick(rig, ops, rows, dim, batch, length):
    head, x, _ = problem(rig, rows, dim, batch, length)
    tokens = np.append(rig.ids(batch * length, batch - 1), np.int32(batch * length - 1))
    picked = ops.pick(x, ops.input(tokens))
    np.testing.assert_array_equal(ops.numpy(picked), rig.host(x)[:, tokens])
    rig.close(ops.logits(head, picked), rig.host(head) @ rig.host(x)[:, tokens])


def test_picking_past_the_end_gives_zeros(rig, ops):
    x, tokens = rig.operand(rig.normal(10, 70)), np.append(rig.ids(71, 129), np.int32(70))
    np.testing.assert_array_equal(
        ops.numpy(ops.pick(x, ops.input(tokens))), np.pad(rig.host(x), [(0, 0), (0, 1)])[:, tokens]
    )


@pytest.mark.parametrize("trainable", [True, False], ids=["trainable", "frozen"])
@every_shape
def test_logits(rig, ops, rows, dim, batch, length, trainable):
    head, x = rig.matrix(rows, dim, trainable=trainable), rig.operand(rig.normal(dim, batch * length))
    rig.close(ops.logits(head, x), rig.host(head) @ rig.host(x))


@with_and_without_a_shared_row
@every_shape
def test_score(rig, ops, rows, dim, batch, length, shared):
    head, x, targets = problem(rig, rows, dim, batch, length)
    log_p, likeliest = ops.score(head, x, ops.input(targets), shared)
    logits = rig.host(head) @ rig.host(x)
    rig.close(log_p, reference.log_probabilities(logits, targets, shared))
    assert ops.numpy(likeliest).dtype == np.int32
    assert_close(logits[ops.numpy(likeliest), np.arange(targets.size)], logits.max(0), rig.tolerance, "largest logit")


def test_the_first_of_equal_logits_is_likeliest_and_padding_never_is(rig, ops):
    table = np.full((1237, 6), -2, np.float32)
    table[[70, 71, 500, 1236]] = -1
    _, likeliest = ops.score(rig.weight(table), rig.operand(np.ones((6, 70))), ops.input(rig.ids(1237, 2, 35)), 9.0)
    assert (ops.numpy(likeliest) == 70).all()


@with_and_without_a_shared_row
@every_shape
def test_cross_entropy_with_signed_and_zero_weights(rig, rows, dim, batch, length, shared):
    weights = rig.normal(batch, length)
    weights[:, 2::3] = weights[1:2] = 0
    check_loss(rig, *problem(rig, rows, dim, batch, length), weights / np.abs(weights).sum(), shared)


def test_cross_entropy_with_a_frozen_head(rig):
    head, x = rig.matrix(4099, 10, trainable=False), rig.operand(rig.normal(10, 70))
    check_loss(rig, head, x, rig.ids(4099, 2, 35), rig.normal(2, 35) / 70, 0.0)


def test_weights_that_are_all_zero_give_no_gradient_at_all(rig):
    check_loss(rig, *problem(rig, 65, 10, 2, 35), np.zeros((2, 35), np.float32), 0.0)


@pytest.mark.parametrize("sign", [1, -1])
def test_logits_that_would_overflow(rig, ops, sign):
    """They are exact in either precision, and log p goes down to thousands with no clamp."""
    head = rig.weight(sign * 128 * rig.ids(3, 1237, 10).astype(np.float32) + sign * 128)
    x, targets = rig.operand(rig.ids(3, 10, 70) + 1), rig.ids(1237, 2, 35)
    expected = reference.log_probabilities(rig.host(head) @ rig.host(x), targets, 0.0)
    rig.close(ops.score(head, x, ops.input(targets), 0.0)[0], expected)
    check_loss(rig, head, x, targets, np.full((2, 35), 1 / 70, np.float32), 0.0)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_bad_logit_spoils_every_score(rig, ops, bad):
    """A maximum or an exp that skipped NaN would hide a diverged run."""
    table = rig.normal(1237, 10)
    table[700, 3] = bad
    head, x, targets = rig.weight(table), rig.operand(np.ones((10, 70))), ops.input(rig.ids(600, 2, 35))
    assert not np.isfinite(ops.numpy(ops.logits(head, x))[700]).any()
    assert not np.isfinite(ops.numpy(ops.score(head, x, targets, 0.0)[0])).any()
    log_p, _ = ops.cross_entropy(head, x, targets, ops.input(np.ones((2, 35), np.float32)), 0.0)
    assert not np.isfinite(ops.numpy(log_p)).any()
    assert not np.isfinite(ops.numpy(ops.gradient_norm([head]))).any()

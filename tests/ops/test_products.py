"""Matrix products, alone and with their activation. Sizes straddle panels of 16 and 64 tokens and tiles of 6, 16
and 32 channels."""

import ml_dtypes
import numpy as np
import pytest

from plait.ops.activations import ACTIVATIONS, Activation
from plait.ops.types import Product
from tests import reference
from tests.ops.harness import sizes


def other(x, m):
    """An activation that no back end has heard of."""
    root, bell = m.sqrt(x * x + 1), m.exp(-x * x)
    return m.where(x > 0, root - 1, m.log((1 + bell) / 2)), m.where(x > 0, x / root, -2 * x * bell / (1 + bell))


KINDS = ACTIVATIONS | {"other": Activation(other, gated=True)}
every_activation = pytest.mark.parametrize("kind", ACTIVATIONS)


@sizes(
    "outputs, inputs, tokens",
    [
        *[(2, 4, 1), (70, 130, 1), (10, 34, 3), (6, 2, 15), (16, 32, 16), (14, 30, 17)],
        *[(48, 64, 63), (18, 66, 64), (34, 10, 65), (8, 1030, 129), (266, 200, 333)],
    ],
    [(2304, 768, 4096), (288, 768, 32_768), (1002, 2050, 1001), (4096, 1024, 1)],
)
def test_linear(rig, ops, outputs, inputs, tokens):
    w = rig.matrix(outputs, inputs)
    x, dy = rig.operand(rig.normal(inputs, tokens)), rig.operand(rig.normal(outputs, tokens))
    y = ops.multiply(Product(w, x))
    ops.add_gradient(w, dy, x)
    rig.check(lambda x, w: w @ x, [x, w], y, dy, [ops.multiply(Product(w, dy, transposed=True))])


@sizes("outputs, inputs, tokens", [(70, 130, 1), (1002, 288, 1), (26, 34, 4), (26, 34, 70)])
def test_a_frozen_weight_is_read_both_ways_and_can_be_rewritten(rig, ops, outputs, inputs, tokens):
    w, x = rig.matrix(outputs, inputs, trainable=False), rig.operand(rig.normal(inputs, tokens))
    dy = rig.operand(rig.normal(outputs, tokens))
    both = ops.capture(lambda _: (ops.multiply(Product(w, x)), ops.multiply(Product(w, dy, transposed=True))))
    for factor, dtype in ((1, np.float32), (-2, ml_dtypes.bfloat16), (0.5, np.float32)):
        value = (factor * rig.host(w)).astype(dtype)
        ops.write(w, value)
        np.testing.assert_array_equal(ops.read(w), value.astype(np.float32))
        y, dx = both(np.zeros(1, np.int32))
        rig.close(y, value.astype(float) @ rig.host(x))
        rig.close(dx, value.astype(float).T @ rig.host(dy))


@sizes("heights, inputs, rank, tokens", [((6,), 10, 8, 3), ((50, 10, 10), 34, 8, 70), ((104, 104), 66, 24, 333)])
def test_a_bias_and_a_block_diagonal_adapter(rig, ops, heights, inputs, rank, tokens):
    mask = np.repeat(np.repeat(np.eye(len(heights), dtype=np.float32), heights, 0), rank, 1)
    w, bias = rig.matrix(len(mask), inputs), rig.weight(rig.rounded(rig.normal(len(mask))))
    b = rig.weight(rig.rounded(rig.normal(*mask.shape)) * mask, blocks=heights)
    x, low, dy = (rig.operand(rig.normal(size, tokens)) for size in (inputs, mask.shape[1], len(mask)))
    y = ops.multiply(Product(w, x, b, low, bias))
    ops.add_gradient(b, dy, low), ops.add_gradient(bias, dy, None)
    rig.check(
        lambda b, bias: rig.host(w) @ rig.host(x) + b * mask @ rig.host(low) + bias[:, None], [b, bias], y, dy, []
    )


def check_feed_forward(rig, ops, kind, up, x):
    activation, (dim, tokens) = KINDS[kind], rig.host(x).shape
    down, dy = rig.matrix(dim, len(rig.host(up)) // (1 + activation.gated)), rig.operand(rig.normal(dim, tokens))
    hidden, saved = ops.multiply_activate(Product(up, x), activation, keep=True)
    expected = reference.activation(rig.host(up) @ rig.host(x), kind)
    rig.close(hidden, expected, "hidden")
    rig.close(ops.multiply_activate(Product(up, x), activation, keep=False)[0], expected, "hidden, nothing kept")
    y = ops.multiply(Product(down, hidden))
    ops.add_gradient(down, dy, hidden)
    dproduct = ops.multiply_activate_backward(Product(down, dy, transposed=True), hidden, saved, activation)
    product = rig.fp32(rig.host(up) @ rig.host(x))
    rig.check(lambda product, down: down @ reference.activation(product, kind), [product, down], y, dy, [dproduct])


@pytest.mark.parametrize("kind", KINDS)
@sizes(
    "dim, hidden, tokens",
    [(34, 72, 1), (10, 8, 3), (6, 16, 17), (32, 24, 64), (14, 40, 65), (70, 136, 333)],
    [(768, 2048, 2048), (200, 536, 10_001)],
)
def test_feed_forward(rig, either, kind, dim, hidden, tokens):
    up = rig.matrix(hidden * (1 + KINDS[kind].gated), dim, scale=1.5)
    check_feed_forward(rig, either, kind, up, rig.operand(rig.normal(dim, tokens)))


@every_activation
@pytest.mark.filterwarnings("ignore:overflow")  # in the reference's derivative of tanh, 1 / cosh²
@pytest.mark.parametrize("scale", [1e-3, 10, 100, 1e4, 1e9])
def test_activations_far_from_one(rig, either, kind, scale):
    """exp overflows from 89 on, and the quotients built on it must not turn to NaN."""
    check_feed_forward(
        rig, either, kind, rig.weight(np.eye(16, dtype=np.float32)), rig.operand(rig.normal(16, 70, scale=scale))
    )


@every_activation
def test_nan_stays_in_its_token(rig, ops, kind):
    x = rig.normal(10, 70)
    x[3, 65] = np.nan
    hidden, _ = ops.multiply_activate(Product(rig.matrix(16, 10), rig.operand(x)), KINDS[kind], keep=False)
    assert (np.isnan(ops.numpy(hidden)) == (np.arange(70) == 65)).all()

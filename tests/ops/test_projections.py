"""Matrix products, alone and with their activation. Sizes straddle panels of 16 and 64 tokens and tiles of 6, 16
and 32 channels."""

import numpy as np
import pytest

from tests import reference
from tests.ops.harness import sizes

every_activation = pytest.mark.parametrize("kind", ["swiglu", "geglu", "gelu"])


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
    y = ops.linear(w, x)
    rig.check(lambda x, w: w @ x, [x, w], y, dy, [ops.linear_backward(w, dy, x)])


@sizes("outputs, inputs, tokens", [(70, 130, 1), (1002, 288, 1), (26, 34, 4), (26, 34, 70)])
def test_linear_with_frozen_weights(rig, ops, outputs, inputs, tokens):
    w, x = rig.matrix(outputs, inputs, trainable=False), rig.operand(rig.normal(inputs, tokens))
    rig.close(ops.linear(w, x), rig.host(w) @ rig.host(x))


def check_feed_forward(rig, kind, up, x):
    ops, (dim, tokens) = rig.ops, rig.host(x).shape
    down, dy = rig.matrix(dim, len(rig.host(up)) // (1 if kind == "gelu" else 2)), rig.operand(rig.normal(dim, tokens))
    hidden, saved = ops.linear_activation(up, x, kind, keep=True)
    expected = reference.activation(rig.host(up) @ rig.host(x), kind)
    rig.close(hidden, expected, "hidden")
    rig.close(ops.linear_activation(up, x, kind, keep=False)[0], expected, "hidden, nothing kept")
    y, dproduct = ops.linear(down, hidden), ops.activation_backward(down, dy, hidden, saved, kind)
    product = rig.exact(rig.host(up) @ rig.host(x))
    rig.check(lambda product, down: down @ reference.activation(product, kind), [product, down], y, dy, [dproduct])


@every_activation
@sizes(
    "dim, hidden, tokens",
    [(34, 72, 1), (10, 8, 3), (6, 16, 17), (32, 24, 64), (14, 40, 65), (70, 136, 333)],
    [(768, 2048, 2048), (200, 536, 10_001)],
)
def test_feed_forward(rig, kind, dim, hidden, tokens):
    up = rig.matrix(hidden if kind == "gelu" else 2 * hidden, dim, scale=1.5)
    check_feed_forward(rig, kind, up, rig.operand(rig.normal(dim, tokens)))


@every_activation
@pytest.mark.filterwarnings("ignore:overflow")  # in the reference's derivative of tanh, 1 / cosh²
@pytest.mark.parametrize("scale", [1e-3, 10, 100, 1e4, 1e9])
def test_activations_far_from_one(rig, kind, scale):
    """exp overflows from 89 on, and the quotients built on it must not turn to NaN."""
    check_feed_forward(
        rig, kind, rig.weight(np.eye(16, dtype=np.float32)), rig.operand(rig.normal(16, 70, scale=scale))
    )


@every_activation
def test_nan_stays_in_its_token(rig, ops, kind):
    x = rig.normal(10, 70)
    x[3, 65] = np.nan
    hidden, _ = ops.linear_activation(rig.matrix(16, 10), rig.operand(x), kind, keep=False)
    assert (np.isnan(ops.numpy(hidden)) == (np.arange(70) == 65)).all()

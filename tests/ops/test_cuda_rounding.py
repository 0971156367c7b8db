"""Training passes on CUDA: the residual in bf16, and products in FP8, whose limit is the error of rounding."""

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

from plait.ops.activations import ACTIVATIONS
from plait.ops.types import Product
from tests import reference
from tests.model import test_transformer as whole
from tests.ops.harness import DEVICES, LARGE, Rig, assert_close, sizes

pytestmark = pytest.mark.skipif("cuda" not in DEVICES, reason="needs PLAIT_TEST_DEVICES=cuda")

E4M3, E5M2 = 0.027, 0.054  # the relative root mean square of rounding normal values to 3 and to 2 bits
FORWARD, BACKWARD = 1.2 * np.hypot(E4M3, E4M3), 1.2 * np.hypot(E4M3, E5M2)
HEADS_OF_128 = {"dim": 256, "heads": 2, "hidden": 512, "seq_len": 272, "qk_norm": True}
WIDTHS = [(128, 256), (256, 512), (288, 768), (320, 640), (512, 1376), (768, 2048), (1024, 2736)]
EVEN = {"dim": 64, "heads": 4, "head_size": 16, "hidden": 40, "seq_len": 16}


@pytest.fixture
def rig():
    return Rig("cuda", "fp8")


@pytest.mark.parametrize("weight_size, tokens_in_step", [(1, 1), (1e-3, 10**6)])
@sizes("outputs, inputs, tokens", [(16, 48, 32), (144, 272, 160)], [(1536, 288, 32768)])
def test_all_three_products(rig, ops, outputs, inputs, tokens, weight_size, tokens_in_step):
    w, x = rig.matrix(outputs, inputs, weight_size), rig.operand(rig.normal(inputs, tokens))
    dy = rig.operand(rig.normal(outputs, tokens, scale=0.01 / tokens_in_step))
    with ops.rounding(False, tokens_in_step):
        y, dx = ops.multiply(Product(w, x)), ops.multiply(Product(w, dy, transposed=True))
        ops.add_gradient(w, dy, x)
    rig.close(y, rig.host(w) @ rig.host(x), tolerance=FORWARD)
    rig.check(lambda x, w: w @ x, [x, w], None, dy, [dx], BACKWARD)
    with pytest.raises(AssertionError):
        rig.close(y, rig.host(w) @ rig.host(x), "as exact as bf16")


def test_a_long_sum_of_like_terms_loses_none_of_them(rig, ops):
    tokens = 1 << 16 if LARGE else 256
    w, x = rig.matrix(16, 16), rig.operand(np.full((16, tokens), 1.125))
    with ops.rounding(outliers=False):
        for _ in range(2):
            ops.add_gradient(w, rig.operand(np.ones((16, tokens))), x)
    assert_close(ops.read(w, "gradient"), np.full((16, 16), 2.25 * tokens), 1e-3)


@pytest.mark.parametrize("outliers, inputs, tokens", [(True, 32, 32), (False, 24, 32), (False, 32, 17)])
def test_pretrained_models_and_odd_sides_stay_in_bf16(rig, ops, outliers, inputs, tokens):
    w, x = rig.matrix(16, inputs), rig.operand(rig.normal(inputs, tokens))
    with ops.rounding(outliers):
        rig.close(ops.multiply(Product(w, x)), rig.host(w) @ rig.host(x))


@pytest.mark.parametrize("weight_size", [0.2, 30])
@pytest.mark.parametrize("name", ACTIVATIONS)
@sizes("dim, hidden, tokens", [(48, 80, 144)], [(*sides, 1040) for sides in WIDTHS])
def test_the_feed_forward_at_any_size_of_weights(rig, ops, dim, hidden, tokens, name, weight_size):
    """At 30, the hidden values are far beyond e4m3's largest. The first product is exact, lest a gate's sign flip."""
    activation = ACTIVATIONS[name]
    signs = np.sign(rig.normal(hidden * (1 + activation.gated), dim))
    up, down = rig.weight(rig.rounded(signs * weight_size * dim**-0.5)), rig.matrix(dim, hidden)
    x, dy = rig.operand(rig.normal(dim, tokens).astype(float8_e4m3fn)), rig.operand(rig.normal(dim, tokens))
    with ops.rounding(outliers=False):
        h, saved = ops.multiply_activate(Product(up, x), activation, keep=True)
        y = ops.multiply(Product(down, h))
        ops.add_gradient(down, dy, h)
        d = ops.multiply_activate_backward(Product(down, dy, transposed=True), h, saved, activation)
        ops.add_gradient(up, d, x)
        dx = ops.multiply(Product(up, d, transposed=True))
    formula = lambda x, up, down: down @ reference.activation(up @ x, name)  # noqa: E731
    rig.check(formula, [x, up, down], y, dy, [dx], 2**0.5 * BACKWARD)


def gradients(rig, config, shake=0.0):
    """All of a model's, as one vector: those found, those expected, and those of weights with relative errors."""
    (weights, values), batch = whole.random_model(rig, config), whole.random_batch(rig, config)

    def training_pass(*inputs):
        with rig.ops.rounding(False, 3 * config.seq_len):
            return whole.backward(weights, *inputs)

    (log_p,) = rig.ops.capture(training_pass)(*batch)
    expected_log_p, expected = whole.expected_backward(values, config, *batch)
    rig.close(log_p, expected_log_p, tolerance=shake or None)
    errors = {name: shake * parameter.projection for name, parameter in weights.table.items()}
    shaken = {name: w * rig.normal(*w.shape, scale=errors[name], mean=1) for name, w in values.items()}
    found = {name: weights.read(name, "gradient") for name in weights}
    versions = found, expected, whole.expected_backward(shaken, config, *batch)[1]
    return [np.concatenate([version[name].ravel() for name in weights]) for version in versions]


@pytest.mark.parametrize("name", ["plain", "gemma", "everything", "3 streams in a range"])
def test_a_model_whose_residual_is_bf16(name):
    rig = Rig("cuda", "bf16")
    assert_close(*gradients(rig, whole.configure(name))[:2], rig.tolerance)


@pytest.mark.parametrize("name, changes", [
    *[(name, EVEN) for name in ("plain", "qwen", "gemma", "everything")],
    ("plain", EVEN | {"head_size": 12}),
    *[("wide", {"seq_len": 528}), ("plain", HEADS_OF_128)] * LARGE,
])  # fmt: skip
def test_a_model_in_fp8(rig, name, changes):
    """How far one product's error carries depends on the model. So the reference is run with such errors too."""
    found, expected, shaken = gradients(rig, whole.configure(name, **changes), FORWARD)
    assert np.linalg.norm(found - expected) < 1.5 * np.linalg.norm(shaken - expected) < 0.3 * np.linalg.norm(expected)


def test_a_nan_is_not_rounded_away(rig, ops):
    x = rig.normal(16, 32)
    x[3, 20] = np.nan
    with ops.rounding(outliers=False):
        y = ops.numpy(ops.multiply(Product(rig.matrix(16, 16), rig.operand(x))))
    assert (np.isnan(y) == (np.arange(32) == 20)).all()

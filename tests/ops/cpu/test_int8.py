"""Products in int8. Their limit is the error that rounding to nearest must make, with a margin for chance."""

from functools import partial

import numpy as np
import pytest

from plait.configs.schema import LoraConfig
from plait.model.decoder import Decoder
from plait.ops.cpu.processor import INT8_LEVELS
from plait.ops.types import Product
from tests import reference
from tests.model import test_transformer as whole
from tests.ops.harness import Rig, assert_close, sizes

# An operand's largest value is under 3.5 deviations, and rounding errs by 1/√12 of a level. There are two operands.
LIMIT = 1.2 * 3.5 / INT8_LEVELS / 12**0.5 * 2**0.5
either_way = pytest.mark.parametrize("outliers", [False, True], ids=["plain", "rotated"])


@pytest.fixture
def rig(guarded_buffers):
    return Rig("cpu", "int8")


@either_way
@sizes("outputs, inputs, tokens", [(10, 34, 9), (70, 130, 17), (48, 64, 64), (266, 200, 333), (18, 2310, 600)])
def test_all_three_products(rig, ops, outputs, inputs, tokens, outliers):
    w = rig.matrix(outputs, inputs)
    x, dy = rig.operand(rig.normal(inputs, tokens)), rig.operand(rig.normal(outputs, tokens))
    with ops.rounding(outliers):
        y, dx = ops.multiply(Product(w, x)), ops.multiply(Product(w, dy, transposed=True))
        ops.add_gradient(w, dy, x)
    rig.check(lambda x, w: w @ x, [x, w], y, dy, [dx], LIMIT)
    assert not np.allclose(ops.numpy(y), ops.numpy(ops.multiply(Product(w, x))), atol=1e-3), "only inside `rounding`"


def test_the_largest_levels_do_not_overflow(rig, ops):
    """vpmaddubsw saturates at 16 bits."""
    w, x = rig.weight(np.ones((6, 4096), np.float32)), rig.operand(np.ones((4096, 1)) * [1, -1])
    with ops.rounding(outliers=False):
        rig.close(ops.multiply(Product(w, x)), np.tile([4096.0, -4096], (6, 1)), tolerance=1e-3)


def test_rotating_saves_the_channels_beside_an_outlier(rig, ops):
    values, table = rig.normal(128, 70), rig.normal(40, 128)
    values[5], table[:, 5] = 200, 0
    w, x, errors = rig.weight(table), rig.operand(values), []
    for outliers in (False, True):
        with ops.rounding(outliers):
            errors.append(np.linalg.norm(ops.numpy(ops.multiply(Product(w, x))) - table @ rig.host(x)))
    assert errors[1] < 0.7 * errors[0]


def test_a_nan_is_not_rounded_away(rig, ops):
    x = rig.normal(10, 70)
    x[3, 65] = np.nan
    with ops.rounding(outliers=False):
        y = ops.numpy(ops.multiply(Product(rig.matrix(16, 10), rig.operand(x))))
    assert (np.isnan(y) == (np.arange(70) == 65)).all()


def test_small_probabilities_keep_their_share_of_the_heads_gradients(rig, ops):
    """Each is far below one level. Together they make up half of the gradient, and all that is left of its mean."""
    rows, tokens = 5001, 300
    table, values = rig.normal(rows, 8, scale=0.1), rig.normal(8, tokens)
    table[:, 0], values[1], table[:, 1], targets = 1, 1, 0, rig.ids(rows, 1, tokens)
    head, x = rig.weight(table), rig.operand(values)
    with ops.rounding(outliers=False):
        _, dx = ops.cross_entropy(head, x, ops.input(targets), ops.input(np.ones((1, tokens), np.float32)), 0.0)
    assert abs(ops.numpy(dx)[0].mean()) < 0.02, "it would be -1 without them"
    assert ops.read(head, "gradient")[np.unique(targets), 1].mean() == pytest.approx(
        tokens / rows - tokens / len(np.unique(targets)), abs=0.01
    )


@either_way
@pytest.mark.parametrize("name, rank", [("everything", 0), ("gemma", 0), ("qwen", 4)])
def test_a_whole_models_gradient(rig, ops, name, rank, outliers):
    config = whole.configure(name, dim=132)
    (weights, values), batch = (
        whole.random_model(rig, config, lora=LoraConfig(rank=rank)),
        whole.random_batch(rig, config),
    )
    with ops.rounding(outliers):
        (log_p,) = ops.capture(partial(whole.backward, weights))(*batch)
    expected, gradients = whole.expected_backward(values, config, *batch)
    rig.close(log_p, expected, tolerance=LIMIT)
    names = [weight.spec.name for weight in weights.trained]

    def flat(arrays):
        return np.concatenate([arrays[name].ravel() for name in names])

    # How far one product's error carries depends on the model. So the reference is run with such errors too.
    shaken = {
        name: value * rig.normal(*value.shape, scale=LIMIT * (value.ndim - 1), mean=1) for name, value in values.items()
    }
    effect = np.linalg.norm(flat(whole.expected_backward(shaken, config, *batch)[1]) - flat(gradients))
    found = flat({name: weights.read(name, "gradient") for name in names})
    assert np.linalg.norm(found - flat(gradients)) < 1.5 * effect < 0.2 * np.linalg.norm(flat(gradients))


@pytest.mark.parametrize("batch", [1, 3, 20])
def test_a_model_held_in_int8_decodes(rig, ops, batch):
    config = whole.configure("qwen", dim=132)
    (weights, values), texts = whole.random_model(rig, config, trainable=False), rig.ids(whole.ROWS, batch, 23)
    assert weights.head.value.kind == "i8"
    assert_close(weights.read("embedding"), values["embedding"], LIMIT)
    decoder, expected = Decoder(weights, batch, 23), reference.model(values, config, texts).reshape(-1, batch, 23).T
    assert_close(decoder.read(texts[:, :22]), expected[21], LIMIT * 8**0.5)
    assert_close(decoder.append(texts[:, 22]), expected[22], LIMIT * 8**0.5)

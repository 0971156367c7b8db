"""Weights and their slots, the gradient norm, AdamW and Muon."""

import numpy as np
import pytest

from plait.ops.types import AdamW, Muon, Product, Spec
from tests import reference
from tests.ops.harness import FP32, LARGE, assert_close, sizes

SLOTS = ("value", "gradient", "mean", "variance")
SPECS = [
    Spec("table", (1237, 70), decay=True),
    Spec("gain", (10,)),
    Spec("router", (15, 30), decay=True, lr_scale=0.1),
    Spec("bias", (15,)),
    Spec("still", (8, 20), decay=True, lr_scale=0.0),
    Spec("matrix", (3002, 2050) if LARGE else (14, 34), decay=True),
]
LR, BETAS, EPS, DECAY = 0.3, (0.8, 0.9), 1e-2, 0.2  # all large enough to matter


def fill(rig, weights, slot, scale=1.0):
    arrays = [rig.normal(*weight.spec.shape, scale=scale) for weight in weights]
    for weight, array in zip(weights, arrays, strict=True):
        rig.ops.write(weight, array, slot)
    return [array.astype(np.float64) for array in arrays]


def rates(ops, step):
    return ops.input(np.float32([LR, 1 - BETAS[0] ** step, 1 - BETAS[1] ** step]))


def assert_products_use_the_new_value(rig, weight):
    """A back end may keep packed or rounded copies of a matrix."""
    ops, value = rig.ops, rig.ops.read(weight).astype(np.float64)
    x, dy = (rig.operand(rig.normal(channels, 19)) for channels in reversed(value.shape))
    rig.close(ops.multiply(Product(weight, x)), value @ rig.host(x), "product")
    rig.close(ops.multiply(Product(weight, dy, transposed=True)), value.T @ rig.host(dy), "backward product")


def test_slots_start_at_zero_and_keep_what_is_written(rig, ops):
    weights = ops.allocate(SPECS)
    assert [weight.spec for weight in weights] == SPECS
    assert not any(ops.read(weight, slot).any() for weight in weights for slot in ("value", "mean", "variance"))
    written = {slot: fill(rig, weights, slot) for slot in SLOTS}
    for slot, arrays in written.items():
        for weight, array in zip(weights, arrays, strict=True):
            found = ops.read(weight, slot)
            assert found.dtype == np.float32 and found.flags.c_contiguous
            np.testing.assert_array_equal(found, array)


def test_a_transposed_view_is_written_as_it_reads(rig, ops):
    array = rig.normal(14, 34).T
    np.testing.assert_array_equal(ops.read(rig.weight(array)), array)


@pytest.mark.parametrize("clip, scale", [(0, 1), (5, 1), (5, 1e-3)], ids=["off", "clipped", "below the clip"])
def test_adamw(rig, ops, clip, scale):
    weights = ops.allocate(SPECS)
    states = [(value, 0, 0) for value in fill(rig, weights, "value")]
    for step in (1, 2, 3):
        expected_norm, gradients = reference.clipped(fill(rig, weights, "gradient", scale), clip)
        norm = ops.gradient_norm(weights)
        rig.close(norm, np.array([expected_norm]), "norm", FP32)
        ops.adamw(weights, norm, rates(ops, step), AdamW(*BETAS, EPS, DECAY, clip))
        states = [
            reference.adamw(w, g, mean, variance, step, LR * spec.lr_scale, BETAS, EPS, DECAY * spec.decay)
            for spec, g, (w, mean, variance) in zip(SPECS, gradients, states, strict=True)
        ]
    for weight, state in zip(weights, states, strict=True):
        for slot, expected in zip(("value", "mean", "variance"), state, strict=True):
            assert_close(ops.read(weight, slot), expected, FP32, f"{weight.spec.name}'s {slot}")
    assert_products_use_the_new_value(rig, weights[-1])


def test_an_update_of_some_weights_leaves_the_others(rig, ops):
    weights = ops.allocate(SPECS)
    before, gradients = fill(rig, weights, "value"), fill(rig, weights, "gradient")
    norm = ops.gradient_norm(weights[1::2])
    rig.close(norm, np.array([reference.clipped(gradients[1::2], 0)[0]]), "norm", FP32)
    ops.adamw(weights[1::2], norm, rates(ops, 1), AdamW(*BETAS, EPS, DECAY, 1.0))
    changed = [(ops.read(weight) != array).any() for weight, array in zip(weights, before, strict=True)]
    assert changed == [False, True] * 3


@pytest.mark.parametrize("rounds", [1, 5])
@sizes("outputs, inputs", [(6, 22), (14, 34), (70, 18), (64, 64), (66, 200)], [(2304, 768), (288, 768)])
def test_muon(rig, ops, outputs, inputs, rounds):
    """Two matrices of one shape, which a back end may batch, and their transpose."""
    shape, momentum, clip = (outputs, inputs), 0.9, 2.0
    specs = [
        Spec("a", shape, decay=True),
        Spec("b", shape[::-1], decay=True),
        Spec("c", shape, decay=True, lr_scale=0.5),
    ]
    weights = ops.allocate(specs)
    tolerance = rig.tolerance * np.sqrt(rounds)  # each round adds rounding errors of its own
    values, means = fill(rig, weights, "value"), fill(rig, weights, "mean", scale=1 / np.sqrt(outputs * inputs))
    _, gradients = reference.clipped(fill(rig, weights, "gradient"), clip)
    ops.muon(weights, ops.gradient_norm(weights), rates(ops, 1), Muon(momentum, rounds, DECAY, clip))
    for weight, w, g, mean in zip(weights, values, gradients, means, strict=True):
        value, mean = reference.muon(w, g, mean, LR * weight.spec.lr_scale, momentum, rounds, DECAY)
        assert_close(ops.read(weight, "mean"), mean, FP32, "mean")
        assert_close(ops.read(weight) - w, value - w, tolerance, "update")
        assert_products_use_the_new_value(rig, weight)


@sizes("outputs, inputs", [(40, 200), (200, 136)])
def test_muon_on_a_gradient_with_a_few_strong_directions(rig, ops, outputs, inputs):
    """As real gradients are. Rounding must not make the weak directions grow without bound."""
    (u, _), (v, _) = (np.linalg.qr(rig.normal(size, min(outputs, inputs))) for size in (outputs, inputs))
    gradient = ((u / np.arange(1, len(u.T) + 1) ** 1.5) @ v.T).astype(np.float32)
    (weight,) = ops.allocate([Spec("a", gradient.shape)])
    ops.write(weight, gradient, "gradient")
    ops.muon([weight], ops.gradient_norm([weight]), rates(ops, 1), Muon(0.9, 5, 0.0, 0.0))
    expected, _ = reference.muon(0 * gradient, gradient.astype(float), 0 * gradient, LR, 0.9, 5, 0.0)
    found, wanted = (np.linalg.svd(update, compute_uv=False) for update in (ops.read(weight), expected))
    assert found[0] < 1.05 * wanted[0]
    assert np.sum(ops.read(weight) * gradient) == pytest.approx(np.sum(expected * gradient), rel=0.05)


def test_zero_gradients_move_no_weight(rig, ops):
    """This is how the padding of a feed-forward width stays zero."""
    weights = ops.allocate([Spec(name, (14, 34), decay=True) for name in "ab"])
    fill(rig, weights, "gradient", scale=0)
    norm = ops.gradient_norm(weights)
    ops.adamw(weights[:1], norm, rates(ops, 1), AdamW(*BETAS, 1e-8, DECAY, 1.0))
    ops.muon(weights[1:], norm, rates(ops, 1), Muon(0.9, 5, DECAY, 1.0))
    assert not any(ops.read(weight).any() for weight in weights)

import math

import numpy as np
import pytest

from plait.configs.schema import Config
from plait.data.batches import Batch
from plait.data.vocabulary import Vocabulary
from plait.model.counted import Counted
from plait.model.parameters import Parameters
from plait.ops.devices import open_device
from plait.training.scoring.evaluation import Scorer, Totals
from plait.training.scoring.routers import RouterMetrics, composed_gains
from plait.training.update.step import Step

VOCABULARY = Vocabulary(50, np.arange(10, dtype=np.int32))  # 40 ids share row 10
BASE = {"model.dim": 16, "model.layers": 2, "model.heads": 2, "model.seq_len": 8, "train.batch_size": 6}


def made(keys=None):
    config = Config.of(BASE, keys or {})
    weights = Parameters(open_device("cpu", "fp32", 1), config.model, VOCABULARY.rows, trainable=True, lora=config.lora)
    weights.initialise(0)
    return weights, Step(weights, config, VOCABULARY)


def batch_of(rows=6):
    """Its sequences count different numbers of targets, some with negative weights."""
    random = np.random.default_rng(0)
    tokens, targets = random.integers(VOCABULARY.rows, size=(2, rows, 8), dtype=np.int32)
    weights = random.normal(1, 1, (rows, 8)) * (np.arange(8) >= np.arange(rows)[:, None])
    return Batch(tokens, targets, weights.astype(np.float32), None)


def values(weights):
    return {name: weights.read(name).copy() for name in weights}


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_accumulated_passes_are_the_same_step_as_one_large_batch(optimizer):
    keys = {"model.dropout": 0.2, "optim.name": optimizer}
    (_, whole), (_, parts) = made(keys), made(keys | {"train.batch_size": 2, "train.accumulate": 3})
    for step in range(1, 5):
        assert parts(batch_of(), step, 0.01) == pytest.approx(whole(batch_of(), step, 0.01), rel=1e-5)


def test_a_batch_with_every_target_masked_has_no_loss_and_changes_nothing():
    weights, step = made({"optim.weight_decay": 0.0})
    before = values(weights)
    assert step(batch_of()._replace(weights=np.zeros((6, 8), np.float32)), 1, 0.1) == (0.0, 0.0)
    np.testing.assert_equal(values(weights), before)


def test_a_model_that_knows_nothing_has_the_loss_of_the_full_vocabulary():
    weights, step = made()
    weights.write("norm", np.zeros(16, np.float32))
    batch = batch_of()._replace(weights=np.ones((6, 8), np.float32))
    totals = Totals.of(batch, Scorer(weights, VOCABULARY)(batch).log_probabilities, np.full((6, 8), 2))
    assert (totals.loss, totals.bits_per_byte, totals.tokens) == pytest.approx((math.log(50), math.log2(50) / 2, 48))
    assert step(batch, 1, 0.0).loss == pytest.approx(math.log(50))


def test_the_head_at_the_counted_tokens_alone_gives_the_same_step(monkeypatch):
    random, found = np.random.default_rng(0), []
    tokens, targets = random.integers(VOCABULARY.rows, size=(2, 6, 50), dtype=np.int32)
    batch = Batch(tokens, targets, (random.random((6, 50)) < 0.3).astype(np.float32), None)
    for sizes, head_tokens in ((1, 300), (8, 128)):
        monkeypatch.setattr("plait.model.counted.SIZES", sizes)
        weights, step = made({"model.seq_len": 50})
        assert len(Counted.of(weights.ops, targets, batch.weights).targets) == head_tokens
        scores = Scorer(weights, VOCABULARY)(batch).log_probabilities
        found.append([*step(batch, 1, 0.01), *step(batch, 2, 0.01), *scores[batch.weights != 0]])
    assert found[1] == pytest.approx(found[0], rel=1e-5)


def test_adapters_alone_move_and_smaller_passes_change_nothing():
    (weights, whole), (parted, _) = made({"lora.rank": 3}), made({"lora.rank": 3})
    before, parted.ops.pass_tokens = values(weights), 32
    parts = Step(parted, whole.config, VOCABULARY)
    assert (whole.rows, parts.rows) == (6, 3)
    for step in (1, 2, 3):
        assert parts(batch_of(), step, 0.01) == pytest.approx(whole(batch_of(), step, 0.01), rel=1e-5)
    moved = [name for name, value in values(weights).items() if not np.array_equal(value, before[name])]
    assert moved == [name for name in weights if "lora" in name]
    unadapted = Scorer(weights, VOCABULARY, adapted=False)(batch_of()).log_probabilities
    np.testing.assert_array_equal(unadapted, Scorer(made()[0], VOCABULARY)(batch_of()).log_probabilities)


def test_muon_takes_the_projections_and_adamw_the_rest():
    (muon, muon_step), (adamw, adamw_step) = made({"optim.name": "muon"}), made()
    muon_step(batch_of(), 1, 0.01), adamw_step(batch_of(), 1, 0.01)
    differing = [name for name in muon if not np.array_equal(muon.read(name), adamw.read(name))]
    assert differing == [name for name in muon if name.endswith((".qkv", ".out", ".up", ".down"))]


def test_router_metrics_start_at_rest_and_then_move():
    weights, step = made({"model.mhc.streams": 3, "model.mhc.loops": 2})
    metrics = RouterMetrics(weights)
    rest = {"router_weight_drift": 0, "router_bias_drift": 0, "mix_gain_forward": 1, "mix_gain_backward": 1}
    assert metrics(batch_of(1)) == pytest.approx(rest, abs=1e-5)
    for number in (1, 2):
        step(batch_of(), number, 0.01)
    moved = metrics(batch_of(1))
    assert min(moved["router_weight_drift"], moved["router_bias_drift"]) > 1e-4


def test_later_mixes_multiply_from_the_left():
    first, second = [[1, 2], [0, 1]], [[3, 0], [0, 1]]  # second·first = [[3, 6], [0, 1]]
    assert composed_gains(np.array([first, second], float).reshape(1, 2, 1, 2, 2)) == (9, 7)

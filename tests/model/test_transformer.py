"""The whole model on every back end: against the reference, replayed, recomputed and decoding from its cache."""

from functools import partial
from itertools import count

import numpy as np
import pytest
from autograd import make_vjp

from plait.configs.schema import LoraConfig, ModelConfig
from plait.model.parameters import NO_ADAPTER, Parameters
from plait.model.rope import attention_heads
from plait.model.table import depth
from plait.model.transformer import Pass
from plait.ops.philox import dropout_counter
from plait.ops.types import AdamW, Layout, Muon
from tests import reference
from tests.ops.harness import (  # noqa: F401
    LARGE,
    SEED,
    Rig,
    assert_close,
    dropout_factors,
    every_back_end,
    every_back_ends_ops,
    every_thread_count,
    guarded_buffers,
)

ROWS, SHARED = 37, 1.5
TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2}
MODELS = {
    "plain": {},
    "untied geglu": {"tie_embeddings": False, "activation": "geglu", "rope_theta": 50.0, "norm_eps": 0.1},
    "gelu odd hidden": {"activation": "gelu", "hidden": 21},
    "plain loops": {"dropout": 0.2, "hidden": 13, "mhc": {"layers": (1, 2), "loops": 2}},
    "2 streams": {"mhc": {"streams": 2}},
    "3 streams in a range": {"layers": 3, "mhc": {"streams": 3, "layers": (1, 2), "iters": 3, "pre_scale": 0.5}},
    "4 streams": {"layers": 1, "mhc": {"streams": 4}},
    "qwen": {"qkv_bias": True, "head_size": 14, "rope_scaling": {"factor": 8, "original_context": 100}},
    "gemma": {
        **{"activation": "geglu", "qk_norm": True, "post_norm": True, "embedding_scale": 7.7, "score_scale": 0.2},
        **{"window": 6, "full_layers": [1], "window_rope_theta": 30.0, "rope_scaling": {"factor": 2}},
    },
    "everything": {"dropout": 0.2, "hidden": 21, "mhc": {"streams": 2, "layers": (0, 1), "loops": 2}},
}
if LARGE:
    MODELS["wide"] = {"dim": 384, "hidden": 1024, "seq_len": 515, "dropout": 0.1, "mhc": {"streams": 2}}


def configure(name, **changes):
    small = {"dim": 60, "layers": 2, "heads": 6, "kv_heads": 2, "hidden": 40, "seq_len": 23}
    return ModelConfig(**small | MODELS[name] | changes)


def random_model(rig, config, trainable=True, lora=NO_ADAPTER):
    """The weights on the back end and in float64. Gains are not 1, and routers are not 0."""
    weights, values = Parameters(rig.ops, config, ROWS, trainable, lora=lora), {}
    for name, parameter in weights.table.items():
        shape = parameter.shape
        scale = 0.5 * shape[1] ** -0.5 if len(shape) == 2 else 0.3
        values[name] = rig.rounded(rig.normal(*shape, scale=scale, mean=name.endswith("norm")))
        weights.write(name, values[name])
    return weights, {name: value.astype(np.float64) for name, value in values.items()}


def random_batch(rig, config, step=1, segments=True, batch=3):
    """The arguments of `backward`."""
    shape = (batch, config.seq_len)
    counted = rig.normal(*shape, mean=0.5) * (rig.random.random(shape) < 0.8) / np.float32(np.prod(shape))
    starts = rig.starts(*shape) if segments else None
    return rig.ids(ROWS, *shape), rig.ids(ROWS, *shape), counted, starts, dropout_counter(SEED, step, 0)


def backward(weights, tokens, targets, counted, starts, counter, fresh=True, recompute=False, batch=3):
    ops, config = weights.ops, weights.config
    if fresh:
        ops.zero_gradients(weights.trained)
    layout = Layout(batch, config.seq_len, starts)
    x, back = Pass(weights, layout, training=True, recompute=recompute, counter=counter).forward(tokens)
    log_p, dx = ops.cross_entropy(weights.head, x, targets, counted, SHARED)
    back(dx)
    return (log_p,)


def direct(ops, function):
    """`function` with the arguments of a captured one."""
    return lambda *arrays: function(*(None if array is None else ops.input(array) for array in arrays))


def expected_backward(values, config, tokens, targets, counted, starts, counter, adapter_scale=1.0):
    def scores(values):
        masks = (dropout_factors(config.dropout, site, counter, (config.dim, tokens.size)) for site in count())
        logits = reference.model(values, config, tokens, starts, masks, adapter_scale)
        return reference.log_probabilities(logits, targets, SHARED)

    pull_back, log_p = make_vjp(scores)(values)
    return log_p, pull_back(-counted.ravel().astype(np.float64))


def assert_gradients(weights, expected):
    """One router's gradient is a few sums that nearly cancel, so in bf16 the routers are judged together."""
    precision = weights.ops.precision
    found = {name: weights.read(name, "gradient") for name in weights if weights[name].spec.trains}
    pooled = [name for name in found if precision == "bf16" and ".router." in name]
    for name in (name for name in found if name not in pooled):
        assert_close(found[name], expected[name], TOLERANCE[precision], name)
    if pooled:
        routers = (np.concatenate([arrays[name].ravel() for name in pooled]) for arrays in (found, expected))
        assert_close(*routers, TOLERANCE[precision], "routers")


def snapshot(weights, slots):
    return {(name, slot): weights.read(name, slot).copy() for name in weights for slot in slots}


@pytest.mark.parametrize("name", MODELS)
def test_value_and_gradient(rig, ops, name):
    config = configure(name)
    (weights, values), batch = random_model(rig, config), random_batch(rig, config, segments=name != "plain")
    (log_p,) = direct(ops, partial(backward, weights))(*batch)
    expected, gradients = expected_backward(values, config, *batch)
    rig.close(log_p, expected, "log-probabilities", TOLERANCE[ops.precision])
    assert_gradients(weights, gradients)


@pytest.mark.parametrize("name, rank", [("qwen", 3), ("gemma", 8), ("gelu odd hidden", 1), ("everything", 5)])
def test_value_and_gradient_with_adapters(rig, ops, name, rank):
    config = configure(name)
    (weights, values), batch = random_model(rig, config, lora=LoraConfig(rank=rank, alpha=1)), random_batch(rig, config)
    (log_p,) = direct(ops, partial(backward, weights))(*batch)
    expected, gradients = expected_backward(values, config, *batch, 1 / rank)
    rig.close(log_p, expected, "log-probabilities", TOLERANCE[ops.precision])
    assert_gradients(weights, gradients)
    norm = np.sqrt(sum(np.sum(gradients[weight.spec.name] ** 2) for weight in weights.trained))
    rig.close(ops.gradient_norm(weights.trained), np.array([norm]), "norm", TOLERANCE[ops.precision])


@pytest.mark.parametrize("precision", TOLERANCE)
@every_thread_count
def test_a_model_large_enough_to_share_out_is_right_and_repeats_its_bits(device, threads, precision):
    rig, config = Rig(device, precision, threads), configure("everything", dim=96, hidden=136, seq_len=270)
    (weights, values), batch, results = random_model(rig, config), random_batch(rig, config), []
    run = rig.ops.capture(partial(backward, weights))
    for _ in range(3):
        results.append([rig.ops.numpy(run(*batch)[0]), snapshot(weights, ["gradient"])])
        np.testing.assert_equal(results[-1], results[0])
    assert_gradients(weights, expected_backward(values, config, *batch)[1])


@pytest.mark.parametrize("name", ["untied geglu", "everything"])
def test_passes_add_up_until_the_gradients_are_zeroed(rig, ops, name):
    config = configure(name)
    weights, values = random_model(rig, config)
    first, later = (ops.capture(partial(backward, weights, fresh=fresh)) for fresh in (True, False))
    for step in (1, 2):
        batches = [random_batch(rig, config, step) for _ in range(3)]
        for run, batch in zip((first, later, later), batches, strict=True):
            run(*batch)
        parts = [expected_backward(values, config, *batch)[1] for batch in batches]
        assert_gradients(weights, {name: sum(part[name] for part in parts) for name in weights})


@pytest.mark.parametrize("name", ["plain loops", "everything"])
def test_recomputing_changes_no_bit(rig, ops, name):
    config = configure(name)
    (weights, _), batch, results = random_model(rig, config), random_batch(rig, config), []
    for recompute in (False, True):
        (log_p,) = ops.capture(partial(backward, weights, recompute=recompute))(*batch)
        results.append([ops.numpy(log_p), snapshot(weights, ["gradient"])])
    np.testing.assert_equal(*results)


def train_step(weights, optimizer, rates, *batch):
    ops, everything = weights.ops, list(weights.values())
    (log_p,), norm = backward(weights, *batch), ops.gradient_norm(everything)
    matrices = [name for name in weights if optimizer == "muon" and weights.table[name].projection]
    if matrices:
        ops.muon([weights[name] for name in matrices], norm, rates, Muon(0.95, 5, 0.1, 0.5))
    ops.adamw(
        [weights[name] for name in weights if name not in matrices], norm, rates, AdamW(0.9, 0.95, 1e-8, 0.1, 0.5)
    )
    return log_p, norm


@pytest.mark.parametrize("name, optimizer", [("plain", "muon"), ("everything", "adamw")])
def test_replayed_steps_equal_direct_ones_bit_for_bit(rig, ops, name, optimizer):
    """Tokens, rates and the random counter change at every step, and a weight is written between two."""
    config, results = configure(name), []
    batches = [random_batch(rig, config, step) for step in (1, 2, 3, 4)]
    for wrap in (partial(direct, ops), ops.capture):
        weights = Parameters(ops, config, ROWS, trainable=True)
        weights.initialise(SEED)
        run, outputs = wrap(partial(train_step, weights, optimizer)), []
        for step, batch in enumerate(batches, 1):
            rates = np.float32([0.01 * step, 1 - 0.9**step, 1 - 0.95**step])
            outputs.append([ops.numpy(tensor) for tensor in run(rates, *batch)])
            weights.write("embedding", weights.read("embedding") * np.float32(0.9))
        results.append([outputs, snapshot(weights, ["value", "mean", "variance"])])
        assert np.isfinite(outputs[-1][1]) and outputs[-1][1] > 0
        for padded in (weight for weight in weights if weight.endswith((".up", ".down"))):
            assert np.count_nonzero(ops.read(weights[padded])) == np.count_nonzero(weights.read(padded))
    np.testing.assert_equal(*results)


def logits(weights, shape, tokens, past=None, caches=(), capacity=0):
    layout = Layout(*shape, past=past, capacity=capacity)
    x, _ = Pass(weights, layout, caches=caches).forward(tokens)
    return (weights.ops.logits(weights.head, x),)


@pytest.mark.parametrize("streams", [2, 3, 4])
def test_streams_start_as_the_plain_model(rig, ops, streams):
    tokens, found = rig.ids(ROWS, 3, 23), []
    for n in (1, streams):
        weights = Parameters(ops, configure("plain", mhc={"streams": n}), ROWS, trainable=False)
        weights.initialise(SEED)
        found.append(ops.numpy(logits(weights, tokens.shape, ops.input(tokens))[0]))
    assert_close(*found, rig.tolerance)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", ["untied geglu", "gemma", "everything"])
def test_cached_decoding_gives_the_full_passs_logits(rig, ops, name, batch):
    """The reference has no dropout here, and so neither may a pass without a counter."""
    config, chunks = configure(name), [1, 1, 5, 64, 1, 5, 1]
    (weights, values), tokens = random_model(rig, config, trainable=False), rig.ids(ROWS, batch, sum(chunks))
    expected, tolerance = reference.model(values, config, tokens), TOLERANCE[ops.precision]
    rig.close(logits(weights, tokens.shape, ops.input(tokens))[0], expected, "full pass", tolerance)

    caches = [ops.cache(batch, sum(chunks), attention_heads(config)) for _ in range(depth(config))]
    runs = {n: ops.capture(partial(logits, weights, (batch, n), caches=caches, capacity=sum(chunks))) for n in chunks}
    for past, n in zip(np.cumsum([0, *chunks[:-1]]), chunks, strict=True):
        (found,) = runs[n](tokens[:, past : past + n].copy(), np.int32([past] * batch))
        wanted = expected.reshape(ROWS, batch, -1)[:, :, past : past + n].reshape(ROWS, -1)
        rig.close(found, wanted, f"{n} after {past}", tolerance)


@pytest.mark.parametrize("batch, length", [(1, 1), (1, 23), (3, 70)])
def test_fp32_reads_a_model_that_is_held_in_bf16_exactly(batch, length):
    rig, config = Rig("cpu", "fp32"), configure("qwen")
    weights = Parameters(rig.ops, config, ROWS, trainable=False, storage="bf16")
    weights.initialise(SEED)
    assert weights.head.value.kind == "bf16"
    values, tokens = {name: weights.read(name).astype(float) for name in weights}, rig.ids(ROWS, batch, length)
    caches = [rig.ops.cache(batch, length, attention_heads(config)) for _ in range(depth(config))]
    (found,) = logits(weights, tokens.shape, *map(rig.ops.input, (tokens, np.zeros(batch, np.int32))), caches, length)
    rig.close(found, reference.model(values, config, tokens))


def test_packed_records_score_as_they_would_alone(rig, ops):
    config, cut = configure("2 streams"), 9
    weights, values = random_model(rig, config)
    tokens, targets, counted, _, counter = random_batch(rig, config)
    starts = np.tile(np.where(np.arange(config.seq_len) < cut, 0, cut).astype(np.int32), (3, 1))
    (log_p,) = direct(ops, partial(backward, weights))(tokens, targets, counted, starts, counter)
    alone = reference.log_probabilities(reference.model(values, config, tokens[:, cut:]), targets[:, cut:], SHARED)
    assert_close(ops.numpy(log_p).reshape(3, -1)[:, cut:].ravel(), alone, TOLERANCE[ops.precision])


@pytest.mark.parametrize("spoilt", ["attention.qkv", "attention.router.bias", "feed_forward.up", "feed_forward.norm"])
def test_one_nan_weight_reaches_the_loss_and_the_norm(rig, ops, spoilt):
    config, name = configure("2 streams"), f"layers.1.{spoilt}"
    weights, values = random_model(rig, config)
    values[name].flat[5] = np.nan
    weights.write(name, values[name].astype(np.float32))
    (log_p,) = direct(ops, partial(backward, weights))(*random_batch(rig, config))
    assert np.isnan(ops.numpy(log_p).sum()) and np.isnan(ops.numpy(ops.gradient_norm(list(weights.values()))))

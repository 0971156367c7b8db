"""What the Metal back end owes beyond the conformance suite."""

import gc
import json

import mlx.core as mx
import numpy as np
import pytest

from plait.configs.schema import Config
from plait.ops.metal import head
from plait.ops.metal.operations import MetalOps
from plait.training.hardware.device_check import trial
from plait.training.hardware.ranks import Ranks
from plait.training.planning.memory import estimate
from plait.training.update.synthetic import SyntheticRun
from tests.ops.harness import assert_close, opened

TINY = {"model.dim": 16, "model.layers": 1, "model.heads": 2, "model.seq_len": 8, "train.batch_size": 2}


@pytest.fixture(autouse=True)
def exact_memory():
    """MLX recycles buffers of up to twice the size asked for, and which are free depends on its threads' timing."""
    gc.collect()
    limit = mx.set_cache_limit(0)
    mx.clear_cache()
    yield
    mx.set_cache_limit(limit)


def trainer(keys, rows=32):
    return SyntheticRun(opened("metal", "fp32"), Config.of(TINY, keys), rows)


def memory_of(run):
    """The most that `run` holds at once."""
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    result = run()
    mx.synchronize()
    return result, mx.get_peak_memory() - before


def test_twelve_steps_with_dropout_streams_and_loops_follow_the_cpu():
    found, expected = (trial(opened(name, "fp32"), steps=12) for name in ("metal", "cpu"))
    np.testing.assert_allclose(found[:2], expected[:2], rtol=1e-3)


def test_a_thousand_steps_are_traced_once_and_memory_stays_flat(monkeypatch):
    """No step's result is read, which is when a lazy graph would grow."""
    traces, places = [], MetalOps.positions
    monkeypatch.setattr(MetalOps, "positions", lambda *arguments: traces.append(1) or places(*arguments))
    run = trainer({"model.dropout": 0.1})
    held = {}
    for number in range(1, 1001):
        run.step(1e-2 / number, measure=False)
        if number in (10, 1000):
            mx.synchronize()
            held[number] = mx.get_active_memory()
    assert len(traces) == 1
    assert held[1000] <= held[10]
    assert memory_of(run.step)[1] < 1 << 20


def test_the_head_in_chunks_gives_the_same_step_in_less_memory(monkeypatch):
    results, keys = [], {"model.seq_len": 64, "train.batch_size": 32}
    for limit in (1 << 25, 1 << 16):
        monkeypatch.setattr(head, "LOGITS_AT_ONCE", limit)
        run = trainer(keys, rows=2001)
        measured, memory = memory_of(run.step)
        results.append((np.array(measured), run.weights.read("embedding", "gradient"), memory))
    whole, chunked = results
    assert_close(chunked[0], whole[0], 1e-5)
    assert_close(chunked[1], whole[1], 1e-5)
    assert chunked[2] < whole[2] / 2


def test_the_same_tokens_take_the_same_memory_in_a_longer_context():
    shapes = [
        {"model.dim": 32, "model.heads": 1, "model.seq_len": n, "train.batch_size": 2048 // n} for n in (256, 2048)
    ]
    short, long = (memory_of(trainer(keys).step)[1] for keys in shapes)
    assert long < 1.25 * short


@pytest.mark.parametrize(
    "keys, rows",
    [
        ({"model.dim": 64, "model.layers": 6, "model.seq_len": 512}, 32),
        ({"model.seq_len": 512}, 20_000),
        ({"model.dim": 256, "model.layers": 4, "optim.name": "adamw"}, 32),
    ],
    ids=["context", "vocabulary", "weights"],
)
def test_the_estimate_is_within_a_fifth_of_the_peak(keys, rows):
    need = estimate(opened("metal", "fp32"), Config.of(TINY, keys), rows, Ranks())
    assert need.state + need.activations == pytest.approx(memory_of(lambda: trainer(keys, rows).step())[1], rel=0.2)


def test_recomputing_saves_memory_although_mlx_merges_repeated_work():
    keys = {"model.layers": 12, "model.seq_len": 64, "train.batch_size": 16}
    kept, recomputed = (memory_of(lambda r=r: trainer(keys | {"train.recompute": r}).step())[1] for r in (False, True))
    assert recomputed < kept / 2


@pytest.mark.parametrize("trained_on", ["cpu", "metal"])
def test_a_checkpoint_samples_and_evaluates_alike_on_both_back_ends(plait, tmp_path, trained_on):
    (tmp_path / "book.txt").write_text("It is a truth universally acknowledged. " * 100)
    keys = TINY | {
        "data.tokenizer": "char",
        "model.mhc.streams": 2,
        "train.steps": 100,
        "optim.lr": 0.02,
        "optim.warmup": 0,
    }
    flags = [word for key, value in keys.items() for word in (f"--{key}", value)]
    plait("train", "--data", "book.txt", "--out", "run", "--device", trained_on, "--precision", "fp32", *flags)
    losses, texts = [], []
    for name in ("cpu", "metal"):
        hardware = ("--device", name, "--precision", "fp32")
        losses.append(json.loads(plait("eval", "run", "--json", *hardware).stdout)["loss"])
        texts.append(plait("sample", "run", "--prompt", "It", "--tokens", 30, "--temperature", 0, *hardware).stdout)
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and losses[0] < 2.5
    assert texts[0] == texts[1] and len(texts[0]) > 30

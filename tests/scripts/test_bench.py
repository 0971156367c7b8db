import json

import pytest

from tests.training.runs import MACHINE, SHAPE


def test_the_figures_are_those_of_the_model(plait):
    flags = ["--train.batch_size", 4, "--model.hidden", 64, "--data.vocab_size", 100, "--json"]
    found = json.loads(plait("bench", *SHAPE, *MACHINE, *flags).stdout)
    matrices = 100 * 32 + 2 * (4 * 32 * 32 + 3 * 32 * 64)
    assert found["parameters"] == matrices + 5 * 32
    assert found["gflops"] * 1e9 / found["tokens_per_s"] == pytest.approx(6 * (matrices + 2 * 32 * 16))
    assert {"weight_gradient", "attend_backward", "adamw"} <= {op["op"] for op in found["ops"]}


def test_a_model_too_large_for_memory_is_refused(plait):
    assert "Reduce model.dim" in plait("bench", "--model.dim", 1 << 20, *MACHINE, status=2).stderr


def test_init_is_refused_rather_than_ignored(plait):
    assert "--model.dim" in plait("bench", "--init", "runs/mine", status=2).stderr

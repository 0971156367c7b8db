import json

import pytest

from tests.training.runs import MACHINE, SHAPE


def test_the_figures_agree_with_each_other(plait):
    found = json.loads(plait("bench", *SHAPE, *MACHINE, "--train.batch_size", 4, "--json").stdout)
    assert found["tokens_per_s"] * found["ms"] / 1e3 == pytest.approx(4 * 16)
    assert found["ops"]


def test_a_model_too_large_for_memory_is_refused(plait):
    assert "Reduce model.dim" in plait("bench", "--model.dim", 1 << 20, *MACHINE, status=2).stderr


def test_init_is_refused_rather_than_ignored(plait):
    assert "--model.dim" in plait("bench", "--init", "runs/mine", status=2).stderr

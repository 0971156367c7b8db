import math

import pytest

from plait.configs.schema import Config
from plait.training.update.schedule import learning_rate, replanned, with_length


def plan(schedule, steps=110, **more):
    return Config.of({"optim.schedule": schedule, "optim.lr": 1.0, "optim.warmup": 10, "train.steps": steps}, more)


def rates(config, end=None):
    return [learning_rate(config, step) for step in range(1, (end or config.train.steps) + 1)]


@pytest.mark.parametrize(
    ("schedule", "at_35", "at_80", "at_end"),
    [
        ("cosine", 0.1 + 0.45 * (1 + math.cos(math.pi / 4)), 0.1 + 0.45 * (1 + math.cos(0.7 * math.pi)), 0.1),
        ("linear", 0.75, 0.3, 0.0),
        ("wsd", 1.0, 0.5, 0.0),
        ("constant", 1.0, 1.0, 1.0),
    ],
)
def test_shapes(schedule, at_35, at_80, at_end):
    found = [learning_rate(plan(schedule), step) for step in (1, 10, 35, 80, 110)]
    assert found == pytest.approx([0.1, 1.0, at_35, at_80, at_end])


def test_min_lr_is_where_the_rate_ends():
    assert learning_rate(plan("linear", **{"optim.min_lr": 0.25}), 110) == 0.25


@pytest.mark.parametrize("total", [70, 300])
def test_a_replan_keeps_the_past_and_goes_on_to_the_end_without_a_jump(total):
    before = plan("linear")
    after = rates(replanned(before, 60, total))
    assert after[:60] == rates(before, 60)
    assert after[60:] == pytest.approx([0.5 * (total - step) / (total - 60) for step in range(61, total + 1)])


def test_a_replan_that_ends_inside_the_warm_up_still_decays():
    assert rates(replanned(plan("linear"), 3, 8)) == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.4, 0.2, 0.0])


def test_lengthening_after_the_decay_warms_up_again():
    before = plan("cosine")
    after = rates(with_length(before, 110, 220))
    assert after[:110] == rates(before)
    assert after[110:] == pytest.approx(rates(before))


@pytest.mark.parametrize(("schedule", "step"), [("constant", 110), ("wsd", 40), ("cosine", 7)])
def test_lengthening_before_the_decay_gives_the_longer_run(schedule, step):
    assert with_length(plan(schedule), step, 500) == plan(schedule, 500)


def test_shortening_decays_sooner_from_where_the_rate_is():
    after = rates(with_length(plan("wsd"), 40, 45))
    assert after[39] == 1.0
    assert after[39:] == sorted(after[39:], reverse=True)
    assert after[-1] == 0.0

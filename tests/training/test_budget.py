import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.configs.errors import UserError
from plait.configs.schema import Config
from plait.formats.families import FAMILIES
from plait.formats.fit import nearest
from plait.formats.llama2c import HARD_CODED
from plait.training.pacing import Pace
from plait.training.planning import budget

SET_BY_THE_USER = [
    {},
    {"model.dim": 200},
    {"model.heads": 7},
    {"model.kv_heads": 3},
    {"model.mhc.streams": 2, "model.mhc.layers": (3, 9)},
    {"optim.name": "adamw", "optim.lr": 0.0, "train.accumulate": 64, "model.seq_len": 5, "model.dropout": 0.0},
]


@settings(max_examples=40)
@given(st.sampled_from(SET_BY_THE_USER), st.floats(0.5, 10), st.floats(7, 19))
def test_the_rule_gives_a_valid_config_and_leaves_the_users_keys_alone(keys, log_tokens, log_flops):
    chosen = budget.choose(keys, round(10**log_tokens), 1000, 10**log_flops)
    assert not chosen.keys() & keys.keys()
    assert keys.items() <= Config.of(keys, chosen).flat().items()


def test_more_time_buys_a_larger_model_and_less_data_more_dropout():
    short, long = (budget.choose({}, 10**9, 4096, flops) for flops in (3e13, 3e15))
    assert long["model.dim"] > short["model.dim"]
    assert short["model.dropout"] == 0 < budget.choose({}, 10**5, 512, 3e13)["model.dropout"]


@pytest.mark.parametrize(
    "keys, family",
    [
        ({}, "qwen3"),
        ({"model.layers": 3, "data.tokenizer": "char"}, "qwen3"),
        ({"model.dim": 128}, "llama"),
        ({"model.qk_norm": False}, "llama"),
        ({"model.qkv_bias": True}, "qwen2"),
    ],
)
def test_the_chosen_model_is_of_a_stock_family(keys, family):
    model = Config.of(budget.choose(keys, 10**7, 4096, 4e13), keys).model
    found, obstacles = nearest(model, FAMILIES)
    assert (found.model_type, obstacles) == (family, [])


@pytest.mark.parametrize("tokenizer", ["sentencepiece", "/models/tokenizer.model"])
def test_a_tokenizer_that_llama2c_may_read_gets_a_model_that_it_runs(tokenizer):
    keys = Config.of(budget.choose({"data.tokenizer": tokenizer}, 10**7, 4096, 4e13)).model.flat()
    assert not keys["qk_norm"] and HARD_CODED.items() <= keys.items()


@pytest.mark.parametrize("key, value", [("lora.rank", 4), ("train.rehearsal", 0.2)])
def test_a_key_for_trained_models_needs_one(key, value):
    with pytest.raises(UserError, match=f"{key}.*--init"):
        budget.stand_in({key: value})


def test_a_narrow_model_stays_shallow():
    assert budget.choose({"model.dim": 32}, 10**7, 256, 4e13)["model.layers"] == 3


def paced(total, deadline, pace):
    """The time at which a run ends whose steps take `pace(now)`."""
    pacer, step, now = Pace(0, evaluation_steps=0, parameters=0), 0, 0.0
    while step < total:
        step, now = step + 1, now + pace(now)
        if pacer.due <= step < total:
            total = pacer.total(step, total, now, deadline)
    return now


@pytest.mark.parametrize("guess", [3, 6000, 10**6])
@pytest.mark.parametrize("later_pace", [0.005, 0.01, 0.03])
def test_the_pacer_ends_on_time_from_any_guess_and_through_a_change_of_speed(guess, later_pace):
    assert paced(guess, 60, lambda now: 0.01 if now < 30 else later_pace) == pytest.approx(60, rel=0.04)


def test_an_hour_that_slows_a_little_ends_within_seconds_of_its_time():
    assert paced(5000, 3600, lambda now: 0.7 + 0.02 * now / 3600) == pytest.approx(3600, abs=3)

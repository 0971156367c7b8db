import pytest

from plait.configs import loader
from plait.configs.errors import UserError
from plait.configs.schema import Config
from plait.data.trained import plain_bytes
from plait.data.vocabulary import Vocabulary
from plait.formats.checkpoint import Checkpoint
from plait.training.planning import planner

LENGTH = {"train.steps", "train.eval_every", "optim.warmup"}


def planned(given, source=None, rows=512, longest_record=None, room=10**6, tokens=10**6):
    window, windows = lambda limit: min(limit, longest_record or 512), lambda seq_len: tokens // seq_len
    data = planner.DataSize(tokens, 10**5, rows, bool(longest_record), window, windows)
    machine = planner.Machine(1e12, lambda config: min(config.model.context, room), lambda config: {})
    return planner.plan(given | ({"init": "a/b"} if source else {}), data, machine, source).config


def source(progress=None, **keys):
    config = Config.of({"model.seq_len": 64, "model.context": 8192}, keys)
    return Checkpoint(config, plain_bytes(), Vocabulary.full(512), None, progress=progress or {})


@pytest.mark.parametrize("length", [{"train.steps": 500}, {"train.steps": 10**6}, {"train.epochs": 3}])
@pytest.mark.parametrize("start", [None, source()])
def test_a_length_changes_nothing_but_the_length(length, start):
    without, with_length = planned({}, start).flat(), planned(length, start).flat()
    assert {"train.steps"} <= {name for name in without if without[name] != with_length[name]} <= LENGTH


def test_minutes_give_the_same_kind_of_recipe_at_their_own_size():
    steps, short, long = (
        planned(keys) for keys in ({"train.steps": 5}, {"train.minutes": 1e-320}, {"train.minutes": 9})
    )
    assert {(each.optim.name, each.optim.schedule) for each in (steps, short, long)} == {("muon", "wsd")}
    assert short.model.dim < long.model.dim


@pytest.mark.parametrize("name", loader.presets())
def test_a_preset_leaves_no_choice_to_the_planner_but_the_plain_rate(name):
    given = loader.load(name) | {"train.steps": 2000}
    written, found = Config.of(given).flat(), planned(given).flat()
    resolved = {"train.eval_every", "train.eval_tokens", "optim.min_lr", "lora.rank", *["optim.lr"] * (name == "plain")}
    assert {key for key in written if written[key] != found[key]} <= resolved
    assert planner.vocabulary(given, None, 0) == {}


def test_the_vocabulary_follows_the_corpus():
    small, large = (planner.vocabulary({}, lambda size=size: size, 0)["data.vocab_size"] for size in (10**4, 10**7))
    assert small < large


def test_the_context_is_the_sources_and_the_window_holds_what_it_and_the_memory_allow():
    models = [
        planned({}, source(), longest_record=96).model,
        planned({}, source(), longest_record=3000).model,
        planned({}, source(), longest_record=9000).model,
        planned({}, source(), longest_record=3000, room=2000).model,
    ]
    assert [(model.seq_len, model.context) for model in models] == [(n, 8192) for n in (512, 3000, 8192, 2000)]
    assert planned({"model.seq_len": 9000}, source()).model.context == 9000
    assert planned({}, longest_record=3000).model.context == 3000
    with pytest.raises(UserError, match="is longer than"):
        planned({"model.seq_len": 64, "model.context": 32})


@pytest.mark.parametrize(
    ("given", "start", "rows", "expected"),
    [
        ({}, source(), 512, (16, 16, 2e-3)),
        ({"lora.rank": 4}, source(), 512, (4, 4, 2e-3)),
        ({"lora.rank": 0}, source(), 512, (0, None, 4e-4)),
        ({}, source({"step": 5}), 512, (0, None, 4e-4)),
        ({}, source({"step": 5}, **{"model.layers": 200}), 512, (16, 16, 2e-3)),
        ({}, source({"step": 5}, **{"model.layers": 200}), 513, (0, None, 4e-4)),
        ({}, source({"step": 5}, **{"lora.rank": 8, "lora.alpha": 32}), 512, (8, 32, 2e-3)),
    ],
)
def test_what_a_fine_tune_trains(given, start, rows, expected):
    config = planned(given, start, rows)
    assert (config.lora.rank, config.lora.alpha, config.optim.lr) == expected


@pytest.mark.parametrize("key", ["model.qk_norm", "model.qkv_bias", "model.post_norm"])
def test_a_switch_that_the_weights_lack_is_refused(key):
    with pytest.raises(UserError, match=key):
        planned({key: True}, source())


@pytest.mark.parametrize(("tokens", "steps", "batch"), [(2000, 30, 1), (25_000, 150, 1), (10**7, 1954, 10)])
def test_a_small_file_of_answers_gets_more_epochs_and_a_large_one_larger_steps(tokens, steps, batch):
    train = planned({}, source(), longest_record=96, tokens=tokens).train
    assert (train.steps, train.batch_size) == (steps, batch)

"""What a fine-tune adds to training: rehearsal, preferences, and a judgement by its answers."""

import json
import math

import numpy as np
import pytest

import plait
from plait.data.chat import for_chat
from plait.formats.export import export
from plait.scripts import closing
from plait.training.scoring.answers import comparable
from plait.training.update.step import Step
from tests.cli import run_plait
from tests.data.helpers import save
from tests.formats.models import random_model, tokenizer_of
from tests.training.runs import MACHINE, QUICK, WORDS, assert_same_run, metrics, series

ASKED = [f"{first} {second}" for first in WORDS[:6] for second in WORDS[:8]]
ANSWERS = [{"prompt": text, "completion": "very well"} for text in ASKED]
PAIRS = [{"prompt": text, "chosen": "very well", "rejected": "not at all"} for text in ASKED]
MARKED = [row | changes for row in ANSWERS for changes in ({}, {"completion": "not at all", "weight": -1})]


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    model = random_model(for_chat(tokenizer_of("bpe")), context=256)
    return export(model, tmp_path_factory.mktemp("chatty") / "model")[0]


def tuned(source, folder, rows, name="run", **keys):
    keys = QUICK | {"model.seq_len": 96, "train.steps": 12, "optim.lr": 3e-3, "data.val_fraction": 0.2} | keys
    return plait.train(**keys, init=source, data=save(folder / "rows.jsonl", rows), out=folder / name)


@pytest.mark.parametrize("rank", [0, 4])
def test_pairs_start_level_and_end_preferred(chatty, tmp_path, rank):
    run = tuned(chatty, tmp_path, PAIRS, **{"lora.rank": rank})
    assert [series(run, name)[0] for name in ("loss", "val_loss")] == pytest.approx([math.log(2)] * 2)
    assert series(run, "val_preference_accuracy")[-1] == 1
    model = plait.load(run, precision="fp32")
    assert model.evaluate()["preference_loss"] == pytest.approx(min(series(run, "val_loss")), rel=1e-4)
    swapped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in PAIRS]
    assert model.evaluate(save(tmp_path / "swapped.jsonl", swapped))["preference_accuracy"] == 0


def test_a_bad_answer_fades_and_the_good_one_is_learned(chatty, tmp_path):
    run = tuned(chatty, tmp_path, MARKED, **{"train.steps": 60, "lora.rank": 0, "optim.lr": 1e-2})
    assert min(series(run, "loss")) > 0 and series(run, "val_preference_accuracy")[-1] == 1
    assert plait.load(run).chat(ASKED[0], temperature=0) == "very well"


@pytest.mark.parametrize(
    ("rows", "keys"),
    [
        (PAIRS, {}),
        (PAIRS, {"lora.rank": 0}),
        (
            ANSWERS,
            {"train.rehearsal": 0.3},
        ),
    ],
)
def test_it_resumes_with_the_same_reference_and_chats(chatty, tmp_path, monkeypatch, rows, keys):
    whole, take = tuned(chatty, tmp_path, rows, "whole", **keys), Step.__call__

    def interrupted(self, batch, step, *others, **named):
        if step == 6:
            raise KeyboardInterrupt
        return take(self, batch, step, *others, **named)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Step, "__call__", interrupted)
        tuned(chatty, tmp_path, rows, **keys)
    assert metrics(tmp_path / "run")[-1]["step"] == 5
    assert_same_run(plait.train(resume=tmp_path / "run"), whole)


def test_rehearsal_takes_its_share_of_the_sequences_and_skips_no_data(chatty, tmp_path, monkeypatch):
    seen, take = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda self, batch, *a, **k: seen.append(batch) or take(self, batch, *a, **k))
    tuned(chatty, tmp_path, ANSWERS, "with", **{"train.rehearsal": 0.25, "train.steps": 4})
    tuned(chatty, tmp_path, ANSWERS, "without", **{"train.steps": 3})
    mixed, plain = (np.concatenate([batch.tokens for batch in part]) for part in (seen[:4], seen[4:]))
    of_the_data = np.concatenate([batch.records.max(1) >= 0 for batch in seen[:4]])
    assert of_the_data.mean() == 0.75
    np.testing.assert_equal(mixed[of_the_data], plain)


def test_rehearsal_needs_a_chat_model_and_beta_needs_bad_answers(chatty, tmp_path):
    with pytest.raises(plait.UserError, match="has no chat template"):
        tuned(export(random_model(), tmp_path / "plain")[0], tmp_path, ANSWERS, **{"train.rehearsal": 0.2})
    with pytest.raises(plait.UserError, match="this has none"):
        tuned(chatty, tmp_path, ANSWERS, **{"train.preference_beta": 0.2})


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (" a\n", "a", True),
        ('{"a": 1, "b": [2.0]}', '{"b":[2],"a":1}', True),
        ('{"a": true}', '{"a": 1}', False),
        ("12345678901234567890.1", "12345678901234567890.2", False),
        ("NaN", "NaN", True),
        ('"a"', "a", False),
        ("A", "a", False),
    ],
)
def test_which_answers_match(first, second, same):
    assert (comparable(first) == comparable(second)) == same


def test_generated_answers_are_those_of_chat(chatty, tmp_path):
    model = plait.load(tuned(chatty, tmp_path, ANSWERS, **{"train.steps": 60, "lora.rank": 0, "optim.lr": 1e-2}))
    expected = ["very well", "very", "very well indeed", "no"]
    rows = [{"prompt": text, "completion": answer} for text, answer in zip(ASKED, expected, strict=False)]
    found = model.evaluate(save(tmp_path / "test.jsonl", rows), generate=True)
    assert found["exact_match"] == 0.25
    assert found["answers"] == [
        {"prompt": row["prompt"], "expected": row["completion"], "got": model.chat(row["prompt"], temperature=0)}
        for row in rows
    ]


def test_a_fine_tune_ends_with_its_answers_before_and_after(chatty, tmp_path):
    flags = ["--lora.rank", 0, "--optim.lr", 0.01, "--train.steps", 60, "--data.val_fraction", 0.1, *MACHINE]
    data = save(tmp_path / "rows.jsonl", ANSWERS)
    done = run_plait("train", "--init", chatty, "--data", data, *flags, "--out", "run", cwd=tmp_path)
    assert done.stdout.count("expected  very well\n  got       very well") == 3
    assert "Exact match: 5 of 5 held-out records, and 0 before tuning." in done.stderr
    assert "On general text" in done.stderr
    assert json.loads(run_plait("eval", "run", "--generate", "--json", cwd=tmp_path).stdout)["exact_match"] == 1
    (tmp_path / "prose.txt").write_text("It was a fine day.")
    assert "needs records" in run_plait("eval", "run", "prose.txt", "--generate", cwd=tmp_path, status=2).stderr


def test_answers_end_in_end_of_text_where_the_markers_row_was_never_trained(tmp_path):
    model = random_model(context=256)
    table, ids = model.read("embedding", "value"), model.tokenizer.specials
    table[ids["<|im_end|>"]] = table[ids["<|im_start|>"]]
    export(model, tmp_path / "base")
    rows = [{"instruction": text, "output": "very well"} for text in ASKED]
    done = run_plait("train", "--init", "base", "--data", save(tmp_path / "a.jsonl", rows), "--preview", cwd=tmp_path)
    assert "[[very well<|endoftext|>]]" in done.stdout and "<|im_end|>" in done.stdout


def test_a_run_in_int8_is_judged_by_its_exact_weights(chatty, tmp_path, monkeypatch):
    run, used = tuned(chatty, tmp_path, ANSWERS, precision="int8"), []
    monkeypatch.setattr(closing, "general_loss", lambda model, tokenizer: used.append(model.ops.precision))
    closing.close(run, plait.load(run).checkpoint.config, [], held_out=True)
    assert len(used) == 2 and "int8" not in used

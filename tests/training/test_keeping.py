"""Nothing that was trained is overwritten or passed over, and a run tells the truth about itself."""

import json
import re
import shutil

import pytest
import yaml

import plait
from plait.training.planning import memory
from plait.training.update.step import Step
from tests.training.runs import QUICK, WORDS, assert_same_run, contents, prose, series, train_tiny


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("base"), **{"train.steps": 20, "train.keep": 1, "model.context": 64})


def tune(base, out, **keys):
    return plait.train(**QUICK | {"init": base, "data": base.parent / "prose.txt", "out": out, "train.steps": 4} | keys)


@pytest.mark.parametrize("deleted", [["last"], ["last", "best"], ["last", "best", "step-00000020"]])
def test_a_run_without_its_last_checkpoint_is_left_as_it_is(base, tmp_path, deleted):
    run = shutil.copytree(base, tmp_path / "run")
    for name in deleted:
        (run / f"{name}.safetensors").unlink()
    before = contents(run)
    with pytest.raises(plait.UserError, match="--init"):
        plait.train(resume=run)
    assert contents(run) == before


@pytest.mark.parametrize(
    "name", ["finished-9.safetensors", "step-00000005.safetensors", "model.safetensors", "a.gguf", "config.yaml"]
)
def test_a_folder_that_holds_a_model_or_a_config_is_no_out(tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text("kept")
    with pytest.raises(plait.UserError, match=name):
        train_tiny(tmp_path)
    assert contents(tmp_path / "run") == {name: b"kept"}


@pytest.mark.parametrize("rank", [0, 2])
def test_a_crash_before_the_first_step_blocks_nothing(base, tmp_path, monkeypatch, rank):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(Step, "__call__", None)
        tune(base, tmp_path / "run", lora={"rank": rank})
    assert series(tune(base, tmp_path / "run"), "step") == [0, 1, 2, 3, 4]


def test_a_tune_that_only_gets_worse_opens_as_itself_with_its_sources_context(base, tmp_path, capsys):
    run = tune(base, tmp_path / "run", optim={"lr": 1}, model={"seq_len": 8})
    assert "no better than" in capsys.readouterr().err
    opened = plait.load(run).checkpoint
    assert (opened.progress["step"], opened.config.model.seq_len, opened.config.model.context) == (4, 8, 64)


def test_adapters_and_routers_resume_exactly(base, tmp_path, capsys):
    keys = {"lora.rank": 4, "model.mhc.streams": 2, "optim.schedule": "constant", "optim.warmup": 1}
    keys |= {"train.eval_every": 2}
    whole, part = tune(base, tmp_path / "whole", **keys), tune(base, tmp_path / "part", **keys, **{"train.steps": 2})
    assert "LoRA adapters of rank 4 and the routers" in capsys.readouterr().err
    assert_same_run(plait.train(resume=part, train={"steps": 4}), whole)
    assert yaml.safe_load((whole / "config.yaml").read_text())["lora"] == {"rank": 4, "alpha": 4}
    assert plait.load(whole / "last.safetensors").evaluate()["loss"] == pytest.approx(
        series(whole, "val_loss")[-1], 1e-3
    )


def test_a_run_that_would_not_fit_takes_the_same_steps_in_more_passes(tmp_path, monkeypatch, capsys):
    def estimate(ops, config, *_):
        return memory.Need(0, config.train.batch_size * (1 if config.train.recompute else 4), 0)

    roomy = train_tiny(tmp_path, "roomy")
    monkeypatch.setattr(memory, "estimate", estimate)
    monkeypatch.setattr(memory, "room", lambda *_: 3)
    tight = train_tiny(tmp_path, "tight")
    assert "plait set train.recompute true, train.batch_size 2, train.accumulate 2" in capsys.readouterr().err
    assert series(tight, "loss") == pytest.approx(series(roomy, "loss"), rel=1e-5)


def test_the_held_out_count_is_the_count_scored(tmp_path, capsys):
    rows = [{"prompt": f"{a} {b}", "completion": f" {a}"} for a in WORDS for b in WORDS]
    held = [*rows[:40], {"prompt": "the " * 50, "completion": " a"}]
    for name, records in (("rows.jsonl", rows[40:]), ("held.jsonl", held)):
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
    data = {"path": tmp_path / "rows.jsonl", "val_path": tmp_path / "held.jsonl"}
    run = train_tiny(tmp_path, data=data, **{"train.eval_tokens": 32})
    said = capsys.readouterr().err
    whole, scored = map(int, re.search(r"(\d+) held out, of which training scores (\d+)", said).groups())
    assert (
        scored < whole == plait.load(run).evaluate()["tokens"] == sum(len(row["completion"]) + 1 for row in rows[:40])
    )
    assert "too long" in said


def test_files_are_scored_in_windows_of_the_context(base, tmp_path):
    model, text = plait.load(base, precision="fp32"), prose(tmp_path, 40)
    assert (
        model.evaluate(text)["loss"]
        == model.evaluate(text, seq_len=64)["loss"]
        != model.evaluate(text, seq_len=16)["loss"]
    )


def test_auto_takes_int8_where_it_pays_but_never_for_full_tuning_or_midway(base, tmp_path, monkeypatch):
    def precision(run):
        return yaml.safe_load((run / "config.yaml").read_text())["precision"]

    begun = train_tiny(tmp_path, "begun", precision="auto")
    monkeypatch.setattr(type(plait.load(base, device="cpu").ops), "eight_bits_pay", lambda *_: True)
    new = train_tiny(tmp_path, "new", precision="auto")
    runs = [tune(base, tmp_path / str(rank), precision="auto", lora={"rank": rank}) for rank in (2, 0)]
    runs += [plait.train(resume=run, train={"steps": 5}) for run in (new, begun)]
    assert [precision(run) == "int8" for run in runs] == [True, False, True, False]
    assert plait.load(new, precision="int8").evaluate()["loss"] == plait.load(new).evaluate()["loss"]

"""Run folders of format 1. fixtures/format-1 was written by de582c8: `tuned` is `new`, tuned until it got worse."""

import shutil
from pathlib import Path

import pytest
import yaml
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import plait
from plait.configs import loader
from tests.training.runs import series

FIXTURE = Path(__file__).parent / "fixtures" / "format-1"
WRITTEN_IN = "/tmp/format-1"


@pytest.fixture
def old(tmp_path):
    """A copy whose paths lead to itself."""
    folder = shutil.copytree(FIXTURE, tmp_path / "old")
    for path in folder.glob("*/config.yaml"):
        path.write_text(path.read_text().replace(WRITTEN_IN, str(folder)))
    for path in folder.glob("*/*.safetensors"):
        with safe_open(path, "numpy") as file:
            header = {name: text.replace(WRITTEN_IN, str(folder)) for name, text in file.metadata().items()}
        save_file(load_file(path), path, header)
    return folder


def test_a_finished_run_scores_as_it_did_exports_and_goes_on(old):
    model = plait.load(old / "new", precision="fp32")
    assert model.evaluate()["loss"] == pytest.approx(series(old / "new", "val_loss")[-1], rel=1e-5)
    assert (model.export(old / "hf") / "model.safetensors").is_file()
    assert series(plait.train(resume=old / "new", train={"steps": 14}), "step") == list(range(1, 15))


def test_a_stopped_run_takes_the_steps_that_it_would_have(old):
    expected = series(old / "new", "loss")
    (old / "new" / "step-00000006.safetensors").replace(old / "new" / "last.safetensors")
    assert series(plait.train(resume=old / "new"), "loss") == pytest.approx(expected, rel=1e-5)


def test_its_config_repeats_it_and_with_init_still_tunes_every_weight(old):
    again = plait.train(old / "new" / "config.yaml", out=old / "again")
    assert series(again, "loss") == pytest.approx(series(old / "new", "loss"), rel=1e-5)
    plait.load(old / "new").export(old / "hf")
    tuned = plait.train(
        old / "tuned" / "config.yaml",
        init=old / "hf",
        out=old / "retuned",
        data={"tokenizer": None, "vocab_size": None},
    )
    config = yaml.safe_load((tuned / "config.yaml").read_text())
    assert loader.load(str(old / "tuned" / "config.yaml"))["train.rehearsal"] == 0
    assert (config["lora"]["rank"], config["model"]["seq_len"], config["model"]["context"]) == (0, 16, 32)


def test_a_tune_goes_on_under_new_rules_says_so_and_gets_its_context_back(old, capsys):
    run = plait.train(resume=old / "tuned", train={"steps": 5})
    assert "rules" in capsys.readouterr().err
    opened = plait.load(run).checkpoint
    assert (opened.progress["step"], opened.config.model.context) == (5, 32)


def test_without_its_source_a_tune_is_given_its_context_with_no_training(old):
    shutil.rmtree(old / "new")
    expected = plait.load(old / "tuned").generate("the", seed=0, tokens=8)
    copy = plait.train(init=old / "tuned", model={"context": 48}, train={"steps": 0}, out=old / "copy")
    for run in (copy, plait.train(resume=old / "tuned", model={"context": 48})):
        model = plait.load(run)
        assert (model.checkpoint.config.model.context, model.generate("the", seed=0, tokens=8)) == (48, expected)

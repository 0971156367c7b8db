"""plait as a library."""

import json
import subprocess
import sys

import pytest

import plait
from plait.training.update.step import Step
from tests.cli import ROOT, environment, run_plait
from tests.training.runs import assert_same_run, prose, train_tiny

SCRIPT = """
import gc, signal, sys, threading
from concurrent.futures import ThreadPoolExecutor

import data, model

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return list(sys.path), handlers, threading.active_count(), gc.get_freeze_count()

before = state()
import plait
assert not {"numpy", "pydantic"} & set(sys.modules)
from plait.model.parameters import Parameters

def models():
    return sum(type(each) is Parameters for each in gc.get_objects())

gc.disable()
keys = dict(data=data.FILE, train={"steps": 3, "batch_size": 2}, device="cpu", threads=2)
run = plait.train(model=model.SHAPE, **keys)
with ThreadPoolExecutor(1) as pool:
    tuned = pool.submit(plait.train, init=run, lora={"rank": 2}, **keys).result()
assert (state(), models()) == (before, 0)
plait.train(resume=run, train={"steps": 4})

loaded = plait.load(tuned, device="cpu", threads=2)
assert isinstance(loaded.generate("she was", tokens=4), str) and loaded.evaluate(data.FILE)["tokens"] > 1000
assert loaded.export("tuned.gguf").is_file() and state() == before
del loaded
assert models() == 0 and sys.modules["data"] is data and callable(plait.train)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    keys = {"data.tokenizer": "byte", "model.context": 128, "train.steps": 30}
    return train_tiny(tmp_path_factory.mktemp("api"), **keys)


def test_a_script_with_its_own_data_and_model_uses_plait_and_is_left_as_it_was(tmp_path):
    (tmp_path / "data.py").write_text(f"FILE = {prose(tmp_path).name!r}")
    (tmp_path / "model.py").write_text("SHAPE = {'dim': 32, 'layers': 2, 'heads': 2, 'seq_len': 16}")
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_the_methods_give_what_the_commands_give(run):
    model, flags, settings = plait.load(run), ["--tokens", 9, "--seed", 3], {"tokens": 9, "seed": 3}
    sample = run_plait("sample", run, "--prompt", "she", *flags, cwd=run).stdout
    assert sample == f"she{model.generate('she', **settings)}\n"
    assert run_plait("chat", run, *flags, stdin="you", cwd=run).stdout == model.chat("you", **settings) + "\n"
    assert model.chat([{"role": "user", "content": "you"}], **settings) == model.chat("you", **settings)
    found = json.loads(run_plait("eval", run, "--json", cwd=run).stdout)
    assert model.evaluate() | {"seconds": 0} == found | {"seconds": 0}


def test_a_list_of_prompts_gives_each_its_own_continuation(run):
    model, prompts = plait.load(run, precision="fp32"), ["she was not very", "", "you"]
    alone = [model.generate(prompt, tokens=6, temperature=0) for prompt in prompts]
    assert model.generate(prompts, tokens=6, temperature=0) == alone and model.generate([]) == []


def test_mistakes_raise_user_errors(run, tmp_path):
    model = plait.load(run)
    for words, call in [
        ("model.dim", lambda: plait.train(model={"dimm": 3})),
        ("whole number", lambda: plait.train(model={"dim": "wide"})),
        ("init", lambda: plait.train(model="owner/name")),
        ("diverged", lambda: train_tiny(tmp_path, optim={"lr": 1e20})),
        ("absent", lambda: plait.load(tmp_path / "absent")),
        ("precision", lambda: plait.load(run, precision="fp4")),
        ("Did you mean tokens", lambda: model.generate(token=5)),
        ("list of messages", lambda: model.chat(["you"])),
        ("context holds 128", lambda: model.chat("you " * 50)),
    ]:
        with pytest.raises(plait.UserError, match=words):
            call()


def test_an_interrupt_saves_the_run(tmp_path, monkeypatch, capsys):
    def interrupted(self, batch, step, *arguments, **options):
        if step == 3:
            raise KeyboardInterrupt
        return take(self, batch, step, *arguments, **options)

    take = Step.__call__
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Step, "__call__", interrupted)
        train_tiny(tmp_path)
    assert "after step 2, and saved. To go on:\n  plait.train(resume=" in capsys.readouterr().err
    assert_same_run(plait.train(resume=tmp_path / "run"), train_tiny(tmp_path, "whole"))


def test_train_py_is_the_command():
    done = subprocess.run([sys.executable, "train.py", "--help"], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.startswith("usage: plait train")

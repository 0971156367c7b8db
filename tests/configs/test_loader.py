import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given as for_all
from hypothesis import strategies as st

from plait.configs import loader, yaml_file
from plait.configs.errors import UserError
from plait.configs.schema import Config
from tests.cli import COMMAND, environment

CLEAN = (
    "model:\n  dim: 64\n  tie_embeddings: false\ntrain:\n  steps: 10000\noptim:\n  lr: 0.0003\n  betas: [0.8, 0.9]\n"
)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(content, name="run.yaml"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def given(*argv):
    return loader.given(loader.config_parser("train", "").parse_args(argv))


def config(*argv):
    return Config.of(given(*argv))


def refusal(*argv):
    with pytest.raises(UserError) as error:
        config(*argv)
    return str(error.value)


@pytest.mark.parametrize("name", loader.presets())
def test_every_preset_loads_and_has_a_length(name):
    assert name == "plain" or config(name).train.steps > 0


def test_austen_is_two_streams_and_adamw():
    austen = config("austen")
    assert (austen.model.mhc.streams, austen.optim.name, austen.data.path) == (2, "adamw", ["bundled:austen"])


def test_flags_beat_the_yaml_which_beats_what_it_extends():
    write("extends: austen\nmodel: {dim: 64, layers: 3}", "configs/base.yaml")
    write("extends: base.yaml\nmodel: {dim: 32}\nseed: 5", "configs/mine.yaml")
    found = config("configs/mine.yaml", "--seed", "0")
    assert (found.seed, found.model.dim, found.model.layers, found.model.mhc.streams) == (0, 32, 3, 2)


def test_given_holds_only_what_the_user_set():
    name = write("model: {dim: 256, hidden: null, layers: 2}")
    assert given(name, "--model.layers", "null", "--optim.lr", "1e-3") == {"model.dim": 256, "optim.lr": 0.001}


def test_defaults_follow_other_keys():
    model = config("--model.dim", "288", "--model.heads", "6", "--model.layers", "5").model
    assert (model.kv_heads, model.hidden, model.head_dim, model.mhc.layers) == (6, 768, 48, (0, 5))


def test_a_length_replaces_an_earlier_one_of_any_kind():
    train = config(write("train: {steps: 50, replans: [[10, 40]]}"), "--minutes", "2").train
    assert (train.steps, train.minutes, train.replans) == (None, 2, [])


def test_spellings_of_flags():
    words = "--train.batch-size 1e1 --data.compact false --train.recompute --model.mhc.layers 1 3 --optim.betas=0.8,0.9"
    assert given(*words.split()) == {
        "train.batch_size": 10,
        "data.compact": False,
        "train.recompute": True,
        "model.mhc.layers": (1, 3),
        "optim.betas": (0.8, 0.9),
    }
    assert given("--optim.name", "AdamW") == {"optim.name": "adamw"}
    assert [Path(path).name for path in given("--data", "a", "b", "--data.path", "c")["data.path"]] == ["a", "b", "c"]


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("0.0003", "3e-4").replace("10000", "1e4"),
        CLEAN.replace("0.0003", "'3E-4'").replace("10000", "10_000"),
        CLEAN.replace("64", "064").replace("10000", "1.0e+4"),
        CLEAN.replace("false", "No").replace("tie_embeddings", "tie-embeddings"),
        CLEAN.replace("[0.8, 0.9]", "(0.8, 0.9)"),
        CLEAN.replace("[0.8, 0.9]", "\n    - 0.8\n    - .9"),
        CLEAN.replace("model:\n  dim: 64\n", "model.dim: 64  # wide enough\n\nmodel:\n"),
        f"---\n{CLEAN}data:\nthreads: None\n",
        CLEAN.replace("\n", " \r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
    ],
)
def test_yaml_as_people_type_and_save_it(typed):
    assert given(write(typed)) == {
        "model.dim": 64,
        "model.tie_embeddings": False,
        "train.steps": 10_000,
        "optim.lr": 0.0003,
        "optim.betas": (0.8, 0.9),
    }


def test_names_that_look_like_other_things_stay_text():
    found = config(write("out: 2024\ndata:\n  path: [no, 1.10]"))
    assert [found.out, *(Path(path).name for path in found.data.path)] == ["2024", "no", "1.10"]


def test_paths_in_a_yaml_start_at_its_folder():
    for name in ("book.txt", "tokenizer.json"):
        write("", f"[a]/{name}")
    yaml = "out: run\ninit: owner/model\ndata: {path: [book.txt, '*.txt'], tokenizer: tokenizer.json}"
    found, here = config(write(yaml, "[a]/run.yaml"), "--data.val_path", "val.txt"), Path.cwd()
    assert found.data.path == [str(here / "[a]/book.txt"), str(here / "[[]a]/*.txt")]
    assert (found.data.val_path, found.data.tokenizer) == ([str(here / "val.txt")], str(here / "[a]/tokenizer.json"))
    assert (found.out, found.init) == (str(Path("[a]/run")), "owner/model")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("model:\n  dimm: 64", ["run.yaml, line 2", "model.dimm", "Did you mean model.dim?"]),
        ("modle:\n  dim: 64", ["line 1", "modle", "Did you mean model?"]),
        ("train:\n  lr: 0.1", ["train.lr", "Did you mean optim.lr?"]),
        ("model:\ndim: 64", ["line 2", "Did you mean model.dim?"]),
        ("model:\n  dim: 64\n  dim: 32", ["line 3", "model.dim is given twice", "line 2"]),
        ("model:\n  dim: 64\nmodel.dim: 32", ["model.dim is given twice"]),
        ("model:\n  dim: 64\nmodel:\n  heads: 2", ["line 3", "model is given twice"]),
        ("model:\n  dim:64", ["line 1", "space after the colon"]),
        ("model:\n\tdim: 64", ["line 2", "tabs"]),
        ("model:\n  dim: 64\n   heads: 2", ["line 3", "indentation"]),
        ("data:\n  text: {title}", ["line 2", "data.text", "quotes"]),
        ("data:\n  path: *.txt", ["line 2", "quotes"]),
        ('data:\n  path: "C:\\Users\\me"', ["line 2", "single quotes"]),
        ("out: 'mine\nseed: 1\n", ["line 1"]),
        ("model:\n  layers: true", ["line 2", "model.layers", "whole number"]),
        ("model:\n  layers: 2.5", ["model.layers", "whole number"]),
        ("optim:\n  lr: nan", ["optim.lr", "finite"]),
        ("optim:\n  betas: 0.9", ["optim.betas", "two numbers"]),
        ("model:\n\xa0\xa0dim: 64", ["line 2", "no-break spaces"]),
        ("- 1\n- 2", ["key: value"]),
        ("extends: austin", ["run.yaml extends austin", "Did you mean austen?"]),
        ("extends: run.yaml", ["circle"]),
        ("out: caf\xe9".encode("latin-1"), ["run.yaml", "UTF-8"]),
        (b"\0\1\2", ["run.yaml", "not YAML"]),
        pytest.param("seed: " + "[" * 100_000, ["nest"], id="deep"),
        ("train:\n  replans: &a [*a]", ["train.replans"]),
        ("out: !!python/object/apply:os.getcwd []", ["out"]),
    ],
)
def test_a_bad_yaml_is_named_by_line_and_key(content, words):
    message = refusal(write(content))
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model.dim 130", ["model.dim (130)", "model.heads (4)"]),
        ("--model.dim 20", ["model.dim (20)", "model.heads (4)", "head size of 5"]),
        ("--model.kv_heads 3", ["model.heads (4)", "model.kv_heads (3)"]),
        ("--model.dropout 1", ["model.dropout", "less than 1"]),
        ("--model.mhc.layers 2 9", ["model.mhc.layers", "model.layers (4)"]),
        ("--model.mhc.layers 2 2", ["model.mhc.layers"]),
        ("--model.mhc.layers 2", ["model.mhc.layers", "two numbers"]),
        ("--model.mhc.streams 5", ["model.mhc.streams"]),
        ("--model.mhc.iters 101", ["model.mhc.iters"]),
        ("--train.steps -1", ["train.steps"]),
        ("--train.steps 5 --minutes 1", ["train.steps and train.minutes"]),
        ("--device tpu", ["device", "'metal'"]),
        ("--model.dimm 3", ["--model.dimm", "Did you mean --model.dim?"]),
        ("--model owner/name", ["--init"]),
        ("--minutes 1e300", ["minutes", "1000000"]),
        ("--train.epochs 1e300", ["train.epochs"]),
        ("--batch-size=3", ["Did you mean --train.batch_size?"]),
        ("--model.dim", ["--model.dim"]),
        ("missing.yaml", ["missing.yaml", "austen"]),
        ("austen other", ["'other'"]),
    ],
)
def test_a_bad_flag_is_named(flags, words):
    message = refusal(*flags.split())
    assert all(word in message for word in words), message


def test_a_huge_file_is_not_read():
    os.truncate(write(""), yaml_file.MAX_BYTES + 1)
    assert "too large" in refusal("run.yaml")


def test_data_given_as_the_config_is_pointed_to_the_flag():
    assert refusal(write("It is: a truth: universally", "book.txt")).startswith("To train on book.txt, put --data")
    assert "after --data" in refusal("book.txt", "other.txt")
    assert "--resume" in refusal(str(Path(write("", "run/config.yaml")).parent))


def test_a_saved_config_keeps_what_followed_other_keys_following():
    saved = write(loader.dump(Config.of({"model.seq_len": 64, "lora.rank": 0})))
    assert [config(saved, "--model.seq_len", length).model.context for length in ("32", "128")] == [32, 128]
    longer = write(loader.dump(Config.of({"model.seq_len": 64, "model.context": 512})))
    assert config(longer, "--model.seq_len", "32").model.context == 512
    tuned = write(loader.dump(Config.of({"init": "a/b", "model.seq_len": 64, "lora.rank": 4, "lora.alpha": 4})))
    found = config(tuned, "--model.seq_len", "32", "--lora.rank", "8")
    assert (found.model.context, found.lora.alpha) == (64, None)


def test_a_saved_config_holds_any_number_of_paths_with_any_names():
    paths = [f"/a/rather/long/folder/of/many/small/texts/{number}.txt" for number in range(100_000)]
    paths.append(os.fsdecode(b"/caf\xe9.txt"))
    assert config(write(loader.dump(Config.of({"data.path": paths})))).data.path == paths


def test_help_opens_with_examples_and_the_common_flags(plait):
    text = plait("train", "--help").stdout
    assert text.index("plait train --data book.txt") < text.index("--lora.rank") < text.index("--seed")
    assert "replans" not in text and "restarts" not in text


@for_all(text=st.text(min_size=1), lr=st.floats(0, 10), seed=st.integers(0, 2**64 - 1))
def test_a_dumped_config_reads_back(tmp_path_factory, text, lr, seed):
    path = tmp_path_factory.getbasetemp() / "dumped.yaml"
    original = Config.of({"data.text": text, "optim.lr": lr, "seed": seed, "train.replans": [(1, 5)], "lora.rank": 0})
    path.write_text(loader.dump(original), encoding="utf-8")
    assert Config.of(loader.load(str(path))) == original


@pytest.mark.parametrize("text", ["none", "None", "null", "~", "1e4", "{a}\n{b}"])
def test_dumped_text_is_not_taken_for_anything_else(text):
    assert config(write(loader.dump(Config.of({"data.text": text})))).data.text == text


@for_all(st.lists(st.sampled_from([*"\n\n  :-[]{},&*!|>'\"#?\t", "model", "dim", "data", "path", "4", ": ", "a"])))
def test_any_text_is_read_or_refused_by_name(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text("".join(pieces))
    try:
        assert set(yaml_file.read(path)) <= set(yaml_file.FIELDS)
    except UserError as error:
        assert "any.yaml" in str(error)


@pytest.mark.parametrize(
    ("argv", "status"),
    [
        *((f"{command} --help", 0) for command in ("train", "sample", "chat", "eval", "export", "plot", "info")),
        ("train --data book.txt --model.dim 131", 2),
        ("sample run --top-p 0", 2),
    ],
)
def test_help_and_config_errors_come_before_the_heavy_imports(argv, status):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *argv.split()]
    done = subprocess.run(command, env=environment(), capture_output=True, encoding="utf-8")
    assert done.returncode == status
    assert not re.search(r"\| +(numpy|numba|tokenizers)$", done.stderr, re.MULTILINE)

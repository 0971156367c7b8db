"""The data's promises, through the command line."""

import json

import numpy as np

from tests.data.helpers import save

TINY = ["--model.dim", 32, "--model.layers", 1, "--model.seq_len", 16, "--train.batch_size", 4, "--device", "cpu"]
QUICK = ["--optim.lr", 0.01, "--optim.warmup", 0, "--data.val_fraction", 0]


def loss(plait, model, path):
    return json.loads(plait("eval", model, path, "--json", "--precision", "fp32").stdout)["loss"]


def test_a_negative_weight_lowers_its_completions_probability(plait, tmp_path):
    yes, no = ({"prompt": "Well? ", "completion": word} for word in ("yes", "no"))
    both = save(tmp_path / "both.jsonl", [yes, no])
    plait("train", "--data", both, "--data.tokenizer", "byte", "--train.steps", 30, "--out", "base", *TINY, *QUICK)
    judged = save(tmp_path / "judged.jsonl", [no | {"weight": -1}])
    plait("train", "--data", judged, "--init", "base", "--train.steps", 3, "--out", "tuned", *QUICK)
    plain = save(tmp_path / "no.jsonl", [no])
    assert loss(plait, "tuned", plain) > loss(plait, "base", plain) + 0.5


def test_lines_are_sampled_whole_in_any_locale(plait, tmp_path):
    names = ["zoé", "emma", "björn"]
    path = save(tmp_path / "names.txt", "\r\n".join(np.random.default_rng(0).choice(names, 300)).encode("utf-16"))
    legacy = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    reading = ["--data", path, "--data.documents", "line", "--data.tokenizer", "char"]
    plait("train", *reading, "--train.steps", 150, "--out", "run", *TINY, *QUICK, env=legacy)
    drawn = plait("sample", "run", "--count", 20, "--top-p", 0.9, "--seed", 1, env=legacy).stdout.split()
    assert len(drawn) == 20
    assert set(drawn) == set(names)


def test_a_run_on_prompts_ends_with_an_answer_to_one(plait, tmp_path):
    path = save(
        tmp_path / "pairs.jsonl",
        [{"prompt": "So, well? ", "completion": "no"}, {"prompt": "\x1bWell? ", "completion": "yes"}] * 4,
    )
    done = plait("train", "--data", path, "--data.tokenizer", "byte", "--train.steps", 150, *TINY, *QUICK)
    assert done.stdout.startswith("  prompt    \x1bWell?\n  expected  yes\n  got       yes\n")
    assert done.stdout.count("Well?") == 1


def test_the_preview_has_the_context_that_the_run_would_choose(plait, tmp_path):
    flags = ["--data", "bundled:austen", "--device", "cpu"]
    assert "Example 1: 257 tokens" in plait("train", *flags, "--preview").stdout
    assert "Example 1: 33 tokens" in plait("train", *flags, "--model.seq_len", 32, "--preview").stdout

"""sample, eval, chat and info, through the command line."""

import json
import math

import numpy as np
import pytest

from plait.formats.loading import open_model
from tests import reference
from tests.cli import run_plait

WORDS = ["été", "ébène", "zoë", "naïve", "façade", "über", "año", "日本"]
ANSWERS = {"ping": "pong", "tick": "tock"}
SMALL = "plain --model.dim 32 --model.layers 1 --model.heads 2 --optim.lr 1e-2 --optim.warmup 10 --device cpu --out run"
EXACT = ("--device", "cpu", "--precision", "fp32")


def trained(folder, name, text, flags):
    (folder / name).write_text(text, encoding="utf-8")
    run_plait("train", *SMALL.split(), "--data", name, "--data.tokenizer", "byte", *flags.split(), cwd=folder)
    return folder / "run"


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    flags = "--data.documents line --model.seq_len 32 --train.steps 900 --model.mhc.streams 2 --model.dropout 0.01"
    flags += " --data.val_path words.txt"  # a split breaks the cycle of words, making an early checkpoint the best
    return trained(tmp_path_factory.mktemp("words"), "words.txt", "\n".join(WORDS * 50), flags)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    def exchange(question):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": ANSWERS[question]}]

    lines = [json.dumps({"messages": exchange(first) + exchange(second)}) for first in ANSWERS for second in ANSWERS]
    flags = "--model.seq_len 72 --train.steps 300 --data.val_fraction 0"
    return trained(tmp_path_factory.mktemp("talker"), "chats.jsonl", "\n".join(lines * 8), flags)


def test_twenty_samples_are_twenty_lines_of_whole_characters_in_any_locale(plait, words):
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    flags = ("--count", 20, "--top-p", 0.9, "--seed", 0)
    done = plait("sample", words, *flags, env=ascii_locale)
    lines = done.stdout.splitlines()
    assert len(lines) == 20 and len(set(lines)) > 3 and set(lines) <= set(WORDS)
    assert "best.safetensors, step" in done.stderr
    report = json.loads(plait("sample", words, *flags, "--json").stdout)
    assert [sample["text"] for sample in report["samples"]] == lines
    assert report["decode_tokens"] == sum(len(line.encode()) for line in lines)
    assert plait("sample", words, "--prompt", "faç", "--temperature", 0, env=ascii_locale).stdout == "façade\n"


def test_a_sample_can_run_past_end_of_text_and_the_context(plait, words):
    report = json.loads(plait("sample", words, "--tokens", 100, "--stop", "false", "--json").stdout)
    (sample,) = report["samples"]
    assert len(sample["ids"]) == 100 and "<|endoftext|>" in sample["text"] and not sample["stopped"]


@pytest.mark.parametrize("flags", ["--top-p 0", "--top-p 1.5", "--count -1", "--top-k -1", "--tokens many"])
def test_a_setting_out_of_range_is_named(plait, flags):
    assert flags.split()[0] in plait("sample", "run", *flags.split(), status=2).stderr


def test_eval_scores_every_token_but_the_first_once(plait, words, tmp_path):
    text, seq_len = "über naïve QQ zoë " * 5, 16  # Q was dropped from the vocabulary
    (tmp_path / "new.txt").write_text(text, encoding="utf-8")
    flags = ("--data.documents", "file", "--seq-len", seq_len, *EXACT)
    report = json.loads(plait("eval", words, "--json", "new.txt", "--per-token", *flags).stdout)

    checkpoint, ids = open_model(str(words)), np.array(list(text.encode()))
    values = {name: checkpoint.full(name).astype(np.float64) for name in checkpoint.shapes}
    windows = [ids[first : min(first + seq_len, len(ids) - 1)] for first in range(0, len(ids) - 1, seq_len)]
    logits = np.hstack([reference.model(values, checkpoint.config.model, window[None]) for window in windows])
    log_p = logits[ids[1:], np.arange(len(ids) - 1)] - np.logaddexp.reduce(logits)

    assert [row["id"] for row in report["per_token"]] == ids[1:].tolist()
    assert [row["likeliest_id"] for row in report["per_token"]] == logits.argmax(axis=0).tolist()
    assert [row["log_probability"] for row in report["per_token"]] == pytest.approx(log_p, rel=1e-4, abs=1e-4)
    assert report["tokens"] == len(ids) - 1
    assert report["loss"] == pytest.approx(-log_p.mean(), rel=1e-5)
    assert report["perplexity"] == pytest.approx(math.exp(report["loss"]))
    assert report["bits_per_byte"] == pytest.approx(report["loss"] / math.log(2))
    assert len(plait("eval", words, "new.txt", "--per-token", *flags).stdout.splitlines()) == len(ids) + 1


def test_eval_without_a_file_scores_the_held_out_data(plait, words, talker):
    last = json.loads((words / "metrics.jsonl").read_text().splitlines()[-1])
    report = json.loads(plait("eval", words / "last.safetensors", "--json", "--device", "cpu").stdout)
    assert report["loss"] == pytest.approx(last["val_loss"], rel=1e-3)
    assert "no held-out data" in plait("eval", talker, status=2).stderr


def test_eval_names_a_file_that_is_too_short(plait, words, tmp_path):
    (tmp_path / "short.txt").write_text("a")
    assert "short.txt" in plait("eval", words, "short.txt", "--data.documents", "file", status=2).stderr


def test_chat_answers_stops_and_outlasts_its_context(plait, talker):
    done = plait("chat", talker, "--temperature", 0, stdin="ping\ntick\n\ntick\nping\n/new\ntick\n/quit\nping\n")
    assert done.stdout.splitlines() == ["pong", "tock", "tock", "pong", "tock"]
    assert "context holds 72" in plait("chat", talker, stdin="ping" * 30, status=2).stderr


def test_lines_between_triple_quotes_are_one_message(plait, talker):
    done = plait("chat", talker, "--json", "--tokens", 1, stdin='"""ping\r\n\n  tick\n"""\n/new\n"""ping"""\n')
    first, second = (
        open_model(str(talker)).tokenizer.decode(json.loads(line)["prompt_ids"]) for line in done.stdout.splitlines()
    )
    assert first.replace("\n\n  tick", "") == second != first


def test_a_prompt_from_a_file_or_a_pipe_is_the_typed_one(plait, words, tmp_path):
    (tmp_path / "prompt.txt").write_bytes("zoë\r\nfaç\r\n".encode("utf-16"))
    for name in ("prompt.txt", "-"):
        done = plait("sample", words, "--prompt-file", name, "--json", "--tokens", 1, stdin="zoë\nfaç\n")
        assert json.loads(done.stdout)["prompt"] == "zoë\nfaç"
    assert "absent.txt" in plait("sample", words, "--prompt-file", "absent.txt", status=2).stderr


def test_chat_reports_that_a_later_turn_reads_only_what_it_adds(plait, talker):
    done = plait("chat", talker, "--temperature", 0, "--tokens", 5, "--json", stdin="ping\ntick\n")
    first, second = map(json.loads, done.stdout.splitlines())
    assert (first["text"], second["text"], second["decode_tokens"]) == ("pong", "tock", 4)
    assert first["prompt_tokens"] == len(first["prompt_ids"])
    assert second["prompt_tokens"] == len(second["prompt_ids"]) - len(first["prompt_ids"]) - len("pong")


def test_info_lists_devices_and_presets(plait):
    listed = [line.split()[0] for line in plait("info").stdout.splitlines() if line.startswith("  ")]
    assert {"cpu", "metal", "cuda", "austen", "stories15m"} <= set(listed)


def test_common_slips_are_told_the_way_out(plait, words):
    assert "--prompt" in plait("sample", words, "It was", status=2).stderr
    assert "--init" in plait("train", "--resume", words / "best.safetensors", status=2).stderr
    assert "is a folder" in plait("export", words, "words.safetensors", status=2).stderr

"""What reaches a terminal, a notebook, and streams that are closed or full."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

from plait.__main__ import dispatch
from plait.configs.errors import run_command
from plait.training.recording.progress import ProgressBar
from tests.cli import COMMAND, environment
from tests.training.runs import prose, tiny, train_tiny

ESCAPE = "\x1b]0;x\x07\x9b"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def output(monkeypatch, stream, *words):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream), patch.setattr(sys, "stderr", stream)
        try:
            run_command(dispatch, list(map(str, words)))
        except SystemExit as ending:
            assert ending.code == 2
    return stream.getvalue()


def test_names_and_samples_are_text_on_a_terminal_and_exact_in_a_pipe(tmp_path, monkeypatch, capsys):
    (data := tmp_path / f"{ESCAPE}.txt").write_text((ESCAPE + "she was not " * 20) * 9, encoding="utf-8")
    run = train_tiny(tmp_path, ESCAPE, data=data)
    sample = ["sample", run, "--prompt", ESCAPE, "--tokens", 9]
    texts = [capsys.readouterr().err]
    for words in (sample, ["plot", run, "--out", tmp_path / "a.png"], ["eval", run, tmp_path / f"no{ESCAPE}"]):
        texts.append(output(monkeypatch, Terminal(), *words))
    assert all("\\x1b]0;x\\x07\\x9b" in text and not set(text) & set("\x1b\x07\x9b") for text in texts)
    assert ESCAPE in output(monkeypatch, io.StringIO(), *sample)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full, and names that are not UTF-8")
def test_closed_and_full_streams_and_names_that_are_not_utf8(tmp_path):
    def run(redirection, *words):
        command = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, *map(str, words)]
        return subprocess.run(command, env=environment(), capture_output=True, encoding="utf-8")

    data, out = prose(tmp_path, name=os.fsdecode(b"caf\xe9.txt")), tmp_path / os.fsdecode(b"r\xe9")
    for done in (
        run(">&- <&-", *tiny(data), "--train.steps", 2, "--out", out),
        run("2>&-", "train", "--resume", out, "--train.steps", 3),
        run("", "train", Path(out, "config.yaml"), "--out", tmp_path / "again"),
    ):
        assert done.returncode == 0, done.stderr
    done = run(">/dev/full", "sample", out)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (2, "error: [Errno 28] No space left on device")


def test_a_notebook_gets_one_line_that_tells_the_age_of_the_held_out_loss(monkeypatch):
    monkeypatch.setattr(sys, "stderr", type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})())
    bar = ProgressBar()
    bar.show({"step": 10, "tokens": 100, "seconds": 1.0, "loss": 2.0, "val_loss": 2.5}, total=99)
    bar.advance(17, 99)
    bar.close()
    assert sys.stderr.getvalue().count("\n") == 1
    assert "held-out 2.5000 (7 steps ago)" in sys.stderr.getvalue().split("\r")[-1]

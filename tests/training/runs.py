"""Tiny runs through the command line, and what they leave behind."""

import json
import random
import subprocess
import time

import numpy as np
from safetensors.numpy import load_file

import plait
from tests.cli import COMMAND, environment

WORDS = ["the", "a", "of", "and", "to", "she", "was", "had", "her", "not", "that", "for", "with", "but", "you", "very"]
SHAPE = ["--model.dim", 32, "--model.layers", 2, "--model.heads", 2, "--model.seq_len", 16]
MACHINE = ["--device", "cpu", "--precision", "fp32", "--threads", 1]


def prose(folder, words=3000, seed=0, name="prose.txt"):
    path = folder / name
    path.write_text(" ".join(random.Random(seed).choices(WORDS, k=words)) + "\n", encoding="utf-8")
    return path


def tiny(data):
    """The arguments of a run that logs every step."""
    flags = ["--data", data, "--data.tokenizer", "char", "--train.batch_size", 4, "--train.log_every", 1]
    flags += ["--model.dropout", 0, "--optim.name", "adamw", "--optim.schedule", "cosine", "--optim.warmup", 4]
    return ["train", *flags, *SHAPE, *MACHINE]


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def untimed(run):
    return [{name: value for name, value in line.items() if name != "seconds"} for line in metrics(run)]


def series(run, name):
    return [line[name] for line in metrics(run) if name in line]


def assert_same_run(run, expected):
    assert untimed(run) == untimed(expected)
    for name in ("last.safetensors", "best.safetensors"):
        np.testing.assert_equal(load_file(run / name), load_file(expected / name))


def spawn(*arguments, launcher=(), **options):
    command = [*launcher, *COMMAND, *arguments]
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL} | options
    return subprocess.Popen(list(map(str, command)), env=environment(), text=True, **options)


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def wait_for_lines(run, count, process):
    path = run / "metrics.jsonl"
    wait_until(lambda: path.exists() and path.read_bytes().count(b"\n") >= count, process)


QUICK = {"device": "cpu", "precision": "fp32", "threads": 1, "train.batch_size": 4, "train.log_every": 1}


def train_tiny(folder, name="run", **keys):
    """In this process."""
    shape = {"model.dim": 32, "model.layers": 2, "model.heads": 2, "model.seq_len": 16, "data.tokenizer": "char"}
    return plait.train(**QUICK | shape | {"data": prose(folder), "out": folder / name, "train.steps": 4} | keys)


def contents(run):
    return {path.name: path.read_bytes() for path in run.iterdir() if path.is_file() and path.name != ".lock"}

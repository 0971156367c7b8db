"""Times what a user waits for beside training: start-up, and a default run's evaluating, logging and saving."""

import contextlib
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from benchmarks.shapes import SHAPES
from benchmarks.training import PLAIT
from plait.scripts.train import command
from plait.train import loop
from plait.training.recording.recorder import Recorder
from plait.training.recording.saver import Saver
from plait.training.scoring.validator import Validator

ONE_STEP = ["train", "plain", *SHAPES["char"].flags(), "--data", "bundled:austen", "--data.tokenizer", "char"]
ONE_STEP += ["--train.steps", "1", "--data.val_fraction", "0", "--device", "cpu"]


def seconds_to(words: str, arguments: list[str], **variables: str) -> float:
    """From a command's start until it prints a line with these words."""
    with tempfile.TemporaryDirectory() as folder:
        started, command = time.perf_counter(), [*PLAIT, *arguments, "--out", folder]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, env=os.environ | variables, text=True, **pipes) as process:
            times = [time.perf_counter() for line in process.stdout if words in line]
    return times[0] - started


def share_beside_steps(arguments: list[str]) -> float:
    """Of the training loop's time, that in evaluating, logging and saving."""
    spent = {"loop": 0.0, "beside": 0.0}

    def counted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            started = time.perf_counter()
            result = function(*args)
            spent[name] += time.perf_counter() - started
            return result

        return call

    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w", encoding="utf-8") as said,
        contextlib.redirect_stdout(said),
        contextlib.redirect_stderr(said),
        patch.object(Validator, "__call__", counted("beside", Validator.__call__)),
        patch.object(Recorder, "log", counted("beside", Recorder.log)),
        patch.multiple(Saver, save=counted("beside", Saver.save), keep_if_best=counted("beside", Saver.keep_if_best)),
    ):
        command(counted("loop", loop), [*arguments, "--out", folder])
    return spent["beside"] / spent["loop"]


def main() -> None:
    print("| from the command to | seconds |\n| --- | --- |")
    for name, words, arguments in [
        ("`--help`", "usage", ["train", "--help"]),
        ("a config error", "model.dim", ["train", "austen", "--model.dim", "wide"]),
        ("the first finished step of `char`, with a warm cache", "step 1 of", ONE_STEP),
    ]:
        print(f"| {name} | {statistics.median(seconds_to(words, arguments) for _ in range(5)):.2f} |", flush=True)
    with tempfile.TemporaryDirectory() as empty:
        print(f"| the same with no cache | {seconds_to('step 1 of', ONE_STEP, NUMBA_CACHE_DIR=empty):.2f} |\n")
    for arguments in (["austen"], ["--data", "bundled:austen"]):
        share = share_beside_steps(arguments)
        print(f"Evaluating, logging and saving take {share:.1%} of `plait train {' '.join(arguments)}`.", flush=True)


if __name__ == "__main__":
    main()

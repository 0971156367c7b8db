import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.cli import environment, run_plait
from tests.training.runs import assert_same_run, metrics, prose, series, spawn, tiny, wait_for_lines, wait_until

STEPS = 400
KEYS = ["--train.steps", STEPS, "--train.eval_every", 25, "--model.dropout", 0.1, "--optim.name", "muon"]


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    return [*tiny(prose(tmp_path_factory.mktemp("data"))), *KEYS, "--model.mhc.streams", 2]


@pytest.fixture(scope="module")
def whole(arguments, tmp_path_factory):
    """The run, uninterrupted."""
    folder = tmp_path_factory.mktemp("whole")
    run_plait(*arguments, "--out", "run", cwd=folder)
    return folder / "run"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def finished(whole, run):
    return shutil.copytree(whole, run)


def test_killed_at_any_moment_it_ends_as_if_it_had_not_been(arguments, whole, run, plait):
    process = spawn(*arguments, "--out", run)
    wait_for_lines(run, 3, process)  # before the first checkpoint
    process.kill(), process.communicate()

    process = spawn("train", "--resume", run, "--train.save_every", 7)
    wait_for_lines(run, 120, process)
    process.kill(), process.communicate()

    partial = run / ".last.safetensors.partial"
    partial.unlink(missing_ok=True)
    process = spawn("train", "--resume", run)
    wait_until(partial.exists, process)  # during a save
    process.kill(), process.communicate()

    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9')
    plait("train", "--resume", run, "--train.save_every", 1000)
    assert_same_run(run, whole)
    assert series(run, "seconds") == sorted(series(run, "seconds"))


def without_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def test_ctrl_c_sigterm_and_a_closed_terminal_all_save(arguments, whole, run, plait):
    for lines, stop, words in [(20, signal.SIGINT, [*arguments, "--out"]), (20, signal.SIGTERM, ["train", "--resume"])]:
        lines += len(metrics(run)) if run.exists() else 0
        process = spawn(*words, run)
        wait_for_lines(run, lines, process)
        process.send_signal(stop)
        said = process.communicate()[1]
        assert process.returncode == 128 + stop
        assert f"after step {len(metrics(run))}," in said and f"plait train --resume {run}" in said

    ours, theirs = pty.openpty()
    process = spawn("train", "--resume", run, stderr=theirs, stdout=theirs, preexec_fn=without_nohup)
    wait_for_lines(run, len(metrics(run)) + 20, process)
    os.close(ours), os.close(theirs)
    process.send_signal(signal.SIGHUP)
    assert process.wait() != 0

    reached = len(metrics(run))
    assert f"step {reached}," in plait("train", "--resume", run).stderr
    assert_same_run(run, whole)


def test_a_second_ctrl_c_leaves_a_native_call_at_once():
    """The call holds on for ever, and Python cannot run a handler until it returns."""
    script = """
import ctypes
from plait.training.signals import StopRequest, leaving_at_second_interrupt
with leaving_at_second_interrupt(), StopRequest().listening():
    mutex, lock = ctypes.create_string_buffer(128), ctypes.CDLL(None).pthread_mutex_lock
    lock(mutex), print(flush=True), lock(mutex)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=environment(), text=True, **pipes) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert "Ctrl-C again" in process.stderr.readline() + process.stderr.readline()
            time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()


def test_two_processes_cannot_write_to_one_run(arguments, run, plait):
    process = spawn(*arguments, "--train.steps", 10**8, "--out", run)
    try:
        wait_for_lines(run, 1, process)
        assert "Another process is training" in plait("train", "--resume", run, status=2).stderr
    finally:
        process.kill(), process.communicate()


def test_lengthening_warms_up_again_keeps_the_finished_model_and_can_be_repeated(whole, finished, plait, tmp_path):
    assert "warms up again" in plait("train", "--resume", finished, "--train.steps", STEPS + 100).stderr
    np.testing.assert_equal(load_file(finished / "finished-400.safetensors"), load_file(whole / "last.safetensors"))
    assert series(finished, "lr")[STEPS : STEPS + 4] == series(whole, "lr")[:4]
    plait("train", finished / "config.yaml", "--out", "again")
    assert_same_run(tmp_path / "again", finished)


def test_what_would_make_another_run_is_refused_by_name(whole, finished, plait, tmp_path):
    for keys, named in [
        (["--model.dim", 64], "model.dim is 32 there, not 64"),
        (["--train.batch_size", 8], "train.batch_size"),
        (["--data", prose(tmp_path, seed=1)], "The data has changed"),
        (["--train.steps", 10], f"has taken {STEPS}"),
    ]:
        assert named in plait("train", "--resume", finished, *keys, status=2).stderr
    assert_same_run(finished, whole)


def test_a_full_disk_is_reported_and_the_last_checkpoint_survives(arguments, run, plait):
    plait(*arguments, "--train.steps", 0, "--out", run)
    before = (run / "last.safetensors").read_bytes()

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, len(before) // 2))

    process = spawn("train", "--resume", run, "--train.steps", 5, preexec_fn=limit_file_size)
    said = process.communicate()[1]
    assert process.returncode == 2 and "last.safetensors: File too large" in said
    assert (run / "last.safetensors").read_bytes() == before


@pytest.mark.parametrize("steps", [1, 50])
def test_a_diverged_run_stops_and_leaves_the_last_good_checkpoint(run, plait, tmp_path, steps):
    """With one step the loss is still fine, and only the weights that would be saved are not."""
    plait(*tiny(prose(tmp_path)), "--data.val_fraction", 0, "--optim.lr", 1e20, "--train.steps", 0, "--out", run)
    before = (run / "last.safetensors").read_bytes()
    assert "diverged" in plait("train", "--resume", run, "--train.steps", steps, status=1).stderr
    assert (run / "last.safetensors").read_bytes() == before
    assert np.isfinite(series(run, "loss")).all()


def test_time_spent_stopped_does_not_count():
    script = "from plait.training.clock import Clock\n"
    script += "clock = Clock()\nwith clock: print(flush=True); input(); print(clock.now())"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", script], env=environment(), text=True, **pipes)
    process.stdout.readline()
    process.send_signal(signal.SIGSTOP)
    time.sleep(1.5)
    process.send_signal(signal.SIGCONT)
    assert float(process.communicate("\n")[0]) < 1

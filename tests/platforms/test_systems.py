"""What differs between operating systems and schedulers. `make test-platforms` runs this under Wine too."""

import errno
import os
import platform
import stat
import subprocess
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

import plait
from plait.configs.errors import UserError
from plait.formats import atomic
from plait.formats.checkpoint import Checkpoint
from plait.ops import cores
from plait.ops.devices import open_device
from plait.training import launching
from tests.cli import environment, run_plait
from tests.training.runs import MACHINE, QUICK, metrics, prose, spawn, tiny, train_tiny, wait_for_lines

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows has this")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this")

# Windows calls CtrlRoutine on a new thread, and ends the process when the handlers have returned.
CLOSING = """
import ctypes, os, threading
from plait.__main__ import main
from plait.training.recording.folder import RunFolder
def close():
    ctypes.WinDLL("kernelbase").CtrlRoutine(2)
    os._exit(1)
closing, log = threading.Thread(target=close), RunFolder.log
RunFolder.log = lambda folder, line: (log(folder, line), line["step"] == 3 and closing.start())
main()
"""


def logged(run):
    return (run / "metrics.jsonl").read_bytes().count(b"\n")


def test_training_goes_on_saving_beside_chat_sample_and_export(tmp_path):
    run, often = tmp_path / "run", ["--train.save_every", 100, "--train.eval_every", 100]
    flags = [*tiny(prose(tmp_path)), "--model.seq_len", 64, "--train.steps", 10**6, "--out", run, *often]
    with (tmp_path / "log").open("w") as log, spawn(*flags, stderr=log) as training:
        try:
            wait_for_lines(run, 101, training)
            with spawn("chat", run / "last.safetensors", "--tokens", 4, *MACHINE, stdin=subprocess.PIPE) as chat:
                assert "Loaded" in chat.stderr.readline()
                wait_for_lines(run, logged(run) + 201, training)
                assert "Traceback" not in chat.communicate("the\n")[1] and chat.returncode == 0
            run_plait("sample", run, "--tokens", 4, *MACHINE, cwd=tmp_path)
            run_plait("export", run, "exported", cwd=tmp_path)
            wait_for_lines(run, logged(run) + 101, training)
        finally:
            training.kill()


def test_a_run_resumes_while_it_is_open_and_while_an_adapter_of_it_is(tmp_path):
    """The adapter's base is a hard link to the run's checkpoint."""
    run = train_tiny(tmp_path)
    tuned = plait.train(
        init=run, data=prose(tmp_path), out=tmp_path / "tuned", lora={"rank": 2}, **QUICK | {"train.steps": 1}
    )
    models = [plait.load(path, device="cpu") for path in (run, run / "last.safetensors", tuned)]
    before = [model.checkpoint.read("embedding", "value").tolist() for model in models]
    plait.train(resume=run, train={"steps": 8})
    assert Checkpoint.load(run / "last.safetensors").progress["step"] == 8
    assert [model.checkpoint.read("embedding", "value").tolist() for model in models] == before
    del models
    assert not list(run.glob(".*.safetensors.*"))


def replace(path, text):
    with atomic.replacing(path) as file:
        file.write(text)


@on_windows
def test_a_save_waits_for_another_program_to_close_the_file_but_not_for_ever(tmp_path, monkeypatch):
    replace(path := tmp_path / "file", b"first")
    threading.Timer(0.2, path.open().close).start()
    replace(path, b"second")
    monkeypatch.setattr(atomic, "PATIENCE", 0)
    with path.open(), pytest.raises(UserError, match="What was there is unchanged"):
        replace(path, b"third")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"second"]


@on_windows
def test_closing_the_console_saves(tmp_path):
    flags = [*tiny(prose(tmp_path)), "--train.steps", 10**6, "--out", "run"]
    subprocess.run([sys.executable, "-c", CLOSING, *map(str, flags)], cwd=tmp_path, env=environment(), timeout=900)
    assert (
        Checkpoint.load(tmp_path / "run" / "last.safetensors").progress["step"] == metrics(tmp_path / "run")[-1]["step"]
    )


def test_a_mount_that_cannot_flush_a_folder_still_saves(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    replace(tmp_path / "file", b"saved")
    assert (tmp_path / "file").read_bytes() == b"saved"


@on_linux
@pytest.mark.parametrize(
    "membership, files",
    [
        ("0::/job/step", {"job/memory.max": 3000, "job/step/memory.max": "max", "job/step/cpu.max": "50 100"}),
        ("0::/", {"memory.max": 3000, "cpu.max": "100 100"}),
        (
            "4:memory:/job\n3:cpu,cpuacct:/outside/the/container",
            {"memory/job/memory.limit_in_bytes": 3000, "memory/memory.limit_in_bytes": 2**62}
            | {"cpu,cpuacct/cpu.cfs_quota_us": 100, "cpu,cpuacct/cpu.cfs_period_us": 100},
        ),
    ],
    ids=["job", "container", "version 1"],
)
def test_the_tightest_cgroup_limits_hold(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    for name, value in {"MEMBERSHIP": tmp_path / "cgroup", "CGROUPS": tmp_path, "held_memory": lambda: 1000}.items():
        monkeypatch.setattr(cores, name, value)
    assert (cores.free_memory(), cores.usable_cores()) == (2000, 1)


def test_a_mac_counts_its_fast_cores_and_the_memory_that_it_can_free(monkeypatch):
    monkeypatch.setattr(cores, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(cores, "sysctl", {"hw.perflevel0.physicalcpu": 6, "kern.memorystatus_level": 70}.get)
    monkeypatch.setattr(cores, "held_memory", lambda: 100)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8000, available=2000))
    assert (cores.usable_cores(), cores.free_memory()) == (6, 5500)


def test_macos_13_is_not_told_to_install_mlx(monkeypatch):
    monkeypatch.setenv("PLAIT_METAL_ON_CPU", "1")
    monkeypatch.setattr("plait.ops.metal.backend.find_spec", lambda _: None)
    monkeypatch.setattr(platform, "mac_ver", lambda: ("13.6", ("", "", ""), "arm64"))
    with pytest.raises(UserError, match="MLX needs macOS 14"):
        open_device("metal")


def test_a_single_slurm_task_needs_no_mpi(monkeypatch):
    monkeypatch.setattr(launching, "find_spec", lambda _: None)
    monkeypatch.setenv("PMIX_RANK", "0")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "1")
    with launching.joined() as ranks:
        assert ranks.count == 1

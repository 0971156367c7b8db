"""Choosing a device. MLX's CPU device stands in for a GPU."""

import subprocess
import sys

import pytest

from plait.configs.errors import UserError
from plait.configs.schema import Config
from plait.ops.devices import has_gpu
from plait.ops.metal.operations import MetalOps
from plait.training.hardware import device_check, devices
from plait.training.hardware.devices import choose_device, gpu_report
from tests.cli import environment

without_a_gpu = pytest.mark.skipif(has_gpu("metal") or has_gpu("cuda"), reason="this machine has a GPU")


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """A Metal GPU that has never been checked."""
    monkeypatch.setenv("PLAIT_METAL_ON_CPU", "1")
    monkeypatch.setattr(devices, "has_gpu", lambda device: device == "metal")
    path = device_check.record_path
    monkeypatch.setattr(device_check, "record_path", lambda ops: tmp_path / "checks" / path(ops).name)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_auto_takes_a_gpu_that_passes_and_checks_it_once(gpu, capsys, precision):
    ops = choose_device("auto", precision)
    assert (ops.device, ops.precision) == ("metal", precision)
    assert "checking it against the CPU" in capsys.readouterr().err
    assert choose_device("auto", precision).device == "metal"
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize("factor", [0.99, float("nan")])
def test_a_gpu_with_wrong_gradients_is_refused_until_its_record_is_deleted(gpu, monkeypatch, capsys, tmp_path, factor):
    right = MetalOps.attention_backward
    monkeypatch.setattr(MetalOps, "attention_backward", lambda *arguments: right(*arguments) * factor)
    assert choose_device("auto").device == "cpu"
    assert "Not using the GPU" in capsys.readouterr().err

    monkeypatch.setattr(MetalOps, "attention_backward", right)
    (record,) = (tmp_path / "checks").iterdir()
    with pytest.raises(UserError, match=f"differ from the CPU's.*{record.name}"):
        choose_device("metal")
    assert "failed its check" in gpu_report()["metal"]
    record.unlink()
    assert "passed its check" in gpu_report()["metal"]


def test_an_exception_in_the_check_is_reported_and_not_remembered(gpu, monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(MetalOps, "multiply", fail)
        assert choose_device("auto").device == "cpu"
    assert "out of memory" in capsys.readouterr().err
    assert choose_device("auto").device == "metal"


def test_a_gpu_whose_eight_bits_fail_trains_without_them(gpu, monkeypatch, capsys):
    monkeypatch.setattr(MetalOps, "eight_bits_pay", lambda *_: True)
    ops = choose_device("auto")
    assert devices.for_training(ops, Config()) is ops
    assert "Not training in 8 bits" in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_does_not_stop_a_run(gpu, tmp_path):
    (tmp_path / "checks").write_text("a file where the folder should be")
    assert choose_device("metal").device == "metal"


@without_a_gpu
def test_auto_imports_no_gpu_library_to_find_that_there_is_none():
    script = (
        "import sys; from plait.training.hardware.devices import choose_device;"
        "print(choose_device().device, {'mlx', 'torch', 'triton'} & set(sys.modules))"
    )
    env = environment({"PLAIT_METAL_ON_CPU": "1"})
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("cpu set()\n", "")


@without_a_gpu
def test_metal_without_metal_says_why(plait, tmp_path):
    (tmp_path / "book.txt").write_text("It is a truth universally acknowledged. " * 200)
    done = plait("train", "--data", "book.txt", "--device", "metal", status=2, env={"PLAIT_METAL_ON_CPU": ""})
    assert "Apple silicon" in done.stderr and "--device cpu" in done.stderr
    assert not (tmp_path / "runs").exists()

"""The kernel cache, tried in fresh processes on a copy of the package."""

import shutil
import subprocess
import sys

import pytest

from plait.ops.cpu import library
from tests.cli import ROOT, environment

MEAN = """
import sys
import numpy as np
import plait
plait.__path__.insert(0, ".")
from plait.ops.devices import open_device
ops = open_device("cpu", "fp32")
dim = int(sys.argv[1])
mean = ops.add_backward(ops.activation(np.ones((2 * dim, dim)), fp32=True), 2, 0.5).x
print(ops.numpy(mean)[0, 0], "numba" in sys.modules)
"""


@pytest.fixture
def mean_and_compiled(tmp_path):
    shutil.copytree(ROOT / "ops", tmp_path / "ops", ignore=shutil.ignore_patterns("__pycache__"))

    def run(dim=4, cache="cache"):
        env = environment({"NUMBA_CACHE_DIR": str(tmp_path / cache), "PYTHONDONTWRITEBYTECODE": "1"})
        return subprocess.check_output([sys.executable, "-c", MEAN, str(dim)], cwd=tmp_path, env=env, text=True).split()

    return run


def test_only_an_edit_or_a_damaged_file_compiles_again(tmp_path, mean_and_compiled):
    installed = set((tmp_path / "ops").rglob("*"))
    assert mean_and_compiled() == ["1.0", "True"]
    assert mean_and_compiled(dim=70) == ["1.0", "False"]
    assert set((tmp_path / "ops").rglob("*")) == installed

    damaged = next(tmp_path.glob("cache/kernels/*/*"))
    damaged.write_bytes(damaged.read_bytes()[:-100])
    assert mean_and_compiled() == ["1.0", "True"]

    helper = tmp_path / "ops/cpu/vector.py"
    helper.write_text(helper.read_text("utf-8").replace('"f" + name.', '"f" + name.replace("add", "sub").'), "utf-8")
    assert mean_and_compiled() == ["-1.0", "True"]


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, mean_and_compiled):
    (tmp_path / "file").touch()
    assert mean_and_compiled(cache="file") == ["1.0", "True"]


def test_a_python_that_cannot_start_itself_compiles_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "absent"))
    monkeypatch.setattr(library, "folder", lambda: tmp_path)
    monkeypatch.setattr(library, "address", len)
    assert library.addresses(["k" * size for size in range(12)], cores=2) == list(range(12))

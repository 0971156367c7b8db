"""The installed wheel on Arm Linux under qemu and on Windows under Wine, beside this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.cli import ROOT
from tests.training.runs import series

EMULATORS = Path(os.environ["PLAIT_EMULATORS"]).absolute()
PRODUCTS = "(test_linear or test_a_frozen_weight or test_a_bias or test_all_three_products or test_the_largest_levels)"


def run(system, folder, *arguments, **variables):
    """The emulators get the tests alone, so that `plait` is the installed wheel."""
    shutil.copytree(ROOT / "tests", folder / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    python = EMULATORS / system / "python" if system else sys.executable
    env = os.environ | {"PYTHONPATH": str(ROOT), "PLAIT_TEST_DEVICES": "cpu"} | variables
    done = subprocess.run([python, *arguments], cwd=folder, env=env, input=b"", capture_output=True, timeout=1500)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")
    return folder


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    return run(None, tmp_path_factory.mktemp("here"), "-m", "tests.platforms.journey")


@pytest.mark.parametrize("system", ["arm", "windows"])
def test_training_resuming_tuning_sampling_and_exporting_give_the_results_of_this_machine(system, here, tmp_path):
    there = run(system, tmp_path, "-m", "tests.platforms.journey")
    for name in ("run", "tuned"):
        assert len(series(there / name, "loss")) == 6
        for loss in ("loss", "val_loss"):
            np.testing.assert_allclose(series(there / name, loss), series(here / name, loss), rtol=0, atol=1e-4)
    assert (there / "sample.txt").read_text("utf-8") == (here / "sample.txt").read_text("utf-8")
    found, expected = (load_file(folder / "exported" / "model.safetensors") for folder in (there, here))
    assert found.keys() == expected.keys()
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=1e-3, err_msg=name)


def test_windows_shares_its_files_and_saves_when_its_console_closes(tmp_path):
    run("windows", tmp_path, "-m", "pytest", "tests/platforms/test_systems.py")


def test_the_products_conform_on_arm_in_every_precision(tmp_path):
    files = "tests/ops/test_products.py", "tests/ops/cpu/test_int8.py"
    run("arm", tmp_path, "-m", "pytest", *files, "-k", PRODUCTS, NUMBA_CPU_FEATURES="+neon,+dotprod,+bf16")

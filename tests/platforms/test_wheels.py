"""plait's dependencies have wheels for every system that the docs name."""

import os
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from tests.cli import ROOT

SYSTEMS = {
    "windows": ("x86_64-pc-windows-msvc", "win32", "AMD64", None),
    "arm linux": ("aarch64-manylinux_2_28", "linux", "aarch64", None),
    "macos 13": ("aarch64-apple-darwin", "darwin", "arm64", 13),
    "macos 14": ("aarch64-apple-darwin", "darwin", "arm64", 14),
}


@pytest.mark.parametrize("python", ["3.11", "3.14"])
@pytest.mark.parametrize("system", SYSTEMS)
def test_the_dependencies_resolve_to_wheels(system, python):
    """uv knows no platform_version for another system, so the markers are evaluated here."""
    target, name, machine, macos = SYSTEMS[system]
    markers = {"sys_platform": name, "platform_machine": machine, "python_version": python}
    markers["platform_version"] = f"Darwin Kernel Version {macos + 9}.6.0" if macos else ""
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    wanted = [f"{need.name}{need.specifier}" for need in needs if not need.marker or need.marker.evaluate(markers)]
    flags = ["--python-platform", target, "--python-version", python, "--only-binary", ":all:"]
    env = os.environ | {"MACOSX_DEPLOYMENT_TARGET": f"{macos or 13}.0"}
    command = [find_uv_bin(), "pip", "compile", "-", *flags]
    done = subprocess.run(command, input="\n".join(wanted), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("\nmlx==" in done.stdout) == (macos == 14)

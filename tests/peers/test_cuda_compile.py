"""Every CUDA kernel compiles for each generation of GPU, within that GPU's limits."""

import json
import re
import subprocess
import sys

import pytest

from tests.cli import ROOT

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # for one block, by compute capability


@pytest.mark.parametrize("capability", SHARED_KIB)
def test_every_kernel_compiles_and_fits(capability):
    command = [
        sys.executable,
        "-m",
        "tests.peers.cuda_compile",
        str(capability),
        "bf16" if capability >= 80 else "fp32",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    needs = json.loads(done.stdout.splitlines()[-1])
    sources = "".join(path.read_text("utf-8") for path in (ROOT / "ops" / "cuda").glob("*.py"))
    unused = {"round_kernel", "round_weights_kernel"} if capability < 89 else set()
    assert {need["kernel"] for need in needs} == set(re.findall(r"def (\w+_kernel)\(", sources)) - unused
    assert [need for need in needs if need["shared"] > SHARED_KIB[capability] << 10] == []
    assert [need for need in needs if need["scratch"]] == [], "plait gives Triton no allocator"

"""The conformance suite on the CUDA kernels, in Triton's interpreter.

It is slow, so the larger sizes are left out. So are the saturated mixes in bf16, which run only on a GPU.
"""

import os
import subprocess
import sys

import pytest

from tests.cli import ROOT

LEFT_OUT = {
    "tests/ops/test_attention.py": [
        "5x7x",
        "2x100x",
        "2x257x",
        "1x300x",
        "255",
        "2x3x1x40",
        "3x2x2x2",
        "(65x2x1x40 and 70)",
    ],
    "tests/ops/test_cuda.py": [],
    "tests/ops/test_cuda_rounding.py": [],
    "tests/ops/test_head.py": ["3x87", "4099x"],
    "tests/ops/test_optimizer.py": [],
    "tests/ops/test_products.py": ["x333", "(composed and far_from)"],
    "tests/ops/test_residual.py": ["x333", "thread_count"],
    "tests/ops/test_streams.py": ["70x193", "34x64", "(bf16 and saturated)"],
}


def run_suite(*arguments):
    env = os.environ | {"TRITON_INTERPRET": "1", "PLAIT_TEST_DEVICES": "cuda", "PLAIT_TEST_LARGE": "0"}
    command = [sys.executable, "-m", "pytest", "-q", "-W", "ignore::RuntimeWarning", *arguments]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("path", LEFT_OUT)
def test_ops(path):
    run_suite(path, "-k", " and not ".join(["cuda", *LEFT_OUT[path]]))


def test_whole_model():
    run_suite(
        "tests/model/test_transformer.py",
        "-k",
        "test_value_and_gradient and (everything or bf16-plain or (bf16 and (gemma or qwen)))",
    )

"""The code for processors other than this one."""

import os
import platform
import subprocess
import sys

import pytest

from tests.cli import ROOT

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi2"}
GENERIC = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}

ASSEMBLE = """
import sys
import llvmlite.binding as llvm
from plait.ops.cpu import processor
triple, name, features, settings, symbol = sys.argv[1:]
vars(processor).update(eval(settings))
from plait.ops.cpu import compiler
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(triple).create_target_machine(name, features)
module = compiler.translate(symbol)
module.triple, module.data_layout = triple, str(machine.target_data)
print(machine.emit_assembly(compiler.optimise(module, symbol, machine)))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
@pytest.mark.parametrize("processor, precision", [(AVX2, "fp32"), (GENERIC, "bf16")], ids=["avx2", "generic"])
def test_the_whole_model_conforms(processor, precision):
    command = [sys.executable, "-m", "pytest", "-q", "tests/model/test_transformer.py"]
    command += ["-k", f"{precision} and test_value_and_gradient"]
    env = os.environ | processor | {"PLAIT_TEST_DEVICES": "cpu"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_arm_product_is_a_tile_of_neon_multiply_adds():
    settings = "dict(LANES=4, PANEL=16, TILE_VECTORS=4, BF16=False, AMX=False)"
    symbol = "plait.ops.cpu.matrices-by_vectors-f32_16-f32_0-f32_16-int-int-int-int"
    command = [sys.executable, "-c", ASSEMBLE, "aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", settings, symbol]
    loops = subprocess.check_output(command, cwd=ROOT, text=True).split("\n.LBB")
    fullest = max(loops, key=lambda loop: loop.count("fmla"))
    assert fullest.count("fmla") == 24
    assert "Spill" not in fullest

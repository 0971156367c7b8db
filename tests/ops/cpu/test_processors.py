"""The code for processors other than this one."""

import os
import platform
import subprocess
import sys

import pytest

from tests.cli import ROOT

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi2"}
GENERIC = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
NEOVERSE = "aarch64-unknown-linux-gnu", "neoverse-n1", "+neon,+dotprod"
GRAVITON = "aarch64-unknown-linux-gnu", "neoverse-v1", "+neon,+bf16"
XEON = "x86_64-unknown-linux-gnu", "sapphirerapids", ""
NEON = "LANES=4, PANEL=16, TILE_VECTORS=4, BF16=False, AMX=False, VNNI=False, BYTE_PAIRS=False, ARM=True, INT8=True"
AVX512 = "LANES=16, PANEL=64, TILE_VECTORS=4, BF16=True, VNNI=True, BYTE_PAIRS=False"

ASSEMBLE = """
import sys
import llvmlite.binding as llvm
from plait.ops.cpu import processor
triple, name, features, settings, symbol = sys.argv[1:]
vars(processor).update(eval(settings))
from plait.ops.cpu import compiler
import numba
numba.njit(lambda: 0)()  # from here on, numba must not generate code for this host, which may lack the instructions
library = numba.core.codegen.JITCodeLibrary
library._finalize_specific = library.get_pointer_to_function = numba.core.codegen.JITCPUCodegen.set_env = lambda *_: 0
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
llvm.initialize_native_asmparser()
machine = llvm.Target.from_triple(triple).create_target_machine(name, features)
module = compiler.translate(symbol)
module.triple, module.data_layout = triple, str(machine.target_data)
optimised = compiler.optimise(module, symbol, machine)
print(machine.emit_assembly(optimised.clone()))
machine.emit_object(optimised)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
@pytest.mark.parametrize("processor, precision", [(AVX2, "fp32"), (GENERIC, "bf16")], ids=["avx2", "generic"])
def test_the_whole_model_conforms(processor, precision):
    command = [sys.executable, "-m", "pytest", "-q", "tests/model/test_transformer.py"]
    command += ["-k", f"{precision} and test_value_and_gradient"]
    env = os.environ | processor | {"PLAIT_TEST_DEVICES": "cpu"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
def test_without_int8_products_it_names_the_precision_to_use(plait):
    assert "Use --precision fp32" in plait("bench", "--precision", "int8", status=2, env=GENERIC).stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
def test_int8_on_plain_avx2():
    command = [sys.executable, "-m", "pytest", "-q", "tests/ops/cpu/test_int8.py"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | AVX2, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def assembly(triple, name, features, settings, symbol):
    """With the object code emitted too, since only that checks inline assembly."""
    command = [sys.executable, "-c", ASSEMBLE, triple, name, features, f"dict({settings})", f"plait.ops.cpu.{symbol}"]
    return subprocess.check_output(command, cwd=ROOT, text=True)


@pytest.mark.parametrize(
    "target, settings, kinds, instruction",
    [
        (NEOVERSE, NEON, "f32_16-f32_0-f32_16", "fmla"),
        (NEOVERSE, NEON, "f32_16-i8_0-i8_16", "sdot"),
        (GRAVITON, f"{NEON}, BFDOT=True", "f32_16-bf16_0-bf16_16", "bfdot"),
        (XEON, AVX512, "f32_64-bf16_0-bf16_64", "vdpbf16ps"),
        (XEON, AVX512, "f32_64-i8_0-u8_64", "vpdpbusd"),
    ],
    ids=["neon", "neon int8", "neon bf16", "avx512 bf16", "avx512 int8"],
)
def test_the_product_is_a_tile_of_24_instructions_in_registers(target, settings, kinds, instruction):
    loops = assembly(*target, settings, f"matrices-by_vectors-{kinds}-int-int-int-int").split("\n.LBB")
    fullest = max(loops, key=lambda loop: loop.count(instruction))
    assert fullest.count(instruction) == 24
    assert "Spill" not in fullest


@pytest.mark.parametrize("kinds, instruction", [("bf16_0-bf16_64", "tdpbf16ps"), ("i8_0-u8_64", "tdpbsud")])
def test_the_amx_product_assembles(kinds, instruction):
    text = assembly(*XEON, f"{AVX512}, AMX=True", f"matrices-by_amx-f32_64-{kinds}-int-int-int-int")
    assert text.count(instruction) >= 2 * (4 + 2 + 2 + 1), "each of four tile shapes, in the loop and at a ragged end"

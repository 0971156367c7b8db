"""What this processor offers, and the tile sizes that follow from it.

`NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` stand in for the real processor, as they do in numba.
"""

import ctypes
import os
import sys

import llvmlite.binding as llvm

from plait.ops.cores import sysctl

TRIPLE = llvm.get_process_triple()
X86 = TRIPLE.startswith("x86")
ARM = TRIPLE.startswith(("aarch64", "arm64"))
NAME = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()


def arm_features() -> dict[str, bool]:
    """LLVM does not report these two, so the system is asked."""
    if sys.platform == "darwin":
        return {"dotprod": True, "bf16": bool(sysctl("hw.optional.arm.FEAT_BF16"))}
    if sys.platform == "linux":
        hwcap, hwcap2 = map(ctypes.CDLL(None).getauxval, (16, 26))
        return {"dotprod": bool(hwcap >> 20 & 1), "bf16": bool(hwcap2 >> 14 & 1)}
    return {}


def host_features() -> str:
    features = llvm.get_host_cpu_features()
    features.update(arm_features() if ARM else {})
    return str(features.flatten())


FEATURES = os.environ.get(
    "NUMBA_CPU_FEATURES", "" if os.environ.get("NUMBA_CPU_NAME") == "generic" else host_features()
)


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


def request_amx() -> bool:
    """Linux hands out the tile registers only on request."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


LANES = 16 if has("avx512f") else 8 if has("avx") else 4  # fp32 values in a register
PANEL = 64 if LANES == 16 else 16  # tokens in a panel
FEW_TOKENS = PANEL // 6  # below this, a token at a time is quicker than a mostly empty panel
TILE_ROWS = 6
TILE_VECTORS = 4 if LANES == 16 or ARM else 2  # a tile takes 24 of 32 registers, or 12 of 16
BF16 = LANES == 16 and has("avx512bf16")
BFDOT = ARM and has("bf16")  # not known to beat fp32, so it serves only those who ask for bf16
AMX = BF16 and has("amx-bf16") and request_amx()
VNNI = has("avx512vnni") or (LANES == 8 and has("avxvnni"))
BYTE_PAIRS = not VNNI and has("avx512bw" if LANES == 16 else "avx2")  # vpmaddubsw, whose sums of two have 16 bits
INT8 = VNNI or BYTE_PAIRS or (ARM and has("dotprod"))
# x86 multiplies signed bytes by unsigned ones, so the right operand is offset. 2·90·180 still fits in 16 bits.
INT8_LEVELS, INT8_OFFSET = (90, 90) if BYTE_PAIRS else (127, 128 * VNNI)
RIGHT_INT8 = "u8" if INT8_OFFSET else "i8"
BLOCK = 64 if AMX else 48  # rows of a product that are finished together, while they are in the first cache
LINE = 64  # bytes


def instructions() -> str:
    vectors = "NEON" if ARM else {16: "AVX-512", 8: "AVX2" if has("avx2") else "AVX"}.get(LANES, "128-bit vectors")
    return vectors + (
        ", AMX" if AMX else " BF16" if BF16 or BFDOT else " VNNI" if VNNI else " dotprod" * (ARM and INT8)
    )

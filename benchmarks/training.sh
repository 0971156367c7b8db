#!/usr/bin/env bash
# The CPU's training tables in docs/performance.md. Needs the extra `peers`.
# Usage: benchmarks/training.sh tinyshakespeare.txt OTHER_TEXT...
set -euo pipefail
shapes="char odd long s15m s110m s110m-b1"
train="python -m benchmarks.training --seconds 2.5"

$train $shapes char:2 s15m:2 --rounds 2
$train $shapes --precision fp32
NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+bmi2 TORCHINDUCTOR_CACHE_DIR=$(mktemp -d) \
    ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 $train char s15m --precision fp32
python -m benchmarks.training --seconds 1 $(seq -f random:%g 100 119)
python -m benchmarks.presets "$1"
python -m benchmarks.minutes "${@:2}"
python -m benchmarks.prepare

#!/usr/bin/env bash
# The tables on training, int8, loss and data in docs/performance.md. Run nothing beside it. Needs the extra `peers`.
# Usage: benchmarks/training.sh tinyshakespeare.txt gcide.txt OTHER_TEXT...
set -euo pipefail
train="python -m benchmarks.training --seconds 1.5 --rounds 3"

$train char odd long s15m s110m s15m:2 --precisions auto bf16
$train s15m --precisions fp32
for vnni in ,+avxvnni ""; do
    NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+bmi2$vnni TORCHINDUCTOR_CACHE_DIR=$(mktemp -d) \
        ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 $train s15m --modes compile-fp32
done
python -m benchmarks.training --seconds 0.7 $(seq -f random:%g 200 219)
python -m benchmarks.precision --data "$2"
python -m benchmarks.presets "$1"
python -m benchmarks.minutes "${@:3}" --minutes 0.25 1 4
python -m benchmarks.prepare parquet
python -m benchmarks.prepare chats

#!/usr/bin/env bash
# The tables under "Commands" in docs/performance.md. Run nothing beside it.
# Needs Linux, the extra `peers` and llama-cpp-python.
set -euo pipefail
cd "$(dirname "$0")/.."

python -m benchmarks.inference 15m
python -m benchmarks.inference HuggingFaceTB/SmolLM2-135M --precision bf16 --tokens 64
python -m benchmarks.tuning
python -m benchmarks.files
python -m benchmarks.waiting

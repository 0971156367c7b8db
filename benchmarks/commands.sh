#!/usr/bin/env bash
# The tables on fine-tuning and the other commands in docs/performance.md. Run nothing beside it.
# Needs Linux, the extra `peers` and llama-cpp-python.
set -euo pipefail
cd "$(dirname "$0")/.."
sampling="python -m benchmarks.inference --texts --commands sample --peers llama.cpp"

python -m benchmarks.tuning smollm2-135m gemma3-270m qwen3-0.6b --precisions auto bf16
python -m benchmarks.answers commands reviews --llama-cpp
python -m benchmarks.preferences
python -m benchmarks.generating HuggingFaceTB/SmolLM2-135M-Instruct
python -m benchmarks.inference HuggingFaceTB/SmolLM2-135M --precision int8 --tokens 64 --texts
$sampling --prompts 100 --tokens 64 --precision int8 HuggingFaceTB/SmolLM2-360M-Instruct
for model in smollm2-135m gemma3-270m qwen2.5-0.5b qwen3-0.6b llama3.2-1b; do
    $sampling --prompts 32 --tokens 24 --precision bf16 $model
done
python -m benchmarks.files
python -m benchmarks.waiting

"""Times a step of DPO with LoRA of rank 16 through `plait train`, beside trl's DPOTrainer with PEFT, in bf16."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

from benchmarks import tasks
from benchmarks.peer import keep_freed_memory
from benchmarks.training import metrics

PAIRS = 8  # in the file, and so in each step
STEPS = 6


def plait_seconds(model: str, file: Path) -> float:
    flags = f"--init {model} --data.val_fraction 0 --train.steps {STEPS} --train.log_every 1 --device cpu"
    one_window = "--model.seq_len 1024 --train.batch_size 1"  # which holds all the pairs
    lines, _ = metrics([*flags.split(), *one_window.split(), "--data", str(file)])
    return float(np.median(np.diff([line["seconds"] for line in lines if "loss" in line])))


def trl_seconds(model: str, pairs: list[dict[str, str]], folder: str) -> float:
    """Without gradient checkpointing, which is its default and slower."""
    times = []

    class Clock(TrainerCallback):
        def on_step_end(self, *args: object, **named: object) -> None:
            times.append(time.perf_counter())

    def turn(name: str, text: str) -> list[dict[str, str]]:
        return [{"role": "user" if name == "prompt" else "assistant", "content": text}]

    settings = {"max_steps": STEPS, "per_device_train_batch_size": PAIRS, "save_strategy": "no", "disable_tqdm": True}
    trl.DPOTrainer(
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16),
        args=trl.DPOConfig(folder, use_cpu=True, bf16=True, gradient_checkpointing=False, **settings),
        train_dataset=Dataset.from_list([{name: turn(name, text) for name, text in pair.items()} for pair in pairs]),
        peft_config=LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"),
        callbacks=[Clock()],
    ).train()
    return float(np.median(np.diff(times)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3, help="alternations; each side's median counts")
    args = parser.parse_args()
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        file = tasks.write(Path(folder, "pairs.jsonl"), pairs := tasks.pairs(PAIRS))
        runs = [(plait_seconds(args.model, file), trl_seconds(args.model, pairs, folder)) for _ in range(args.rounds)]
    ours, theirs = map(statistics.median, zip(*runs, strict=True))
    print(f"| a DPO step on {PAIRS} pairs | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f}× |")


if __name__ == "__main__":
    main()

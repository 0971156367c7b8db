"""Times `plait eval --generate` beside transformers' batched `generate` in bf16, both without loading the model."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from benchmarks import tasks
from benchmarks.peer import keep_freed_memory
from benchmarks.training import PLAIT, run
from plait.training.scoring.answers import ROOM, SPARE_TOKENS

RECORDS = 200
BATCH = 100


def transformers_seconds(folder: Path, file: Path) -> float:
    """It may draw as many tokens as plait would for the shortest answer."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    chats, began = [json.loads(line)["messages"] for line in file.read_text().splitlines()], time.perf_counter()
    limit = ROOM * min(len(tokenizer.encode(chat[-1]["content"])) for chat in chats) + SPARE_TOKENS
    for first in range(0, len(chats), BATCH):
        prompts = [chat[:-1] for chat in chats[first : first + BATCH]]
        inputs = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt")
        model.generate(**inputs, do_sample=False, max_new_tokens=limit)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--task", default="orders", choices=tasks.TASKS)
    parser.add_argument("--rounds", type=int, default=3, help="alternations; each side's median counts")
    args = parser.parse_args()
    keep_freed_memory()
    for model in args.models:
        with tempfile.TemporaryDirectory() as folder:
            _, file = tasks.write_task(args.task, Path(folder), 0, RECORDS)
            exported, runs = plait.load(model).export(Path(folder, "hf"), dtype="bf16"), []
            for _ in range(args.rounds):
                found = json.loads(run([*PLAIT, "eval", model, str(file), "--generate", "--json", "--device=cpu"])[0])
                runs.append((found["seconds"], transformers_seconds(exported, file)))
        ours, theirs = map(statistics.median, zip(*runs, strict=True))
        print(f"| {model}, {found['exact_match']:.0%} exact | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f}× |")


if __name__ == "__main__":
    main()

"""The peer for fine-tuning: transformers with PEFT's LoRA on every projection. Prints one JSON line.

The loss counts the second half of each sequence, as with a prompt and its answer.
"""

import argparse
import json
import statistics
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def measure(folder: str, mode: str, batch: int, length: int, device: str, steps: int) -> dict[str, float]:
    compiler, precision = mode.split("-")
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, use_cache=False).to(device).train()
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=True)
    forward, times = torch.compile(model) if compiler == "compile" else model, []
    for _ in range(steps + 1):
        ids = torch.randint(model.config.vocab_size, (batch, length), device=device)
        labels = ids.masked_fill(torch.arange(length, device=device) < length // 2, -100)
        began = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            loss = forward(input_ids=ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        times.append(time.perf_counter() - began)
    found = {"tokens_per_s": batch * length / statistics.median(times[1:]), "first_step_s": times[0]}
    return found | ({"peak_mib": torch.cuda.max_memory_allocated() / 2**20} if device == "cuda" else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("mode", help="eager or compile, and bf16 or fp32: compile-bf16")
    for name in ("batch", "length", "steps"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--device", default="cpu")
    print(json.dumps(measure(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()

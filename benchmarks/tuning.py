"""Times LoRA of rank 16 through `plait train --init`, beside transformers with PEFT, on models of published sizes."""

import argparse
import json
import random
import string
import sys
import tempfile
from pathlib import Path

from benchmarks.published import SIZES
from benchmarks.training import median_speed, metrics, print_row, run


def write_records(path: Path, count: int, length: int) -> None:
    """Each fills a sequence, of which the second half counts."""
    draws = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            text = "".join(draws.choices(string.ascii_letters, k=length))
            print(json.dumps({"prompt": text[: length // 2 + 1], "completion": text[length // 2 + 1 :]}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=SIZES)
    parser.add_argument("--precisions", nargs="+", default=["auto"], help="plait's")
    parser.add_argument("--mode", default="compile-bf16", help="the peer's: eager or compile, and bf16 or fp32")
    parser.add_argument("--device", default="cpu")
    for name, default in (("batch", 2), ("length", 512), ("steps", 3), ("rounds", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    shape = [f"--{name}={getattr(args, name)}" for name in ("batch", "length", "steps", "device")]
    print("| model | plait tokens/s | PEFT tokens/s | ratio | plait MiB | PEFT MiB |\n" + "| --- " * 6 + "|")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            model, data = f"{folder}/model", Path(folder, "records.jsonl")
            run([sys.executable, "-m", "benchmarks.published", name, model])
            write_records(data, args.batch * (args.steps + 1), args.length)
            flags = ["--init", model, "--data", str(data), "--data.val_fraction=0", "--lora.rank=16"]
            flags += [f"--train.batch_size={args.batch}", f"--model.seq_len={args.length}", "--device", args.device]
            flags += [f"--train.steps={args.steps + 1}", "--train.log_every=1", "--train.rehearsal=0"]
            theirs, ours = [], {precision: [] for precision in args.precisions}
            for _ in range(args.rounds):
                output, resident = run([sys.executable, "-m", "benchmarks.tuning_peer", model, args.mode, *shape])
                theirs.append({"peak_mib": resident} | json.loads(output))
                for precision, runs in ours.items():
                    lines, peak = metrics([*flags, "--precision", precision])
                    steps = [line for line in lines if "loss" in line]
                    runs.append({"tokens_per_s": median_speed(steps), "peak_mib": peak, "first": steps[0]["seconds"]})
            for precision, runs in ours.items():
                print_row(f"{name}, {precision}", runs, theirs)
                print(f"First steps: {runs[-1]['first']:.1f} s and {theirs[-1]['first_step_s']:.1f} s", file=sys.stderr)


if __name__ == "__main__":
    main()

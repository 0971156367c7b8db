"""Times fine-tuning through `plait train --init`, beside the same model and batch in compiled PyTorch."""

import argparse

from benchmarks.shapes import Shape
from benchmarks.training import median_speed, metrics, time_peer
from model.files.loading import open_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--batches", nargs="+", default=["1x160", "2x512"], help="sequences x tokens")
    parser.add_argument("--rounds", type=int, default=2, help="alternations; each side's best counts")
    args = parser.parse_args()
    source = open_model(args.model)
    model = source.config.model
    sizes = model.dim, model.layers, model.heads, model.kv_heads, model.hidden, source.vocabulary.size
    print("| batch | vocabulary | plait tokens/s | PyTorch tokens/s | ratio | plait MiB | PyTorch MiB |")
    print("| --- " * 7 + "|")
    for name in args.batches:
        batch, seq = name.split("x")
        flags = ["--init", args.model, "--data", "bundled:austen", "--device", "cpu", "--precision", "bf16"]
        flags += ["--train.batch_size", batch, "--model.seq_len", seq, "--train.steps", "8", "--train.log_every", "1"]
        theirs, ours = [], {"compacted": [], "whole": []}
        for _ in range(args.rounds):
            theirs.append(time_peer(Shape(*sizes, int(seq), int(batch)), "compile-bf16", "cpu", 4))
            for kind, runs in ours.items():
                lines, peak = metrics([*flags, "--data.compact", str(kind == "compacted"), "--train.eval_tokens", seq])
                runs.append((median_speed(lines), peak))
        peer_speed, peer_peak = max(r["tokens_per_s"] for r in theirs), min(r["peak_mib"] for r in theirs)
        for kind, runs in ours.items():
            speed, peak = max(runs)
            cells = f"{speed:,.0f} | {peer_speed:,.0f} | {speed / peer_speed:.2f}× | {peak:,.0f} | {peer_peak:,.0f}"
            print(f"| {batch} × {seq} | {kind} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

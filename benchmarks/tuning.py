"""Times fine-tuning through `plait train --init`, beside the same model and batch in compiled PyTorch."""

import argparse

from benchmarks.shapes import Shape
from benchmarks.training import median_speed, metrics, print_row, time_peer
from plait.formats.loading import open_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--batches", nargs="+", default=["1x160", "2x512"], help="sequences x tokens")
    parser.add_argument("--rounds", type=int, default=2, help="alternations; each side's best counts")
    args = parser.parse_args()
    source = open_model(args.model)
    model = source.config.model
    sizes = model.dim, model.layers, model.heads, model.kv_heads, model.hidden, source.vocabulary.size
    print("| batch | plait tokens/s | PyTorch tokens/s | ratio | plait MiB | PyTorch MiB |\n" + "| --- " * 6 + "|")
    for name in args.batches:
        batch, seq = name.split("x")
        flags = ["--init", args.model, "--data", "bundled:austen", "--device", "cpu", "--precision", "bf16"]
        flags += ["--train.batch_size", batch, "--model.seq_len", seq, "--train.steps", "8", "--train.log_every", "1"]
        ours, theirs = [], []
        for _ in range(args.rounds):
            theirs.append(time_peer(Shape(*sizes, int(seq), int(batch)), "compile-bf16", "cpu", 4))
            lines, peak = metrics([*flags, "--train.eval_tokens", seq])
            ours.append({"tokens_per_s": median_speed(lines), "peak_mib": peak})
        print_row(f"{batch} × {seq}", ours, theirs)


if __name__ == "__main__":
    main()

"""`--minutes` with no config, beside plait with the settings of nanoGPT's CPU recipe for the same time."""

import argparse
import time

from benchmarks.training import metrics

NANOGPT = (
    "--data.tokenizer char --model.dim 128 --model.layers 4 --model.heads 4 --model.seq_len 64 --model.dropout 0 "
    "--train.batch_size 12 --optim.name adamw --optim.lr 1e-3 --optim.min_lr 1e-4 --optim.betas 0.9 0.99 "
    "--optim.weight_decay 0.1 --optim.warmup 100 --optim.schedule cosine"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--minutes", default="1")
    args = parser.parse_args()
    print("| text | bits per byte | seconds | with nanoGPT's settings | fewer by |\n" + "| --- " * 5 + "|")
    for file in args.files:
        flags = [
            "--data",
            file,
            "--minutes",
            args.minutes,
            "--train.eval_tokens",
            "1000000",
            "--train.eval_every",
            "1000000",
        ]
        began = time.perf_counter()
        ours = metrics(flags)[0][-1]["val_bits_per_byte"]
        seconds = time.perf_counter() - began
        theirs = metrics([*flags, *NANOGPT.split()])[0][-1]["val_bits_per_byte"]
        print(f"| {file} | {ours:.3f} | {seconds:.1f} | {theirs:.3f} | {1 - ours / theirs:.1%} |", flush=True)


if __name__ == "__main__":
    main()

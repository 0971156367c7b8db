"""What streams and loops buy: held-out loss at equal steps and at equal time, over three seeds.

Flags that this script does not know go to `plait train`. Each variant's step is timed first, with nothing else running.
"""

import argparse
import json
import statistics
from concurrent.futures import ThreadPoolExecutor

from benchmarks.training import PLAIT, metrics, run

SIZES = {
    "1m": "--model.dim 128 --model.layers 4 --model.heads 4 --model.seq_len 128 --train.batch_size 16 "
    "--data.vocab_size 1024 --optim.lr 6e-3",
    "15m": "--model.dim 384 --model.layers 8 --model.heads 6 --model.seq_len 256 --train.batch_size 32 "
    "--data.vocab_size 4096 --optim.lr 3e-3",
}
COMMON = "--optim.name muon --optim.schedule wsd --optim.router_lr 0.1 --precision bf16"
SCORING = "--train.eval_every 1000000 --train.eval_tokens 200000"
VARIANTS = {
    "plain": "",
    "2 streams": "--model.mhc.streams 2",
    "4 streams": "--model.mhc.streams 4",
    "2 loops": "--model.mhc.loops 2",
}
SEEDS = (1, 2, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("--steps", type=int, default=1000, help="of the plain model")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args, extra = parser.parse_known_args()
    shared = [*f"plain {SIZES[args.size]} {COMMON} {SCORING}".split(), *extra]
    flags = {name: [*shared, *own.split()] for name, own in VARIANTS.items()}
    ms = {name: json.loads(run([*PLAIT, "bench", *flags[name], "--json"])[0])["ms"] for name in VARIANTS}
    lengths = {name: (args.steps, round(args.steps * ms["plain"] / ms[name])) for name in VARIANTS}

    def loss(name: str, steps: int, seed: int) -> float:
        return metrics([*flags[name], "--train.steps", str(steps), "--seed", str(seed)])[0][-1]["val_loss"]

    with ThreadPoolExecutor(args.jobs) as pool:
        wanted = {(name, steps) for name in VARIANTS for steps in lengths[name]}
        runs = {case: [pool.submit(loss, *case, seed) for seed in SEEDS] for case in wanted}
    print(
        "| model | ms a step | loss at equal steps | steps in equal time | loss at equal time |\n" + "| --- " * 5 + "|"
    )
    for name in VARIANTS:
        losses = [[future.result() for future in runs[name, steps]] for steps in lengths[name]]
        by_steps, by_time = (f"{statistics.mean(seeds):.3f} ± {statistics.stdev(seeds):.3f}" for seeds in losses)
        print(f"| {name} | {ms[name]:.2f} | {by_steps} | {lengths[name][1]:,} | {by_time} |")


if __name__ == "__main__":
    main()

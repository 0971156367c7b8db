"""Whether 8-bit training learns as the float type does: held-out loss over seeds, in several kinds of run.

Flags that this script does not know go to `plait train`, which needs --data.
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor

from benchmarks.training import metrics, spread

SHAPE = "plain --model.dim 128 --model.seq_len 128 --train.steps 600"
MUON = f"{SHAPE} --optim.name muon --optim.lr 8e-3 --optim.schedule wsd --optim.warmup 20"
KINDS = {
    "Muon": MUON,
    "AdamW": f"{MUON} --optim.name adamw --optim.lr 3e-3 --optim.warmup 60",
    "two streams": f"{MUON} --model.mhc.streams 2 --optim.router_lr 0.1",
    "compacted head": f"{MUON} --data.vocab_size 8192",  # the training part lacks some ids, which share a row
    "as given": "",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", default=list(KINDS)[:-1], choices=KINDS)
    parser.add_argument("--against", default="bf16", choices=["bf16", "fp32"])
    parser.add_argument("--seeds", nargs="+", default=["1", "2", "3"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args, extra = parser.parse_known_args()

    def loss(kind: str, precision: str, seed: str) -> float:
        flags = [*KINDS[kind].split(), "--train.eval_every=1000000", "--device", args.device, *extra]
        return metrics([*flags, "--precision", precision, "--seed", seed])[0][-1]["val_loss"]

    print(f"| run | {args.against} | 8 bits | difference |\n" + "| --- " * 4 + "|")
    with ThreadPoolExecutor(args.jobs) as pool:
        precisions = (args.against, "int8")
        runs = {
            kind: [[pool.submit(loss, kind, precision, seed) for seed in args.seeds] for precision in precisions]
            for kind in args.kinds
        }
        for kind, sides in runs.items():
            exact, rounded = ([run.result() for run in side] for side in sides)
            difference = statistics.mean(rounded) - statistics.mean(exact)
            print(f"| {kind} | {' | '.join(map(spread, (exact, rounded)))} | {difference:+.3f} |", flush=True)


if __name__ == "__main__":
    main()

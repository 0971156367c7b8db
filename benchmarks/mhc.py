"""What streams and loops buy: held-out loss at equal time, with each variant at its own learning rate.

Each variant's step is timed first, and it takes as many as fit in the plain model's time. The first seed tries each
rate, and the other seeds take the best.
"""

import argparse
import contextlib
import io
import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest.mock import patch

import plait
from benchmarks.training import PLAIT, run, spread
from plait.model import table

SHAPES = {  # dim, layers, seq_len, batch_size, vocab_size
    "small": (128, 4, 512, 8, 4096),
    "scarce": (128, 4, 128, 8, 512),
    "large": (256, 6, 512, 32, 4096),
}
REGULARISED = {"model.dropout": 0.22, "optim.weight_decay": 5.0}
VARIANTS = {
    "plain": {},
    "2 streams": {"model.mhc.streams": 2},
    "2 streams, mix fixed": {"model.mhc.streams": 2},
    "4 streams": {"model.mhc.streams": 4},
    "2 loops": {"model.mhc.loops": 2},
}
SATURATED = 60.0  # a mix's logits this far apart give the identity, and no gradient


def keys_of(shape: str, variant: str) -> dict[str, object]:
    dim, layers, length, batch, vocabulary = SHAPES[shape]
    model = {"dim": dim, "layers": layers, "heads": dim // 64, "hidden": 2 * dim, "seq_len": length}
    model |= {"qk_norm": True, "rope_theta": 1e6, "dropout": 0.0}
    keys = {f"model.{name}": value for name, value in model.items()} | VARIANTS[variant]
    keys |= {"train.batch_size": batch, "data.vocab_size": vocabulary, "train.eval_every": 10**6}
    keys |= {"optim.name": "muon", "optim.warmup": 50, "optim.weight_decay": 0.1, "optim.router_lr": 0.1}
    return keys | {"train.eval_tokens": 200_000} | (REGULARISED if shape == "scarce" else {})


def milliseconds(keys: dict[str, object], device: str) -> float:
    flags = [f"--{name}={value}" for name, value in keys.items()]
    return json.loads(run([*PLAIT, "bench", *flags, "--device", device, "--json"])[0])["ms"]


def loss(keys: dict[str, object], mix_fixed: bool) -> float:
    learned = table.router_bias

    def fixed(n: int) -> tuple[float, ...]:
        return (*learned(n)[: 2 * n], *(SATURATED * (i == j) for i in range(n) for j in range(n)))

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(table, "router_bias", fixed if mix_fixed else learned),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        lines = (plait.train(out=folder, **keys) / "metrics.jsonl").read_text().splitlines()
    return json.loads(lines[-1])["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("text", nargs="?", help="without it, the steps are only timed")
    parser.add_argument("--steps", type=int, default=4500, help="of the plain model")
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS)
    parser.add_argument("--ms", type=float, nargs="+", help="each variant's step, if it was timed on another machine")
    parser.add_argument("--rates", type=float, nargs="+", default=[2e-3, 4e-3, 8e-3, 1.6e-2])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    args = parser.parse_args()
    times = args.ms or [milliseconds(keys_of(args.shape, name), args.device) for name in args.variants]
    print("--ms", *(f"{ms:.2f}" for ms in times), flush=True)
    if not args.text:
        return
    steps = {name: round(args.steps * times[0] / ms) for name, ms in zip(args.variants, times, strict=True)}

    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:

        def started(name: str, rate: float, seed: int):
            keys = {"data": args.text, "device": args.device, "train.steps": steps[name], "optim.lr": rate}
            return pool.submit(loss, keys_of(args.shape, name) | keys | {"seed": seed}, "fixed" in name)

        tried = {name: {rate: started(name, rate, 0) for rate in args.rates} for name in steps}
        best = {name: min(runs, key=lambda rate, runs=runs: runs[rate].result()) for name, runs in tried.items()}
        repeats = {name: [started(name, best[name], seed) for seed in range(1, args.seeds)] for name in steps}
        print(
            "| model | ms a step | steps | loss at each rate | best rate | loss at that rate |\n" + "| --- " * 6 + "|"
        )
        for name, ms in zip(steps, times, strict=True):
            losses = [each.result() for each in (tried[name][best[name]], *repeats[name])]
            by_rate = ", ".join(f"{each.result():.3f}" for each in tried[name].values())
            cells = f"{ms:.2f} | {steps[name]:,} | {by_rate} | {best[name]:g} | {spread(losses)}"
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

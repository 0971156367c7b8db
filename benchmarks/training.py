"""Times `plait train` and the PyTorch peer in turn, each as its own process, and prints a table of ratios."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.shapes import Shape, parse_shape

PLAIT = [sys.executable, "-m", "plait"]
INTERVALS = 12
FIGURES = ("tokens_per_s", "peak_mib")


def run(command: list[str], stdin: str = "") -> tuple[str, float]:
    """A command's output and its peak resident MiB."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=out, stderr=err)
        with process.stdin:
            process.stdin.write(stdin.encode())
        _, status, usage = os.wait4(process.pid, 0)
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{err.read()}")
        return out.read(), usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def time_peer(shape: Shape, mode: str, device: str, seconds: float) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.peer", str(shape), mode, f"--device={device}", f"--seconds={seconds}"]
    output, resident = run(command)
    return {"peak_mib": resident} | json.loads(output)


def metrics(flags: list[str], launcher: Sequence[str] = ()) -> tuple[list[dict[str, float]], float]:
    """The lines of metrics.jsonl of a run that is then deleted, and its peak MiB: resident, or on CUDA allocated."""
    with tempfile.TemporaryDirectory() as folder:
        if "cuda" in flags:
            peak = float(run([sys.executable, "-m", "benchmarks.cuda_peak", *flags, "--out", folder])[0])
        else:
            _, peak = run([*launcher, *PLAIT, "train", *flags, "--out", folder])
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()], peak


def median_speed(lines: Sequence[dict[str, float]]) -> float:
    """Tokens/s between the lines of metrics.jsonl."""
    pairs = itertools.pairwise(lines)
    return statistics.median((b["tokens"] - a["tokens"]) / (b["seconds"] - a["seconds"]) for a, b in pairs)


def spread(losses: Sequence[float]) -> str:
    """The mean and, with several seeds, the standard deviation."""
    return f"{statistics.mean(losses):.3f}" + (f" ± {statistics.stdev(losses):.3f}" if len(losses) > 1 else "")


def time_plait(shape: Shape, machine: list[str], steps: int, launcher: Sequence[str] = ()) -> dict[str, float]:
    """On random tokens."""
    flags = [*shape.flags(), *machine, "--optim.name", "adamw"]
    length = ["--train.steps", str(max(steps, 5)), "--train.log_every", str(max(1, steps // INTERVALS))]
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens.npy")
        np.save(tokens, np.random.default_rng(0).integers(shape.vocab, size=2_000_000, dtype=np.uint16))
        lines, peak = metrics(["plain", *flags, *length, "--data", str(tokens), "--data.val_fraction", "0"], launcher)
    if "metal" in machine:
        peak = json.loads(run([*PLAIT, "bench", *flags, "--json"])[0])["peak_mib"]
    return {"tokens_per_s": median_speed(lines), "peak_mib": peak}


def print_row(name: str, ours: list[dict[str, float]], theirs: list[dict[str, float]]) -> None:
    """Each side's median."""
    plait, peer = ({key: statistics.median(run[key] for run in side) for key in FIGURES} for side in (ours, theirs))
    print(
        f"| {name} | {plait['tokens_per_s']:,.0f} | {peer['tokens_per_s']:,.0f} "
        f"| {plait['tokens_per_s'] / peer['tokens_per_s']:.2f}× | {plait['peak_mib']:,.0f} | {peer['peak_mib']:,.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", help=parse_shape.__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precisions", nargs="+", default=["auto"], help="plait's")
    parser.add_argument("--modes", nargs="+", help="the peer's modes, of which the fastest counts")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=1, help="alternations; each side's median counts")
    args = parser.parse_args()
    modes = args.modes or [
        "graph-bf16" if args.device == "cuda" else "compile-fp32" if args.precisions == ["fp32"] else "compile-bf16"
    ]
    print("| shape | plait tokens/s | PyTorch tokens/s | ratio | plait MiB | PyTorch MiB |\n" + "| --- " * 6 + "|")
    for name in args.shapes:
        shape, ours, theirs = parse_shape(name), {precision: [] for precision in args.precisions}, []
        for _ in range(args.rounds):
            runs = [time_peer(shape, mode, args.device, args.seconds) for mode in modes]
            theirs.append(max(runs, key=lambda found: found["tokens_per_s"]))
            steps = round(2 * args.seconds * theirs[-1]["tokens_per_s"] / (shape.batch * shape.seq))
            for precision, runs in ours.items():
                runs.append(time_plait(shape, ["--device", args.device, "--precision", precision], steps))
        for precision, runs in ours.items():
            print_row(f"{shape if name.startswith('random') else name}, {precision}", runs, theirs)


if __name__ == "__main__":
    main()

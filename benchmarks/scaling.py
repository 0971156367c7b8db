"""Times `mpiexec plait train` and PyTorch's DDP on one-thread ranks, and prints a table of tokens/s.

The shape's batch is divided among the ranks on both sides. The last column is what plait spends on exchanging
gradients and weights and on the optimizer, taken from a run with almost no tokens.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.shapes import Shape, parse_shape
from benchmarks.training import run, time_plait

MPIEXEC = str(Path(sys.executable).with_name("mpiexec"))
MACHINES = 64
BUCKET_BYTES = 1 << 19  # as in training/hardware/mpi.py, which starts MPI if it is imported


def time_ranks(shape: Shape, precision: str, ranks: int, steps: int) -> float:
    """The seconds of a step."""
    machine = ["--device", "cpu", "--precision", precision, "--threads", "1"]
    return shape.batch * shape.seq / time_plait(shape, machine, steps, [MPIEXEC, "-n", str(ranks)])["tokens_per_s"]


def time_ddp(name: str, mode: str, ranks: int, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--mode", mode, "--steps", str(steps), "--rendezvous", str(Path(folder, "store"))]
        return float(run([MPIEXEC, "-n", str(ranks), sys.executable, "-m", "benchmarks.scaling", name, *flags])[0])


def ddp_rank(shape: Shape, mode: str, steps: int, rendezvous: Path) -> None:
    """One rank of the peer, with gloo. Rank 0 prints the median seconds of a step."""
    import torch
    from torch import distributed

    from benchmarks.peer import Model, keep_freed_memory

    rank, ranks = int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
    keep_freed_memory()
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", rendezvous.as_uri(), rank=rank, world_size=ranks)
    model = torch.nn.parallel.DistributedDataParallel(
        Model(shape), broadcast_buffers=False, gradient_as_bucket_view=True
    )
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True)
    loss_of = model if mode.startswith("eager") else torch.compile(model)
    ends = []
    for _ in range(steps + 1):
        tokens, targets = torch.randint(shape.vocab, (2, -(-shape.batch // ranks), shape.seq))
        optimizer.zero_grad(set_to_none=True)
        with torch.autocast("cpu", torch.bfloat16, enabled=mode.endswith("bf16")):
            loss = loss_of(tokens, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        ends.append(time.perf_counter())
    if rank == 0:
        print(statistics.median(np.diff(ends)))
    distributed.destroy_process_group()


def network_seconds(shape: Shape, gigabits: float) -> float:
    """Each link carries the weights twice, and each time the first bucket has to cross all the others."""
    attention = 2 * shape.dim * (1 + shape.kv_heads / shape.heads)
    weights = shape.dim * (shape.vocab + shape.layers * (attention + 3 * shape.hidden))
    return 2 * (4 * weights + (MACHINES - 1) * BUCKET_BYTES) * 8 / (gigabits * 1e9)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="s15m-b32", help=parse_shape.__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--mode", default="eager-bf16", help="the peer's; its precision is plait's too")
    parser.add_argument("--steps", type=int, default=3, help="timed on one rank, and more on several")
    parser.add_argument("--rendezvous", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    shape, precision = parse_shape(args.shape), args.mode.partition("-")[2]
    if args.rendezvous:
        ddp_rank(shape, args.mode, args.steps, args.rendezvous)
        return
    print("| ranks | plait tokens/s | speed-up | DDP tokens/s | speed-up | plait ms | of which fixed |")
    print("| --- " * 7 + "|")
    first = None
    for ranks in args.ranks:
        steps = round(args.steps * ranks**0.5)
        both = time_ranks(shape, precision, ranks, 2 * steps), time_ddp(args.shape, args.mode, ranks, steps)
        fixed = time_ranks(shape._replace(seq=1, batch=ranks), precision, ranks, 10)
        first = first or both
        pairs = zip(first, both, strict=True)
        cells = [f"{shape.batch * shape.seq / now:,.0f} | {then / now:.2f}×" for then, now in pairs]
        print(f"| {ranks} | {' | '.join(cells)} | {1e3 * both[0]:,.0f} | {1e3 * fixed:,.0f} |", flush=True)
    print(f"\nAn estimate for {MACHINES} such machines, each with one rank and this batch:")
    for gigabits in (10, 25, 100):
        seconds = both[0] + network_seconds(shape, gigabits)
        speed = MACHINES * shape.batch * shape.seq / seconds
        print(f"{gigabits} Gb/s: {1e3 * seconds:,.0f} ms, {speed:,.0f} tokens/s, {both[0] / seconds:.0%} of linear")


if __name__ == "__main__":
    main()

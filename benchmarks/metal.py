"""A training step on Metal, beside the same model written plainly in mlx.nn with its whole step compiled.

    python -m benchmarks.metal [SHAPE ...] [--steps 3]

Away from a Mac both run on MLX's CPU device, where time follows the arithmetic done. Each runs in its own process.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
from mlx import nn, optimizers

from plait.configs.schema import Config
from plait.ops.devices import has_gpu, open_device
from plait.training.hardware.ranks import Ranks
from plait.training.planning.memory import estimate
from plait.training.update.synthetic import SyntheticRun


class Shape(NamedTuple):
    rows: int
    seq_len: int
    batch: int
    dim: int = 128
    layers: int = 4
    heads: int = 4
    hidden: int = 344


SHAPES = {"context": Shape(2048, 1024, 2), "vocabulary": Shape(50_000, 256, 4)}


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        dim, self.size = shape.dim, shape.dim // shape.heads
        self.norms = [nn.RMSNorm(dim), nn.RMSNorm(dim)]
        self.q, self.k, self.v, self.out = (nn.Linear(dim, dim, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(dim, shape.hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(shape.hidden, dim, bias=False)

    def __call__(self, x: mx.array) -> mx.array:
        normed = self.norms[0](x)
        q, k, v = (w(normed).reshape(*x.shape[:2], -1, self.size).swapaxes(1, 2) for w in (self.q, self.k, self.v))
        q, k = (mx.fast.rope(t, self.size, traditional=True, base=1e4, scale=1.0, offset=0) for t in (q, k))
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=self.size**-0.5, mask="causal")
        x = x + self.out(mixed.swapaxes(1, 2).reshape(x.shape))
        normed = self.norms[1](x)
        return x + self.down(nn.silu(self.gate(normed)) * self.up(normed))


class Peer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.table = nn.Embedding(shape.rows, shape.dim)
        self.body = nn.Sequential(*(Block(shape) for _ in range(shape.layers)), nn.RMSNorm(shape.dim))

    def __call__(self, ids: mx.array) -> mx.array:
        logits = self.table.as_linear(self.body(self.table(ids[:, :-1])))
        return nn.losses.cross_entropy(logits, ids[:, 1:], reduction="mean")


def peer(shape: Shape) -> tuple[Callable[[], object], int]:
    model, optimizer = Peer(shape), optimizers.AdamW(3e-4)
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state]

    def step(ids: mx.array) -> mx.array:
        loss, gradients = nn.value_and_grad(model, model)(ids)
        optimizer.update(model, optimizers.clip_grad_norm(gradients, 1.0)[0])
        return loss

    compiled = mx.compile(step, inputs=state, outputs=state)
    return lambda: mx.eval(compiled(mx.random.randint(0, shape.rows, (shape.batch, shape.seq_len + 1))), state), 0


def plait(shape: Shape) -> tuple[Callable[[], object], int]:
    """The step, and the memory that plait expects it to need."""
    os.environ["PLAIT_METAL_ON_CPU"] = str(int(not has_gpu("metal")))
    keys = {f"model.{key}": getattr(shape, key) for key in ("dim", "layers", "heads", "hidden", "seq_len")}
    ops, config = (
        open_device("metal", "fp32"),
        Config.of(keys, {"train.batch_size": shape.batch, "optim.name": "adamw"}),
    )
    need = estimate(ops, config, shape.rows, Ranks())
    return SyntheticRun(ops, config, shape.rows).step, need.state + need.activations


def measure(step: Callable[[], object], estimated: int, steps: int) -> dict[str, float]:
    times = []
    for _ in range(1 + steps):
        wall, cpu = time.perf_counter(), time.process_time()
        step()
        mx.synchronize()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    ms, cpu_ms = (round(1e3 * statistics.median(each)) for each in zip(*times[1:], strict=True))
    return {"ms": ms, "cpu_ms": cpu_ms, "peak_mib": mx.get_peak_memory() >> 20, "estimated_mib": estimated >> 20}


def main() -> None:
    sides = {"plait": plait, "mlx.nn": peer}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--only", choices=sides)
    arguments = parser.parse_args()
    for name in arguments.shapes:
        if arguments.only:
            figures = measure(*sides[arguments.only](SHAPES[name]), arguments.steps)
            print(f"{name:12}{arguments.only:8}{json.dumps(figures)}", flush=True)
            continue
        for side in sides:
            command = ["-m", "benchmarks.metal", name, "--steps", str(arguments.steps), "--only", side]
            subprocess.run([sys.executable, *command], check=True)


if __name__ == "__main__":
    main()

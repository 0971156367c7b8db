"""Compares a GPU with the CPU on two tiny steps, once, and remembers the outcome."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from plait.configs.caches import cache_folder, source_digest
from plait.configs.schema import Config
from plait.configs.terminal import say
from plait.ops.devices import HOST, open_device
from plait.ops.interface import Ops
from plait.training.update.synthetic import SyntheticRun

TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2, "fp8": 0.5}
ROWS = 64
TRIAL = {
    "model.dim": 128,
    "model.layers": 2,
    "model.heads": 2,
    "model.kv_heads": 1,
    "model.hidden": 128,
    "model.seq_len": 32,
    "model.dropout": 0.1,
    "model.mhc.streams": 2,
    "model.mhc.layers": (1, 2),
    "model.mhc.loops": 2,
    "train.batch_size": 2,
    "optim.eps": 0.1,  # with this and no decay, a weight moves in proportion to its gradient
    "optim.weight_decay": 0.0,
}


def check(ops: Ops) -> str | None:
    """Why the device is not to be trusted, or None if it passes."""
    record = record_path(ops)
    try:
        error = float(record.read_text("ascii"))
    except (OSError, ValueError):
        say(f"First use of {ops.device} in {ops.precision}: checking it against the CPU...")
        with ThreadPoolExecutor(1) as pool:  # so that the two compile their kernels at the same time
            expected = pool.submit(host_trial)
            try:
                found = trial(ops)
            except Exception as failure:  # not remembered, since the cause may pass: another program holds the memory
                return f"a trial step failed with {type(failure).__name__}: {failure}"
        error = difference(found, expected.result())
        say(f"It differs from the CPU by {error:.1e}; the limit is {TOLERANCE[ops.precision]:.0e}.")
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(repr(error), "ascii")
    if error <= TOLERANCE[ops.precision]:
        return None
    return f"its results in {ops.precision} differ from the CPU's by {error:.1e} (to check again, delete {record})"


def record_path(ops: Ops) -> Path:
    """Other hardware, another precision or a change to the back end is checked afresh."""
    digest = source_digest([f"plait.ops.{ops.device}"], ops.describe())
    return cache_folder("checks") / f"{ops.device}-{ops.precision}-{digest}"


def trial(ops: Ops, steps: int = 2) -> list[np.ndarray]:
    """The losses, the gradient norms and how far the weights moved. The second step is a replayed one."""
    run = SyntheticRun(ops, Config.of(TRIAL), ROWS)

    def values() -> np.ndarray:
        return np.concatenate([run.weights.read(name).ravel() for name in run.weights])

    before = values()
    losses, norms = np.array([run.step(lr=0.1) for _ in range(steps)]).T
    return [losses, norms, values() - before]


def host_trial() -> list[np.ndarray]:
    ops = open_device(HOST, "fp32")
    try:
        return trial(ops)
    finally:
        ops.release()


def difference(found: Iterable[np.ndarray], expected: Iterable[np.ndarray]) -> float:
    """The largest relative one; NaN if any value is."""
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)]))

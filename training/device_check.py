"""Compares a GPU with the CPU on two tiny steps, once, and remembers the outcome."""

import hashlib
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import numpy as np
import platformdirs

from plait.configs.schema import Config
from plait.data.batches import Batch
from plait.data.vocabulary import Vocabulary
from plait.model.parameters import Parameters
from plait.ops.devices import open_device
from plait.ops.interface import Ops
from plait.training.step import Step

TOLERANCE = {"fp32": 1e-3, "bf16": 5e-2}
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
        print(f"First use of {ops.device} in {ops.precision}: checking it against the CPU...", file=sys.stderr)
        try:
            found = trial(ops)
        except Exception as failure:  # not remembered, since the cause may pass: another program holds the memory
            return f"a trial step failed with {type(failure).__name__}: {failure}"
        error = difference(found, trial(open_device("cpu", "fp32", 1)))
        print(f"It differs from the CPU by {error:.1e}; the limit is {TOLERANCE[ops.precision]:.0e}.", file=sys.stderr)
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(repr(error), "ascii")
    if error <= TOLERANCE[ops.precision]:
        return None
    return f"its results in {ops.precision} differ from the CPU's by {error:.1e} (to check again, delete {record})"


def record_path(ops: Ops) -> Path:
    """Other hardware, another precision or a change to the back end is checked afresh."""
    sources = sorted(Path(str(files(f"plait.ops.{ops.device}"))).rglob("*.py"))
    digest = hashlib.sha256(ops.describe().encode() + b"".join(path.read_bytes() for path in sources))
    return platformdirs.user_cache_path("plait") / "checks" / f"{ops.device}-{ops.precision}-{digest.hexdigest()[:16]}"


def trial(ops: Ops, steps: int = 2) -> list[np.ndarray]:
    """The losses, the gradient norms and how far the weights moved. The second step is a replayed one."""
    config = Config.of(TRIAL)
    weights = Parameters(ops, config.model, ROWS, trainable=True)
    weights.initialise(config.seed)
    before = np.concatenate([weights.read(name).ravel() for name in weights])
    step, shape = Step(weights, config, Vocabulary.full(ROWS)), (config.train.batch_size, config.model.seq_len)
    ids = np.random.default_rng(0).integers(ROWS, size=(steps, 2, *shape), dtype=np.int32)
    batches = (Batch(tokens, targets, np.ones(shape, np.float32), None) for tokens, targets in ids)
    losses, norms = np.array([step(batch, number, lr=0.1) for number, batch in enumerate(batches, 1)]).T
    return [losses, norms, np.concatenate([weights.read(name).ravel() for name in weights]) - before]


def difference(found: Iterable[np.ndarray], expected: Iterable[np.ndarray]) -> float:
    """The largest relative one; NaN if any value is."""
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(found, expected, strict=True)]))

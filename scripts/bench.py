"""Time the training step on random tokens, and show where the time goes. The data itself is not read."""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

from plait.configs import loader
from plait.configs.schema import Config

SECONDS = 2.0  # of timing, and as long again of profiling
IN_CACHE = 1.1  # of the memory peak; an op that is faster did not go to memory
UNITS = {"arithmetic": "GFLOP/s", "memory": "GB/s"}
CHARACTERS = {"char": 96, "byte": 257}  # stand-ins for the vocabularies that `vocab_size` does not set


def seconds_per_step(run: Callable[[int], None]) -> tuple[float, int]:
    """The median over rounds of several steps, since a GPU is waited for only at a round's end."""
    times: list[float] = []
    steps, end = 1, time.perf_counter() + SECONDS
    while time.perf_counter() < end or len(times) < 3:
        began = time.perf_counter()
        run(steps)
        times.append((time.perf_counter() - began) / steps)
        steps = max(1, round(SECONDS / 20 / times[-1]))
    return statistics.median(times), max(1, round(SECONDS / statistics.median(times)))


def measure(config: Config) -> dict[str, Any]:
    from plait.model.table import count, flops_per_token
    from plait.training.hardware.devices import choose_device, for_training
    from plait.training.hardware.ranks import Ranks
    from plait.training.planning.budget import step_tokens
    from plait.training.planning.memory import fitted
    from plait.training.update.synthetic import SyntheticRun

    rows = CHARACTERS.get(config.data.tokenizer, config.data.vocab_size)
    ops = for_training(choose_device(config.device, config.precision, config.threads), config)
    fitted(ops, config, rows, Ranks(), given=config.flat())
    synthetic = SyntheticRun(ops, config, rows)

    def run(steps: int) -> None:
        for number in range(1, steps + 1):
            synthetic.step(measure=number == steps)

    run(2)
    seconds, steps = seconds_per_step(run)
    found = {
        "device": f"{ops.device} ({ops.describe()})",
        "precision": ops.precision,
        "parameters": count(config.model, rows),
        "ms": 1e3 * seconds,
        "tokens_per_s": step_tokens(config) / seconds,
        "gflops": flops_per_token(config.model, rows) * step_tokens(config) / seconds / 1e9,
        "peak_mib": ops.peak_memory() / 2**20,
    }
    timings = ops.profile(lambda: run(steps))
    ranked = [
        {"op": t.name, "ms": 1e3 * t.seconds / steps, "share": t.share, "peak": t.peak, "limit": t.limit}
        for t in timings
    ]
    return found | {"ops": ranked}


def report(found: dict[str, Any]) -> str:
    lines = [
        "{device}, {precision}, {parameters:,} parameters".format_map(found),
        "{ms:.2f} ms a step, {tokens_per_s:,.0f} tokens/s, {gflops:,.0f} GFLOP/s, {peak_mib:,.0f} MiB".format_map(
            found
        ),
    ]
    if found["ops"]:
        peaks = {op["limit"]: f"{op['peak'] / 1e9:,.0f} {UNITS[op['limit']]}" for op in found["ops"]}
        lines.append(f"This machine's peaks: {', '.join(peaks.values())}")
        lines.append(f"\n{'op':24}{'ms':>9}  share of the measured peak")
        for op in found["ops"]:
            cached = op["limit"] == "memory" and op["share"] > IN_CACHE
            lines.append(
                f"{op['op']:24}{op['ms']:9.3f}  " + ("in cache" if cached else f"{op['share']:4.0%} {op['limit']}")
            )
    return "\n".join(lines)


def main(argv: list[str]) -> None:
    parser = loader.config_parser("bench", __doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)
    config = Config.of(loader.given(arguments))
    if config.init:
        parser.error("bench loads no model. In place of init, give the model's shape: --model.dim, --model.layers, ...")
    found = measure(config)
    print(json.dumps(found) if arguments.json else report(found))

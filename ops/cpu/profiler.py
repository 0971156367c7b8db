"""Where a replay's time goes, kernel by kernel, against this machine's measured peaks."""

import time
from collections import Counter
from collections.abc import Callable

import numpy as np

from plait.ops.cpu.language import In, Out, Own
from plait.ops.cpu.matrices import product
from plait.ops.cpu.processor import BLOCK, PANEL
from plait.ops.cpu.program import Launch, Program
from plait.ops.cpu.recorder import Recorder
from plait.ops.cpu.tensors import Scratch, flat_array, matrix, to_panels
from plait.ops.cpu.threads import PROFILING, clock
from plait.ops.cpu.vector import at
from plait.ops.types import Timing

DEPTH, REPEATS = 128, 2000  # of the product that finds the arithmetic peak, all in the first cache
STREAMED = 1 << 26  # numbers updated to find the memory peak, far more than the caches hold
PIECE = 1 << 10  # vectors in a task


def multiply_again(task: int, w: In, x: In, block: Own) -> None:
    for _ in range(REPEATS):
        product(block, w, x, BLOCK, PANEL, DEPTH, False)


def increment(task: int, x: Out) -> None:
    for i in range(PIECE):
        at(x, task * PIECE)[i] += 1.0


def best_seconds(ops: Recorder, launch: Launch) -> float:
    program, times = Program([launch], ops.pool), []
    for _ in range(5):
        began = time.perf_counter()
        program.run()
        times.append(time.perf_counter() - began)
    return min(times)


def peaks(ops: Recorder) -> tuple[float, float]:
    """FLOP/s, and bytes read and written in a second."""
    x = to_panels(np.random.default_rng(0).standard_normal((DEPTH, PANEL)), ops.kind)
    w = matrix(ops.kind, BLOCK, DEPTH)
    w.array()[:] = np.resize(x.array(), w.array().size)
    products = Launch(multiply_again, 4 * ops.threads, (w, x, Scratch("f32", PANEL, 1, BLOCK)))
    stream = flat_array("f32", STREAMED).per_token(PANEL)
    stream.buffer.keep()
    arithmetic = products.tasks * REPEATS * 2 * BLOCK * DEPTH * PANEL / best_seconds(ops, products)
    return arithmetic, 2 * stream.size / best_seconds(ops, Launch(increment, stream.count // PIECE, (stream,)))


def profile(ops: Recorder, run: Callable[[], object]) -> list[Timing]:
    """A kernel's seconds are the mean over the threads. Data that stays in cache can beat the memory peak."""
    ops.replayed, ops.pool.settings[PROFILING] = [], 1
    began = clock(), time.perf_counter()
    run()
    wall = time.perf_counter() - began[1]
    tick = wall / (clock() - began[0]) / ops.threads
    programs, ops.replayed, ops.pool.settings[PROFILING] = Counter(ops.replayed), None, 0
    totals: dict[str, np.ndarray] = {}  # seconds, FLOP, bytes
    for program, runs in programs.items():
        for launch, ticks in zip(program.launches, program.spent.sum(axis=0), strict=True):
            moved = sum(tensor.size * (1 + writes) for tensor, writes in launch.tensors())
            name = launch.kernel.__name__
            totals[name] = totals.get(name, 0) + np.array([ticks * tick, runs * launch.flops, runs * moved])
        program.spent[:] = 0
    arithmetic, memory = peaks(ops)
    timings = [
        Timing(name, seconds, flops / arithmetic / seconds, arithmetic, "arithmetic")
        if flops / arithmetic > moved / memory / 4
        else Timing(name, seconds, moved / memory / seconds, memory, "memory")
        for name, (seconds, flops, moved) in totals.items()
    ]
    return sorted(timings, key=lambda timing: -timing.seconds)

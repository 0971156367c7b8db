"""Muon, one matrix to a task. X is the matrix or its transpose, [short, long].

A round is X ← Z·X, with Z = a + b·G + c·G² and G = X·Xᵀ. The next round's G is Z·G·Z, so several rounds can run on
the small G alone, and X then takes the product of their Zs. All of those are symmetric, so half of each is computed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from plait.ops.cpu.kernels.layouts import copy_row, from_columns
from plait.ops.cpu.kernels.optimizer import Optimizer, clip_factor
from plait.ops.cpu.language import In, Out, Own, Pointer, helper
from plait.ops.cpu.matrices import product, transpose
from plait.ops.cpu.processor import PANEL
from plait.ops.cpu.tensors import Scratch, Tensor, ceil_div, round_up, scratch_matrix
from plait.ops.cpu.vector import at, flat, lane_numbers, lane_sum, load_run, select, splat, store_run
from plait.ops.cpu.weights import Weight
from plait.ops.types import NEWTON_SCHULZ, Muon

# Each round multiplies G's rounding errors by up to a², so after this many G is taken from X afresh. Three in bf16
# diverge on a gradient with a few strong directions. The shorter group goes first, where G's range is widest.
TOGETHER = {"f32": 3, "bf16": 2}


class Wide(NamedTuple):
    """X, in the forms that products read."""

    panels: Pointer
    rows: Pointer
    flipped: Pointer  # one panel of Xᵀ
    block: Pointer  # one panel in fp32


class Small(NamedTuple):
    """The symmetric matrices."""

    result: Pointer  # fp32
    g_rows: Pointer
    g_panels: Pointer
    z_panels: Pointer
    q_rows: Pointer  # the product of the Zs so far


@helper
def spread_block(x: Wide, t: int, short: int) -> None:
    for r in range(0, short, 2):
        at(x.panels, t // PANEL)[r] = x.block[r], x.block[r + 1]
        store_run(at(x.rows, r), t, x.block[r], PANEL)
        store_run(at(x.rows, r + 1), t, x.block[r + 1], PANEL)


@helper
def symmetric_strip(result: Pointer, left: Pointer, panel: Pointer, t: int, size: int, depth: int) -> None:
    """The columns from t on, below the diagonal, and their mirror image."""
    product(at(result, t) + t, at(left, t), panel, size - t, min(PANEL, size - t), depth, False)
    if t + PANEL < size:
        transpose(at(result, t) + (t + PANEL), at(result, t + PANEL) + t, size - t - PANEL, PANEL)


@helper
def symmetric_product(result: Pointer, left: Pointer, right: Pointer, size: int) -> None:
    for t in range(0, size, PANEL):
        symmetric_strip(result, left, at(right, t // PANEL), t, size, size)


@helper
def keep_rows(rows: Pointer, result: Pointer, size: int) -> None:
    for r in range(size):
        copy_row(at(rows, r), at(result, r), size)


@helper
def keep_panels(panels: Pointer, result: Pointer, size: int) -> None:
    for t in range(0, size, PANEL):
        for r in range(0, size, 2):
            at(panels, t // PANEL)[r] = load_run(at(result, r), t, size - t), load_run(at(result, r + 1), t, size - t)


@helper
def small_rounds(small: Small, size: int, rounds: int) -> None:
    """From G in `result` to the product of that many Zs in `q_rows`."""
    (a, b, c), (result, g_rows, g_panels, z_panels, q_rows) = NEWTON_SCHULZ, small
    for turn in range(rounds):
        keep_rows(g_rows, result, size)
        keep_panels(g_panels, result, size)
        symmetric_product(result, g_rows, g_panels, size)
        for r in range(size):
            for t in range(0, size, PANEL):
                z = b * load_run(at(g_rows, r), t, size - t) + c * load_run(at(result, r), t, size - t)
                store_run(at(result, r), t, z + select(lane_numbers(result) == r - t, a, 0.0), size - t)
        keep_panels(z_panels, result, size)
        if turn:
            symmetric_product(result, q_rows, z_panels, size)
        keep_rows(q_rows, result, size)
        for _ in range(2 if turn < rounds - 1 else 0):  # G·Z, and then that times Z
            symmetric_product(result, g_rows, z_panels, size)
            keep_rows(g_rows, result, size)


def muon(
    task: int, value: Out, gradient: Out, mean: Out, norm: In, rates: In, x: Own, small: Own,
    outputs: int, rounds: int, together: int, momentum: float, lr_scale: float, decay: float, clip: float,
) -> None:  # fmt: skip
    """The gradient is overwritten."""
    inputs, block = len(value), x.block
    short, long, scale, squares = min(outputs, inputs), max(outputs, inputs), clip_factor(norm, clip), splat(block, 0.0)
    for i in range(0, outputs * inputs, PANEL):
        g = load_run(gradient, i, PANEL) * scale
        m = momentum * load_run(mean, i, PANEL) + g
        store_run(mean, i, m, PANEL)
        store_run(gradient, i, g + momentum * m, PANEL)
        squares += (g + momentum * m) * (g + momentum * m)
    scale = 1 / (math.sqrt(lane_sum(squares)) + 1e-7)
    for t in range(0, long, PANEL):
        if outputs > inputs:
            transpose(block, at(gradient, t), min(PANEL, long - t), short)
        for r in range(short):
            source = at(flat(block), r) if outputs > inputs else at(gradient, r) + t
            block[r] = load_run(source, 0, long - t) * scale
        spread_block(x, t, short)

    for end in range((rounds - 1) % together + 1, rounds + 1, together):
        for t in range(0, short, PANEL):
            from_columns(x.flipped, at(x.rows, t), long)
            symmetric_strip(small.result, x.rows, x.flipped, t, short, long)
        small_rounds(small, short, min(end, together))
        for t in range(0, long, PANEL):
            product(block, small.q_rows, at(x.panels, t // PANEL), short, PANEL, short, False)
            if end < rounds:
                spread_block(x, t, short)
            elif outputs > inputs:
                transpose(at(gradient, t), block, short, min(PANEL, long - t))
            else:
                for r in range(short):
                    store_run(at(gradient, r), t, block[r], long - t)

    lr = rates[0] * lr_scale
    for i in range(0, outputs * inputs, PANEL):
        w = load_run(value, i, PANEL)
        store_run(value, i, w - lr * (0.2 * math.sqrt(long) * load_run(gradient, i, PANEL) + decay * w), PANEL)


class MuonOptimizer(Optimizer):
    def muon(self, weights: Sequence[Weight], norm: Tensor, rates: Tensor, settings: Muon) -> None:
        for weight in sorted(weights, key=lambda weight: -math.prod(weight.spec.shape)):
            (short, long), kind = sorted(weight.spec.shape), self.kind
            tall, wide = round_up(short, PANEL), round_up(long, PANEL)
            forms = Scratch(kind, PANEL, wide // PANEL, short), scratch_matrix(kind, tall, wide)
            x = Wide(*forms, flipped=Scratch(kind, PANEL, 1, long), block=Scratch("f32", PANEL, 1, short))
            rows, panels = scratch_matrix(kind, short, tall), Scratch(kind, PANEL, tall // PANEL, short)
            small = Small(scratch_matrix("f32", short, tall), rows, panels, panels, rows)
            arrays = weight.value, weight.slots["gradient"], weight.slots["mean"]
            numbers = settings.momentum, weight.spec.lr_scale, settings.weight_decay * weight.spec.decay, settings.clip
            rounds, groups = settings.rounds, ceil_div(settings.rounds, TOGETHER[kind])
            args = *arrays, norm, rates, x, small, weight.spec.shape[0], rounds, TOGETHER[kind], *map(float, numbers)
            self.launch(muon, 1, *args, flops=short**2 * (3 * groups * long + (4 * rounds - 3 * groups) * short))

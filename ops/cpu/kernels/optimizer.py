"""Clipping, AdamW and Muon, over the flat arrays in which every weight starts on a multiple of PANEL."""

import math
from collections.abc import Sequence

import numpy as np

from plait.ops.cpu.kernels.layouts import from_columns
from plait.ops.cpu.language import In, Out, Own, Pointer, helper
from plait.ops.cpu.matrices import product, transpose, whole_vectors
from plait.ops.cpu.processor import PANEL
from plait.ops.cpu.recorder import Recorder
from plait.ops.cpu.tensors import Scratch, Tensor, ceil_div, flat_array, from_array, round_up, scratch_matrix
from plait.ops.cpu.vector import at, flat, lane_sum, load_run, prefetch, splat, sqrt, store_run
from plait.ops.cpu.weights import Weight
from plait.ops.types import NEWTON_SCHULZ, AdamW, Muon, Slot

PIECE = 1 << 15  # numbers in one task
AHEAD = 8  # vectors, for prefetching


def sum_squares(task: int, bounds: In, gradient: In, partial: Out) -> None:
    squares = splat(gradient, 0.0)
    for i in range(bounds[2 * task], bounds[2 * task + 1]):
        prefetch(gradient, i + 2 * AHEAD)
        squares += gradient[i] * gradient[i]
    partial[task] = lane_sum(squares)


def root_of_sum(task: int, partial: In, norm: Out, count: int) -> None:
    total = 0.0
    for i in range(count):
        total += partial[i]
    norm[0] = math.sqrt(total)


@helper
def clip_factor(norm: Pointer, clip: float) -> float:
    return 1.0 if clip == 0 or norm[0] + 1e-6 <= clip else clip / (norm[0] + 1e-6)


def adamw(
    task: int, bounds: In, factors: In, value: Out, gradient: In, mean: Out, variance: Out, norm: In, rates: In,
    beta1: float, beta2: float, rest1: float, rest2: float, eps: float, clip: float,
) -> None:  # fmt: skip
    """factors holds each piece's lr_scale and weight decay; rest is 1 - beta, taken before rounding."""
    lr, scale = rates[0] * factors[2 * task], clip_factor(norm, clip)
    shrink, step, unbias = lr * factors[2 * task + 1], lr / rates[1], 1 / math.sqrt(rates[2])
    for i in range(bounds[2 * task], bounds[2 * task + 1]):
        g = gradient[i] * scale
        m, v = beta1 * mean[i] + rest1 * g, beta2 * variance[i] + rest2 * g * g
        mean[i], variance[i] = m, v
        value[i] -= step * m / (sqrt(v) * unbias + eps) + shrink * value[i]


@helper
def spread_block(block: Pointer, panel: Pointer, rows: Pointer, count: int) -> None:
    """A block of fp32 results, in both forms that a product reads."""
    for r in range(0, count, 2):
        panel[r] = block[r], block[r + 1]
        store_run(at(rows, r), 0, block[r], PANEL)
        store_run(at(rows, r + 1), 0, block[r + 1], PANEL)


def muon(
    task: int, value: Out, gradient: Out, mean: Out, norm: In, rates: In,
    x: Own, x_rows: Own, flipped: Own, gram: Own, gram_rows: Own, factor: Own, block: Own,
    outputs: int, rounds: int, momentum: float, lr_scale: float, decay: float, clip: float,
) -> None:  # fmt: skip
    """One matrix, as X of [short, long]. Its gradient is overwritten."""
    inputs, scale, squares = len(value), clip_factor(norm, clip), splat(block, 0.0)
    short, long, (a, b, c) = min(outputs, inputs), max(outputs, inputs), NEWTON_SCHULZ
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
        spread_block(block, at(x, t // PANEL), x_rows + t, short)

    for turn in range(rounds):
        for t in range(0, short, PANEL):
            from_columns(flipped, at(x_rows, t), long)
            product(block, x_rows, flipped, short, whole_vectors(short - t), long, False)
            spread_block(block, at(gram, t // PANEL), gram_rows + t, short)
        for t in range(0, short, PANEL):
            product(block, gram_rows, at(gram, t // PANEL), short, whole_vectors(short - t), short, False)
            for r in range(short):
                store_run(at(factor, r), t, b * at(gram, t // PANEL)[r] + c * block[r], PANEL)
        for t in range(0, long, PANEL):
            product(block, factor, at(x, t // PANEL), short, PANEL, short, False)
            for r in range(short):
                block[r] += a * at(x, t // PANEL)[r]
            if turn < rounds - 1:
                spread_block(block, at(x, t // PANEL), x_rows + t, short)
            elif outputs > inputs:
                transpose(at(gradient, t), block, short, min(PANEL, long - t))
            else:
                for r in range(short):
                    store_run(at(gradient, r), t, block[r], long - t)

    lr = rates[0] * lr_scale
    for i in range(0, outputs * inputs, PANEL):
        w = load_run(value, i, PANEL)
        store_run(value, i, w - lr * (0.2 * math.sqrt(long) * load_run(gradient, i, PANEL) + decay * w), PANEL)


def pieces(weights: Sequence[Weight]) -> tuple[Tensor, list[Weight]]:
    """Each task's first and end vector, and its weight."""
    found = [
        (weight, start // PANEL, ceil_div(min(start + PIECE, end), PANEL))
        for weight in weights
        for end in [weight.start + math.prod(weight.spec.shape)]
        for start in range(weight.start, end, PIECE)
    ]
    return from_array(np.array([piece[1:] for piece in found])), [piece[0] for piece in found]


def stretch(weights: Sequence[Weight], slot: Slot) -> Tensor:
    """The whole array of a slot, in vectors."""
    return weights[0].arrays[slot].per_token(PANEL)


class Optimizer(Recorder):
    def gradient_norm(self, weights: Sequence[Weight]) -> Tensor:
        bounds, owners = pieces(weights)
        partial, norm = flat_array("f32", len(owners)), flat_array("f32", 1)
        self.launch(sum_squares, len(owners), bounds, stretch(weights, "gradient"), partial)
        self.launch(root_of_sum, 1, partial, norm, len(owners))
        return norm

    def adamw(self, weights: Sequence[Weight], norm: Tensor, rates: Tensor, settings: AdamW) -> None:
        bounds, owners = pieces(weights)
        factors = from_array(np.array([(w.spec.lr_scale, settings.weight_decay * w.spec.decay) for w in owners], float))
        arrays = [stretch(weights, slot) for slot in ("value", "gradient", "mean", "variance")]
        beta1, beta2, eps, _, clip = map(float, settings)
        self.launch(
            adamw, len(owners), bounds, factors, *arrays, norm, rates, beta1, beta2, 1 - beta1, 1 - beta2, eps, clip
        )

    def muon(self, weights: Sequence[Weight], norm: Tensor, rates: Tensor, settings: Muon) -> None:
        for weight in sorted(weights, key=lambda weight: -math.prod(weight.spec.shape)):
            (short, long), kind = sorted(weight.spec.shape), self.kind
            tall, wide = round_up(short, PANEL), round_up(long, PANEL)
            scratch = [Scratch(kind, PANEL, wide // PANEL, short), scratch_matrix(kind, tall, wide)]
            scratch += [Scratch(kind, PANEL, 1, long), Scratch(kind, PANEL, tall // PANEL, short)]
            scratch += [scratch_matrix(kind, short, tall)] * 2 + [Scratch("f32", PANEL, 1, short)]
            arrays = weight.value, weight.slots["gradient"], weight.slots["mean"]
            numbers = settings.momentum, weight.spec.lr_scale, settings.weight_decay * weight.spec.decay, settings.clip
            args = *arrays, norm, rates, *scratch, weight.spec.shape[0], settings.rounds, *map(float, numbers)
            self.launch(muon, 1, *args, flops=settings.rounds * 2 * short**2 * (2 * long + short))

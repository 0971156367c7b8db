"""Clipping and AdamW, over the flat arrays in which every weight starts on a multiple of PANEL."""

import math
from collections.abc import Sequence

import numpy as np

from plait.ops.cpu.language import In, Out, Pointer, helper
from plait.ops.cpu.processor import PANEL
from plait.ops.cpu.recorder import Recorder
from plait.ops.cpu.tensors import Tensor, ceil_div, flat_array, from_array
from plait.ops.cpu.vector import lane_sum, prefetch, splat, sqrt
from plait.ops.cpu.weights import Weight
from plait.ops.types import AdamW, Slot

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

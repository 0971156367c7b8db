"""Clipping, AdamW and Muon."""

import math
from collections.abc import Sequence

import mlx.core as mx

from plait.ops.interface import Ops
from plait.ops.metal.weights import Weight
from plait.ops.types import NEWTON_SCHULZ, AdamW, Muon


def clip_factor(norm: mx.array, clip: float) -> mx.array | float:
    return mx.minimum(1, clip / (norm + 1e-6)) if clip else 1.0


def orthogonalise(x: mx.array, rounds: int, dtype: mx.Dtype) -> mx.array:
    """The Newton-Schulz iteration, with the short side first."""
    if x.shape[0] > x.shape[1]:
        return orthogonalise(x.T, rounds, dtype).T
    a, b, c = NEWTON_SCHULZ
    x = (x / (mx.linalg.norm(x) + 1e-7)).astype(dtype)
    for _ in range(rounds):
        gram = x @ x.T
        x = mx.addmm(x, mx.addmm(gram, gram, gram, alpha=c, beta=b), x, beta=a)
    return x.astype(mx.float32)


def descend(weight: Weight, direction: mx.array, lr: mx.array, weight_decay: float) -> None:
    if weight.spec.decay:
        direction = direction + weight_decay * weight.value
    weight.assign(weight.value - lr * weight.spec.lr_scale * direction)


class Optimizer(Ops):
    dtype: mx.Dtype

    def gradient_norm(self, weights: Sequence[Weight]) -> mx.array:
        # Summing each row first keeps the rounding error small.
        squares = [weight.arrays["gradient"].square().sum(-1).sum() for weight in weights]
        return mx.stack(squares).sum(keepdims=True).sqrt()

    def adamw(self, weights: Sequence[Weight], norm: mx.array, rates: mx.array, settings: AdamW) -> None:
        lr, correction1, correction2 = rates[0], rates[1], rates[2]
        factor = clip_factor(norm, settings.clip)
        for weight in weights:
            slots = weight.arrays
            gradient = slots["gradient"] * factor
            slots["mean"] = settings.beta1 * slots["mean"] + (1 - settings.beta1) * gradient
            slots["variance"] = settings.beta2 * slots["variance"] + (1 - settings.beta2) * gradient.square()
            direction = slots["mean"] / correction1 / ((slots["variance"] / correction2).sqrt() + settings.eps)
            descend(weight, direction, lr, settings.weight_decay)

    def muon(self, weights: Sequence[Weight], norm: mx.array, rates: mx.array, settings: Muon) -> None:
        factor = clip_factor(norm, settings.clip)
        for weight in weights:
            gradient = weight.arrays["gradient"] * factor
            mean = weight.arrays["mean"] = settings.momentum * weight.arrays["mean"] + gradient
            direction = orthogonalise(gradient + settings.momentum * mean, settings.rounds, self.dtype)
            descend(weight, 0.2 * math.sqrt(max(weight.spec.shape)) * direction, rates[0], settings.weight_decay)

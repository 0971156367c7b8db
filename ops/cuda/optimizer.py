"""Clipping, AdamW and Muon, each a pass over the blocks of the flat buffers that also writes the new operands."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.ops.cuda.compiling import kernel
from plait.ops.cuda.weights import BLOCK, Weight, stored_shape
from plait.ops.types import NEWTON_SCHULZ, AdamW, Muon

SIZE = tl.constexpr(BLOCK)


@triton.jit
def block_values(number):
    return number.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def total_of(values, count, AT_ONCE: tl.constexpr):
    total = tl.zeros((AT_ONCE,), tl.float32)
    for first in range(0, count, AT_ONCE):
        at = first + tl.arange(0, AT_ONCE)
        total += tl.load(values + at, at < count, 0.0)
    return tl.sum(total)


@triton.jit
def clipped(gradient, at, norm, clip):
    return tl.load(gradient + at) * tl.where(clip > 0, tl.minimum(1.0, clip / (tl.load(norm) + 1e-6)), 1.0)


@triton.jit
def descend(value, operand, at, direction, traits, rates, weight_decay):
    traits += 2 * tl.program_id(0)
    w = tl.load(value + at)
    w -= tl.load(rates) * tl.load(traits) * (direction + weight_decay * tl.load(traits + 1) * w)
    tl.store(value + at, w)
    if operand.dtype != value.dtype:
        tl.store(operand + at, w)


def zero_gradients(weights: Sequence[Weight]) -> None:
    for weight in weights:
        weight.store.device.to_zero[weight] = weight.view("gradient")


def gradient_norm(weights: Sequence[Weight]) -> Tensor:
    store = weights[0].store
    store.device.settle()
    numbers, _ = store.blocks(weights)
    squares, norm = store.flat["value"].new_empty(len(numbers)), store.flat["value"].new_empty(1)
    squares_kernel[(len(numbers),)](store.flat["gradient"], numbers, squares)
    root_kernel[(1,)](squares, len(numbers), norm, num_warps=16)
    return norm


@kernel()
def squares_kernel(flat, numbers, squares):
    x = tl.load(flat + block_values(tl.load(numbers + tl.program_id(0)))).to(tl.float32)
    tl.store(squares + tl.program_id(0), tl.sum(x * x))


@kernel()
def root_kernel(squares, count, norm):
    tl.store(norm, tl.sqrt_rn(total_of(squares, count, 8192)))


def adamw(weights: Sequence[Weight], norm: Tensor, rates: Tensor, settings: AdamW) -> None:
    store = weights[0].store
    store.device.settle()
    numbers, traits = store.blocks(weights)
    beta1, beta2, *rest = map(float, settings)
    flat = [store.flat[slot] for slot in ("value", "operand", "gradient", "mean", "variance")]
    adamw_kernel[(len(numbers),)](*flat, numbers, traits, norm, rates, 1 - beta1, 1 - beta2, *rest, num_warps=8)


@kernel()
def adamw_kernel(
    value, operand, gradient, mean, variance, numbers, traits, norm, rates, pace1, pace2, eps, weight_decay, clip
):
    """A moment's pace is 1 - beta."""
    at = block_values(tl.load(numbers + tl.program_id(0)))
    g, m, v = clipped(gradient, at, norm, clip), tl.load(mean + at), tl.load(variance + at)
    m, v = m + pace1 * (g - m), v + pace2 * (g * g - v)
    direction = tl.where(m == 0, 0.0, m / tl.load(rates + 1) / (tl.sqrt(v / tl.load(rates + 2)) + eps))
    descend(value, operand, at, direction, traits, rates, weight_decay)
    tl.store(mean + at, m)
    tl.store(variance + at, v)


def muon(weights: Sequence[Weight], norm: Tensor, rates: Tensor, settings: Muon) -> None:
    """Matrices of one shape go through Newton-Schulz as one batch. Their padding is zero, and stays so."""
    store, flat = weights[0].store, weights[0].store.flat
    store.device.settle()
    for shape in dict.fromkeys(weight.spec.shape for weight in weights):
        alike = [weight for weight in weights if weight.spec.shape == shape]
        (numbers, traits), (rows, columns) = store.blocks(alike), stored_shape(alike[0].spec)
        grid, each = (len(numbers),), len(numbers) // len(alike)
        x, squares = flat["operand"].new_empty(len(alike), each * BLOCK), flat["value"].new_empty(grid)
        momentum_kernel[grid](
            flat["gradient"], flat["mean"], numbers, x, squares, norm, float(settings.clip), float(settings.momentum)
        )
        unit_norm_kernel[grid](x, squares, each)
        matrices = x[:, : rows * columns].unflatten(1, (rows, columns))
        matrices.copy_(newton_schulz(matrices, settings.rounds))
        muon_kernel[grid](
            flat["value"], flat["operand"], x, numbers, traits, rates,
            0.2 * math.sqrt(max(shape)), float(settings.weight_decay),
        )  # fmt: skip


def newton_schulz(x: Tensor, rounds: int) -> Tensor:
    (a, b, c), tall = NEWTON_SCHULZ, x.shape[1] > x.shape[2]
    for _ in range(rounds):
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, factor, beta=a) if tall else torch.baddbmm(x, factor, x, beta=a)
    return x


@kernel()
def momentum_kernel(gradient, mean, numbers, x, squares, norm, clip, momentum):
    at = block_values(tl.load(numbers + tl.program_id(0)))
    g = clipped(gradient, at, norm, clip)
    m = momentum * tl.load(mean + at) + g
    ahead = g + momentum * m
    tl.store(mean + at, m)
    tl.store(x + block_values(tl.program_id(0)), ahead)
    tl.store(squares + tl.program_id(0), tl.sum(ahead * ahead))


@kernel()
def unit_norm_kernel(x, squares, each):
    """Every matrix has `each` blocks."""
    norm = tl.sqrt(total_of(squares + tl.program_id(0) // each * each, each, 512))
    at = block_values(tl.program_id(0))
    tl.store(x + at, tl.load(x + at).to(tl.float32) / (norm + 1e-7))


@kernel()
def muon_kernel(value, operand, x, numbers, traits, rates, size, weight_decay):
    direction = size * tl.load(x + block_values(tl.program_id(0))).to(tl.float32)
    descend(value, operand, block_values(tl.load(numbers + tl.program_id(0))), direction, traits, rates, weight_decay)

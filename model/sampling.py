"""From logits to one token. It runs between decoding steps, so it avoids sorting or accumulating the vocabulary."""

import math

import numpy as np

from plait.configs.errors import UserError
from plait.configs.options import Sampling
from plait.ops import philox

BLOCK = 256


def sample(logits: np.ndarray, settings: Sampling, step: int, lane: int) -> int:
    """logits: fp32 [V]. The draw depends only on the seed, the token's `step` and the sample's `lane`."""
    best = int(logits.argmax())  # NumPy takes the first NaN, if there is one
    top = float(logits[best])
    if not math.isfinite(top):
        raise UserError(f"The model's logits hold {top}: its weights are damaged, or its training diverged.")
    if settings.temperature <= 0:
        return best
    ids = None
    if 0 < settings.top_k < len(logits):
        ids = largest(logits, settings.top_k, np.partition(logits, -settings.top_k)[-settings.top_k])
        logits = logits[ids]
    weights = logits - top
    weights *= min(1 / settings.temperature, 1e30)  # finite in fp32
    np.exp(weights, out=weights)
    if settings.top_p < 1:
        kept = nucleus(weights, settings.top_p)
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    index = draw(weights, philox.uniform(settings.seed, philox.SAMPLING, step, lane))
    return index if ids is None else int(ids[index])


def largest(values: np.ndarray, count: int, least: float) -> np.ndarray:
    """The places of the `count` largest values, of which the smallest is `least`. The first of equals win."""
    places = np.flatnonzero(values >= least)
    if excess := len(places) - count:
        return np.delete(places, np.flatnonzero(values[places] == least)[-excess:])
    return places


def nucleus(weights: np.ndarray, p: float) -> np.ndarray:
    """The places of the fewest weights that reach the share p of their sum."""
    total = float(weights.sum())
    # Weights under this floor sum to less than the share 1 - p, so none of them is needed.
    floor = min((1 - p) * total / len(weights), weights.max())
    ranked = np.sort(weights[weights >= floor])[::-1]
    last = min(int(ranked.cumsum(dtype=np.float64).searchsorted(p * total)), len(ranked) - 1)
    return largest(weights, last + 1, ranked[last])


def draw(weights: np.ndarray, unit: float) -> int:
    """Where the running sum of the weights passes the share `unit` in [0, 1): first the block, then the place in it."""
    first = 0
    if len(weights) > BLOCK:
        block, unit = locate(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)), unit)
        first = block * BLOCK
    return first + locate(weights[first : first + BLOCK], unit)[0]


def locate(weights: np.ndarray, unit: float) -> tuple[int, float]:
    """The weight that covers the share `unit` of the sum, and how far into that weight it lies."""
    ends = weights.cumsum(dtype=np.float64)
    point = min(unit * ends[-1], math.nextafter(ends[-1], 0))
    index = int(ends.searchsorted(point, side="right"))
    start = ends[index - 1] if index else 0.0
    return index, (point - start) / (ends[index] - start)

"""Elementary functions on vectors, within 1e-6 and right at ±∞ and NaN. Activations get this module as `m`."""

import math

from plait.ops.cpu.language import Pointer, Vec, helper
from plait.ops.cpu.vector import ROUNDER, as_bits, from_bits, per_word, select, sqrt, to_float

where = select
INFINITY, NAN = math.inf, math.nan
LOG2_E = 1 / math.log(2)
LN2_HIGH, LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # small multiples of the first are exact
EXPONENT = ROUNDER + 126  # x + EXPONENT has round(x) + 126 in its last bits: the exponent field of 2^(round(x) - 1)


@helper
def maximum(floor: Vec, x: Vec) -> Vec:
    """NaN in x comes through."""
    return select(floor > x, floor, x)


@helper
def clip(x: Vec, low: float, high: float) -> Vec:
    x = select(low > x, low, x)
    return select(high < x, high, x)


@helper
def exp(x: Vec) -> Vec:
    """2^(n-1)·2e^r for x = n·ln 2 + r, by a minimax polynomial. The clip's ends give exactly 0 and ∞."""
    x = clip(x, -87.5, 89.5)
    shifted = x * LOG2_E + EXPONENT
    n = shifted - EXPONENT
    r = x - n * LN2_HIGH - n * LN2_LOW
    doubled = 2 + r * (1.99999941 + r * (0.999982985 + r * (0.33335273 + r * (0.0837959303 + r * 0.0165806165))))
    return doubled * from_bits(as_bits(shifted) << 23)


@helper
def exp_for(operand: Pointer, x: Vec) -> Vec:
    """exp for a result of this operand's precision. In bf16, which rounds by 2e-3, it is within 1e-4."""
    if per_word(operand) == 1:
        return exp(x)
    x = clip(x * LOG2_E, -126.0, 129.0)
    shifted = x + EXPONENT
    r = x - (shifted - EXPONENT)
    return (2 + r * (1.38656586 + r * (0.484421939 + r * 0.110017862))) * from_bits(as_bits(shifted) << 23)


@helper
def log(x: Vec) -> Vec:
    """n·ln 2 + 2·atanh((m - 1)/(m + 1)) for x = m·2^n with m in [√½, √2)."""
    root_half = 0x3F3504F3
    biased = (as_bits(x) + (0x3F800000 - root_half)) >> 23
    m = from_bits(as_bits(x) - ((biased - 127) << 23))
    s = (m - 1) / (m + 1)
    square = s * s
    series = s * (2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9)))))
    finite = to_float(biased - 127) * (1 / LOG2_E) + series
    return select(x > 0, select(x < INFINITY, finite, x), select(x == 0, -INFINITY, NAN))


@helper
def rsqrt(x: Vec) -> Vec:
    return 1 / sqrt(x)


@helper
def sigmoid(x: Vec) -> Vec:
    return 1 / (1 + exp(-x))

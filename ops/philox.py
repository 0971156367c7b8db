"""Philox4x32-10, and the draws that plait makes from it.

The key is the seed. The counter is (index, lane, step, purpose), so a draw depends on nothing but its name.
Initialisation and sampling draw here, on the host. Back ends reproduce `dropout_keeps` in their kernels.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10
WORD = 0xFFFFFFFF

INITIALISATION, SAMPLING, DROPOUT = range(3)  # purposes; dropout site s is DROPOUT + s
DROPOUT_LEVELS = 1 << 16
CHUNK = 1 << 16  # draws at a time, so that the rounds stay in cache


def philox(counter: tuple[Any, Any, Any, Any], key: tuple[Any, Any]) -> tuple[Any, Any, Any, Any]:
    """Four 32-bit words from four and two. Words are ints, or uint64 arrays of any array library."""
    (a, b, c, d), (key0, key1) = counter, key
    for _ in range(ROUNDS):
        first, second = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        a, b, c, d = (second >> 32) ^ b ^ key0, second & WORD, (first >> 32) ^ d ^ key1, first & WORD
        key0, key1 = (key0 + KEY_STEPS[0]) & WORD, (key1 + KEY_STEPS[1]) & WORD
    return a, b, c, d


def seed_key(seed: int) -> tuple[int, int]:
    return seed & WORD, (seed >> 32) & WORD


def uniform(seed: int, purpose: int, step: int, lane: int, low: float = 0.0, high: float = 1.0) -> float:
    """One draw in [low, high), from 53 bits."""
    a, b, _, _ = philox((0, lane, step, purpose), seed_key(seed))
    return low + (high - low) * ((a << 21 | b >> 11) * 2.0**-53)


def normal(seed: int, lane: int, count: int, mean: float = 0.0, std: float = 1.0) -> np.ndarray:
    """`count` fp32 initial values. Each counter gives four, by the Box-Muller transform."""
    draws = np.empty((-(-count // 4), 4), np.float32)

    def fill(first: int) -> None:
        block = draws[first : first + CHUNK // 4]
        index = np.arange(first, first + len(block), dtype=np.uint64)
        words = philox((index, lane, 0, INITIALISATION), seed_key(seed))
        units = [((word >> 9).astype(np.float32) + 0.5) * 2.0**-23 for word in words]  # in (0, 1)
        for pair in (0, 2):
            radius, angle = std * np.sqrt(-2 * np.log(units[pair])), 2 * np.pi * units[pair + 1]
            block[:, pair] = mean + radius * np.cos(angle)
            block[:, pair + 1] = mean + radius * np.sin(angle)

    with ThreadPoolExecutor(2) as pool:  # more threads only queue for the interpreter
        list(pool.map(fill, range(0, len(draws), CHUNK // 4)))
    return draws.reshape(-1)[:count]


def dropout_counter(seed: int, step: int, first_token: int) -> np.ndarray:
    return np.array([*seed_key(seed), step, first_token], np.uint32)


def dropout_threshold(p: float) -> int:
    return round(p * DROPOUT_LEVELS)


def dropout_keeps(p: float, site: int, counter: np.ndarray, channels: int, tokens: int) -> np.ndarray:
    """bool [channels, tokens]: the values that dropout keeps, and scales by 1 / (1 - p).

    One counter, (channel // 8, token, step, DROPOUT + site), serves eight channels with 16 bits each, low half
    first. A value is kept if its bits reach the threshold.
    """
    key0, key1, step, first_token = map(int, counter)
    group = np.arange(-(-channels // 8), dtype=np.uint64)[:, None]
    token = np.arange(first_token, first_token + tokens, dtype=np.uint64)
    words = philox((group, token, step, DROPOUT + site), (key0, key1))
    halves = np.stack([half for word in words for half in (word & 0xFFFF, word >> 16)], axis=1)
    return halves.reshape(-1, tokens)[:channels] >= dropout_threshold(p)

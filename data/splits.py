"""Tokenized data, before it is cut into sequences. The arrays are usually mapped from files."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeAlias

import numpy as np


class Stream:
    """One run of ids, every one of which is trained on. It may lie in several arrays."""

    def __init__(self, shards: Sequence[np.ndarray]) -> None:
        self.shards = list(shards)
        self.edges = [0, *accumulate(map(len, self.shards))]

    def __len__(self) -> int:
        return self.edges[-1]

    def between(self, first: int, end: int) -> "Stream":
        shards = range(bisect_right(self.edges, first) - 1, min(bisect_right(self.edges, end), len(self.shards)))
        return Stream([self.shards[i][max(first - self.edges[i], 0) : end - self.edges[i]] for i in shards])

    def windows(self, firsts: np.ndarray, length: int) -> np.ndarray:
        """[len(firsts), length]. Places past the end repeat the last id."""
        if len(self.shards) == 1:
            return self.shards[0].take(firsts[:, None] + np.arange(length), mode="clip")
        rows = [np.concatenate(self.between(first, first + length).shards) for first in firsts]
        return np.stack([row.take(np.arange(length), mode="clip") for row in rows])


@dataclass(frozen=True)
class Records:
    """Examples that must not see each other, end to end."""

    ids: np.ndarray
    weights: np.ndarray  # fp32: each id's loss weight as a target, 0 in a prompt
    lengths: np.ndarray  # int64: the ids in each record
    divisible: np.ndarray  # bool: the record has no prompt, so a long one may be cut

    def __len__(self) -> int:
        return len(self.ids)


Split: TypeAlias = Stream | Records

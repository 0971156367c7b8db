"""Tokenized data, before it is cut into sequences. The arrays are usually mapped from files."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, TypeAlias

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


class Question(NamedTuple):
    record: int
    prompt: list[int]
    answer: list[int]  # without the token that ends it


@dataclass(frozen=True)
class Records:
    """Examples that must not see each other, end to end."""

    ids: np.ndarray
    weights: np.ndarray  # fp32: each id's loss weight as a target, 0 in a prompt and negative in a bad answer
    lengths: np.ndarray  # int64: the ids in each record
    divisible: np.ndarray  # bool: the record has no prompt, so a long one may be cut
    rejected: np.ndarray  # bool: the record is the worse answer of a pair, and the one before it the better

    def __len__(self) -> int:
        return len(self.ids)

    def room(self) -> np.ndarray:
        """The positions that each record fills; its last id is only a target. A pair's first has those of both."""
        sizes = self.lengths - 1
        return np.where(self.rejected, 0, sizes + np.roll(sizes * self.rejected, -1))

    @cached_property
    def has_bad_answers(self) -> bool:
        return bool(self.weights.min(initial=0) < 0)

    @cached_property
    def rivals(self) -> np.ndarray:
        """For a record with a bad answer, the better one of its pair, or else a good answer to its prompt, or -1."""
        rivals = np.where(self.rejected, np.arange(len(self.lengths)) - 1, -1)
        good = {tuple(question.prompt): question.record for question in self.questions()}
        for question in self.questions(np.flatnonzero(~self.rejected), sign=-1):
            rivals[question.record] = good.get(tuple(question.prompt), -1)
        return rivals

    def questions(self, order: Iterable[int] | None = None, sign: int = 1) -> Iterator[Question]:
        """The last answer of each record, if it is good (or, with sign -1, bad), and all that comes before it."""
        ends = self.lengths.cumsum()
        for record in range(len(ends)) if order is None else order:
            span = slice(ends[record] - self.lengths[record], ends[record])
            ids, weights = self.ids[span], self.weights[span]
            if not self.divisible[record] and sign * weights[-1] > 0:
                first = np.flatnonzero(weights == 0).max(initial=0) + 1
                yield Question(int(record), ids[:first].tolist(), ids[first:-1].tolist())


Split: TypeAlias = Stream | Records

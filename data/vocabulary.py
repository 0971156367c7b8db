"""Compaction: which row of the embedding and the head each token id uses."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """Each kept id has its own row, in ascending order. The N dropped ids share one more row, the last."""

    size: int  # the ids of the full vocabulary
    kept: np.ndarray  # int32, ascending

    @classmethod
    def full(cls, size: int) -> "Vocabulary":
        return cls(size, np.arange(size, dtype=np.int32))

    @property
    def dropped(self) -> int:
        return self.size - len(self.kept)

    @property
    def rows(self) -> int:
        return len(self.kept) + (self.dropped > 0)

    @property
    def shared(self) -> float:
        """What the softmax adds to the last row's logit: log N, since that row counts N times."""
        return math.log(self.dropped) if self.dropped else 0.0

    @cached_property
    def row_of(self) -> np.ndarray:
        """int32 [size]."""
        rows = np.full(self.size, len(self.kept), np.int32)
        rows[self.kept] = np.arange(len(self.kept))
        return rows

    @cached_property
    def first_ids(self) -> np.ndarray:
        """[rows]: the lowest id that uses each row."""
        return np.append(self.kept, self.row_of.argmax()) if self.dropped else self.kept

    def to_rows(self, ids: np.ndarray | list[int]) -> np.ndarray:
        return self.row_of.take(ids)

    def token_log_probs(self, row_log_probs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """A dropped token has one Nth of its row's probability."""
        return row_log_probs - self.shared * (rows == len(self.kept))

    def expand(self, logits: np.ndarray) -> np.ndarray:
        """[..., rows] -> [..., size]: the logits that sampling and argmax act on."""
        return logits.take(self.row_of, axis=-1) if self.dropped else logits

    def expand_table(self, table: np.ndarray) -> np.ndarray:
        """[rows, D] -> [size, D]."""
        return table[self.row_of] if self.dropped else table

    def gather(self, table: np.ndarray) -> np.ndarray:
        """[size, D] -> [rows, D]. The shared row is the dropped rows' mean, in float64 to undo expanding exactly."""
        if not self.dropped:
            return table
        compact = table[self.first_ids]
        compact[-1] = table.mean(axis=0, dtype=np.float64, where=(self.row_of == len(self.kept))[:, None])
        return compact

    def widen(self, ids: np.ndarray | list[int]) -> "Vocabulary":
        """The map that keeps `ids` as well."""
        keep = np.zeros(self.size, bool)
        keep[self.kept] = keep[ids] = True
        return Vocabulary(self.size, keep.nonzero()[0].astype(np.int32))

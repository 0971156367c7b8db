"""Sequences of `seq_len` tokens, and the batches made of them.

B is the number of sequences in a batch and S their length. A *window* is one sequence: a stretch of a stream, or
some records packed together.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from plait.configs.errors import UserError
from plait.data.splits import Records, Split, Stream
from plait.data.vocabulary import Vocabulary


class Batch(NamedTuple):
    """Contiguous [B, S] arrays. Tokens and targets are the vocabulary's rows, not ids."""

    tokens: np.ndarray  # int32
    targets: np.ndarray  # int32
    weights: np.ndarray  # fp32: 0 for prompts and padding; not yet divided by their sum
    starts: np.ndarray | None  # int32: the first position that each token sees; None for a stream
    records: np.ndarray | None = None  # int32: the record that each token is in, or -1 in padding; None for a stream

    def part(self, index: slice | tuple[slice, slice]) -> "Batch":
        return self._replace(**{name: each[index].copy() for name, each in self._asdict().items() if each is not None})

    @classmethod
    def joined(cls, batches: list["Batch"]) -> "Batch":
        """One after another. A stream's window becomes one record."""
        filled = [[np.zeros_like(batch.tokens) if each is None else each for each in batch] for batch in batches]
        return cls(*map(np.concatenate, zip(*filled, strict=True)))


class Batches:
    """A split cut into windows. `count` of them make an epoch."""

    def __init__(self, split: Split, vocabulary: Vocabulary, seq_len: int, held_out: bool = False) -> None:
        self.vocabulary, self.seq_len = vocabulary, seq_len
        self.windows = StreamWindows(split, seq_len) if isinstance(split, Stream) else PackedWindows(split, seq_len)
        self.count = self.windows.count
        self.notes: list[str] = []  # for the user
        if isinstance(self.windows, PackedWindows) and (too_long := self.windows.too_long).size:
            self.notes.append(
                f"{len(too_long):,} of {self.windows.examples:,} {'held-out ' * held_out}records are too long for "
                f"seq_len {seq_len} and are left out; --model.seq_len {too_long.max()} would hold them all."
            )
            if not self.count and not held_out:
                raise UserError(self.notes[0])

    @property
    def counted(self) -> int:
        """The targets that a whole evaluation scores."""
        return self.windows.counted()

    def training(self, seed: int, step: int, size: int) -> Batch:
        """The `size` sequences of a step, counted from 1."""
        return self.stretch(seed, (step - 1) * size, step * size)

    def stretch(self, seed: int, first: int, end: int) -> Batch:
        """Those sequences of the shuffled epochs, laid end to end."""
        if not self.count:
            found = self.windows.tokens
            raise UserError(
                f"The training data has {found:,} tokens, and one sequence needs {self.seq_len + 1:,} (model.seq_len "
                "+ 1). Add data, or lower --model.seq_len or --data.val_fraction."
            )
        parts = [
            _epoch(self.windows, seed, epoch)[max(first - epoch * self.count, 0) : end - epoch * self.count]
            for epoch in range(first // self.count, (end - 1) // self.count + 1)
        ]
        return self._in_rows(self.windows.read(np.concatenate(parts)))

    def evaluation(self, size: int, limit: int | None = None) -> Iterator[tuple[Batch, np.ndarray]]:
        """Batches of `size` that hold every target once, each with its targets' ids. The last is padded.

        With `limit`, only that many windows, evenly spread.
        """
        places = self.windows.all()
        if limit is not None and limit < len(places):
            places = places[np.arange(limit) * len(places) // limit]
        for first in range(0, len(places), size):
            chosen = places[first : first + size]
            batch = self.windows.read(np.resize(chosen, size))
            batch.weights[len(chosen) :] = 0
            if batch.records is not None:
                batch.records[len(chosen) :] = -1
            yield self._in_rows(batch), batch.targets

    def _in_rows(self, batch: Batch) -> Batch:
        to_rows = self.vocabulary.to_rows
        return batch._replace(tokens=to_rows(batch.tokens), targets=to_rows(batch.targets))


class StreamWindows:
    """A window's place is the position of its first token."""

    def __init__(self, stream: Stream, seq_len: int) -> None:
        self.stream, self.seq_len, self.tokens = stream, seq_len, len(stream)
        self.count = max(self.tokens - 1, 0) // seq_len

    def counted(self) -> int:
        return max(self.tokens - 1, 0)

    def all(self) -> np.ndarray:
        return np.arange(0, self.tokens - 1, self.seq_len)

    def shuffled(self, random: "np.random.RandomState", epoch: int) -> np.ndarray:
        """Later epochs move the cuts, so that a token is not always seen with the same context."""
        shift = random.randint(self.seq_len) if epoch else 0
        return np.minimum(random.permutation(self.count) * self.seq_len + shift, self.tokens - 1 - self.seq_len)

    def read(self, places: np.ndarray) -> Batch:
        ids = self.stream.windows(places, self.seq_len + 1).astype(np.int32)
        inside = np.arange(self.seq_len) < (self.tokens - 1 - places)[:, None]
        return Batch(ids[:, :-1], ids[:, 1:], inside.astype(np.float32), None)


class PackedWindows:
    """A window's place is its number. The two records of a pair share a window."""

    def __init__(self, records: Records, seq_len: int) -> None:
        self.records, self.seq_len, self.tokens = records, seq_len, len(records)
        firsts, sizes, room = np.cumsum(records.lengths) - records.lengths, records.lengths - 1, records.room()
        too_long = (room > seq_len) & ~records.divisible
        self.examples, self.too_long = np.count_nonzero(~records.rejected), room[too_long]  # a pair counts as one
        self.kept = ~(too_long | (np.roll(too_long, 1) & records.rejected))
        cuts = np.where(self.kept, -(-sizes // seq_len), 0)
        owners, done = np.arange(len(cuts)).repeat(cuts), _count_up(cuts) * seq_len
        firsts, sizes = firsts[owners] + done, np.minimum(sizes[owners] - done, seq_len)
        leads = ~records.rejected[owners]
        window = _pack(np.minimum(room[owners] - done, seq_len)[leads], seq_len)[leads.cumsum() - 1]
        order = np.argsort(window, kind="stable")
        self.firsts, self.sizes, self.owners = firsts[order], sizes[order], owners[order]  # of the segments, by window
        self.segments = np.bincount(window)  # how many each window has
        self.first_segment = np.cumsum(self.segments) - self.segments
        self.count = len(self.segments)

    def counted(self) -> int:
        return int(np.count_nonzero(self.records.weights[self.kept.repeat(self.records.lengths)]))

    def all(self) -> np.ndarray:
        return np.arange(self.count)

    def shuffled(self, random: "np.random.RandomState", epoch: int) -> np.ndarray:
        return random.permutation(self.count)

    def read(self, places: np.ndarray) -> Batch:
        counts = self.segments[places]
        segments = self.first_segment[places].repeat(counts) + _count_up(counts)
        sizes = self.sizes[segments]
        within = _count_up(sizes)
        source = self.firsts[segments].repeat(sizes) + within
        positions = np.arange(self.seq_len, dtype=np.int32)
        filled = positions < np.add.reduceat(sizes, counts.cumsum() - counts)[:, None]

        def padded(values: np.ndarray, dtype: type) -> np.ndarray:
            array: np.ndarray = np.zeros(filled.shape, dtype)
            array[filled] = values
            return array

        ids, weights = self.records.ids, self.records.weights
        return Batch(
            padded(ids[source], np.int32),
            padded(ids[source + 1], np.int32),
            padded(weights[source + 1], np.float32),
            positions - padded(within, np.int32),
            padded(self.owners[segments].repeat(sizes) + 1, np.int32) - 1,
        )


@lru_cache(maxsize=2)
def _epoch(windows: StreamWindows | PackedWindows, seed: int, epoch: int) -> np.ndarray:
    """RandomState, because NumPy never changes its draws."""
    return windows.shuffled(np.random.RandomState([seed % 2**32, seed // 2**32 % 2**32, epoch]), epoch)


def _count_up(counts: np.ndarray) -> np.ndarray:
    """[2, 3] -> [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)


def _pack(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """Each segment's window: the fullest that has room. A fixed shuffle parts the neighbours of a sorted file."""
    window = np.empty(len(sizes), np.int64)
    rooms: list[int] = []  # the distinct amounts of room that windows have, ascending
    having: defaultdict[int, list[int]] = defaultdict(list)
    opened = 0
    order = np.random.RandomState(0).permutation(len(sizes))
    for segment, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        at = bisect_left(rooms, size)
        if at < len(rooms):
            room = rooms[at]
            chosen = having[room].pop()
            if not having[room]:
                del rooms[at]
        else:
            room, chosen, opened = capacity, opened, opened + 1
        window[segment] = chosen
        if not having[room - size]:
            insort(rooms, room - size)
        having[room - size].append(chosen)
    return window

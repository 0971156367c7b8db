"""The forward pass with a key/value cache, for several sequences side by side."""

import math
from collections.abc import Sequence

import numpy as np

from plait.model.parameters import Parameters
from plait.model.rope import attention_heads
from plait.model.table import depth
from plait.model.transformer import Pass
from plait.ops.types import Layout, Tensor

MAX_CHUNK = 512  # tokens in a pass over a prompt, unless the sequences are so many that each would get too few


class Decoder:
    """The next token's logits for `batch` sequences, each of which sees at most `window` tokens.

    A text is read in chunks, and each token after it takes a step of its own.
    """

    def __init__(self, weights: Parameters, batch: int, window: int) -> None:
        self.weights, self.ops, self.batch = weights, weights.ops, batch
        self.window = min(window, weights.config.context)
        self.longest_chunk = self.ops.chunk_length(min(self.window, max(MAX_CHUNK // batch, 64)), batch)
        self.capacity = self.window + self.longest_chunk  # room for the last chunk's padding
        heads = attention_heads(weights.config)
        self.caches = [self.ops.cache(batch, self.capacity, heads) for _ in range(depth(weights.config))]
        self.rows = np.zeros((batch, self.capacity), np.int32)  # of each sequence, `lengths` are in the caches
        self.lengths = np.zeros(batch, np.int32)
        self.lanes = np.arange(batch, dtype=np.int32)
        self.passed = 0  # tokens of the first sequence that have gone through the model
        self.forward = self.ops.capture(self._logits)

    def read(self, texts: Sequence[np.ndarray]) -> np.ndarray:
        """The logits [B, V] after whole texts, which repeat if they are fewer than the sequences.

        What a sequence's cache holds of its text is not read again.
        """
        ends = np.empty_like(self.lengths)
        for lane in range(self.batch):
            text = texts[lane % len(texts)][-self.window :]
            cached = min(self.lengths[lane], len(text) - 1)
            self.lengths[lane] = np.append(text[:cached] == self.rows[lane, :cached], False).argmin()
            self.rows[lane, : len(text)], ends[lane] = text, len(text)
        left = int((ends - self.lengths).max())
        chunk = self.ops.chunk_length(math.ceil(left / math.ceil(left / self.longest_chunk)), self.batch)
        found: dict[int, np.ndarray] = {}
        self.passed += int(ends[0] - self.lengths[0])
        while (counts := np.minimum(ends - self.lengths, chunk)).any():
            tokens = self.rows[self.lanes[:, None], self.lengths[:, None] + np.arange(chunk)]
            (logits,) = self.forward(tokens, self.lengths, self.lanes * chunk + np.maximum(counts - 1, 0))
            self.lengths = self.lengths + counts
            if (finished := np.flatnonzero((self.lengths == ends) & (counts > 0))).size:
                found.update(zip(finished, self.ops.numpy(logits).T[finished], strict=True))
        return np.stack([found[lane] for lane in range(self.batch)])

    def append(self, rows: np.ndarray) -> np.ndarray:
        """The logits [B, V] after one more token each. A full window starts again from its latter half."""
        self.rows[self.lanes, self.lengths] = rows
        if self.window in self.lengths.tolist():
            firsts = np.where(self.lengths == self.window, self.window // 2 + 1, 0)
            return self.read([self.rows[lane, firsts[lane] : self.lengths[lane] + 1].copy() for lane in self.lanes])
        (logits,) = self.forward(rows[:, None], self.lengths)
        self.lengths = self.lengths + 1
        return self.ops.numpy(logits).T

    def warm_up(self, prompt_length: int) -> None:
        """Record the passes for such a prompt now, so that a timing leaves that out."""
        self.read([self.rows[0, : min(prompt_length, self.window)].copy()])
        self.lengths[:] = 0
        self.append(self.rows[:, 0].copy())
        self.lengths[:] = 0

    def _logits(self, tokens: Tensor, past: Tensor, last: Tensor | None = None) -> tuple[Tensor, ...]:
        layout = Layout.of(tokens, past=past, capacity=self.capacity)
        x, _ = Pass(self.weights, layout, caches=self.caches).forward(tokens)
        return (self.ops.logits(self.weights.head, x if last is None else self.ops.pick(x, last)),)

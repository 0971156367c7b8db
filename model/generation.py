"""Generation with a key/value cache, through the same forward pass as training."""

import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from plait.configs.options import Sampling
from plait.data.tokenizer import Tokenizer
from plait.data.vocabulary import Vocabulary
from plait.model.parameters import Parameters
from plait.model.sampling import sample
from plait.model.transformer import Pass, attention_heads, depth, head
from plait.ops.interface import Layout, Tensor

PANEL, VECTOR = 64, 16  # tokens; each of several sequences fills whole panels, and a lone one whole vectors
MAX_CHUNK = 512


class Decoder:
    """The next token's logits for `batch` sequences of equal length, of which it sees at most `window` tokens.

    A text is read in chunks, and each token after it takes a step of its own.
    """

    def __init__(self, weights: Parameters, batch: int, window: int, prompt_length: int) -> None:
        self.weights, self.ops, self.batch = weights, weights.ops, batch
        self.window = min(window, weights.config.seq_len)
        self.chunk = chunk_length(min(prompt_length, self.window), PANEL if batch > 1 else VECTOR)
        self.capacity = math.ceil(self.window / PANEL) * PANEL + self.chunk  # room for the last chunk's padding
        self.heads = attention_heads(weights.config)
        self.caches = [self.ops.cache(batch, self.capacity, self.heads) for _ in range(depth(weights.config))]
        self.rows = np.zeros((batch, self.capacity), np.int32)  # the first `length` are in the caches
        self.length = 0
        self.passed = 0  # tokens that have gone through the model
        self.prefill = self.ops.capture(partial(self._logits, self.chunk))
        self.step = self.ops.capture(partial(self._logits, 1))

    def read(self, rows: np.ndarray) -> np.ndarray:
        """The logits [B, V] after whole texts [B, S] or [1, S]. What the cache holds of them is not read again."""
        rows = rows[:, -self.window :]
        end = rows.shape[1]
        cached = min(self.length, end - 1)
        same = (rows[:, :cached] == self.rows[:, :cached]).all(axis=0)
        self.length = cached if same.all() else int(same.argmin())
        self.rows[:, :end] = rows
        return self._advance(end)

    def append(self, rows: np.ndarray) -> np.ndarray:
        """The logits [B, V] after one more token each. A full window starts again from its latter half."""
        past = self.length
        self.rows[:, past] = rows
        if past == self.window:
            return self.read(self.rows[:, past // 2 + 1 : past + 1].copy())
        return self._advance(past + 1)

    def warm_up(self) -> None:
        """Record both passes now, so that a timing leaves that out."""
        for length in (1, 2):
            self.read(self.rows[:, :length].copy())
            self.length = 0

    def _advance(self, end: int) -> np.ndarray:
        if end == self.length + 1:
            (logits,) = self.step(*self._inputs(self.length, 1))
        else:
            for past in range(self.length, end, self.chunk):
                last = np.arange(self.batch, dtype=np.int32)[:, None] * self.chunk + min(end - past, self.chunk) - 1
                (logits,) = self.prefill(*self._inputs(past, self.chunk), last)
        self.length, self.passed = end, self.passed + end - self.length
        return np.ascontiguousarray(self.ops.numpy(logits).T)

    def _inputs(self, past: int, length: int) -> tuple[np.ndarray, np.ndarray]:
        return self.rows[:, past : past + length].copy(), np.array([past], np.int32)

    def _logits(self, length: int, tokens: Tensor, past: Tensor, last: Tensor | None = None) -> tuple[Tensor, ...]:
        layout = Layout(self.batch, length, self.heads, past=past, capacity=self.capacity)
        x, _ = Pass(self.weights, layout, caches=self.caches).forward(tokens)
        return (self.ops.logits(head(self.weights), x if last is None else self.ops.pick(x, last)),)


def chunk_length(tokens: int, multiple: int) -> int:
    """The length that covers `tokens` in the fewest chunks, with the least padding."""
    return math.ceil(tokens / math.ceil(tokens / MAX_CHUNK) / multiple) * multiple


@dataclass
class Timings:
    """Reading the prompt gives each sample's first token, and decoding gives the rest."""

    prompt_tokens: int = 0  # less those that the cache held
    prompt_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0


class Generator:
    """Draws token ids from a decoder."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer, vocabulary: Vocabulary, settings: Sampling) -> None:
        self.decoder, self.tokenizer, self.vocabulary, self.settings = decoder, tokenizer, vocabulary, settings
        self.timings = Timings()

    def generate(self, prompt: list[int], lanes: range, stops: Collection[int]) -> Iterator[dict[int, int]]:
        """Step by step, the id drawn in each lane that is still running. A lane ends with one of `stops`.

        A lane is a sample's number, and names its random draws. The decoder must have a sequence for each.
        """
        running, ids = list(lanes), np.zeros(self.decoder.batch, np.int32)
        started, passed = time.perf_counter(), self.decoder.passed
        for step in range(self.settings.tokens):
            if step:
                logits = self.decoder.append(self.vocabulary.to_rows(ids))
            else:
                logits = self.decoder.read(self.vocabulary.to_rows(prompt)[None])
            drawn = {}
            for lane in running:
                full = self.vocabulary.expand(logits[lanes.index(lane)])[: self.tokenizer.size]  # less any padding
                ids[lanes.index(lane)] = drawn[lane] = sample(full, self.settings, step, lane)
            now = time.perf_counter()
            if step:
                self.timings.decode_tokens += len(drawn)
                self.timings.decode_seconds += now - started
            else:
                self.timings.prompt_tokens += self.decoder.passed - passed
                self.timings.prompt_seconds += now - started
            started = now
            yield drawn
            running = [lane for lane in running if drawn[lane] not in stops]
            if not running:
                return

    def stream(self, prompt: list[int], lane: int = 0) -> Iterator[str]:
        """One continuation's text, as it is drawn."""
        spell, stops = self.tokenizer.decoder(prompt), self.tokenizer.stops
        for drawn in self.generate(prompt, range(lane, lane + 1), stops):
            if drawn[lane] not in stops:
                yield spell(drawn[lane])

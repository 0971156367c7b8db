"""Drawing text from a model."""

import math
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from plait.configs.options import Sampling
from plait.data.tokenizer import Tokenizer
from plait.data.vocabulary import Vocabulary
from plait.model.decoder import Decoder
from plait.model.parameters import Parameters
from plait.model.sampling import sample
from plait.model.table import depth

PASS_PER_SEQUENCE = 8  # a step with this share of a full pass's tokens is no longer bound by reading the weights
CACHE_SHARE = 0.25  # of the free memory, at most
CACHE_PADDING = 128  # tokens that a sequence's cache has beyond its window, roughly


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

    def generate(
        self, prompts: Sequence[list[int]], lanes: Sequence[int], stops: Collection[int], limits: Sequence[int] = ()
    ) -> Iterator[dict[int, int]]:
        """Step by step, the id drawn in each lane that is still running. A lane ends with one of `stops`.

        A lane is a sample's number, and names its random draws. Each has its own prompt, or all have the same.
        The decoder must have a sequence for each. `limits`, by lane, stand for the settings' number of tokens.
        """
        running, ids = {lane: place for place, lane in enumerate(lanes)}, np.zeros(self.decoder.batch, np.int32)
        started, passed = time.perf_counter(), self.decoder.passed
        ends = {lane: limits[lane] if limits else self.settings.tokens for lane in lanes}
        for step in range(max(ends.values())):
            if step:
                logits = self.decoder.append(self.vocabulary.to_rows(ids))
            else:
                logits = self.decoder.read([self.vocabulary.to_rows(prompt) for prompt in prompts])
            drawn = {}
            for lane, place in running.items():
                full = self.vocabulary.expand(logits[place])[: self.tokenizer.size]  # less any padding
                ids[place] = drawn[lane] = sample(full, self.settings, step, lane)
            now = time.perf_counter()
            if step:
                self.timings.decode_tokens += len(drawn)
                self.timings.decode_seconds += now - started
            else:
                self.timings.prompt_tokens += self.decoder.passed - passed
                self.timings.prompt_seconds += now - started
            started = now
            yield drawn
            running = {
                lane: place for lane, place in running.items() if drawn[lane] not in stops and step + 1 < ends[lane]
            }
            if not running:
                return

    def stream(self, prompt: list[int], lane: int = 0) -> Iterator[str]:
        """One continuation's text, as it is drawn."""
        spell, stops = self.tokenizer.decoder(prompt), self.tokenizer.stops
        for drawn in self.generate([prompt], [lane], stops):
            if drawn[lane] not in stops:
                yield spell(drawn[lane])


def complete(
    weights: Parameters,
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    settings: Sampling,
    prompts: Sequence[list[int]],
    limits: Sequence[int] | None = None,
) -> Iterator[tuple[int, list[int]]]:
    """Each prompt's number and the ids drawn after it, with the stop if one came. Like lengths go side by side.

    `limits` stand for `settings.tokens`, one for each prompt.
    """
    if not prompts:
        return
    config, limits = weights.config, limits or [settings.tokens] * len(prompts)
    window = min(max(len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True)), config.context)
    cache_bytes = 2 * 4 * depth(config) * config.kv_heads * config.head_dim * (window + CACHE_PADDING)
    most = min(weights.ops.pass_tokens // PASS_PER_SEQUENCE, int(CACHE_SHARE * weights.ops.free_memory() / cache_bytes))
    batch = math.ceil(len(prompts) / math.ceil(len(prompts) / max(most, 1)))
    order = sorted(range(len(prompts)), key=lambda number: len(prompts[number]) + limits[number])
    generator = Generator(Decoder(weights, batch, window), tokenizer, vocabulary, settings)
    for first in range(0, len(order), batch):
        lanes = order[first : first + batch]
        steps = list(generator.generate([prompts[lane] for lane in lanes], lanes, tokenizer.stops, limits))
        yield from ((lane, [drawn[lane] for drawn in steps if lane in drawn]) for lane in lanes)

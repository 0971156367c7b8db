"""Continue a prompt. The text goes to stdout as it is drawn."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from plait.configs.options import SampleOptions, model_parser

if TYPE_CHECKING:
    from plait.model.generation import Generator

MAX_BATCH = 16  # samples drawn side by side


@dataclass
class Sample:
    text: str  # with the prompt
    ids: list[int] = field(default_factory=list)  # those drawn, less a final stop
    stopped: bool = False


def main(argv: list[str]) -> None:
    parser = model_parser("sample", __doc__, SampleOptions)
    parser.add_argument("--json", action="store_true", help="print the samples, their ids and timings as one object")
    arguments = parser.parse_args(argv)
    options = SampleOptions.build(arguments.values)

    from plait.formats.loading import open_model
    from plait.model.decoder import Decoder
    from plait.model.generation import Generator
    from plait.scripts.loading import load

    checkpoint = open_model(arguments.model)
    prompt = checkpoint.tokenizer.encode_prompt(options.prompt)
    batch = math.ceil(options.count / math.ceil(options.count / MAX_BATCH))
    decoder = Decoder(load(checkpoint, options), batch, len(prompt) + options.tokens)
    if len(prompt) > decoder.window:
        print(f"The prompt has {len(prompt):,} tokens; the model sees the last {decoder.window:,}.", file=sys.stderr)
    generator = Generator(decoder, checkpoint.tokenizer, checkpoint.vocabulary, options)
    if arguments.json:
        decoder.warm_up(len(prompt))
        samples = draw(generator, prompt, options, show=lambda samples, finished: None)
        report = {"prompt": options.prompt, "prompt_ids": prompt, "seed": options.seed}
        print(json.dumps(report | {"samples": [vars(sample) for sample in samples]} | vars(generator.timings)))
    else:
        draw(generator, prompt, options, show=Printer())
        timings = generator.timings
        speed = f"{timings.decode_tokens / timings.decode_seconds:,.0f} tokens/s, " if timings.decode_tokens else ""
        print(f"[{speed}--seed {options.seed}]", file=sys.stderr)


def draw(
    generator: Generator, prompt: list[int], options: SampleOptions, show: Callable[[list[Sample], int], None]
) -> list[Sample]:
    """All the samples, a batch at a time. After each step, `show` gets them and how many are certainly finished."""
    tokenizer, decoder = generator.tokenizer, generator.decoder
    stops = tokenizer.stops if options.stop else ()
    samples: list[Sample] = []
    for first in range(0, options.count, decoder.batch):
        lanes = range(first, min(first + decoder.batch, options.count))
        samples += [Sample(options.prompt) for _ in lanes]
        spell = {lane: tokenizer.decoder(prompt) for lane in lanes}
        for drawn in generator.generate([prompt], lanes, stops):
            for lane, token in drawn.items():
                if token in stops:
                    samples[lane].stopped = True
                else:
                    samples[lane].ids.append(token)
                    samples[lane].text += spell[lane](token)
            show(samples, min(drawn))
        show(samples, len(samples))
    return samples


class Printer:
    """Prints samples in order, and the first unfinished one as it grows."""

    def __init__(self) -> None:
        self.index, self.printed = 0, 0

    def __call__(self, samples: list[Sample], finished: int) -> None:
        for sample in samples[self.index : finished + 1]:
            if not self.printed and self.index and sample.text and "\n" in samples[self.index - 1].text:
                print("-" * 40, file=sys.stderr)  # samples of one line need no rule between them
            done = self.index < finished
            print(sample.text[self.printed :], end="\n" if done else "", flush=True)
            self.index, self.printed = (self.index + 1, 0) if done else (self.index, len(sample.text))

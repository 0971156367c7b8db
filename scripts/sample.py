"""Continue a prompt. The text goes to stdout as it is drawn."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import webencodings

from plait.configs.errors import UserError
from plait.configs.options import SampleOptions, model_parser
from plait.configs.terminal import say, show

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
    if options.prompt_file is not None:
        if options.prompt:
            parser.error("--prompt and --prompt-file each give the prompt; give only one.")
        options = options.changed({"prompt": read_prompt(options.prompt_file)})

    from plait.api import load

    model = load(arguments.model, **options.hardware())
    say(f"Loaded {model.describe()}")
    prompt = model.checkpoint.tokenizer.encode_prompt(options.prompt)
    batch = math.ceil(options.count / math.ceil(options.count / MAX_BATCH))
    generator = model.generator(options, len(prompt) + options.tokens, batch)
    if len(prompt) > generator.decoder.window:
        say(f"The prompt has {len(prompt):,} tokens; the model sees the last {generator.decoder.window:,}.")
    if arguments.json:
        generator.decoder.warm_up(len(prompt))
        samples = draw(generator, prompt, options, watch=lambda samples, finished: None)
        report = {"prompt": options.prompt, "prompt_ids": prompt, "seed": options.seed}
        show(json.dumps(report | {"samples": [vars(sample) for sample in samples]} | vars(generator.timings)))
    else:
        draw(generator, prompt, options, watch=Printer())
        timings = generator.timings
        speed = f"{timings.decode_tokens / timings.decode_seconds:,.0f} tokens/s, " if timings.decode_tokens else ""
        say(f"[{speed}--seed {options.seed}]")


def read_prompt(name: str) -> str:
    """With the line endings that training data has. The newline that editors and `echo` add at the end is left out."""
    try:
        content = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
        text = str(webencodings.decode(content, "utf-8", errors="strict")[0])
    except OSError as error:
        raise UserError(f"--prompt-file {name} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"--prompt-file {name} is not UTF-8 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")


def draw(
    generator: Generator, prompt: list[int], options: SampleOptions, watch: Callable[[list[Sample], int], None]
) -> list[Sample]:
    """All the samples, a batch at a time. After each step, `watch` gets them and how many are certainly finished."""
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
            watch(samples, min(drawn))
        watch(samples, len(samples))
    return samples


class Printer:
    """Prints samples in order, and the first unfinished one as it grows."""

    def __init__(self) -> None:
        self.index, self.printed = 0, 0

    def __call__(self, samples: list[Sample], finished: int) -> None:
        for sample in samples[self.index : finished + 1]:
            if not self.printed and self.index and sample.text and "\n" in samples[self.index - 1].text:
                say("-" * 40)  # samples of one line need no rule between them
            done = self.index < finished
            show(sample.text[self.printed :], end="\n" if done else "")
            self.index, self.printed = (self.index + 1, 0) if done else (self.index, len(sample.text))

"""Train a language model, fine-tune one, or go on with a run.

plait train austen                                   a first run, on a bundled corpus
plait train --data book.txt --minutes 5              a new model, sized to the time
plait train --init OWNER/MODEL --data chats.jsonl    fine-tune a Hugging Face model, or a run
plait train --data chats.jsonl --preview             see what the loss would count
plait train --resume runs/book-1                     go on after Ctrl-C"""

from __future__ import annotations

import gc
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from plait.configs import loader
from plait.configs.options import Sampling
from plait.configs.schema import Config
from plait.configs.terminal import say, show
from plait.training.planning import budget

if TYPE_CHECKING:
    from pathlib import Path

    from plait.training.launching import Loop

SAMPLE_WORK = 2e9  # parameters times tokens
SAMPLE_TOKENS_RANGE = (24, 200)


def command(loop: Loop, argv: list[str]) -> None:
    """The keys are read and checked before any heavy library is imported, so that a mistake is answered at once."""
    parser = loader.config_parser("train", __doc__)
    parser.add_argument("--resume", metavar="RUN", help="go on from this run folder's last checkpoint")
    parser.add_argument("--preview", action="store_true", help="show examples with the counted tokens marked, and stop")
    arguments = parser.parse_args(argv)
    given = loader.given(arguments)
    if arguments.preview and arguments.resume:
        parser.error("--preview shows the data of a new run. For an old one, give its config.yaml as CONFIG.")
    if not (arguments.resume or "init" in given):  # those supply keys of their own
        Config.of(budget.stand_in(given), given)

    from plait.training.launching import launch
    from plait.training.signals import StopRequest, leaving_at_second_interrupt
    from plait.training.starting import preview

    gc.freeze()  # the libraries are loaded, and the collector need never walk through them again
    if arguments.preview:
        show(preview(given))
        return
    with leaving_at_second_interrupt():
        ending = launch(loop, given, arguments.resume, stop := StopRequest())
        if ending.sample and not stop.signal:
            show_sample(ending.folder, *ending.sample)
    if not ending.finished:
        sys.exit(128 + (stop.signal or 2))


def show_sample(folder: Path, config: Config, question: list[int]) -> None:
    """From the model as other commands will open it. The run's own weights have been freed by now."""
    from plait.api import load
    from plait.model.table import count
    from plait.training.recording import summary

    model = load(folder, **config.hardware())
    tokenizer, size = model.checkpoint.tokenizer, count(config.model, model.checkpoint.vocabulary.rows)
    settings = Sampling(tokens=int(budget.clamp(SAMPLE_WORK / size, *SAMPLE_TOKENS_RANGE)), seed=config.seed)
    prompt = question or [tokenizer.start]
    text = tokenizer.decode(question) + "".join(model.generator(settings, len(prompt) + settings.tokens).stream(prompt))
    say("A sample:\n")
    with suppress(OSError):
        show(text.strip())
    next_command = summary.command("chat" if tokenizer.chat_template else "sample", folder)
    say(f"\nThe model and its curves are in {folder}. Next, try:\n  {next_command}")

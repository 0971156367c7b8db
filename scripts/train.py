"""Train a language model, fine-tune one, or go on with a run.

plait train austen                                   a first run, on a bundled corpus
plait train --data book.txt --minutes 5              a new model, sized to the time
plait train --init OWNER/MODEL --data chats.jsonl    fine-tune a Hugging Face model, or a run
plait train --data chats.jsonl --preview             see what the loss would count
plait train --resume runs/book-1                     go on after Ctrl-C"""

from __future__ import annotations

import gc
import sys
from typing import TYPE_CHECKING

from plait.configs import loader
from plait.configs.schema import Config
from plait.configs.terminal import show
from plait.training.planning import budget

if TYPE_CHECKING:
    from plait.training.launching import Loop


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
        if ending.closing and not stop.signal:
            from plait.scripts.closing import close

            close(ending.folder, *ending.closing)
    if not ending.finished:
        sys.exit(128 + (stop.signal or 2))

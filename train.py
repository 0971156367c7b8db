"""The training loop, and `plait.train`. `import plait` reads this file, so it imports the rest only when it runs."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plait.training.pacing import Pacer
    from plait.training.recording.recorder import Recorder
    from plait.training.recording.saver import Saver
    from plait.training.run import Run
    from plait.training.scoring.validator import Validator
    from plait.training.signals import StopRequest


def loop(run: Run, validate: Validator, saver: Saver, pacer: Pacer, recorder: Recorder, stop: StopRequest) -> None:
    """Every rank runs this loop in step. A step depends on nothing but the config, its number and the one before."""
    every = run.config.train
    if run.progress.step == 0 and (run.config.init or run.steps == 0):
        recorder.log(run.counters() | validate())  # for comparison: the starting model is never the run's best
    if run.steps == 0:
        saver.save()

    while (step := run.progress.step + 1) <= run.steps:
        last = step == run.steps
        evaluates = last or step % (every.eval_every or 1) == 0
        logs = evaluates or step % every.log_every == 0

        batch, lr = run.batch(step), run.learning_rate(step)
        measured = run.optimize(batch, step, lr, measure=logs or pacer.is_due(step))  # only then does a GPU wait
        run.progress.step = step

        if measured:
            run.check(measured.loss, measured.grad_norm)
        if measured and logs:
            line = run.counters() | {"loss": measured.loss, "lr": lr, "grad_norm": measured.grad_norm}
            line |= validate() if evaluates else {}
            saver.keep_if_best(line.get("val_loss"))
            recorder.log(line)
            pacer.notice(line.get("val_loss"))
        if pacer.is_due(step):
            pacer.replan()
        recorder.advance()

        stops, saves = run.ranks.total([stop.signal, saver.is_due()])
        if last or stops or saves:
            saver.save()
        if stops:
            break


def train(
    config: str | os.PathLike[str] | None = None, *, resume: str | os.PathLike[str] | None = None, **keys: Any
) -> Path:
    """Train a model, fine-tune the one that `init` names, or go on with the run `resume`. Returns the run's folder.

    `config` is a preset or a YAML file. `keys` are laid over it, and are the YAML's own: a section is a dict, and
    `data` and `minutes` are short for `data.path` and `train.minutes`.

        plait.train("austen", data="book.txt", minutes=1, model={"dim": 128})

    A mistake raises `plait.UserError`. On KeyboardInterrupt the run is saved, so that it can be resumed.
    """
    from plait.configs import loader
    from plait.training.launching import launch

    given = loader.layered(os.fspath(config) if config else None, loader.from_python(keys))
    return launch(loop, given, os.fspath(resume) if resume else None).folder


def main(argv: list[str]) -> None:
    """The command `plait train`."""
    from plait.scripts.train import command

    command(loop, argv)


if __name__ == "__main__":
    from plait.configs.errors import run_command

    run_command(main, sys.argv[1:])

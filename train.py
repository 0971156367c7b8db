"""Train a language model, fine-tune one with --init, or go on with a run with --resume."""

import sys
from contextlib import closing
from typing import TYPE_CHECKING

from plait.configs import loader
from plait.configs.errors import run_command
from plait.configs.keys import Values
from plait.configs.schema import Config
from plait.training.planning.budget import provisional_shape
from plait.training.signals import StopRequest
from plait.training.update.schedule import learning_rate

if TYPE_CHECKING:
    from plait.training.run import Run


def train(run: "Run", stop: StopRequest) -> None:
    """Every rank runs this loop in step. A step depends on nothing but the config, its number and the one before."""
    every = run.config.train
    for step in run.remaining_steps():
        last = step == run.steps
        evaluates = last or step % (every.eval_every or 1) == 0
        logs = evaluates or step % every.log_every == 0

        batch = run.batch(step)
        lr = learning_rate(run.config, step)
        measured = run.optimize(batch, step, lr, measure=logs or run.paces(step))  # only then does a GPU wait

        if measured:
            run.check(measured.loss, measured.grad_norm)
            if logs:
                run.log({"loss": measured.loss, "lr": lr, "grad_norm": measured.grad_norm}, evaluates)
            if run.paces(step):
                run.keep_pace()
        stops, saves = run.ranks.total([stop.signal, run.save_is_due()])
        if last or stops or saves:
            run.save()
        if stops:
            break


def launch(given: Values, resume: str | None) -> None:
    """Set up on every rank, train, and let the leader tell how it went."""
    from plait.training import resuming, setup
    from plait.training.hardware.ranks import joined
    from plait.training.recording import summary

    with joined() as ranks:
        run = resuming.resume(resume, given, ranks) if resume else setup.start(given, ranks)
        with StopRequest() as stop, closing(run):
            train(run, stop)
        progress, recorder, ops, question = run.progress, run.recorder, run.weights.ops, run.corpus.question()
        stopped = progress.step < run.steps
        del run  # frees the training state
        if recorder and stopped:
            summary.say_stopped(recorder.folder.path, progress.step, ranks.count)
        elif recorder:
            summary.conclude(recorder.folder.path, progress, ops, question)
    if stopped and stop.signal:
        sys.exit(128 + stop.signal)


def main(argv: list[str]) -> None:
    """The keys are read and checked before any heavy library is imported, so that a mistake is answered at once."""
    parser = loader.config_parser("train", __doc__)
    parser.add_argument("--resume", metavar="RUN", help="go on from this run folder's last checkpoint")
    parser.add_argument("--preview", action="store_true", help="show examples with the counted tokens marked, and stop")
    arguments = parser.parse_args(argv)
    given = loader.given(arguments)
    if arguments.preview and arguments.resume:
        parser.error("--preview shows the data of a new run. For an old one, give its config.yaml as CONFIG.")
    if not (arguments.resume or "init" in given):  # those supply keys of their own
        Config.of(provisional_shape(given), given)
    if arguments.preview:
        from plait.training.setup import preview

        print(preview(given))
    else:
        launch(given, arguments.resume)


if __name__ == "__main__":
    run_command(main, sys.argv[1:])

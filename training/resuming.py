"""From a run's folder to a run that is ready for its next step."""

import math
from pathlib import Path

from plait.configs import loader
from plait.configs.errors import UserError
from plait.configs.keys import Values
from plait.configs.schema import LENGTHS, Config, merge
from plait.formats.checkpoint import LAST, RESUMABLE, Checkpoint
from plait.training.hardware.ranks import Ranks
from plait.training.planning import defaults
from plait.training.planning.memory import fitted
from plait.training.planning.pacing import FEWEST_STEPS
from plait.training.recording.folder import CONFIG, RunFolder, find_run
from plait.training.recording.recorder import check_tensorboard
from plait.training.recording.report import command, say
from plait.training.run import Progress, Run
from plait.training.setup import hardware, open_hardware, prepare, record, start, training_batches
from plait.training.update.schedule import with_length


def resume(name: str, given: Values, ranks: Ranks) -> Run:
    path = find_run(name)
    if Path(given.pop("out", path)).resolve() != path.resolve():
        raise UserError(f"--resume goes on in {path}, so --out cannot name another folder. Copy the folder first.")
    folder = RunFolder(path) if ranks.leads else None
    if not ranks.broadcast((path / LAST).exists()):
        return start_over(path, given, ranks, folder)

    saved = Checkpoint.load(path / LAST)
    if saved.slots != RESUMABLE:
        raise UserError(f"{path / LAST} has no optimizer state, so it cannot be resumed. Train from it with --init.")
    progress = Progress(**saved.progress)
    config = defaults.resumed(saved.config.changed(progress.hardware), given)
    progress.hardware = hardware(config)
    check_tensorboard(config)
    ops, machine = open_hardware(config, ranks)
    corpus = prepare(config, saved, ranks)
    if corpus.fingerprint != progress.fingerprint:
        raise UserError(
            f"The data has changed since this run began: {', '.join(config.data.path + config.data.val_path)}.\n"
            "Point data.path and data.val_path at the original, or start a new run on this data with --init."
        )
    config = config.changed(machine)
    config = config.changed(ranks.broadcast(fitted(ops, config, corpus.vocabulary.rows, ranks, given)))
    batches = training_batches(config, corpus)
    if any(name in given for name in LENGTHS):
        config = lengthened(config, given, progress, batches.count)

    run = Run(config, corpus, batches, ops, ranks, progress)
    for weight in run.weights:
        for slot in ("value", *run.optimize.optimizer.moments(weight)):
            run.weights.write(weight, saved.read(weight, slot), slot)
    if folder:
        record(run, folder, progress.step + 1, saved.describe(), {})
        if config.train.restarts != saved.config.train.restarts:
            say(f"The learning rate had decayed, so it warms up again over {config.optim.warmup:,} steps.")
        if 0 < progress.step == saved.config.train.steps != run.steps:
            saved.save(kept := path / f"finished-{progress.step}.safetensors")
            say(f"The finished model is kept as {kept}.")
        if progress.step == run.steps:
            longer = command("train", "--resume", path, "--train.steps", str(2 * run.steps or 1000))
            say(f"This run has finished. To lengthen it:\n  {longer}")
    return run


def start_over(path: Path, given: Values, ranks: Ranks, folder: RunFolder | None) -> Run:
    """For a run that was killed before its first checkpoint."""
    planned = loader.load(str(path / CONFIG))
    defaults.resumed(Config.of(planned), given)
    if folder:
        say(f"{path} has no checkpoint yet, so the run starts again from its {CONFIG}.")
    values = merge(planned, given)
    return start({name: value for name, value in values.items() if value is not None}, ranks, folder, again=True)


def lengthened(config: Config, given: Values, progress: Progress, windows: int) -> Config:
    """With the total length that `given` asks for. Sets the minutes in `progress`."""
    asked = Config.of(config.flat(), given)
    if progress.minutes and progress.minutes == asked.train.minutes:
        return config
    total, progress.minutes = defaults.length(asked, windows) or 0, asked.train.minutes
    if progress.minutes:
        total = math.ceil(max(progress.step, FEWEST_STEPS) * 60 * progress.minutes / progress.seconds)
        if 60 * progress.minutes <= progress.seconds:
            raise UserError(f"--minutes is the run's total, and it has had {progress.seconds / 60:.2f} already.")
    if total <= progress.step and total != config.train.steps:
        raise UserError(f"The length asked for is {total:,} steps in all, and this run has taken {progress.step:,}.")
    return with_length(config, progress.step, total)

"""From a run's folder to a run that is ready for its next step."""

import math
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from plait.configs import loader
from plait.configs.errors import UserError
from plait.configs.keys import Values
from plait.configs.schema import LENGTHS, Config, Hardware
from plait.configs.terminal import say
from plait.data import corpus as corpora
from plait.data.batches import Batches
from plait.formats.checkpoint import BEST, LAST, RESUMABLE, START, Checkpoint
from plait.formats.loading import open_checkpoint
from plait.ops.types import EIGHT_BITS
from plait.training.hardware.ranks import Ranks
from plait.training.planning import planner
from plait.training.planning.budget import step_tokens
from plait.training.planning.memory import fitted
from plait.training.planning.tuning import differences
from plait.training.recording.folder import CONFIG, RunFolder, find_run, last_step, models_in, read_files
from plait.training.recording.summary import command, saving_memory
from plait.training.run import Progress, Run
from plait.training.starting import open_hardware, same_everywhere, settled, start
from plait.training.update.schedule import with_length

LOGGING = ("train.log_every", "train.eval_every", "train.save_every", "train.keep", "train.tensorboard")
DATA = ("data.path", "data.val_path")
SAME_IF_EQUIVALENT = (*DATA, "train.batch_size", "train.accumulate", "train.recompute")
MAY_CHANGE = (*Hardware.fields(), *LOGGING, *LENGTHS, *SAME_IF_EQUIVALENT, "model.context")


def resume(name: str, given: Values, ranks: Ranks, stack: ExitStack) -> Run:
    """The folder stays locked until `stack` closes."""
    path, given = find_run(name), dict(given)
    if Path(given.pop("out", path)).resolve() != path.resolve():
        raise UserError(f"--resume goes on in {path}, so --out cannot name another folder. Copy the folder first.")
    folder = stack.enter_context(RunFolder(path)) if ranks.leads else None
    if not ranks.broadcast((path / LAST).exists()):
        return start(starting_over(path, given, ranks), ranks, stack, folder)

    saved = open_checkpoint(path / LAST)
    if saved.slots != RESUMABLE:
        raise UserError(f"{path / LAST} has no optimizer state, so it cannot be resumed. Train from it with --init.")
    progress = Progress(**saved.progress)
    config = resumed(saved.config.changed(progress.hardware), given)
    progress.hardware = config.hardware()
    ops, threads = open_hardware(config, ranks, stack)
    precision = config.precision if saved.config.precision in EIGHT_BITS else ops.precision  # `auto` never narrows
    ops, config = settled(ops, config.changed({"threads": threads, "precision": precision}), stack)
    saved_at = 0.0 if given.keys() & set(DATA) else (path / LAST).stat().st_mtime
    known = (saved.tokenizer, saved.vocabulary, progress.fingerprint, read_files(path), saved_at)
    corpus = same_everywhere(lambda: corpora.reopen(config.data, *known), ranks)
    progress.best_loss = ranks.broadcast(best_loss(path, corpus.fingerprint))
    progress.fingerprint = corpus.fingerprint

    savings = ranks.broadcast(fitted(ops, config, corpus.vocabulary.rows, ranks, given, saved.storage))
    config = config.changed(savings | {"out": str(path.absolute())})
    batches = Batches(corpus.train, corpus.vocabulary, config.model.seq_len)
    if any(name in given for name in LENGTHS):
        config = lengthened(config, given, progress, batches.count)

    run = Run(config, corpus, batches, ops, ranks, progress, saved.storage)
    for weight in run.weights:
        for slot in ("value", *run.optimize.optimizer.moments(weight)):
            run.weights.write(weight, saved.read(weight, slot), slot)
    if config.train.preference_beta:
        kept_start = Checkpoint.load(path / START)
        run.measure_from(lambda name: kept_start.read(name, "value"))
    run.folder, run.base, run.origin, run.remarks = folder, saved.base, saved.describe(), saving_memory(savings)
    if config.train.restarts != saved.config.train.restarts:
        run.remarks.append(f"The learning rate had decayed, so it warms up again over {config.optim.warmup:,} steps.")
    if folder and "model.context" in given:
        for file in filter(Path.exists, (path / BEST, path / LAST)):
            held = open_checkpoint(file)
            replace(held, config=held.config.changed({"model.context": config.model.context})).save(file)
    kept = path / f"finished-{progress.step}.safetensors"
    if folder and 0 < progress.step == saved.config.train.steps != run.steps and not kept.exists():
        saved.save(kept)
        run.remarks.append(f"The finished model is kept as {kept}.")
    if progress.step == run.steps:
        longer = command("train", "--resume", path, "--train.steps", str(2 * run.steps or 1000))
        run.remarks.append(f"This run has finished. To lengthen it:\n  {longer}")
    return run


def resumed(saved: Config, given: Values) -> Config:
    """`saved` with all of `given` but the length. Raises UserError if that would make it another run."""
    kept = saved.flat() | {"lora.rank": saved.lora.rank or 0}
    if changes := differences(kept, given, [name for name in given if name not in MAY_CHANGE]):
        raise UserError(
            f"--resume may change the device, the threads, the logging and the length, but {changes}.\n"
            "To go on from these weights with other settings, start a new run with --init."
        )
    config = saved.changed({name: value for name, value in given.items() if name not in LENGTHS})
    if step_tokens(config) != step_tokens(saved):
        sequences = saved.train.batch_size * saved.train.accumulate
        raise UserError(f"--resume needs train.batch_size times train.accumulate to stay {sequences}.")
    if config.model.context < config.model.seq_len:
        raise UserError(f"model.context cannot be shorter than this run's model.seq_len, {config.model.seq_len}.")
    return config


def best_loss(path: Path, fingerprint: str) -> float | None:
    """The one to beat: that of `best`, which may be later than `last`, if it has trained and scored the same data."""
    with suppress(UserError, OSError):
        progress = Checkpoint.load(path / BEST).progress
        if progress.get("step") and progress.get("fingerprint") == fingerprint:
            return progress.get("best_loss")
    return None


def starting_over(path: Path, given: Values, ranks: Ranks) -> Values:
    """The keys of a run that was killed before its first checkpoint. One that got further is left as it is."""
    if models := models_in(path):
        raise UserError(
            f"{path} has no {LAST} to resume from, and starting over would overwrite {models[0].name}. "
            f"To train on from those weights:\n  {command('train', '--init', models[0], '--data', 'FILE')}"
        )
    planned = Config.of(loader.load(str(path / CONFIG)))
    if 0 < last_step(path) == planned.train.steps:
        raise UserError(
            f"{path} has finished, and its checkpoints are gone. If you have a copy, train from it with --init. "
            f"To repeat the run:\n  {command('train', path / CONFIG, '--out', 'NEW')}"
        )
    resumed(planned, given)
    if ranks.leads:
        say(f"{path} has no checkpoint yet, so the run starts again from its {CONFIG}.")
    return loader.layered(str(path / CONFIG), given)


def lengthened(config: Config, given: Values, progress: Progress, windows: int) -> Config:
    """With the total length that `given` asks for. Sets the minutes in `progress`."""
    asked = Config.of(config.flat(), given)
    if progress.minutes and progress.minutes == asked.train.minutes:
        return config
    total, progress.minutes = planner.length(asked, windows) or 0, asked.train.minutes
    if progress.minutes:
        total = math.ceil(max(progress.step, planner.FEWEST_TIMED_STEPS) * 60 * progress.minutes / progress.seconds)
        if 60 * progress.minutes <= progress.seconds:
            raise UserError(f"--minutes is the run's total, and it has had {progress.seconds / 60:.2f} already.")
    if total <= progress.step and total != config.train.steps:
        raise UserError(f"The length asked for is {total:,} steps in all, and this run has taken {progress.step:,}.")
    return with_length(config, progress.step, total)

"""From the keys that the user set to a run that is ready for its next step."""

import gc
import math
from pathlib import Path

from configs import loader
from configs.errors import UserError
from configs.keys import Values
from configs.schema import LENGTHS, Config, Hardware, merge
from data import corpus as corpora
from data.batches import Batches
from data.corpus import Corpus
from data.splits import Records
from model import parameters
from model.files.checkpoint import LAST, RESUMABLE, Checkpoint
from model.files.loading import inherit, open_model
from ops.cores import usable_cores
from ops.interface import Ops
from training import budget, defaults
from training.devices import choose_device
from training.folder import CONFIG, RunFolder, check_vacant, find_run
from training.memory import check_memory
from training.pacing import FEWEST_STEPS, measure_speed
from training.ranks import Ranks
from training.recorder import Recorder, check_tensorboard
from training.report import command, say
from training.run import Progress, Run
from training.schedule import with_length
from training.summary import introduce


def start(given: Values, ranks: Ranks, folder: RunFolder | None = None, again: bool = False) -> Run:
    """A new run. With `again`, it starts over in a folder that the leader has claimed."""
    if ranks.leads and not again:
        check_vacant(given.get("out"))
    source, base = origin(given, ranks)
    config = Config.of(base, given)
    asked = hardware(config)
    check_tensorboard(config)
    ops, machine = open_hardware(config, ranks)

    chosen: Values = {}
    allowance, flops, timed = 0.0, budget.DEFAULT_FLOPS, config.train.minutes
    if timed:
        speed = ranks.broadcast(measure_speed(ops, machine["threads"]))
        allowance, flops = -speed.spent, 60 * timed * speed.flops * ranks.count
    if budget.applies(given):
        chosen = budget.choose_vocabulary(given, ranks.leader_first(lambda: corpora.size(config.data)), flops)
    corpus = prepare(Config.of(base, chosen, given), source, ranks)
    rows = corpus.vocabulary.rows
    chosen |= from_data(corpus, source, given)
    if budget.applies(given):
        flops = flops if timed else budget.default_flops(len(corpus.train))
        chosen |= budget.choose(chosen | given, len(corpus.train), rows, flops)
    elif "optim.lr" not in base | given:
        chosen["optim.lr"] = budget.learning_rate(config)
    config = Config.of(base, chosen, given, machine)
    check_memory(ops, config, rows, ranks)

    batches = training_batches(config, corpus)
    steps = defaults.length(config, batches.count)
    if steps is None:
        fitting = round(flops / budget.flops_per_token(config.model, rows) / budget.step_tokens(config))
        steps = max(fitting, FEWEST_STEPS if timed else defaults.FEWEST_DEFAULT_STEPS)
    held_out = len(corpus.held_out or ())
    config = defaults.resolved(config, chosen | given, steps, parameters.count(config.model, rows), held_out)
    progress = Progress(corpus.fingerprint, asked, minutes=given.get("train.minutes"), allowance=allowance)
    run = Run(config, corpus, batches, ops, ranks, progress)
    if source:
        inherit(run.weights, source, corpus.vocabulary)
    else:
        run.weights.initialise(config.seed, corpus.vocabulary)
    if ranks.leads:
        record(run, folder or RunFolder.fresh(config), 0, source.describe() if source else "", chosen)
    if source or steps == 0:
        run.log({}, evaluate=True)
    if steps == 0:
        run.save()
    return run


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
    check_memory(ops, config, corpus.vocabulary.rows, ranks)
    batches = training_batches(config, corpus)
    if any(name in given for name in LENGTHS):
        config = lengthened(config, given, progress, batches.count)

    run = Run(config, corpus, batches, ops, ranks, progress)
    for weight in run.weights:
        for slot in ("value", *run.optimize.moments(weight)):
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


def preview(given: Values) -> str:
    from data.preview import preview as examples

    source, base = origin(given, Ranks())
    corpus = prepare(Config.of(base, given), source, Ranks())
    for note in corpus.notes:
        say(note)
    return examples(corpus, Config.of(base, from_data(corpus, source, given), given).model.seq_len)


def origin(given: Values, ranks: Ranks) -> tuple[Checkpoint | None, Values]:
    """The model to start from, if any, and the defaults that go under the user's keys."""
    if not given.get("data.path"):
        raise UserError("There is nothing to train on. Give a file with --data FILE, or try `plait train austen`.")
    if given.get("init"):
        source = ranks.leader_first(lambda: open_model(given["init"]))
        return source, defaults.fine_tuning(source, given)
    return None, budget.provisional_shape(given)


def from_data(corpus: Corpus, source: Checkpoint | None, given: Values) -> Values:
    """The unset keys that follow from the lengths of the examples."""
    found: Values = {}
    if source:
        length = corpus.natural_seq_len(min(source.config.model.seq_len, defaults.FINE_TUNING_CONTEXT))
        sequences = defaults.FINE_TUNING_BATCH_TOKENS // given.get("model.seq_len", length)
        found = {"model.seq_len": length, "train.batch_size": max(1, sequences)}
    elif budget.applies(given) and isinstance(corpus.train, Records) and not corpus.train.divisible.all():
        found = {"model.seq_len": corpus.natural_seq_len(budget.CONTEXT_RANGE[1])}
    return {name: value for name, value in found.items() if name not in given}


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


def hardware(config: Config) -> Values:
    return {name: getattr(config, name) for name in Hardware.fields()}


def open_hardware(config: Config, ranks: Ranks) -> tuple[Ops, Values]:
    """The back end, and the hardware keys resolved."""
    threads = ranks.threads(config.threads) or usable_cores()
    ops = ranks.leader_first(lambda: choose_device(config.device, config.precision, threads))
    gc.freeze()  # the libraries are loaded, and the collector need never walk through them again
    return ops, {"device": ops.device, "precision": ops.precision, "threads": threads}


def prepare(config: Config, source: Checkpoint | None, ranks: Ranks) -> Corpus:
    known = (source.tokenizer, source.vocabulary) if source else ()
    corpus = ranks.leader_first(lambda: corpora.prepare(config.data, *known))
    if ranks.broadcast(corpus.fingerprint) != corpus.fingerprint:
        raise UserError("data.path holds other data on this machine than on that of rank 0.")
    return corpus


def training_batches(config: Config, corpus: Corpus) -> Batches:
    batches = Batches(corpus.train, corpus.vocabulary, config.model.seq_len)
    batches.training(config.seed, 1, 1)  # refuses data that is too short
    return batches


def record(run: Run, folder: RunFolder, first_step: int, source: str, chosen: Values) -> None:
    run.config = run.config.changed({"out": str(folder.path.absolute())})
    run.recorder = Recorder(folder, run.config, first_step)
    introduce(run, folder.path, source, chosen)

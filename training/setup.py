"""From the keys that the user set to a new run that is ready for its first step."""

import gc

from plait.configs.errors import UserError
from plait.configs.keys import Values
from plait.configs.schema import Config, Hardware
from plait.data import corpus as corpora
from plait.data.batches import Batches
from plait.data.corpus import Corpus
from plait.data.splits import Records
from plait.formats.checkpoint import Checkpoint
from plait.formats.loading import inherit, open_model
from plait.model import table
from plait.ops.cores import usable_cores
from plait.ops.interface import Ops
from plait.training.hardware.devices import choose_device
from plait.training.hardware.ranks import Ranks
from plait.training.planning import budget, defaults
from plait.training.planning.memory import fitted
from plait.training.planning.pacing import FEWEST_STEPS, measure_speed
from plait.training.recording.folder import RunFolder, check_vacant
from plait.training.recording.recorder import Recorder, check_tensorboard
from plait.training.recording.report import say
from plait.training.recording.summary import introduce
from plait.training.run import Progress, Run


def start(given: Values, ranks: Ranks, folder: RunFolder | None = None, again: bool = False) -> Run:
    """A new run. With `again`, it starts over in a folder that the leader has claimed."""
    if ranks.leads and not again:
        check_vacant(given.get("out"))
    source, base = origin(given, ranks)
    config = Config.of(base, given)
    asked = hardware(config)
    check_tensorboard(config)
    ops, machine = open_hardware(config, ranks)

    speed = ranks.broadcast(measure_speed(ops)) if config.train.minutes else None
    corpus, chosen, flops = plan(given, source, base, ranks, speed.flops if speed else None)
    rows = corpus.vocabulary.rows
    config = Config.of(base, chosen, given, machine)
    chosen |= (savings := ranks.broadcast(fitted(ops, config, rows, ranks, given)))
    config = config.changed(savings)

    batches = training_batches(config, corpus)
    steps = defaults.length(config, batches.count)
    if steps is None:
        fitting = round(flops / table.flops_per_token(config.model, rows) / budget.step_tokens(config))
        steps = max(fitting, FEWEST_STEPS if speed else defaults.FEWEST_DEFAULT_STEPS)
    held_out = len(corpus.held_out or ())
    config = defaults.resolved(config, chosen | given, steps, table.count(config.model, rows), held_out)
    allowance = -speed.spent if speed else 0.0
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


def plan(
    given: Values, source: Checkpoint | None, base: Values, ranks: Ranks, speed: float | None
) -> tuple[Corpus, Values, float]:
    """The data, values for the unset keys, and the FLOP to spend. `speed` is one rank's FLOP/s, in a timed run."""
    config = Config.of(base, given)
    flops = 60 * (config.train.minutes or 0) * speed * ranks.count if speed else budget.DEFAULT_FLOPS
    chosen: Values = {}
    if budget.applies(given):
        chosen = budget.choose_vocabulary(given, ranks.leader_first(lambda: corpora.size(config.data)), flops)
    corpus = prepare(Config.of(base, chosen, given), source, ranks)
    chosen |= from_data(corpus, source, given)
    if budget.applies(given):
        flops = flops if speed else budget.default_flops(len(corpus.train))
        chosen |= budget.choose(chosen | given, len(corpus.train), corpus.vocabulary.rows, flops)
    elif "optim.lr" not in base | given:
        chosen["optim.lr"] = budget.learning_rate(config)
    return corpus, chosen, flops


def preview(given: Values) -> str:
    """With the tokenizer and the context that the run itself would choose."""
    from plait.data.preview import preview as examples

    ranks, speed = Ranks(), None
    source, base = origin(given, ranks)
    if given.get("train.minutes") and budget.applies(given):
        ops, _ = open_hardware(Config.of(base, given), ranks)
        speed = measure_speed(ops).flops
    corpus, chosen, _ = plan(given, source, base, ranks, speed)
    for note in corpus.notes:
        say(note)
    return examples(corpus, Config.of(base, chosen, given).model.seq_len)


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

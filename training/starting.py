"""From the keys that the user set to a new run that is ready for its first step."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

from plait.configs.errors import UserError, install_advice
from plait.configs.keys import Values
from plait.configs.schema import Config, Hardware
from plait.configs.terminal import say
from plait.data import corpus as corpora
from plait.data.batches import Batches
from plait.data.corpus import Corpus
from plait.data.splits import Records
from plait.formats.bases import keep_base
from plait.formats.checkpoint import LAST, WEIGHTS, Checkpoint
from plait.formats.loading import inherit, open_model
from plait.ops.cores import usable_cores
from plait.ops.interface import Ops
from plait.training.hardware.devices import choose_device, for_training
from plait.training.hardware.ranks import Ranks
from plait.training.pacing import Speed, measure_speed
from plait.training.planning import memory, planner, tuning
from plait.training.recording.folder import RunFolder, check_vacant
from plait.training.recording.summary import saving_memory
from plait.training.run import Progress, Run


def start(given: Values, ranks: Ranks, stack: ExitStack, folder: RunFolder | None = None) -> Run:
    """A new run, whose folder stays locked until `stack` closes. With `folder`, it starts over there."""
    if ranks.leads and not folder:
        check_vacant(given.get("out"))
    source, asked = origin(given, ranks)
    ops, threads = open_hardware(asked, ranks, stack)
    corpus, batches, plan, speed = planned(given, source, ops, ranks)
    ops, config = settled(ops, plan.config.changed({"threads": threads}), stack)
    batches.training(config.seed, 1, 1)  # refuses data that is too short

    progress = Progress(corpus.fingerprint, asked.hardware(), minutes=asked.train.minutes, allowance=-speed.spent)
    start = source and source.for_rank(config.lora.rank)
    run = Run(config, corpus, batches, ops, ranks, progress, start.storage if start else "fp32")
    if start:
        inherit(run.weights, start, corpus.vocabulary, config.seed)
    else:
        run.weights.initialise(config.seed, corpus.vocabulary)
    if config.train.preference_beta:
        run.measure_from(run.weights.read)
    run.origin, run.chosen, run.remarks = source.describe() if source else "", plan.chosen, saving_memory(plan.savings)
    if ranks.leads:
        run.folder = folder or stack.enter_context(RunFolder.fresh(config))
        run.config = config.changed({"out": str(run.folder.path.absolute())})
        run.base = keep_base(start, run.folder.path) if start and config.lora.rank else None
    return run


def origin(given: Values, ranks: Ranks) -> tuple[Checkpoint | None, Config]:
    """The model to start from, if any, and the config as far as it is known without the data."""
    if not given.get("data.path"):
        raise UserError("There is nothing to train on. Give a file with --data FILE, or try `plait train austen`.")
    source = ranks.leader_first(lambda: open_model(given["init"])) if given.get("init") else None
    return source, Config.of(planner.defaults(given, source), given)


def planned(
    given: Values, source: Checkpoint | None, ops: Ops, ranks: Ranks
) -> tuple[Corpus, Batches, planner.Plan, Speed]:
    """Prepares the data, sizes up the machine, and asks the planner. Every rank gets the leader's answers."""
    base = planner.defaults(given, source)
    speed = ranks.broadcast(measure_speed(ops)) if "train.minutes" in given else Speed(0.0, 0.0)
    flops, reading = speed.flops * ranks.count, Config.of(base, given).data
    vocabulary = planner.vocabulary(given, lambda: ranks.leader_first(lambda: corpora.size(reading)), flops)
    known = (source.tokenizer, source.vocabulary, partial(tuning.is_untrained, source)) if source else ()
    corpus = same_everywhere(lambda: corpora.prepare(Config.of(base, vocabulary, given).data, *known), ranks)

    rows, storage = corpus.vocabulary.rows, source.storage if source else "fp32"
    batches = cache(lambda seq_len: Batches(corpus.train, corpus.vocabulary, seq_len))
    data = planner.DataSize(
        tokens=len(corpus.train),
        held_out=len(corpus.held_out or ()),
        rows=rows,
        has_prompts=isinstance(corpus.train, Records) and not corpus.train.divisible.all(),
        window=corpus.natural_seq_len,
        windows=lambda seq_len: batches(seq_len).count,
        has_bad_answers=any(
            isinstance(each, Records) and each.has_bad_answers for each in (corpus.train, corpus.held_out)
        ),
        has_pairs=isinstance(corpus.train, Records) and bool(corpus.train.rejected.any()),
    )
    machine = planner.Machine(
        speed=flops,
        longest_window=lambda config: ranks.broadcast(memory.longest_window(ops, config, rows, ranks, storage)),
        savings=lambda config: ranks.broadcast(
            memory.fitted(for_training(ops, config), config, rows, ranks, given, storage)
        ),
    )
    plan = planner.plan(vocabulary | given, data, machine, source)
    return corpus, batches(plan.config.model.seq_len), plan._replace(chosen=vocabulary | plan.chosen), speed


def preview(given: Values) -> str:
    """With the tokenizer and the window that the run itself would choose."""
    from plait.data.preview import preview as examples

    source, asked = origin(given, ranks := Ranks())
    with ExitStack() as stack:
        corpus, _, plan, _ = planned(given, source, open_hardware(asked, ranks, stack)[0], ranks)
    for note in corpus.notes:
        say(note)
    return examples(corpus, plan.config.model.seq_len)


def only_sets_context(given: Values) -> bool:
    others = given.keys() - {"out", *Hardware.fields()}
    return others == {"init", "model.context", "train.steps"} and given["train.steps"] == 0


def copy_with_context(given: Values) -> Path:
    """A run folder that holds the model of `init`, untrained, with another context. It needs no data and no device."""
    source = open_model(given["init"])
    context, window = given["model.context"], source.config.model.seq_len
    config = source.config.changed({"model.context": context, "model.seq_len": min(window, context)})
    with RunFolder.fresh(config.changed({"out": given.get("out")})) as folder:
        config = config.changed({"out": str(folder.path.absolute())})
        base = keep_base(source, folder.path) if source.rank else None
        replace(source, config=config, slots=WEIGHTS, base=base).save(folder.path / LAST)
        folder.write_config(config)
    say(f"{folder.path} holds {source.describe()}, with a context of {context:,} tokens.")
    return folder.path


def open_hardware(config: Config, ranks: Ranks, stack: ExitStack) -> tuple[Ops, int]:
    """The back end, and its threads. First it refuses a config that needs a missing extra."""
    if config.train.tensorboard and not find_spec("tensorboardX"):
        raise UserError(f"train.tensorboard needs tensorboardX. {install_advice('tensorboard')}")
    threads = ranks.threads(config.threads) or usable_cores()
    ops = ranks.leader_first(lambda: choose_device(config.device, config.precision, threads))
    stack.callback(ops.release)
    return ops, threads


def settled(ops: Ops, config: Config, stack: ExitStack) -> tuple[Ops, Config]:
    """The back end in the precision that this run trains in, and the config with `auto` resolved."""
    ops = for_training(ops, config)
    stack.callback(ops.release)
    return ops, config.changed({"device": ops.device, "precision": ops.precision})


def same_everywhere(prepare: Callable[[], Corpus], ranks: Ranks) -> Corpus:
    corpus = ranks.leader_first(prepare)
    if ranks.broadcast(corpus.fingerprint) != corpus.fingerprint:
        raise UserError("data.path holds other data on this machine than on that of rank 0.")
    return corpus

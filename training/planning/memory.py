"""What a run will need of the device's memory, known before any of it is allocated, and how to make it fit."""

from collections.abc import Iterator
from typing import NamedTuple

from plait.configs.errors import UserError
from plait.configs.keys import Values
from plait.configs.schema import Config
from plait.model.table import block, census, depth
from plait.ops.interface import Ops
from plait.ops.types import Precision
from plait.training.hardware.ranks import Ranks
from plait.training.update.step import sequences_in_a_pass

LATER_BYTES = 20 << 20  # that the process gains beside its tensors: libraries, batches, the chart
BLOCK_BYTES = 150 << 10  # of recorded launches, for each block
MARGIN = 1.05  # for the estimate's error
LARGEST_BATCH = 1 << 16  # that is tried in place of one that does not fit


class Need(NamedTuple):
    """In bytes, on one rank."""

    state: int  # the weights, with the gradients and the optimizer's moments of those that train
    activations: int
    process: int  # what the process holds beside them, if the device's memory is the host's

    @property
    def total(self) -> int:
        return sum(self)


def estimate(ops: Ops, config: Config, rows: int, ranks: Ranks, storage: Precision = "fp32") -> Need:
    """`storage` is the type that holds a frozen base without loss."""
    model, width = config.model, ops.compute_bytes
    frozen, state = 2 if ops.storage(storage, training=True) == "bf16" else 4, 0.0
    for each, copies in census(model, rows, config.lora.rank or 0):
        moments = (1 if config.optim.name == "muon" and each.projection else 2) / (1 if ops.own_memory else ranks.count)
        size = copies * each.size * (len(each.pieces) if each.diagonal else 1)
        state += size * (4 * (2 + moments) + ops.copy_bytes if each.trains else frozen)

    # What one token keeps in one block for the backward pass: the two sublayers' fp32 inputs, and what is inside them.
    projections = [each.shape for each in block(model, 0).values() if each.projection]
    (qkv, _), _, (up, _), _ = projections
    inputs, outputs = 2 * 4 * model.dim * model.mhc.streams, 2 * model.dim * (model.post_norm + (model.mhc.streams > 1))
    channels = sum(columns for _, columns in projections) + qkv * (1 + model.qk_norm) + up + outputs
    inner = width * (channels + 7 * (config.lora.rank or 0))
    token = inputs * (depth(model) + 1) + inner * ((1 if config.train.recompute else depth(model)) + 1)

    tokens = sequences_in_a_pass(ops, config, ranks) * model.seq_len
    largest = max(projections, key=lambda shape: shape[0] * shape[1])
    working = ops.working_bytes(tokens, (rows, model.dim), largest, trains=not config.lora.rank)
    process = 0 if ops.own_memory else ops.held_memory() + LATER_BYTES + BLOCK_BYTES * depth(model)
    return Need(int(state), tokens * token + working, process)


def room(ops: Ops, ranks: Ranks) -> int:
    """The most that one rank can hold."""
    return ops.free_memory() if ops.own_memory else ops.held_memory() + ops.free_memory() // ranks.neighbours


def savings(config: Config, given: Values) -> Iterator[Values]:
    """Ever more frugal ways to take the same steps, from the cheapest in time: more passes, then recomputation."""
    train, divisible = config.train, "train.accumulate" not in given
    smaller = range(min(train.batch_size - 1, LARGEST_BATCH), 0, -1)
    sizes = [train.batch_size, *(size for size in smaller if train.batch_size % size == 0)]
    for recompute in [train.recompute] + [True] * ("train.recompute" not in given):
        for size in sizes if divisible else sizes[:1]:
            passes = train.accumulate * train.batch_size // size
            wanted = {"train.recompute": recompute, "train.batch_size": size, "train.accumulate": passes}
            yield {name: value for name, value in wanted.items() if value != config.flat()[name]}


def fitted(ops: Ops, config: Config, rows: int, ranks: Ranks, given: Values, storage: Precision = "fp32") -> Values:
    """The keys to change so that the run fits, if any. Raises UserError, saying what to reduce, if none would do."""
    free = room(ops, ranks)
    for changes in savings(config, given):
        need = estimate(ops, config.changed(changes), rows, ranks, storage)
        if need.total * MARGIN <= free:
            return changes
    if (need.state + need.process) * MARGIN <= free:
        advice = "Reduce model.seq_len, or leave train.accumulate and train.recompute unset."
    elif config.init:
        advice = "Start from a smaller model." if config.lora.rank else "Tune adapters instead, with --lora.rank 16."
    else:
        advice = "Reduce model.dim, model.layers, model.hidden or data.vocab_size."
    raise UserError(
        f"This run needs about {in_units(int(need.total * MARGIN))} of memory ({in_units(need.state)} for the weights "
        f"and the optimizer, {in_units(need.activations)} for activations), and there is room for {in_units(free)}.\n"
        + advice
    )


def longest_window(ops: Ops, config: Config, rows: int, ranks: Ranks, storage: Precision = "fp32") -> int:
    """The longest seq_len, up to the model's context, at which one sequence fits with recomputation."""
    length, free, frugal = config.model.context, room(ops, ranks), {"train.batch_size": 1, "train.recompute": True}
    while length > 1:
        if (
            estimate(ops, config.changed(frugal | {"model.seq_len": length}), rows, ranks, storage).total * MARGIN
            <= free
        ):
            break
        length = length * 7 // 8
    return length


def in_units(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{-(-size // 2**20)} MiB"

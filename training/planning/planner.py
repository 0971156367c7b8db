"""From the keys that the user set, the data's size and the machine's speed, to a config with every key resolved.

These are pure functions. Steps and epochs set the length alone. Minutes are a budget, to which the model is sized too.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from plait.configs.errors import UserError
from plait.configs.keys import Values
from plait.configs.schema import LENGTHS, Config
from plait.formats.checkpoint import Checkpoint
from plait.model.table import count, flops_per_token
from plait.training.planning import budget, tuning
from plait.training.planning.budget import clamp, step_tokens
from plait.training.update.schedule import final_rate

FEWEST_STEPS = 100  # of a run with no length
FEWEST_TIMED_STEPS = 3  # planned at first, so that the clock gets a say
MOST_WARMUP_SHARE = 0.1  # of the steps, unless optim.warmup is set
LONGEST_NEW_CONTEXT = 8192  # that a new model takes on to hold its records

EVAL_WORK = 2e11  # parameters times held-out tokens
EVAL_TOKENS_RANGE = (8192, 32768)
TUNING_EVAL_TOKENS_RANGE = (2048, 32768)  # its first step waits for an evaluation
EVAL_SHARE = 0.025  # of the run's time
MOST_EVALUATIONS = 50
STEP_OVER_FORWARD = 3  # the cost of training on a token over that of scoring it


class DataSize(NamedTuple):
    tokens: int
    held_out: int
    rows: int  # of the vocabulary
    has_prompts: bool  # so some records cannot be cut
    window: Callable[[int], int]  # the seq_len that suits the data, up to a limit
    windows: Callable[[int], int]  # in an epoch, at a seq_len
    has_bad_answers: bool = False
    has_pairs: bool = False


class Machine(NamedTuple):
    speed: float  # FLOP/s of all the ranks. Only a timed run measures it, so that the others repeat exactly.
    longest_window: Callable[[Config], int]  # that the memory holds
    savings: Callable[[Config], Values]  # the keys to change so that a run fits the memory


class Plan(NamedTuple):
    config: Config
    chosen: Values  # for the user to see
    savings: Values


def defaults(given: Values, source: Checkpoint | None) -> Values:
    """What stands under the user's keys before the data is known."""
    return tuning.RECIPE | tuning.inherited(source, given) if source else budget.stand_in(given)


def vocabulary(given: Values, characters: Callable[[], int], speed: float) -> Values:
    """The one choice that comes before tokenizing."""
    if given.keys() & {"init", "data.vocab_size"} or given.get("data.tokenizer", "bpe") not in ("bpe", "sentencepiece"):
        return {}
    return {"data.vocab_size": budget.vocabulary_size(characters(), timed_flops(given, speed) or budget.DEFAULT_FLOPS)}


def plan(given: Values, data: DataSize, machine: Machine, source: Checkpoint | None = None) -> Plan:
    """`source` is the model that `init` names. Raises UserError."""
    base, flops = defaults(given, source), timed_flops(given, machine.speed) or budget.default_flops(data.tokens)
    chosen = tuning.choose(given, source, data.rows, data.has_pairs) if source else {}
    if data.has_bad_answers:
        chosen["train.preference_beta"] = tuning.BETA
    elif given.get("train.preference_beta"):
        raise UserError(
            "train.preference_beta is for data with pairs or bad answers, and this has none. Leave it unset."
        )
    if (source or data.has_prompts) and "model.seq_len" not in given:
        widest = Config.of({"model.context": LONGEST_NEW_CONTEXT}, base, chosen, given)
        chosen["model.seq_len"] = data.window(longest := machine.longest_window(widest))
        if source and data.has_prompts and "train.batch_size" not in given:
            chosen["model.seq_len"] = max(chosen["model.seq_len"], min(longest, tuning.STEP_TOKENS))
    if source:
        chosen["train.batch_size"] = tuning.batch_size(data.tokens, (chosen | given)["model.seq_len"])
    else:
        chosen |= budget.choose(chosen | given, data.tokens, data.rows, flops)
    config = Config.of({"lora.rank": 0}, base, chosen, given)
    if config.model.seq_len > config.model.context:
        window, context = config.model.seq_len, config.model.context
        raise UserError(f"model.seq_len ({window}) is longer than model.context ({context}). Leave one of them unset.")
    config = config.changed(savings := machine.savings(config))

    windows = data.windows(config.model.seq_len)
    if source and data.has_prompts and not any(given.get(name) is not None for name in LENGTHS):
        config = config.changed({"train.epochs": tuning.epochs(config, windows)})
    steps = length(config, windows)
    if steps is None:
        fitting = round(flops / flops_per_token(config.model, data.rows) / step_tokens(config))
        fewest = FEWEST_TIMED_STEPS if config.train.minutes else FEWEST_STEPS
        steps = max(min(fitting, useful_steps(config, windows)), fewest)
    config = config.changed(following_length(config, given, steps, data))
    return Plan(config, {name: config.flat()[name] for name in chosen if name not in given}, savings)


def timed_flops(given: Values, speed: float) -> float | None:
    return max(60 * given["train.minutes"] * speed, 1.0) if "train.minutes" in given else None


def length(config: Config, windows: int) -> int | None:
    """In steps, if the config gives steps or epochs."""
    return config.train.steps if config.train.epochs is None else steps_in(config.train.epochs, config, windows)


def steps_in(epochs: float, config: Config, windows: int) -> int:
    of_the_data = config.train.batch_size * config.train.accumulate * (1 - config.train.rehearsal)
    return math.ceil(epochs * windows / of_the_data - 1e-9)


def useful_steps(config: Config, windows: int) -> int:
    """Where a run ends, however much time is left."""
    return max(steps_in(budget.MOST_EPOCHS, config, windows), FEWEST_STEPS)


def following_length(config: Config, given: Values, steps: int, data: DataSize) -> Values:
    """The length in steps, and the keys whose defaults depend on it."""
    train, limits = config.train, TUNING_EVAL_TOKENS_RANGE if config.init else EVAL_TOKENS_RANGE
    eval_tokens = train.eval_tokens or int(clamp(EVAL_WORK / count(config.model, data.rows), *limits))
    cost = evaluation_steps(config, clamp(data.held_out, config.model.seq_len, eval_tokens))
    logs = math.ceil(max(cost / EVAL_SHARE, steps / MOST_EVALUATIONS, 1) / train.log_every)
    values: Values = {
        "train.steps": steps,
        "train.epochs": None,
        "train.minutes": None,
        "train.eval_tokens": eval_tokens,
        "train.eval_every": train.eval_every or logs * train.log_every,
        "optim.min_lr": final_rate(config),
    }
    if steps and "optim.warmup" not in given:
        values["optim.warmup"] = min(config.optim.warmup, math.ceil(MOST_WARMUP_SHARE * steps))
    return values


def evaluation_steps(config: Config, tokens: float) -> float:
    """The steps that could be taken while `tokens` are scored."""
    return tokens / STEP_OVER_FORWARD / step_tokens(config)

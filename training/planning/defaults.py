"""How a run's config comes about: fine-tuning's defaults, what resuming may change, and what follows from the data."""

import math

from plait.configs.errors import UserError
from plait.configs.keys import Values
from plait.configs.schema import LENGTHS, Config, Hardware
from plait.formats.checkpoint import Checkpoint
from plait.training.planning.budget import clamp, step_tokens
from plait.training.update.schedule import final_rate

FEWEST_DEFAULT_STEPS = 100
MOST_WARMUP_SHARE = 0.1  # of the steps, unless optim.warmup is set

FINE_TUNING: Values = {"train.epochs": 1, "optim.schedule": "linear", "optim.warmup": 10, "optim.weight_decay": 0.0}
FINE_TUNING_LR = 4e-4  # much lower, and a base model does not learn to end its turn in one short epoch
FINE_TUNING_WIDTH = 640  # beyond which that rate falls in proportion
FINE_TUNING_CONTEXT = 1024  # at most
FINE_TUNING_BATCH_TOKENS = 1024

EVAL_WORK = 2e11  # parameters times held-out tokens
EVAL_TOKENS_RANGE = (8192, 32768)
EVAL_SHARE = 0.025  # of the run's time
MOST_EVALUATIONS = 50
STEP_OVER_FORWARD = 3  # the cost of training on a token over that of scoring it

LOGGING = ("train.log_every", "train.eval_every", "train.save_every", "train.keep", "train.tensorboard")
SAME_IF_EQUIVALENT = ("data.path", "data.val_path", "train.batch_size", "train.accumulate", "train.recompute")
RESUMING_MAY_CHANGE = (*Hardware.fields(), *LOGGING, *LENGTHS, *SAME_IF_EQUIVALENT)


def fine_tuning(source: Checkpoint, given: Values) -> Values:
    """The defaults under `init`. Raises UserError if `given` asks for a model that the source's weights do not fit."""
    model = source.config.model
    inherited = {f"model.{name}": value for name, value in model.flat().items() if name != "dropout"}
    inherited["data.tokenizer"] = source.config.data.tokenizer if source.progress else given["init"]
    inherited["data.vocab_size"] = source.config.data.vocab_size if source.progress else source.vocabulary.size
    fixed = ["data.vocab_size", *(f"model.{name}" for name in ("dim", "layers", "heads", "kv_heads", "hidden"))]
    fixed += ["model.activation"]
    fixed += ["data.tokenizer"] * (given.get("data.tokenizer") != source.tokenizer.kind)
    fixed += ["model.tie_embeddings"] * (not model.tie_embeddings)
    fixed += ["model.mhc.streams", "model.mhc.layers"] * (model.mhc.streams > 1)
    if changes := differences(inherited, given, fixed):
        raise UserError(f"init supplies the architecture and the tokenizer, and {changes}. Leave that unset.")
    lr = FINE_TUNING_LR * min(1, FINE_TUNING_WIDTH / model.dim)
    return FINE_TUNING | {"optim.lr": float(f"{lr:.2g}")} | inherited


def resumed(saved: Config, given: Values) -> Config:
    """`saved` with all of `given` but the length. Raises UserError if that would make it another run."""
    if changes := differences(saved.flat(), given, [name for name in given if name not in RESUMING_MAY_CHANGE]):
        raise UserError(
            f"--resume may change the device, the threads, the logging and the length, but {changes}.\n"
            "To go on from these weights with other settings, start a new run with --init."
        )
    config = saved.changed({name: value for name, value in given.items() if name not in LENGTHS})
    if step_tokens(config) != step_tokens(saved):
        sequences = saved.train.batch_size * saved.train.accumulate
        raise UserError(f"--resume needs train.batch_size times train.accumulate to stay {sequences}.")
    return config


def differences(saved: Values, given: Values, names: list[str]) -> str:
    changed = [name for name in names if given.get(name, saved[name]) != saved[name]]
    return " and ".join(f"{name} is {saved[name]} there, not {given[name]}" for name in changed)


def length(config: Config, windows: int) -> int | None:
    """In steps, if the config gives steps or epochs."""
    if config.train.epochs is None:
        return config.train.steps
    return math.ceil(config.train.epochs * windows / (config.train.batch_size * config.train.accumulate))


def resolved(config: Config, given: Values, steps: int, parameters: int, held_out_tokens: int) -> Config:
    """The config with its length in steps, and with a value for every key whose default depends on that."""
    train = config.train
    eval_tokens = train.eval_tokens or int(clamp(EVAL_WORK / parameters, *EVAL_TOKENS_RANGE))
    cost = evaluation_steps(config, clamp(held_out_tokens, config.model.seq_len, eval_tokens))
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
    return config.changed(values)


def evaluation_steps(config: Config, tokens: float) -> float:
    """The steps that could be taken while `tokens` are scored."""
    return tokens / STEP_OVER_FORWARD / step_tokens(config)

"""The recipe of a fine-tune: what `init` supplies, what trains, and how fast."""

import math

import numpy as np

from plait.configs.errors import UserError
from plait.configs.keys import Values
from plait.configs.schema import Config
from plait.data.chat.templates import is_chat_model
from plait.data.chat.turns import ends_its_turns
from plait.formats.checkpoint import Checkpoint
from plait.model.table import count
from plait.training.planning.budget import clamp

RECIPE: Values = {"train.epochs": 1, "optim.schedule": "linear", "optim.warmup": 10, "optim.weight_decay": 0.0}

# A small file of answers is seen several times, in small steps. A large one is seen once, in larger ones.
STEP_TOKENS = 512  # at least; they make one window, since short records pack into it with little padding
MOST_STEP_TOKENS = 16384
GROWING_STEPS = 200  # an epoch of more steps than this gets a batch that grows as the root of the data
ENOUGH_STEPS = 150
MOST_EPOCHS = 10

REHEARSAL = 0.2
BETAS = (0.9, 0.999)  # with a long memory, Adam's steps shrink once the task is learned, and the model stays itself
BETA = 0.1
PAIRS_LR = 0.1  # times the rate for answers, since DPO's loss does not keep the chosen answer likely
TWIN = 0.95  # the cosine between two rows of the head that pretraining never told apart

RANK = 16
ADAPTER_LR = 2e-3
SMALL = 10**8  # parameters; with fewer a model knows too little to rehearse, and one of plait's own is tuned whole
FULL_LR = 4e-4  # much lower, and a base model does not learn to end its turn in one short epoch
LR_WIDTH = 640  # beyond which both rates fall in proportion

# The keys of the model that no weight's shape depends on.
FREE = ("seq_len", "context", "dropout", "rope_theta", "norm_eps", "embedding_scale", "score_scale", "full_layers")
FREE_GROUPS = ("window", "rope_scaling.", "mhc.")


def inherited(source: Checkpoint, given: Values) -> Values:
    """The keys that `init` supplies. Raises UserError if `given` asks for a model that its weights do not fit."""
    model = source.config.model
    keys = {f"model.{name}": value for name, value in model.flat().items() if name != "dropout"}
    keys["model.context"] = max(model.context, given.get("model.seq_len", 0))
    keys["data.tokenizer"] = source.config.data.tokenizer if source.progress else given["init"]
    keys["data.vocab_size"] = source.config.data.vocab_size if source.progress else source.vocabulary.size
    free = (*FREE, "tie_embeddings") if model.tie_embeddings else FREE  # a tied head can be given its own copy
    fixed = [f"model.{name}" for name in model.flat() if name not in free and not name.startswith(FREE_GROUPS)]
    fixed += ["data.vocab_size"] + ["data.tokenizer"] * (given.get("data.tokenizer") != source.tokenizer.kind)
    fixed += ["model.mhc.streams", "model.mhc.layers"] * (model.mhc.streams > 1)
    if changes := differences(keys, given, fixed):
        raise UserError(f"init supplies the architecture and the tokenizer, and {changes}. Leave that unset.")
    return keys


def differences(saved: Values, given: Values, names: list[str]) -> str:
    changed = [name for name in names if given.get(name, saved[name]) != saved[name]]
    return " and ".join(f"{name} is {saved[name]} there, not {given[name]}" for name in changed)


def choose(given: Values, source: Checkpoint, rows: int, pairs: bool) -> Values:
    """What trains and how, for a vocabulary of `rows`. The rows that the data adds to one have to train."""
    model, adapter = source.config.model, source.config.lora
    own_and_small = bool(source.progress) and count(model, rows) < SMALL
    usual = 0 if rows > source.vocabulary.rows else adapter.rank or (0 if own_and_small else RANK)
    chosen: Values = {"lora.rank": (rank := given.get("lora.rank", usual))}
    if rank:  # the source's adapter goes on training, if it has that rank
        chosen["lora.alpha"] = (adapter.alpha if rank == adapter.rank else None) or rank
    rate = (ADAPTER_LR if rank else FULL_LR) * min(1, LR_WIDTH / model.dim)
    chosen["optim.lr"] = float(f"{rate * (PAIRS_LR if pairs else 1):.2g}")
    chats = is_chat_model(source.tokenizer)
    if given.get("train.rehearsal") and not chats:
        raise UserError(f"train.rehearsal needs a model that can chat, and {given['init']} has no chat template.")
    if chats and not pairs and count(model, rows) >= SMALL and ends_its_turns(source.tokenizer):
        chosen |= {"train.rehearsal": REHEARSAL, "optim.betas": BETAS}
    return chosen


def batch_size(tokens: int, seq_len: int) -> int:
    step_tokens = clamp(math.sqrt(tokens * STEP_TOKENS / GROWING_STEPS), STEP_TOKENS, MOST_STEP_TOKENS)
    return max(1, round(step_tokens / seq_len))


def epochs(config: Config, windows: int) -> float:
    """For records with answers."""
    return clamp(ENOUGH_STEPS * config.train.batch_size * config.train.accumulate / max(windows, 1), 1, MOST_EPOCHS)


def is_untrained(source: Checkpoint, id: int) -> bool:
    """Whether a token's row of the head has a twin. The model cannot then prefer that token, whatever it is taught."""
    if id in source.tokenizer.stops or id >= source.vocabulary.size:
        return False
    head, own = source.read("head" if "head" in source.table else "embedding", "value"), source.vocabulary.row_of[id]
    row, twins = head[own].astype(np.float32), 0
    for block in np.array_split(head, -(-len(head) // 4096)):
        rows = block.astype(np.float32)
        twins += int(np.count_nonzero(rows @ row >= TWIN * np.linalg.norm(rows, axis=1) * np.linalg.norm(row)))
    return twins > 1

"""The recipe of a fine-tune: what `init` supplies, what trains, and how fast."""

from plait.configs.errors import UserError
from plait.configs.keys import Values
from plait.formats.checkpoint import Checkpoint
from plait.model.table import count

RECIPE: Values = {"train.epochs": 1, "optim.schedule": "linear", "optim.warmup": 10, "optim.weight_decay": 0.0}
BATCH_TOKENS = 1024

RANK = 16
ADAPTER_LR = 1e-3
SMALL = 10**8  # parameters; one of plait's own runs with fewer has every weight tuned
FULL_LR = 4e-4  # much lower, and a base model does not learn to end its turn in one short epoch
FULL_LR_WIDTH = 640  # beyond which that rate falls in proportion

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


def choose(given: Values, source: Checkpoint, rows: int) -> Values:
    """What trains, and its rate, for a vocabulary of `rows`. The rows that the data adds to one have to train."""
    model, adapter = source.config.model, source.config.lora
    own_and_small = bool(source.progress) and count(model, rows) < SMALL
    usual = 0 if rows > source.vocabulary.rows else adapter.rank or (0 if own_and_small else RANK)
    if not (rank := given.get("lora.rank", usual)):
        return {"lora.rank": 0, "optim.lr": float(f"{FULL_LR * min(1, FULL_LR_WIDTH / model.dim):.2g}")}
    alpha = adapter.alpha if rank == adapter.rank else None  # the source's adapter goes on training
    return {"lora.rank": rank, "lora.alpha": alpha or rank, "optim.lr": ADAPTER_LR}

"""The recipe of a new model: from the corpus's size and the arithmetic at hand, to the unset keys.

docs/training.md explains it. Everything here is a pure function.
"""

import math

from plait.configs.errors import UserError
from plait.configs.keys import Values
from plait.configs.schema import Config
from plait.model.table import flops_per_token, multiplied

# A run that is not timed plans for about a minute on two cores, or less if the corpus is small.
DEFAULT_FLOPS = 4e13
DEFAULT_FLOPS_PER_TOKEN_SQUARED = 500

# The vocabulary grows as the fourth root of the characters that the run can read. In a small corpus most of its tokens
# would be too rare to learn, so it is also held to the square root of the characters that there are.
VOCABULARY_SCALE = 70
SCARCE_VOCABULARY_SCALE = 2
VOCABULARY_RANGE = (512, 32768)
FLOPS_PER_CHARACTER = 2e6

# The model is the one on this ladder that gets nearest to so many tokens for each parameter.
WIDTHS = (32, 64, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048)  # kernels work in 64s
TOKENS_PER_PARAMETER = 6
PARAMETERS_PER_DISTINCT_TOKEN = 10  # at most, since a larger model would learn the corpus by heart
SPARE_PARAMETERS = 600_000  # beyond those
FEWEST_LAYERS = 2
WIDTH_PER_LAYER = 64
WIDE = 128  # from here on, heads have 64 channels instead of 32

# A block that learns more in the same time than Llama's, and exports as Qwen3. llama2.c cannot run it, and a model
# that its user has begun to describe stays a Llama.
HIDDEN_PER_WIDTH = 2
BLOCK = {"model.qk_norm": True, "model.rope_theta": 1e6}
NOT_OF_THE_BLOCK = ("model.layers", "model.seq_len", "model.context", "model.dropout", "model.mhc.")
NOT_FOR_LLAMA2C = ("bpe", "char", "byte")

# The window grows as the cube root of the tokens trained on in the first epochs, and the batch as their square root.
WINDOW_SCALE = 2.0
WINDOW_EPOCHS = 8
WINDOW_RANGE = (64, 1024)
BATCH_SCALE = 1.1
BATCH_TOKENS_RANGE = (512, 1 << 17)

OPTIMIZER = "muon"
LR_AT_128 = {"muon": 8e-3, "adamw": 3e-3}  # falls as the root of the width
BETAS = (0.9, 0.99)
WARMUP_SHARE = 0.02

# Data that is seen many times calls for dropout, and for a weight decay that forgets within an epoch or two.
FRESH_EPOCHS = 15
DROPOUT_PER_DOUBLING = 0.11
FULL_DROPOUT_WIDTH = 192  # a narrower model has fewer channels to spare, and drops less in proportion
MEMORY_EPOCHS = 1.5
MEMORY_LEFT_PER_DOUBLING = 0.584
SHORTEST_MEMORY_SHARE = 0.018  # of the steps
SHORTEST_MEMORY_RANGE = (25, 40)
LEAST_WEIGHT_DECAY = 0.1
MOST_EPOCHS = 60  # even so, the held-out loss gains nothing from more


def stand_in(given: Values) -> Values:
    """A shape until the data is known, so that the given keys are not checked against defaults that will not hold."""
    if given.get("lora.rank"):
        raise UserError("lora.rank adapts a model that is already trained. Name that model with --init.")
    if given.get("train.rehearsal"):
        raise UserError("train.rehearsal keeps a trained model from forgetting. Name that model with --init.")
    return shape_at(Config().model.dim, given)


def default_flops(distinct: int) -> float:
    return min(DEFAULT_FLOPS, DEFAULT_FLOPS_PER_TOKEN_SQUARED * distinct**2)


def learning_rate(config: Config) -> float:
    return float(f"{LR_AT_128[config.optim.name] * (128 / config.model.dim) ** 0.5:.2g}")


def vocabulary_size(characters: int, flops: float) -> int:
    readable = min(characters, flops / FLOPS_PER_CHARACTER)
    size = min(VOCABULARY_SCALE * readable**0.25, SCARCE_VOCABULARY_SCALE * characters**0.5)
    return power_of_two(size, *VOCABULARY_RANGE)


def choose(given: Values, distinct: int, rows: int, flops: float) -> Values:
    """For `distinct` training tokens and a vocabulary of `rows`. Keys in `given` are respected and not returned."""
    distinct = max(distinct, 1)
    largest = PARAMETERS_PER_DISTINCT_TOKEN * distinct + SPARE_PARAMETERS

    def misfit(shape: Values) -> float:
        model = Config.of(shape, given).model
        size, tokens = multiplied(model, rows, model.layers), flops / flops_per_token(model, rows)
        return abs(math.log(size / min(tokens / TOKENS_PER_PARAMETER, largest)))

    chosen = min((shape_at(width, given) for width in WIDTHS), key=misfit)
    tokens = min(flops / flops_per_token(Config.of(chosen, given).model, rows), MOST_EPOCHS * distinct)
    window = power_of_two(WINDOW_SCALE * min(tokens, WINDOW_EPOCHS * distinct) ** (1 / 3), *WINDOW_RANGE)
    window = min(window, max(distinct - 1, 1), given.get("model.context", window))
    chosen |= {"model.seq_len": window, "optim.name": OPTIMIZER, "optim.schedule": "wsd", "optim.betas": BETAS}

    config = Config.of(chosen, given)
    batch_tokens = power_of_two(BATCH_SCALE * tokens**0.5, *BATCH_TOKENS_RANGE)
    chosen["train.batch_size"] = max(1, batch_tokens // (config.model.seq_len * config.train.accumulate))
    chosen["optim.lr"] = learning_rate(config)

    config = Config.of(chosen, given)
    doublings = max(0.0, math.log2(tokens / distinct / FRESH_EPOCHS))
    remembered = MEMORY_EPOCHS * distinct * MEMORY_LEFT_PER_DOUBLING**doublings  # tokens
    shortest = clamp(SHORTEST_MEMORY_SHARE * tokens / step_tokens(config), *SHORTEST_MEMORY_RANGE)
    memory = max(remembered / step_tokens(config), shortest)  # in steps, which is 1 / (lr·decay)
    chosen["model.dropout"] = round(DROPOUT_PER_DOUBLING * doublings * min(1, config.model.dim / FULL_DROPOUT_WIDTH), 2)
    chosen["optim.weight_decay"] = round(max(1 / (memory * (config.optim.lr or 1)), LEAST_WEIGHT_DECAY), 2)
    chosen["optim.warmup"] = math.ceil(WARMUP_SHARE * tokens / step_tokens(config))
    return {name: value for name, value in chosen.items() if name not in given}


def shape_at(width: int, given: Values) -> Values:
    """The ladder's model of about this width, bent to fit the keys that are given."""
    kv_heads = given.get("model.kv_heads", 1)
    unit = 2 * (given.get("model.heads") or kv_heads)
    dim = given.get("model.dim", unit * -(-width // unit))
    size = 64 if dim >= WIDE else 32
    possible = [heads for heads in range(kv_heads, dim, kv_heads) if dim % (2 * heads) == 0]
    heads = min(possible, key=lambda heads: abs(math.log(dim / heads / size)), default=kv_heads)
    depth = min(width, 2 * dim) // WIDTH_PER_LAYER  # a narrow model is not made up for with dozens of layers
    layers = max(FEWEST_LAYERS + depth, *given.get("model.mhc.layers", [0]))
    layers = max(layers, max(given.get("model.full_layers", []), default=0) + 1)
    shape = {"model.dim": dim, "model.layers": layers, "model.heads": heads, "model.seq_len": WINDOW_RANGE[0]}
    if any(name.startswith("model.") and not name.startswith(NOT_OF_THE_BLOCK) for name in given):
        return shape
    block = BLOCK if given.get("data.tokenizer", "bpe") in NOT_FOR_LLAMA2C else {}
    return shape | {"model.hidden": HIDDEN_PER_WIDTH * dim} | block


def step_tokens(config: Config) -> int:
    return config.train.accumulate * config.train.batch_size * config.model.seq_len


def power_of_two(near: float, low: int, high: int) -> int:
    return 2 ** round(math.log2(clamp(near, low, high)))


def clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)

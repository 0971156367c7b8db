"""What a run will need of the device's memory, known before any of it is allocated."""

from plait.configs.errors import UserError
from plait.configs.schema import Config
from plait.model.transformer import depth
from plait.ops.interface import Ops
from plait.training.budget import matrix_values
from plait.training.ranks import Ranks

STATE_BYTES = 16  # of one parameter: its value, gradient and two moments in fp32
HEAD_TOKENS = 512  # whose logits exist at once


def estimate(config: Config, rows: int, sequences: int) -> tuple[int, int]:
    """Bytes for the weights with their optimizer state, and for the activations of a pass over `sequences`."""
    model, operand = config.model, 2 if config.precision == "bf16" else 4
    values = matrix_values(model, rows * (1 if model.tie_embeddings else 2), model.layers)
    inputs = 2 * 4 * model.dim * model.mhc.streams  # what one token keeps in one block, here and on the next line
    inner = operand * (4 * model.dim + 2 * model.kv_heads * model.head_dim + 3 * model.hidden)
    token = inputs * (depth(model) + 1) + inner * ((1 if config.train.recompute else depth(model)) + 1)
    tokens = sequences * model.seq_len
    # A back end may keep copies of the weights for its matrix products, in both orientations.
    return values * (STATE_BYTES + 2 * operand), tokens * token + 4 * rows * min(tokens, HEAD_TOKENS)


def check_memory(ops: Ops, config: Config, rows: int, ranks: Ranks) -> None:
    """Raises UserError, saying what to reduce, unless the bytes that one rank needs are free."""
    state, activations = estimate(config, rows, ranks.share_of(config.train.batch_size))
    free = ops.free_memory() // (1 if ops.device == "cuda" else ranks.neighbours)
    if state + activations <= free:
        return
    advice = (
        "Reduce model.dim, model.layers, model.hidden or data.vocab_size."
        if state > free
        else "Reduce train.batch_size (train.accumulate makes up for it) or model.seq_len, or set train.recompute."
    )
    raise UserError(
        f"This run needs about {in_units(state + activations)} of memory ({in_units(state)} for the weights and the "
        f"optimizer, {in_units(activations)} for activations), and {in_units(free)} is free.\n{advice}"
    )


def in_units(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{-(-size // 2**20)} MiB"

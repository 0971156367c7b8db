"""The table of weights. Counts, memory, initial values, optimizers, checkpoints and exports all follow from it.

It needs no NumPy, so that a config can be sized before that is loaded.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from plait.configs.schema import ModelConfig
from plait.ops.activations import ACTIVATIONS

TABLE_STD = 0.02


class Padded(int):
    """A number of channels that a back end rounds up with zeros, which training leaves zero."""


class Piece(NamedTuple):
    """Some consecutive rows of a weight, which transformers keeps as a tensor of their own."""

    name: str  # in transformers
    rows: int
    rotated: bool = False  # they are queries or keys, whose order follows RoPE's pairing of the channels


@dataclass(frozen=True)
class Parameter:
    """A matrix is [outputs, inputs]. It starts as mean + std·normal."""

    pieces: tuple[Piece, ...]
    columns: int | None = None  # a vector has none
    mean: float | tuple[float, ...] = 0.0
    std: float = 0.0
    trains: bool = True
    projection: bool = False  # one of a block's: it takes Muon, or an adapter
    per_token: bool = False  # it has a row for each token
    router: bool = False  # it is read in fp32, and trains beside adapters
    diagonal: bool = False  # each piece has inputs of its own, so a back end holds it as a block-diagonal matrix

    @property
    def shape(self) -> tuple[int, ...]:
        rows = sum(piece.rows for piece in self.pieces)
        return (rows,) if self.columns is None else (rows, int(self.columns))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def table(config: ModelConfig, rows: int, rank: int = 0, layers: Iterable[int] | None = None) -> dict[str, Parameter]:
    """Every weight of a model whose vocabulary has `rows` rows. With a `rank`, only adapters and routers train."""
    embedding = Parameter((Piece("model.embed_tokens.weight", rows),), config.dim, std=TABLE_STD, per_token=True)
    found = {"embedding": embedding}
    for layer in range(config.layers) if layers is None else layers:
        found |= {f"layers.{layer}.{name}": parameter for name, parameter in block(config, layer).items()}
    found["norm"] = gain("model.norm", config.dim)
    if not config.tie_embeddings:
        found["head"] = replace(embedding, pieces=(Piece("lm_head.weight", rows),))
    if not rank:
        return found
    frozen = {name: replace(parameter, trains=parameter.router) for name, parameter in found.items()}
    for name, parameter in found.items():
        if parameter.projection:
            frozen[f"{name}.lora_a"], frozen[f"{name}.lora_b"] = adapter(parameter, Padded(rank))
    return frozen


def block(config: ModelConfig, layer: int) -> dict[str, Parameter]:
    dim, hidden, size, at = config.dim, Padded(config.hidden), config.head_dim, f"model.layers.{layer}"

    def projection(pieces: list[Piece], columns: int, writers: int = 1) -> Parameter:
        """`writers` is the number of sublayers that add into the residual."""
        named = tuple(piece._replace(name=f"{at}.{piece.name}.weight") for piece in pieces)
        return Parameter(named, columns, std=1 / math.sqrt(columns * writers), projection=True)

    qkv = [
        Piece("self_attn.q_proj", config.heads * size, rotated=True),
        Piece("self_attn.k_proj", config.kv_heads * size, rotated=True),
        Piece("self_attn.v_proj", config.kv_heads * size),
    ]
    up = [Piece("mlp.gate_proj", hidden)] * ACTIVATIONS[config.activation].gated + [Piece("mlp.up_proj", hidden)]
    second_norm = "pre_feedforward_layernorm" if config.post_norm else "post_attention_layernorm"
    found = {
        "attention.norm": gain(f"{at}.input_layernorm", dim),
        "attention.qkv": projection(qkv, dim),
        "attention.out": projection([Piece("self_attn.o_proj", dim)], config.heads * size, 2 * config.layers),
        "feed_forward.norm": gain(f"{at}.{second_norm}", dim),
        "feed_forward.up": projection(up, dim),
        "feed_forward.down": projection([Piece("mlp.down_proj", dim)], hidden, 2 * config.layers),
    }
    if config.qkv_bias:
        found["attention.qkv.bias"] = Parameter(tuple(part._replace(name=f"{at}.{part.name}.bias") for part in qkv))
    if config.qk_norm:
        found["attention.q_norm"] = gain(f"{at}.self_attn.q_norm", size, rotated=True)
        found["attention.k_norm"] = gain(f"{at}.self_attn.k_norm", size, rotated=True)
    if config.post_norm:
        found["attention.post_norm"] = gain(f"{at}.post_attention_layernorm", dim)
        found["feed_forward.post_norm"] = gain(f"{at}.post_feedforward_layernorm", dim)
    if (n := config.mhc.streams) > 1 and layer in range(*config.mhc.layers):
        for sublayer, module in (("attention", "mhc_attn"), ("feed_forward", "mhc_ffn")):
            weight, bias = ((Piece(f"{at}.{module}.{kind}", n * (n + 2)),) for kind in ("weight", "bias"))
            found[f"{sublayer}.router.weight"] = Parameter(weight, n * dim, router=True)
            found[f"{sublayer}.router.bias"] = Parameter(bias, mean=router_bias(n), router=True)
    return found


def gain(module: str, size: int, rotated: bool = False) -> Parameter:
    return Parameter((Piece(f"{module}.weight", size, rotated),), mean=1.0)


def adapter(base: Parameter, rank: int) -> tuple[Parameter, Parameter]:
    """A and B of LoRA. As in PEFT, each piece has a pair of its own, and A has PEFT's variance."""
    assert base.columns
    modules = [piece.name.removesuffix(".weight") for piece in base.pieces]
    a = tuple(Piece(f"{module}.lora_A.weight", rank) for module in modules)
    b = tuple(
        piece._replace(name=f"{module}.lora_B.weight") for module, piece in zip(modules, base.pieces, strict=True)
    )
    return Parameter(a, base.columns, std=1 / math.sqrt(3 * base.columns)), Parameter(b, rank, diagonal=True)


def router_bias(n: int) -> tuple[float, ...]:
    """With these the streams act as one plain residual. Equal shares would keep them identical for ever."""
    shares = [(2 * stream + 1) / n**2 for stream in range(n)]
    mix = [math.log(17 - n) * (i == j) for i in range(n) for j in range(n)]
    return (*(math.log(share / (1 - share)) for share in shares), *[0.0] * n, *mix)


def census(config: ModelConfig, rows: int, rank: int = 0) -> Iterator[tuple[Parameter, int]]:
    """Each kind of weight and how many there are, without listing every layer."""
    first, end = config.mhc.layers
    for name, parameter in table(config, rows, rank, layers=[first]).items():
        yield parameter, end - first if parameter.router else config.layers if name.startswith("layers.") else 1


def count(config: ModelConfig, rows: int) -> int:
    return sum(parameter.size * copies for parameter, copies in census(config, rows))


def depth(config: ModelConfig) -> int:
    """The blocks that a token passes through, loops included. Each has its own key/value cache."""
    return config.layers + (config.mhc.loops - 1) * len(range(*config.mhc.layers))


def multiplied(config: ModelConfig, rows: int, blocks: int) -> int:
    """The values in the head and in the projections of that many blocks."""
    return rows * config.dim + blocks * sum(each.size for each in block(config, 0).values() if each.projection)


def flops_per_token(config: ModelConfig, rows: int) -> float:
    """Forward and backward, when every weight trains."""
    attention = depth(config) * config.heads * config.head_dim * config.seq_len
    return 6 * (multiplied(config, rows, depth(config)) + attention)

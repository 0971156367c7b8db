"""Whether a family can express a model.

It can if the model's config survives being written in the family's keys and read back, and if the table of weights
has just the tensors that loaders know. So a new switch, activation or weight is refused until a format is taught it.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable

from plait.configs.keys import Values
from plait.configs.schema import ModelConfig, RopeScaling
from plait.formats.families import Family
from plait.formats.hf_config import full_layers, read_model, write_model
from plait.model.table import table

TRAINING_ONLY = ("seq_len", "dropout")


def nearest(model: ModelConfig, families: Iterable[Family]) -> tuple[Family, list[str]]:
    """The first family that expresses the model, or else the one that comes nearest, with what stands in the way."""
    keys = model.flat()
    candidates = [family for family in families if family.switches.items() <= keys.items()]
    family, differing = min(
        ((family, differences(model, read_model(write_model(model, family)))) for family in candidates),
        key=lambda pair: len(pair[1]),
    )
    found = [f"{difference} in {family.model_type}, the nearest architecture that it has" for difference in differing]
    return family, found or strange_tensors(model)


def differences(model: ModelConfig, other: ModelConfig) -> list[str]:
    """The keys by which two models compute different things."""
    ours, theirs = behaviour(model), behaviour(other)
    if ours["mhc.streams"] != theirs["mhc.streams"]:  # the keys that go with it would say the same again
        theirs |= {name: ours[name] for name in ("mhc.iters", "mhc.pre_scale", "mhc.layers")}
    return [
        f"model.{name} is {shown(value)}, but {shown(theirs[name])}"
        for name, value in ours.items()
        if value != theirs[name]
        and not (isinstance(value, float) and math.isclose(value, theirs[name] or math.inf, rel_tol=1e-7))
    ]


def shown(value: object) -> str:
    return "unset" if value is None else str(value).lower()


def behaviour(model: ModelConfig) -> Values:
    """The model's keys, with one spelling for each behaviour."""
    keys = model.flat() | dict.fromkeys(TRAINING_ONLY)
    keys |= {"head_size": model.head_dim, "score_scale": model.score_scale or model.head_dim**-0.5}
    if model.rope_scaling.factor == 1 or not model.rope_scaling.original_context:
        linear = RopeScaling(factor=model.rope_scaling.factor)
        keys |= {f"rope_scaling.{name}": value for name, value in linear}
    if len(full := full_layers(model)) == model.layers:
        keys |= dict.fromkeys(("window", "full_layers", "window_rope_theta"))
    else:
        unscaled = model.rope_theta if model.rope_scaling.factor == 1 else None
        keys |= {"full_layers": full, "window_rope_theta": model.window_rope_theta or unscaled}
    if model.mhc.streams == 1:
        keys |= dict.fromkeys(("mhc.iters", "mhc.pre_scale", *["mhc.layers"] * (model.mhc.loops == 1)))
    return keys


def strange_tensors(model: ModelConfig) -> list[str]:
    """Where the table of weights departs from what loaders expect of a model with these switches."""
    names = Counter(piece.name for parameter in table(model, 1).values() for piece in parameter.pieces)
    ours = {re.sub(r"^model\.layers\.\d+\.", "", name) for name in names}
    known = known_tensors(model)
    return [
        *(f"the model has a weight {name}, for which there is no place" for name in sorted(ours - known)),
        *(f"the model lacks the weight {name}" for name in sorted(known - ours)),
        *[f"the model has two weights named {name}" for name, uses in names.items() if uses > 1][:1],
    ]


def known_tensors(model: ModelConfig) -> set[str]:
    """Spelled out apart from the table, since they are facts about other programs."""
    attention = [f"self_attn.{name}_proj" for name in "qkv"]
    routers = ["mhc_attn", "mhc_ffn"] * (model.mhc.streams > 1)
    weights = [
        *["model.embed_tokens", "model.norm", "input_layernorm", "post_attention_layernorm"],
        *[*attention, "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj", *routers],
        *["mlp.gate_proj"] * (model.activation != "gelu"),
        *["lm_head"] * (not model.tie_embeddings),
        *["self_attn.q_norm", "self_attn.k_norm"] * model.qk_norm,
        *["pre_feedforward_layernorm", "post_feedforward_layernorm"] * model.post_norm,
    ]
    return {f"{name}.weight" for name in weights} | {f"{name}.bias" for name in attention * model.qkv_bias + routers}

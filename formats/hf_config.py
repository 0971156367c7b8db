"""config.json, in both directions."""

import math
from typing import Any

from plait.configs.errors import UserError
from plait.configs.keys import Values
from plait.configs.schema import ModelConfig
from plait.formats.families import FAMILIES, PLAIT, Family
from plait.model.table import depth

Json = dict[str, Any]

SIZES = {
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "hidden": "intermediate_size",
}
NAMES = {
    "kv_heads": "num_key_value_heads",
    "context": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
LLAMA_3_NAMES = {
    "original_context": "original_max_position_embeddings",
    "low": "low_freq_factor",
    "high": "high_freq_factor",
}
ACTIVATIONS = {"silu": "swiglu", "swish": "swiglu", "gelu_pytorch_tanh": "geglu", "gelu_new": "geglu"}
NOT_IMPLEMENTED = (
    "attention_bias",
    "mlp_bias",
    "sliding_window",
    "rope_interleaved",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "quantization_config",
)
# What modeling_plait.py implements beyond Llama's keys.
PLAIT_SWITCHES = (
    "qkv_bias",
    "qk_norm",
    "post_norm",
    "embedding_scale",
    "score_scale",
    "window",
    "full_layers",
    "window_rope_theta",
    "rope_scaling",
)
PLAIT_MHC = {"streams", "layers", "loops", "iters", "pre_scale"}
FULL, SLIDING = "full_attention", "sliding_attention"
MOST_WINDOWED_LAYERS = 10_000


# Reading


def family_of(given: Json) -> Family:
    for family in (*FAMILIES, PLAIT):
        if family.model_type == given.get("model_type"):
            return family
    known = ", ".join(family.model_type for family in FAMILIES)
    raise UserError(f"model_type is {given.get('model_type')!r}, and plait implements only {known}.")


def read_model(given: Json) -> ModelConfig:
    """Raises UserError for a setting that plait does not implement, and KeyError for a missing one."""
    family = family_of(given)
    for name in NOT_IMPLEMENTED:
        if given.get(name) and name not in family.settings:
            known = ", ".join(family.model_type for family in FAMILIES)
            raise UserError(f"{name} is set, and plait implements {known} only without it.")
    for name in SIZES.values():
        if not isinstance(given[name], int):
            raise UserError(f"{name} is {given[name]!r}, and should be a whole number.")
    settings = {name: given.get(name, default) for name, default in family.settings.items()}
    keys = {ours: given[theirs] for ours, theirs in SIZES.items()} | family.switches
    keys |= {ours: settings[theirs] for ours, theirs in NAMES.items()}
    keys |= read_rope(given, settings) | read_window(settings, keys["layers"])
    keys["seq_len"] = keys["context"]
    if "window" not in keys:
        keys.pop("window_rope_theta", None)
    if settings["head_dim"] and settings["head_dim"] * keys["heads"] != keys["dim"]:
        keys["head_size"] = settings["head_dim"]
    if "query_pre_attn_scalar" in settings and settings["query_pre_attn_scalar"] != settings["head_dim"]:
        keys["score_scale"] = 1 / math.sqrt(settings["query_pre_attn_scalar"])
    if family.scaled_embedding:
        keys["embedding_scale"] = math.sqrt(keys["dim"])
    name = "hidden_act" if "hidden_act" in settings else "hidden_activation"
    if settings[name] not in ACTIVATIONS:
        raise UserError(f"{name} is {settings[name]!r}, and plait implements only {', '.join(ACTIVATIONS)}.")
    keys["activation"] = ACTIVATIONS[settings[name]]
    if family is PLAIT:
        keys |= given.get("switches", {}) | {"layers": given["num_blocks"], "mhc": given["mhc"]}
        keys |= {} if given["gated"] else {"activation": "gelu"}
    return ModelConfig.build(keys)


def read_rope(given: Json, settings: Json) -> Values:
    """transformers 4 has rope_theta and rope_scaling. Version 5 has rope_parameters, perhaps for each kind of layer."""
    parameters, keys = given.get("rope_parameters") or {}, {}
    if "rope_local_base_freq" in settings:
        local = parameters.get(SLIDING) or {}
        rope_type(local, f"rope_parameters.{SLIDING}", ("default",))
        keys["window_rope_theta"] = local.get("rope_theta", settings["rope_local_base_freq"])
        rope = (parameters.get(FULL) or {}) | (settings["rope_scaling"] or {})
    else:
        rope = settings["rope_scaling"] or parameters
    if rope.get("partial_rotary_factor", given.get("partial_rotary_factor")) not in (None, 1):
        raise UserError("partial_rotary_factor is set, and plait rotates all of a head's channels.")
    keys["rope_theta"] = rope.get("rope_theta", settings["rope_theta"])
    name = "rope_scaling" if settings["rope_scaling"] else "rope_parameters"
    kind = rope_type(rope, name, ("default", "linear", "llama3"))
    if kind != "default":
        keys["rope_scaling.factor"] = rope["factor"]
    if kind == "llama3":
        rope = {"original_max_position_embeddings": settings["max_position_embeddings"]} | rope
        keys |= {f"rope_scaling.{ours}": rope[theirs] for ours, theirs in LLAMA_3_NAMES.items()}
    return keys


def rope_type(rope: Json, name: str, implemented: tuple[str, ...]) -> str:
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    if kind not in implemented:
        raise UserError(f"{name} asks for {kind!r} RoPE, and plait implements only {', '.join(implemented)}.")
    return kind


def read_window(settings: Json, layers: int) -> Values:
    if not (settings.get("sliding_window") and settings.get("use_sliding_window", True)):
        return {}
    if layers > MOST_WINDOWED_LAYERS:
        raise UserError(f"num_hidden_layers is {layers:,}, and plait reads up to {MOST_WINDOWED_LAYERS:,}.")
    if kinds := settings["layer_types"]:
        if len(kinds) != layers or not set(kinds) <= {FULL, SLIDING}:
            raise UserError(f"layer_types must give {FULL} or {SLIDING} for each layer.")
        full = [layer for layer, kind in enumerate(kinds) if kind == FULL]
    elif "sliding_window_pattern" in settings:
        full = every(settings["sliding_window_pattern"], layers)
    else:
        full = list(range(min(settings["max_window_layers"], layers)))
    return {"window": settings["sliding_window"], "full_layers": full} if len(full) < layers else {}


def every(period: int, layers: int) -> list[int]:
    return list(range(period - 1, layers, period))


# Writing


def write_model(model: ModelConfig, family: Family) -> Json:
    """As much of the model as the family's keys can say, in the spelling that transformers 4 and 5 both read."""
    full, scaling = full_layers(model), model.rope_scaling
    rope: Json = {"rope_type": "linear", "factor": scaling.factor}
    if scaling.original_context:
        rope |= {"rope_type": "llama3"} | {theirs: getattr(scaling, ours) for ours, theirs in LLAMA_3_NAMES.items()}
    activation = model.activation if family is PLAIT else family.activation
    scalar = model.score_scale**-2 if model.score_scale else model.head_dim
    possible = {theirs: getattr(model, ours) for ours, theirs in NAMES.items()} | {
        **dict.fromkeys(("hidden_act", "hidden_activation"), "silu" if activation == "swiglu" else "gelu_pytorch_tanh"),
        "head_dim": model.head_dim,
        "query_pre_attn_scalar": max(1, round(scalar)),
        "rope_theta": model.rope_theta,
        "rope_scaling": rope if scaling.factor != 1 and family is not PLAIT else None,
        "rope_local_base_freq": model.window_rope_theta or model.rope_theta,
        "use_sliding_window": len(full) < model.layers,
        "sliding_window": model.window or (None if "use_sliding_window" in family.settings else model.context),
        "layer_types": [FULL if layer in full else SLIDING for layer in range(model.layers)],
        "max_window_layers": len(full),
        "sliding_window_pattern": window_period(model),
    }
    written: Json = {"model_type": family.model_type, "architectures": [family.architecture]}
    written |= {theirs: getattr(model, ours) for ours, theirs in SIZES.items()}
    written |= {name: possible[name] for name in family.settings}
    if family is PLAIT:
        written |= {
            "auto_map": {
                "AutoConfig": "modeling_plait.PlaitConfig",
                "AutoModelForCausalLM": f"modeling_plait.{family.architecture}",
            },
            "num_hidden_layers": depth(model),
            "num_blocks": model.layers,
            "gated": activation != "gelu",
            "mhc": model.mhc.model_dump(include=PLAIT_MHC),
            "switches": model.model_dump(include=set(PLAIT_SWITCHES)),
        }
    return written


def full_layers(model: ModelConfig) -> list[int]:
    return sorted(set(model.full_layers if model.window else range(model.layers)))


def window_period(model: ModelConfig) -> int | None:
    """n, if just every nth layer has no window."""
    full = full_layers(model)
    period = full[0] + 1 if full else model.layers + 1
    return period if full == every(period, model.layers) else None

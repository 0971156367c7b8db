"""The model families that plait imports and exports, as data over the block's switches. See docs/families.md."""

from dataclasses import dataclass, field
from typing import Any

from plait.configs.keys import Values


@dataclass(frozen=True)
class Family:
    model_type: str  # in config.json
    architecture: str  # its class in transformers
    gguf: str  # its architecture in llama.cpp
    settings: dict[str, Any]  # the optional keys of config.json that it reads, with transformers' defaults
    switches: Values = field(default_factory=dict)  # the keys under `model` that are the same in all its models
    activation: str = "swiglu"  # some loaders take this for granted, whatever config.json says
    gain_offset: float = 0.0  # a norm multiplies by this plus the stored weight
    scaled_embedding: bool = False  # by √dim
    any_width: bool = False  # transformers does not insist that dim is a multiple of heads


COMMON = {
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "rope_scaling": None,
}
QWEN = COMMON | {
    "hidden_act": "silu",
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
GEMMA = COMMON | {
    "hidden_activation": "gelu_pytorch_tanh",
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "rope_theta": 1e6,
    "rope_local_base_freq": 10000.0,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "layer_types": None,
}

LLAMA = Family("llama", "LlamaForCausalLM", "llama", COMMON | {"hidden_act": "silu"})
FAMILIES = [
    LLAMA,
    Family("qwen2", "Qwen2ForCausalLM", "qwen2", QWEN, {"qkv_bias": True}, any_width=True),
    Family("qwen3", "Qwen3ForCausalLM", "qwen3", QWEN | {"head_dim": 128}, {"qk_norm": True}, any_width=True),
    Family(
        "gemma3_text",
        "Gemma3ForCausalLM",
        "gemma3",
        GEMMA,
        {"qk_norm": True, "post_norm": True},
        activation="geglu",
        gain_offset=1.0,
        scaled_embedding=True,
    ),
]
# Any other block, which modeling_plait.py runs. A loader that ignores that file does not know this model_type.
PLAIT = Family("plait", "PlaitForCausalLM", "", LLAMA.settings)

"""Each layer's attention as data: its heads, its window and the frequencies of its rotary embedding (RoPE)."""

import numpy as np

from plait.configs.schema import ModelConfig
from plait.ops.types import Heads


def attention_heads(config: ModelConfig, layer: int = 0) -> Heads:
    window = None if layer in config.full_layers else config.window
    if window and config.window_rope_theta:
        angles = frequencies(config.window_rope_theta, config.head_dim)
    else:
        angles = frequencies(config.rope_theta, config.head_dim) / slowing(config)
    scale = config.score_scale or config.head_dim**-0.5
    return Heads(config.heads, config.kv_heads, config.head_dim, tuple(angles.tolist()), scale, window)


def frequencies(theta: float, size: int) -> np.ndarray:
    return theta ** -(np.arange(0, size, 2) / size)


def slowing(config: ModelConfig) -> np.ndarray:
    """What `rope_scaling` divides each frequency by.

    Linear scaling slows them all. Llama 3's slows those that make few turns in the original context, leaves those
    that make many, and blends the two in between.
    """
    scaling = config.rope_scaling
    turns = frequencies(config.rope_theta, config.head_dim) * (scaling.original_context or 0) / (2 * np.pi)
    kept = np.clip((turns - scaling.low) / (scaling.high - scaling.low), 0, 1)
    return 1 / (kept + (1 - kept) / scaling.factor)

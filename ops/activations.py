"""The feed-forward activations, each written once for every back end.

A formula returns its value and its derivative at x. It may use + - * /, comparisons, and from `m` the functions
clip, exp, log, sigmoid, sqrt and where. `m` is PyTorch, MLX or the CPU's vector functions.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

GELU_LINEAR, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715


def silu(x: Any, m: Any) -> tuple[Any, Any]:
    s = m.sigmoid(x)
    return x * s, s + x * (s - s * s)


def gelu(x: Any, m: Any) -> tuple[Any, Any]:
    """The tanh form, since ½(1 + tanh v) = σ(2v). The bound keeps x³ finite."""
    bounded = m.clip(x, -30.0, 30.0)
    s = m.sigmoid(bounded * (GELU_LINEAR + GELU_CUBIC * bounded * bounded))
    return x * s, s + bounded * (GELU_LINEAR + 3 * GELU_CUBIC * bounded * bounded) * (s - s * s)


class Activation(NamedTuple):
    formula: Callable[[Any, Any], tuple[Any, Any]]
    gated: bool  # formula(gate)·up, where the gate is the first half of the channels; else formula(up)

    def forward(self, x: Any, m: Any) -> Any:
        """For an array library's [T, channels]."""
        half = x.shape[1] // 2
        return self.formula(x[:, :half], m)[0] * x[:, half:] if self.gated else self.formula(x, m)[0]

    def backward(self, dy: Any, x: Any, m: Any) -> Any:
        half = dy.shape[1]
        value, slope = self.formula(x[:, :half], m)
        return m.concatenate([dy * slope * x[:, half:], dy * value], axis=1) if self.gated else dy * slope


ACTIVATIONS = {
    "swiglu": Activation(silu, gated=True),
    "geglu": Activation(gelu, gated=True),
    "gelu": Activation(gelu, gated=False),
}

"""What the mHC routers have learned, as metrics."""

import numpy as np

from plait.data.batches import Batch
from plait.model.parameters import Parameters, initial_router_bias
from plait.model.transformer import Pass, attention_heads
from plait.ops.interface import Layout, Tensor


class RouterMetrics:
    def __init__(self, weights: Parameters) -> None:
        self.weights, self.mhc = weights, weights.config.mhc
        self.coefficients = weights.ops.capture(self._coefficients)

    def __call__(self, batch: Batch) -> dict[str, float]:
        """How far the routers have moved, and the gain of their mixes on a batch of one sequence."""
        if self.mhc.streams == 1:
            return {}
        found = self.coefficients(batch.tokens, batch.starts)
        n = self.mhc.streams
        mixes = np.stack([self.weights.ops.numpy(site)[2 * n :].T for site in found])
        forward, backward = composed_gains(mixes.reshape(self.mhc.loops, len(found) // self.mhc.loops, -1, n, n))
        return {
            "router_weight_drift": self._drift("router.weight", np.zeros(1)),
            "router_bias_drift": self._drift("router.bias", initial_router_bias(n)),
            "mix_gain_forward": forward,
            "mix_gain_backward": backward,
        }

    def _drift(self, suffix: str, initial: np.ndarray) -> float:
        """The root mean square of the change."""
        changes = [self.weights.read(name) - initial for name in self.weights if name.endswith(suffix)]
        return float(np.sqrt(np.mean(np.square(changes))))

    def _coefficients(self, tokens: Tensor, starts: Tensor | None) -> tuple[Tensor, ...]:
        model = self.weights.config
        run = Pass(self.weights, Layout(1, model.seq_len, attention_heads(model), starts))
        run.forward(tokens)
        return tuple(run.coefficients.values())


def composed_gains(mixes: np.ndarray) -> tuple[float, float]:
    """mixes: [loops, sites, T, n, n] -> the largest row sum and column sum of their product over the sites.

    These bound how much the range can amplify the streams and their gradients; both are 1 for doubly stochastic
    mixes. Each is a mean over tokens and loops.
    """
    product = np.eye(mixes.shape[-1])
    for site in range(mixes.shape[1]):
        product = mixes[:, site] @ product
    return float(product.sum(-1).max(-1).mean()), float(product.sum(-2).max(-1).mean())

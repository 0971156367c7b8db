"""What the mHC routers have learned, as metrics."""

import numpy as np

from plait.data.batches import Batch
from plait.model.parameters import Parameters
from plait.model.transformer import Pass
from plait.ops.types import Layout, Tensor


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
            "router_weight_drift": self._drift(dimensions=2),
            "router_bias_drift": self._drift(dimensions=1),
            "mix_gain_forward": forward,
            "mix_gain_backward": backward,
        }

    def _drift(self, dimensions: int) -> float:
        """The root mean square of the change."""
        routers = {name: each for name, each in self.weights.table.items() if each.router}
        changes = [
            self.weights.read(name) - each.mean for name, each in routers.items() if len(each.shape) == dimensions
        ]
        return float(np.sqrt(np.mean(np.square(changes))))

    def _coefficients(self, tokens: Tensor, starts: Tensor | None) -> tuple[Tensor, ...]:
        run = Pass(self.weights, Layout.of(tokens, starts))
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

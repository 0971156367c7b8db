"""Applies the gradients: summed over the ranks, clipped, and through AdamW or Muon."""

import numpy as np

from plait.configs.schema import OptimConfig
from plait.model.parameters import Parameters
from plait.ops.types import AdamW, Muon, Slot, Tensor
from plait.training.hardware.ranks import Ranks

MUON_ROUNDS = 5
MUON_COST = 0.1  # its update of one value, in AdamW updates for each row of the matrix's shorter side


class Optimizer:
    def __init__(self, weights: Parameters, config: OptimConfig, ranks: Ranks) -> None:
        self.ops, self.config, self.ranks, self.all = weights.ops, config, ranks, weights.trained
        self.takes_muon = {name: config.name == "muon" and each.projection for name, each in weights.table.items()}
        specs = [weight.spec for weight in self.all]
        costs = [np.prod(spec.shape) * (1 + MUON_COST * min(spec.shape) * self.takes_muon[spec.name]) for spec in specs]
        self.own = ranks.divide(self.ops, self.all, np.array(costs))  # the weights that this rank updates
        self.own_norm = self.ops.capture(lambda: (self.ops.gradient_norm(self.own),))
        self.captured_update = self.ops.capture(self.update)

    def rates(self, step: int, lr: float) -> np.ndarray:
        beta1, beta2 = self.config.betas
        return np.array([lr, 1 - beta1**step, 1 - beta2**step], np.float32)

    def moments(self, name: str) -> tuple[Slot, ...]:
        """The slots in which this rank keeps state for a weight."""
        if all(weight.spec.name != name for weight in self.own):
            return ()
        return ("mean",) if self.takes_muon[name] else ("mean", "variance")

    def __call__(self, rates: np.ndarray) -> Tensor:
        """Returns the gradient's norm before clipping."""
        self.ranks.reduce_gradients()
        if self.own is self.all:
            return self.captured_update(rates)[0]
        own_norm = float(self.ops.numpy(self.own_norm()[0])[0]) if self.own else 0.0
        norm = np.sqrt(self.ranks.total([own_norm**2])).astype(np.float32)
        if self.own:
            self.captured_update(rates, norm)
        self.ranks.share("value")
        return self.ops.input(norm)

    def update(self, rates: Tensor, norm: Tensor | None = None) -> tuple[Tensor, ...]:
        """The ops alone, for a captured function."""
        config, norm = self.config, self.ops.gradient_norm(self.own) if norm is None else norm
        if matrices := [weight for weight in self.own if self.takes_muon[weight.spec.name]]:
            self.ops.muon(matrices, norm, rates, Muon(config.momentum, MUON_ROUNDS, config.weight_decay, config.clip))
        if others := [weight for weight in self.own if not self.takes_muon[weight.spec.name]]:
            self.ops.adamw(others, norm, rates, AdamW(*config.betas, config.eps, config.weight_decay, config.clip))
        return (norm,)

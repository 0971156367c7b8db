"""What sample, chat and eval do first."""

import sys

from plait.configs.schema import Hardware
from plait.formats.checkpoint import Checkpoint
from plait.formats.loading import load_weights
from plait.model.parameters import Parameters
from plait.training.hardware.devices import choose_device


def load(checkpoint: Checkpoint, hardware: Hardware) -> Parameters:
    """The weights on the chosen device. Says what was loaded."""
    ops = choose_device(hardware.device, hardware.precision, hardware.threads)
    weights = load_weights(checkpoint, ops)
    print(f"Loaded {checkpoint.describe()}, on {ops.device} in {ops.precision}", file=sys.stderr)
    return weights

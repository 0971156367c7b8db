"""The learning rate, as a pure function of the config and the step."""

import itertools
import math

from plait.configs.schema import Config

WSD_DECAY = 0.6  # the share of the steps after the warm-up over which `wsd` falls
COSINE_FLOOR = 0.1  # of the peak, where `cosine` ends unless min_lr is set; the others end at 0

SHAPES = {  # from the progress after the warm-up, 0 to 1, to the height between min_lr and lr
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
    "wsd": lambda progress: min(1.0, (1 - progress) / WSD_DECAY),
    "constant": lambda progress: 1.0,
}


def learning_rate(config: Config, step: int) -> float:
    """`step` counts from 1. The rate reaches lr on the warm-up's last step, and min_lr on the run's."""
    optim, start = config.optim, last_restart(config, step)
    height = SHAPES[optim.schedule](progress(config, decay_start(config, start), step))
    rate = optim.lr if height == 1 else final_rate(config) + (optim.lr - final_rate(config)) * height
    return min(rate, optim.lr * (step - start) / optim.warmup) if step - start < optim.warmup else rate


def final_rate(config: Config) -> float:
    optim = config.optim
    if optim.min_lr is not None:
        return optim.min_lr
    return optim.lr * COSINE_FLOOR if optim.schedule == "cosine" else 0.0


def last_restart(config: Config, step: int) -> int:
    return max((restart for restart in config.train.restarts if restart < step), default=0)


def decay_start(config: Config, start: int) -> int:
    """The warm-up's last step, unless a re-plan before it left too few steps to wait for that."""
    train, warmup = config.train, config.optim.warmup
    plans = itertools.pairwise([*train.replans, (0, train.steps or 0)])
    cramped = [step for (step, _), (_, total) in plans if step >= start and total < start + 2 * warmup]
    return min([start + warmup, *cramped])


def progress(config: Config, begun: int, step: int) -> float:
    """Each re-plan spreads what is left of the way evenly over the steps that are left, so the rate never jumps."""
    left = 1.0
    for until, total in [*config.train.replans, (step, config.train.steps or 0)]:
        reached = min(until, step)
        if reached > begun:
            left *= max(total - reached, 0) / max(total - begun, 1)
            begun = reached
    return 1 - left


def has_decayed(config: Config, step: int) -> bool:
    warm = step > last_restart(config, step + 1) + config.optim.warmup
    return warm and learning_rate(config, step) < config.optim.lr


def replanned(config: Config, step: int, total: int) -> Config:
    """The same rates up to `step`, and then on to the schedule's end at `total`."""
    return config.changed({"train.steps": total, "train.replans": [*config.train.replans, (step, config.train.steps)]})


def with_length(config: Config, step: int, total: int) -> Config:
    """A run that has taken `step` steps, now `total` long. A rate that has decayed warms up again for a longer run."""
    if total == config.train.steps:
        return config
    if has_decayed(config, step) and total > (config.train.steps or 0):
        return replanned(config, step, total).changed({"train.restarts": [*config.train.restarts, step]})
    as_if_from_the_start = config.changed({"train.steps": total})
    if has_decayed(config, step) or has_decayed(as_if_from_the_start, step) or config.train.restarts:
        return replanned(config, step, total)
    return as_if_from_the_start

"""The GPU time of each kernel in a training step. They run one at a time here, so the sum exceeds a real step."""

import argparse
from collections import Counter

import numpy as np
from torch.profiler import ProfilerActivity, profile

from benchmarks.shapes import Shape, parse_shape
from plait.configs.loader import config_parser, given
from plait.configs.schema import Config
from plait.data.batches import Batch
from plait.data.vocabulary import Vocabulary
from plait.model.parameters import Parameters
from plait.ops.cuda import gpu, launch
from plait.ops.devices import open_device
from plait.training.step import Step

STEPS = 5


def kernel_times(shape: Shape) -> Counter[str]:
    """Milliseconds in a step."""
    config = Config.of(given(config_parser("profile", "").parse_args(shape.flags())))
    weights = Parameters(open_device("cuda"), config.model, shape.vocab, trainable=True)
    weights.initialise(config.seed)
    step = Step(weights, config, Vocabulary.full(shape.vocab))
    tokens, targets = np.random.default_rng(0).integers(shape.vocab, size=(2, shape.batch, shape.seq), dtype=np.int32)
    batch = Batch(tokens, targets, np.ones(tokens.shape, np.float32), None)
    for number in (1, 2):
        step(batch, number, 1e-4)
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        for number in range(3, 3 + STEPS):
            step(batch, number, 1e-4)
    times: Counter[str] = Counter()
    for event in recording.key_averages():
        is_ours = event.key.endswith("_kernel")
        name = event.key.removesuffix("_kernel") if is_ours else "cuBLAS and other libraries"
        times[name] += event.device_time_total / STEPS / 1e3
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", help=parse_shape.__doc__)
    gpu.JOBS_ASIDE, gpu.HEAVY_SHARE, launch.EARLY = 0, 1.0, False
    for name in parser.parse_args().shapes:
        times = kernel_times(parse_shape(name))
        print(f"{name}: {sum(times.values()):.2f} ms")
        print("\n".join(f"  {ms:7.3f}  {kernel}" for kernel, ms in times.most_common()))


if __name__ == "__main__":
    main()

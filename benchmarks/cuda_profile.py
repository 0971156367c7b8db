"""The GPU time of each kernel in a training step. They run one at a time here, so the sum exceeds a real step."""

import argparse
from collections import Counter

from torch.profiler import ProfilerActivity, profile

from benchmarks.shapes import parse_shape
from plait.configs.loader import config_parser, given
from plait.configs.schema import Config
from plait.ops.cuda import gpu, launch
from plait.ops.devices import open_device
from plait.training.hardware.devices import for_training
from plait.training.update.synthetic import SyntheticRun

STEPS = 5


def kernel_times(flags: list[str]) -> Counter[str]:
    """Milliseconds in a step."""
    config = Config.of(given(config_parser("profile", "").parse_args(flags)))
    run = SyntheticRun(for_training(open_device("cuda", config.precision), config), config, config.data.vocab_size)
    run.step(), run.step()
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        for _ in range(STEPS):
            run.step()
    times: Counter[str] = Counter()
    for event in recording.key_averages():
        is_ours = event.key.endswith("_kernel")
        name = event.key.removesuffix("_kernel") if is_ours else "cuBLAS and other libraries"
        times[name] += event.device_time_total / STEPS / 1e3
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag is a config key.")
    parser.add_argument("shapes", nargs="+", help=parse_shape.__doc__)
    gpu.GRADIENT_JOBS, gpu.HEAVY_SHARE, launch.EARLY = 0, 1.0, False
    args, keys = parser.parse_known_args()
    for name in args.shapes:
        times = kernel_times([*parse_shape(name).flags(), *keys])
        print(f"{name}: {sum(times.values()):.2f} ms")
        print("\n".join(f"  {ms:7.3f}  {kernel}" for kernel, ms in times.most_common()))


if __name__ == "__main__":
    main()

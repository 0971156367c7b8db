"""Opens the Metal back end, or says why it cannot."""

import os
import platform
from importlib.util import find_spec

from plait.ops.devices import has_gpu, unavailable
from plait.ops.interface import Ops
from plait.ops.types import EIGHT_BITS


def create(precision: str, threads: int | None) -> Ops:
    """MLX has no use for `threads`. With PLAIT_METAL_ON_CPU=1 the same code runs on MLX's CPU device."""
    if precision in EIGHT_BITS:
        raise unavailable("metal", "it has no 8-bit products, so give --precision bf16 here")
    on_cpu = os.environ.get("PLAIT_METAL_ON_CPU") == "1"
    if not (on_cpu or has_gpu("metal")):
        here = f"{platform.system()} on {platform.machine()}"
        raise unavailable("metal", f"it needs a Mac with Apple silicon and an arm64 Python, and this is {here}")
    if find_spec("mlx") is None:
        if (macos := platform.mac_ver()[0]) and int(macos.partition(".")[0]) < 14:
            raise unavailable("metal", f"MLX needs macOS 14 or later, and this is {macos}")
        package = "mlx" if has_gpu("metal") else "'mlx[cpu]'"
        raise unavailable("metal", f"MLX is missing. Install it with pip install {package}")
    os.environ["MLX_ENABLE_TF32"] = "0"  # or some GPUs would round the operands of fp32 products to 10 bits

    import mlx.core as mx

    from plait.ops.metal.operations import MetalOps

    if not (on_cpu or mx.metal.is_available()):
        raise unavailable("metal", "MLX finds no GPU, as happens in some virtual machines")
    mx.set_default_device(mx.Device(mx.cpu if on_cpu else mx.gpu))
    if not on_cpu:  # beyond this MLX waits for its queue before it allocates more; its default lets a Mac swap
        mx.set_memory_limit(mx.device_info()["max_recommended_working_set_size"])
    return MetalOps("fp32" if precision == "fp32" or (precision == "auto" and on_cpu) else "bf16")

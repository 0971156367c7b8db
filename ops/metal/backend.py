"""Opens the Metal back end, or says why it cannot."""

import os
import platform
from importlib.util import find_spec

from configs.errors import UserError
from ops.devices import has_gpu
from ops.interface import Ops


def create(precision: str, threads: int | None) -> Ops:
    """MLX has no use for `threads`. With PLAIT_METAL_ON_CPU=1 the same code runs on MLX's CPU device."""
    on_cpu = os.environ.get("PLAIT_METAL_ON_CPU") == "1"
    if not (on_cpu or has_gpu("metal")):
        raise UserError(
            "device: metal needs a Mac with Apple silicon and an arm64 Python, but this is "
            f"{platform.system()} on {platform.machine()}. Use --device cpu."
        )
    if find_spec("mlx") is None:
        package = "mlx" if has_gpu("metal") else "'mlx[cpu]'"
        raise UserError(f"device: metal needs MLX. Run `pip install {package}`, or use --device cpu.")
    os.environ["MLX_ENABLE_TF32"] = "0"  # or some GPUs would round the operands of fp32 products to 10 bits

    import mlx.core as mx

    from ops.metal.device import Metal

    if not (on_cpu or mx.metal.is_available()):
        raise UserError("device: MLX finds no Metal GPU, as happens in some virtual machines. Use --device cpu.")
    mx.set_default_device(mx.Device(mx.cpu if on_cpu else mx.gpu))
    return Metal("fp32" if precision == "fp32" or (precision == "auto" and on_cpu) else "bf16")

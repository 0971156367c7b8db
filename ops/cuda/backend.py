"""Opens the CUDA back end, or says why it cannot be opened."""

import os
import sys
from importlib.util import find_spec

from plait.configs.errors import install_advice
from plait.ops.devices import has_gpu, unavailable
from plait.ops.interface import Ops
from plait.ops.types import EIGHT_BITS, Precision

TURING, AMPERE, ADA = (7, 5), (8, 0), (8, 9)


def create(precision: str, threads: int | None) -> Ops:
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if not interpreted and not has_gpu("cuda"):
        raise unavailable("cuda", "this machine has no NVIDIA driver")
    if not interpreted and sys.platform != "linux":
        raise unavailable("cuda", "it needs Linux. On Windows, install plait inside WSL 2")
    if not (find_spec("torch") and find_spec("triton")):
        raise unavailable("cuda", f"its libraries are missing. {install_advice('cuda')}")

    import torch

    from plait.ops.cuda.device import Device
    from plait.ops.cuda.gpu import Gpu
    from plait.ops.cuda.operations import CudaOps

    wanted: Precision = "fp8" if precision in EIGHT_BITS else "fp32" if precision == "fp32" else "bf16"
    if interpreted:
        from plait.ops.cuda.interpreter import complete_interpreter

        complete_interpreter()
        return CudaOps(Device(), "fp32" if precision == "auto" else wanted)
    if not torch.version.cuda:
        raise unavailable("cuda", f"PyTorch {torch.__version__} was built without CUDA")
    if not torch.cuda.is_available():
        raise unavailable("cuda", f"no GPU is visible, or the driver is too old for CUDA {torch.version.cuda}")
    index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    capability, name = torch.cuda.get_device_capability(index), torch.cuda.get_device_name(index)
    if capability < TURING:
        raise unavailable("cuda", f"the {name} is older than Turing (RTX 20, T4)")
    if capability < AMPERE and precision == "bf16":
        raise unavailable("cuda", f"the {name} has no bf16; leave precision unset")
    if capability < ADA and wanted == "fp8":
        raise unavailable("cuda", f"its 8-bit products are in FP8, which the {name} lacks; leave precision unset")
    return CudaOps(Gpu(index), "fp32" if capability < AMPERE else wanted)

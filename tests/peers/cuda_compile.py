"""Compiles the kernels of a few training and decoding steps for a GPU that need not be there, and runs none.

`python -m tests.peers.cuda_compile CAPABILITY PRECISION` prints what each kernel needs, as JSON.
"""

import json
import sys
from types import SimpleNamespace

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from plait.configs.schema import Config
from plait.model.decoder import Decoder
from plait.ops.cuda import compiling, launch, products
from plait.ops.cuda.device import Device
from plait.ops.cuda.operations import CudaOps
from plait.training.scoring.evaluation import Scorer
from plait.training.update.synthetic import SyntheticRun

SMALL = {"model.dim": 128, "model.layers": 1, "model.heads": 2, "model.seq_len": 64, "train.batch_size": 1}
MODELS = [  # between them they launch every kernel, with its largest tiles
    {"model.mhc.streams": 2, "model.dropout": 0.1, "optim.name": "muon"},
    {"lora.rank": 16, "model.head_size": 256, "model.qk_norm": True, "model.window": 9, "model.activation": "geglu"},
    {"lora.rank": 16, "model.head_size": 128, "model.qkv_bias": True, "model.activation": "geglu"},
]
FP8_MODEL = {"model.layers": 2, "model.mhc.streams": 2, "model.mhc.layers": (0, 1)}


def main(capability, precision):
    target, needs = GPUTarget("cuda", capability, 32), []
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    launch.properties = products.properties = lambda place: launch.Properties(capability // 10, 100)

    def note(kernel, *args, **options):
        found = run(kernel, *args, **options).metadata
        needs.append({"kernel": found.name, "shared": found.shared, "scratch": found.global_scratch_size})

    run, triton.JITFunction.run = triton.JITFunction.run, note
    compiling.rehearsing.set(True)
    cases = [(precision, keys) for keys in MODELS] + [("fp8", FP8_MODEL)] * (capability >= 89)
    for number, (kind, keys) in enumerate(cases):
        synthetic = SyntheticRun(CudaOps(Device(), kind), Config.of(SMALL, keys), 300)
        synthetic.step(measure=False)
        if number == 0:
            tokens = np.zeros((1, 64), np.int32)
            Scorer(synthetic.weights, synthetic.optimize.vocabulary).forward(tokens, None, tokens, tokens, None, None)
            Decoder(synthetic.weights, 1, 64).read(tokens)
    print(json.dumps(needs))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])

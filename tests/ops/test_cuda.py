"""What is particular to the CUDA back end. Most of it runs only with `cuda` in PLAIT_TEST_DEVICES."""

import numpy as np
import pytest

from plait.configs.errors import UserError
from plait.ops.devices import has_gpu
from plait.ops.types import Spec
from tests.ops import test_residual
from tests.ops.harness import DEVICES, LARGE, Rig, assert_close
from tests.ops.test_head import check_loss, problem

kernels = pytest.mark.skipif("cuda" not in DEVICES, reason="needs PLAIT_TEST_DEVICES=cuda")
gpu = pytest.mark.skipif("cuda" not in DEVICES or not has_gpu("cuda"), reason="needs an NVIDIA GPU")


@pytest.mark.skipif(has_gpu("cuda"), reason="needs a machine without an NVIDIA GPU")
def test_without_a_gpu_the_command_says_why(plait):
    result = plait("bench", "--device", "cuda", status=2, env={"TRITON_INTERPRET": "0"})
    assert "no NVIDIA driver" in result.stderr


@kernels
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_head_in_chunks(precision, monkeypatch):
    rig = Rig("cuda", precision)
    monkeypatch.setattr("plait.ops.cuda.head.CHUNK_BYTES", 1 << 15)
    check_loss(rig, *problem(rig, 65, 10, 3, 201), rig.normal(3, 201) / 603, 1.5)


@kernels
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_tiles_of_the_head_that_disagree_on_their_shift(precision):
    """The logits lie around 33, where a tile's largest may round either way, and all of them matter."""
    rig = Rig("cuda", precision)
    table, x = rig.normal(300, 10, scale=0.2), rig.normal(10, 70)
    table[:, 0], x[0] = np.linspace(30, 34, 300), 1
    head = rig.weight(rig.rounded(table))
    log_p, _ = rig.ops.cross_entropy(
        head,
        rig.operand(x),
        rig.ops.input(np.zeros((1, 70), np.int32)),
        rig.ops.input(np.ones((1, 70), np.float32)),
        0.0,
    )
    powers = np.exp(rig.host(head) @ rig.rounded(x))
    p = powers / powers.sum(0)
    rig.close(log_p, np.log(p[0]))
    assert_close(rig.ops.read(head, "gradient")[1:], p[1:] @ rig.rounded(x).T, rig.tolerance)


@kernels
def test_a_width_that_fills_little_of_its_tile():
    rig = Rig("cuda", "bf16")
    test_residual.test_add_norm_backward(rig, rig.ops, 288, 4001 if LARGE else 41, skip=True, p=0)


@gpu
def test_running_out_of_memory_says_what_to_reduce():
    with pytest.raises(UserError, match="batch_size"):
        Rig("cuda", "bf16").ops.allocate([Spec("vast", (1 << 20, 1 << 20))])


@gpu
def test_nccl_with_one_rank_leaves_the_gradient():
    rig = Rig("cuda", "bf16")
    weight, gradient = rig.matrix(6, 10), rig.normal(6, 10)
    rig.ops.write(weight, gradient, "gradient")
    rig.ops.connect(0, 1, lambda value: value)([weight])
    np.testing.assert_array_equal(rig.ops.read(weight, "gradient"), gradient)

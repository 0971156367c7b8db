"""Runs the conformance suite on each back end, in each precision, against `tests.reference`.

PLAIT_TEST_DEVICES names the back ends (default `cpu,metal`). Real GPUs get large sizes too; so does any back end
with PLAIT_TEST_LARGE=1.
"""

import os
from functools import cache, partial

import ml_dtypes
import numpy as np
import pytest
from autograd import make_vjp

from plait.ops import philox
from plait.ops.devices import has_gpu, open_device
from plait.ops.interface import Ops
from plait.ops.types import Dropout, Heads, Spec

DEVICES = os.environ.get("PLAIT_TEST_DEVICES", "cpu,metal").split(",")
LARGE = os.environ.get("PLAIT_TEST_LARGE", str(int(any(has_gpu(d) for d in DEVICES if d != "cpu")))) == "1"
TOLERANCE = {"fp32": 1e-5, "bf16": 2e-2}
FP32 = TOLERANCE["fp32"]  # for what stays fp32 in either precision
GUARD = 1024  # bytes
SEED = 0x0123456789ABCDEF  # both words of the key matter

if not has_gpu("metal"):
    os.environ["PLAIT_METAL_ON_CPU"] = "1"

opened = cache(open_device)  # a GPU is slow to open
every_thread_count = pytest.mark.parametrize(
    "device, threads", [(device, n) for device in DEVICES for n in ((1, 2, 3) if device == "cpu" else (None,))]
)


def sizes(names, small, large=()):
    cases = [*small, *(large if LARGE else ())]
    return pytest.mark.parametrize(names, cases, ids=["x".join(map(str, case)) for case in cases])


def assert_close(actual, expected, tolerance, name="value"):
    """Relative to the tensor's norm. The largest error is bounded too, lest one wrong element hide among many."""
    assert actual.shape == expected.shape, name
    error = np.abs(actual - expected)
    worst = tuple(map(int, np.unravel_index(error.argmax(), error.shape)))
    relative = np.linalg.norm(error) / (np.linalg.norm(expected) or 1)
    message = f"{name} {error.shape}: off by {relative:.2e}, most at {worst}: {actual[worst]} for {expected[worst]}"
    assert np.linalg.norm(error) <= tolerance * np.linalg.norm(expected), message
    assert error[worst] <= 4 * tolerance * np.abs(expected).max(), message


def heads_of(query, kv, size, theta=1e4, scale=None, window=None):
    frequencies = tuple((theta ** -(np.arange(0, size, 2) / size)).tolist())
    return Heads(query, kv, size, frequencies, scale or size**-0.5, window)


class Unfused:
    """A back end's primitives under the default composition of each fused op."""

    def __init__(self, ops):
        self.ops = ops

    def __getattr__(self, name):
        composed = name in ("add_norm", "add_norm_backward") or name.startswith("multiply_")
        return partial(getattr(Ops, name), self) if composed else getattr(self.ops, name)


def dropout_factors(p, site, counter, shape):
    return philox.dropout_keeps(p, site, counter, *shape) / (1 - p)


class Rig:
    """Makes random tensors on one back end, remembers their values, and checks what ops make of them."""

    def __init__(self, device, precision, threads=None):
        self.ops = (open_device if device == "cpu" else opened)(device, precision, threads)
        self.precision = "bf16" if self.ops.compute_bytes == 2 else "fp32"  # of activations
        self.tolerance = TOLERANCE[self.precision]
        self.random = np.random.default_rng(0)
        self.made = {}

    def normal(self, *shape, scale=1.0, mean=0.0):
        return (mean + scale * self.random.standard_normal(shape)).astype(np.float32)

    def ids(self, rows, *shape):
        return self.random.integers(rows, size=shape, dtype=np.int32)

    def starts(self, batch, length):
        """Segments of random lengths. The first sequence starts with one of one token, and has a long one."""
        begins = self.random.random((batch, length)) < 4 / length
        begins[0, 1:2], begins[0, 2 : 2 * length // 3] = True, False
        return np.maximum.accumulate(begins * np.arange(length), axis=1).astype(np.int32)

    def fp32(self, array):
        return self._remember(self.ops.activation(array.astype(np.float32), fp32=True), array.astype(np.float32))

    def rounded(self, array):
        """To values that an operand holds exactly."""
        return array.astype(ml_dtypes.bfloat16 if self.precision == "bf16" else np.float32).astype(np.float32)

    def operand(self, array):
        return self._remember(self.ops.activation(self.rounded(array), fp32=False), self.rounded(array))

    def weight(self, array, trainable=True, blocks=(), storage=None):
        """Its gradient starts as NaN, which `zero_gradients` must make harmless."""
        matrix = array.ndim == 2
        storage = storage or (self.ops.precision if matrix and not trainable else "fp32")
        spec = Spec(f"weight{len(self.made)}", array.shape, trainable, storage, matrix, decay=matrix, blocks=blocks)
        (weight,) = self.ops.allocate([spec])
        self.ops.write(weight, array)
        if trainable:
            self.ops.write(weight, np.where((array == 0) & bool(blocks), 0, np.float32(np.nan)), "gradient")
            self.ops.zero_gradients([weight])
        return self._remember(weight, array)

    def matrix(self, outputs, inputs, scale=1.0, trainable=True):
        return self.weight(self.rounded(self.normal(outputs, inputs, scale=scale * inputs**-0.5)), trainable)

    def gain(self, dim):
        return self.weight(self.normal(dim, scale=0.3, mean=1))

    def dropout(self, p, shape):
        """The op's argument, and the factors that it stands for."""
        if not p:
            return None, 1.0
        site, counter = 3, philox.dropout_counter(SEED, step=70_001, first_token=100_003)
        return Dropout(p, site, self.ops.input(counter)), dropout_factors(p, site, counter, shape)

    def host(self, tensor):
        """The float64 value with which a tensor or weight was made."""
        return self.made[id(tensor)][1]

    def close(self, tensor, expected, name="value", tolerance=None):
        assert_close(self.ops.numpy(tensor), expected, tolerance or self.tolerance, name)

    def check(self, formula, inputs, output, upstream, gradients, tolerance=None):
        """`output` is formula(*inputs), and `upstream` pulled back through it gives the inputs' `gradients`.

        Weights come last among the inputs and hold their own gradients. An output of None is not checked.
        """
        pull_back, value = make_vjp(lambda arrays: formula(*arrays))([self.host(x) for x in inputs])
        if output is not None:
            self.close(output, value, tolerance=tolerance)
        for index, expected in enumerate(pull_back(self.host(upstream))):
            is_weight = index >= len(gradients)
            found = self.ops.read(inputs[index], "gradient") if is_weight else self.ops.numpy(gradients[index])
            assert_close(found, expected, tolerance or self.tolerance, f"gradient of input {index}")

    def _remember(self, tensor, array):
        self.made[id(tensor)] = tensor, array.astype(np.float64)
        return tensor


@pytest.fixture(name="rig", params=[f"{device}-{precision}" for device in DEVICES for precision in TOLERANCE])
def every_back_end(request):
    device, precision = request.param.split("-")
    if device == "cpu":
        request.getfixturevalue("guarded_buffers")
    return Rig(device, precision)


@pytest.fixture
def guarded_buffers(monkeypatch):
    """numba checks no bounds on pointers. So the CPU's buffers lie between NaNs, which must be there afterwards.

    That goes for the arena and for the threads' scratch memory too, which each test gets afresh.
    """
    from plait.ops.cpu import tensors

    aligned, guards = tensors.aligned, []

    def guarded(size):
        memory = aligned(size + 2 * GUARD)
        memory[:GUARD] = memory[-GUARD:] = 0xFF
        guards.extend([memory[:GUARD], memory[-GUARD:]])
        return memory[GUARD:-GUARD]

    monkeypatch.setattr(tensors, "aligned", guarded)
    yield guards
    assert all((guard == 0xFF).all() for guard in guards), "a kernel wrote outside its buffers"


@pytest.fixture(name="ops")
def every_back_ends_ops(rig):
    return rig.ops


@pytest.fixture(name="either", params=["fused", "composed"])
def fused_and_composed(rig, request):
    """The back end's ops, with and without its overrides."""
    return rig.ops if request.param == "fused" else Unfused(rig.ops)

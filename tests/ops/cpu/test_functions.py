import numpy as np
import pytest

from plait.ops.cpu.functions import exp, log, rsqrt, sigmoid
from plait.ops.cpu.language import In, Out
from plait.ops.cpu.vector import at
from plait.ops.devices import open_device

EXACT = [np.exp, np.log, lambda x: 1 / np.sqrt(x), lambda x: 1 / (1 + np.exp(-x))]


def tabulate(task: int, x: In, y: Out) -> None:
    value = at(x, task)[0]
    at(y, task)[0] = exp(value), log(value)
    at(y, task)[2] = rsqrt(value), sigmoid(value)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_within_a_millionth_and_right_at_the_extremes():
    extremes = [0.0, 1.0, np.inf, -np.inf, np.nan, 88.7, 88.8, -200, 1e30, -1e30, 3e38]
    x = np.concatenate([np.linspace(-86, 88, 20_001), np.geomspace(1e-37, 1e38, 5001), extremes]).astype(np.float32)
    ops = open_device("cpu", "fp32")
    given = ops.activation(x[None], fp32=True)
    table = given.like(channels=4)
    ops.launch(tabulate, given.count, given, table)
    for found, exact in zip(ops.numpy(table), EXACT, strict=True):
        np.testing.assert_allclose(found, exact(x.astype(np.float64)).astype(np.float32), rtol=1e-6, atol=1e-37)

import gc

import numpy as np
import pytest

from plait.ops.cpu import program
from plait.ops.devices import open_device
from plait.ops.interface import Heads, Layout, Spec


def test_a_chain_of_ops_reuses_its_buffers_and_frees_them_with_the_capture():
    ops = open_device("cpu", "fp32", threads=1)  # a second thread would hold the program while it lingers
    (weight,) = ops.allocate([Spec("w", (32, 32))], trainable=True)
    ops.write(weight, 2 * np.eye(32))
    x = ops.activation(np.ones((32, 100_000)), exact=False)

    def chain():
        y = x
        for _ in range(10):
            y = ops.linear(weight, y)
        return (y,)

    gc.collect()
    before, run = set(program.arenas), ops.capture(chain)
    assert (ops.numpy(run()[0]) == 1024).all()
    assert sum(set(program.arenas) - before) < 3 * x.size
    del run
    assert set(program.arenas) <= before


@pytest.mark.parametrize("stray", [-1, 5])
def test_an_id_outside_the_vocabulary_is_an_error_at_every_replay(stray):
    ops = open_device("cpu", "fp32")
    (table,) = ops.allocate([Spec("table", (5, 4))], trainable=False)
    run = ops.capture(lambda ids: (ops.embed(table, ids, ops.places(Layout(1, 2, Heads(1, 1, 4, 1e4)))),))
    run(np.array([[0, 4]], np.int32))
    with pytest.raises(IndexError, match="vocabulary of 5"):
        run(np.array([[0, stray]], np.int32))

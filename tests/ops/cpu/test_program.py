from dataclasses import replace

import numpy as np
import pytest

from plait.ops.cpu.language import Out
from plait.ops.cpu.processor import PANEL
from plait.ops.cpu.program import STAGGER
from plait.ops.cpu.tensors import Scratch, panels
from plait.ops.cpu.vector import at
from plait.ops.devices import open_device
from plait.ops.types import Layout, Product, Spec


def test_a_chain_of_ops_reuses_its_buffers_and_frees_them_with_the_capture():
    ops = open_device("cpu", "fp32", threads=1)  # a second thread would hold the program while it lingers
    (weight,) = ops.allocate([Spec("w", (32, 32))])
    ops.write(weight, 2 * np.eye(32))
    x = ops.activation(np.ones((32, 100_000)), fp32=False)

    def chain():
        y = x
        for _ in range(10):
            y = ops.multiply(Product(weight, y))
        return (y,)

    run = ops.capture(chain)
    assert (ops.numpy(run()[0]) == 1024).all()
    assert ops.pool.arena().size < 3 * x.size
    del run
    assert ops.pool.arena() is None


@pytest.mark.parametrize("stray", [-1, 5])
def test_an_id_outside_the_vocabulary_is_an_error_at_every_replay(stray):
    ops = open_device("cpu", "fp32")
    (table,) = ops.allocate([Spec("table", (5, 4), trains=False)])
    run = ops.capture(lambda ids: (ops.embed(table, ids, Layout(1, 2)),))
    run(np.array([[0, 4]], np.int32))
    with pytest.raises(IndexError, match="vocabulary of 5"):
        run(np.array([[0, stray]], np.int32))


def test_an_earlier_program_follows_the_arena_when_it_grows():
    ops = open_device("cpu", "fp32")
    (table,) = ops.allocate([Spec("table", (5, 4))])
    ops.write(table, np.arange(20.0).reshape(5, 4))
    run = ops.capture(lambda ids: (ops.scale(ops.scale(ops.embed(table, ids, Layout(*ids.shape)), 2), 3),))
    for length in (2, 5000, 2):
        ids = np.arange(length, dtype=np.int32)[None] % 5
        np.testing.assert_array_equal(ops.numpy(run(ids)[0]), 6 * ops.read(table)[ids[0]].T)


def overrun(task: int, target: Out) -> None:
    at(target, 1)[0] = 1.0


@pytest.mark.parametrize("place", ["arena", "scratch"])
def test_the_guards_lie_round_the_arena_and_the_scratch_memory(guarded_buffers, place):
    ops = open_device("cpu", "fp32", threads=1)
    target = panels("f32", 16, 1) if place == "arena" else Scratch("f32", PANEL, 1, 4096 // 4 // PANEL)
    beyond = replace(target, offset=STAGGER) if place == "arena" else target
    ops.capture(lambda: ops.launch(overrun, 1, beyond) or ())()
    spoilt = [guard for guard in guarded_buffers if (guard != 0xFF).any()]
    assert len(spoilt) == 1
    spoilt[0][:] = 0xFF

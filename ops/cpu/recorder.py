"""The part of the CPU back end that every op rests on: launching kernels, now or into a recording."""

from collections.abc import Callable
from typing import Any

import numpy as np

from plait.ops.cpu.language import ITEM_BYTES
from plait.ops.cpu.processor import BF16
from plait.ops.cpu.program import Launch, Program
from plait.ops.cpu.tensors import Buffer, Tensor, from_array
from plait.ops.cpu.threads import Pool
from plait.ops.interface import Ops
from plait.ops.types import Function, Precision


def check_ids(ids: np.ndarray, rows: int) -> None:
    """Kernels index with ids unchecked."""
    if ids.view(np.uint32).max() >= rows:
        raise IndexError(f"the token ids {ids.min()} to {ids.max()} do not all lie in a vocabulary of {rows}")


class Recorder(Ops):
    device = "cpu"

    def __init__(self, precision: Precision, threads: int) -> None:
        self.precision, self.threads = precision, threads
        self.kind = "bf16" if precision == "bf16" or (precision == "int8" and BF16) else "f32"  # the compute type
        self.compute_bytes = ITEM_BYTES[self.kind]
        self.pass_tokens = 256 * threads  # more would push the activations out of the cache
        self.filling_shape = 128, 4 * threads
        self.pool = Pool(threads)
        self.recording: list[Launch] | None = None
        self.id_limits: dict[Buffer, int] = {}  # of the inputs that the recording uses as ids
        self.replayed: list[Program] | None = None  # while profiling

    def launch(self, kernel: Callable[..., None], tasks: int, *args: Any, flops: int = 0) -> None:
        """`kernel(task, *args)` for each task. Tasks may run in any order, and at the same time."""
        launch = Launch(kernel, tasks, args, flops)
        if self.recording is not None:
            self.recording.append(launch)
            return
        for tensor, _ in launch.tensors():
            tensor.buffer.keep()
        Program([launch], self.pool).run()

    def as_ids(self, ids: Tensor, rows: int) -> Tensor:
        check_ids(ids.contents(), rows)
        if self.recording is not None:
            self.id_limits[ids.buffer] = rows
        return ids

    def record(self, function: Function) -> Function:
        replay: Replay | None = None

        def call(*arrays: np.ndarray | None) -> tuple[Tensor, ...]:
            nonlocal replay
            replay = replay or Replay(self, function, arrays)
            if self.replayed is not None:
                self.replayed.append(replay.program)
            return replay(arrays)

        return call


class Replay:
    def __init__(self, ops: Recorder, function: Callable[..., Any], arrays: tuple[np.ndarray | None, ...]) -> None:
        inputs = [None if array is None else from_array(array) for array in arrays]
        launches: list[Launch] = []
        ops.recording, ops.id_limits = launches, {}
        try:
            self.results: tuple[Tensor, ...] = function(*inputs)
        finally:
            ops.recording = None
        for result in self.results:
            result.buffer.keep()
        self.program = Program(launches, ops.pool)
        self.views = [tensor.contents() if tensor else None for tensor in inputs]
        self.ids = [(t.contents(), ops.id_limits[t.buffer]) for t in inputs if t and t.buffer in ops.id_limits]

    def __call__(self, arrays: tuple[np.ndarray | None, ...]) -> tuple[Tensor, ...]:
        for view, array in zip(self.views, arrays, strict=True):
            if view is not None:
                view[...] = array
        for ids, rows in self.ids:
            check_ids(ids, rows)
        self.program.run()
        return self.results

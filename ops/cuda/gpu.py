"""The GPU: its streams, and functions recorded as CUDA graphs."""

import ctypes
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait.ops.cuda.compiling import rehearsal
from plait.ops.cuda.device import Device, Input
from plait.ops.types import Function

HEAVY_SHARE = 0.545  # of the multiprocessors, for the products of weight gradients
GRADIENT_JOBS = 6  # unfinished ones, each of which keeps its inputs allocated
BATCHES_AHEAD = 4


class Job(NamedTuple):
    done: torch.cuda.Event
    owner: object
    reads: tuple[Tensor, ...]


class Gpu(Device):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.place = torch.device("cuda", index)
        torch.cuda.set_device(index)
        self.cublas = ctypes.CDLL(f"libcublas.so.{str(torch.version.cuda).partition('.')[0]}")
        self.heavy, self.light, self.early, self.uploads, self.recorder = (torch.cuda.Stream() for _ in range(5))
        self.pool = torch.cuda.MemPool()  # shared by the graphs, which run one at a time
        self.jobs: deque[Job] = deque()
        self.inputs_ready = self.main.record_event()

    @property
    def main(self) -> torch.cuda.Stream:
        """The caller's stream or, while a graph is recorded, the recorder."""
        return torch.cuda.current_stream(self.place)

    def describe(self) -> str:
        return torch.cuda.get_device_name()

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated()

    def input(self, array: np.ndarray) -> Tensor:
        tensor = super().input(array)
        self.inputs_ready = self.main.record_event()
        return tensor

    def run(self, function: Function, inputs: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        self.inputs_ready = self.main.record_event()
        settings = torch.backends.cuda.matmul
        before = settings.allow_tf32, settings.allow_bf16_reduced_precision_reduction
        settings.allow_tf32 = settings.allow_bf16_reduced_precision_reduction = False
        try:
            return super().run(function, inputs)
        finally:
            settings.allow_tf32, settings.allow_bf16_reduced_precision_reduction = before

    def capture(self, function: Function) -> Function:
        return Graph(self, function)

    @contextmanager
    def gradient_stream(self, owner: object, reads: tuple[Tensor, ...], heavy: bool) -> Iterator[None]:
        lane = self.heavy if heavy else self.light
        lane.wait_stream(self.main)
        for job in self.jobs:
            if job.owner is owner:
                lane.wait_event(job.done)
        with torch.cuda.stream(lane), self.cublas_held_back() if heavy else nullcontext():
            yield
        self.jobs.append(Job(lane.record_event(), owner, reads))
        if len(self.jobs) > GRADIENT_JOBS:
            self.main.wait_event(self.jobs.popleft().done)

    @contextmanager
    def cublas_held_back(self) -> Iterator[None]:
        """Leaves multiprocessors for the kernels beside it, which mostly wait for memory."""
        handle = ctypes.c_void_p(torch.cuda.current_blas_handle())
        count = torch.cuda.get_device_properties().multi_processor_count
        self.cublas.cublasSetSmCountTarget(handle, round(count * HEAVY_SHARE))
        try:
            yield
        finally:
            self.cublas.cublasSetSmCountTarget(handle, 0)

    @contextmanager
    def input_stream(self) -> Iterator[None]:
        self.early.wait_event(self.inputs_ready)
        with torch.cuda.stream(self.early):
            yield
        self.light.wait_stream(self.early)

    def join(self) -> None:
        while self.jobs:
            self.main.wait_event(self.jobs.popleft().done)


class Mailbox:
    """Fixed places on the GPU for a function's inputs. They travel as one piece, while earlier calls still run."""

    def __init__(self, gpu: Gpu, arrays: Sequence[np.ndarray | None]) -> None:
        ends = np.cumsum([0] + [0 if a is None else -(-a.nbytes // 16) * 16 for a in arrays]).tolist()

        def views(buffer: Tensor) -> list[Tensor | None]:
            return [
                a if a is None else buffer[at : at + a.nbytes].view(getattr(torch, a.dtype.name)).view(a.shape)
                for a, at in zip(arrays, ends, strict=False)
            ]

        self.gpu, self.buffer = gpu, torch.empty(ends[-1], dtype=torch.uint8, device=gpu.place)
        self.inputs = [view if view is None else view.as_subclass(Input) for view in views(self.buffer)]
        pinned = torch.empty(BATCHES_AHEAD, ends[-1], dtype=torch.uint8, pin_memory=True)
        self.slots = cycle(
            [(host, views(host), torch.empty_like(self.buffer), gpu.main.record_event()) for host in pinned]
        )

    def send(self, arrays: Sequence[np.ndarray | None]) -> None:
        host, views, waiting, delivered = next(self.slots)
        delivered.synchronize()
        for view, array in zip(views, arrays, strict=True):
            if view is not None:
                view.numpy()[...] = array
        with torch.cuda.stream(self.gpu.uploads):
            waiting.copy_(host, non_blocking=True)
        self.gpu.main.wait_stream(self.gpu.uploads)
        self.buffer.copy_(waiting)
        delivered.record()


class Graph:
    """The first call compiles the function's kernels and runs it. The second records it, and replays follow."""

    def __init__(self, gpu: Gpu, function: Function) -> None:
        self.gpu, self.function = gpu, function
        self.mailbox: Mailbox | None = None
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *arrays: np.ndarray | None) -> tuple[Tensor, ...]:
        gpu = self.gpu
        gpu.settle()
        if self.mailbox is None:
            self.mailbox = Mailbox(gpu, arrays)
            self.mailbox.send(arrays)
            with rehearsal():
                gpu.run(self.function, self.mailbox.inputs)
            return gpu.run(self.function, self.mailbox.inputs)
        self.mailbox.send(arrays)
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, gpu.pool.id, gpu.recorder, capture_error_mode="relaxed"):
                self.outputs = gpu.run(self.function, self.mailbox.inputs)
            gpu.inputs_ready = gpu.main.record_event()  # the last one belongs to the recording
        self.graph.replay()
        return self.outputs

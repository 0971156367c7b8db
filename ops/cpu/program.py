"""A recording of kernel launches, arranged for replay: stages, memory, and each thread's list of tasks."""

import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from plait.ops.cpu import library
from plait.ops.cpu.language import Out, symbol
from plait.ops.cpu.processor import LINE
from plait.ops.cpu.tensors import Buffer, Scratch, Tensor, aligned, round_up
from plait.ops.cpu.threads import CURSORS, Pool

STAGGER = 5 * LINE  # between buffers, or equal sizes would put the same element of each in one cache set
PAGE = 4096

arenas: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()  # by size; programs share them


class Launch(NamedTuple):
    kernel: Callable[..., None]
    tasks: int
    args: tuple[Any, ...]
    flops: int = 0

    def tensors(self) -> Iterator[tuple[Tensor, bool]]:
        """Each tensor, and whether the kernel writes to it."""
        return ((arg, out) for arg, out in zip(self.args, outputs(self.kernel), strict=True) if type(arg) is Tensor)


@cache
def outputs(kernel: Callable[..., None]) -> list[bool]:
    return [kind is Out for name, kind in kernel.__annotations__.items() if name not in ("task", "return")]


def number_stages(launches: list[Launch]) -> list[int]:
    """Launches run side by side until one touches what another of its stage writes, or writes what it reads."""
    numbers, stage = [], 0
    touched: defaultdict[Buffer, list[tuple[int, int, bool]]] = defaultdict(list)
    for launch in launches:
        uses = [(t.buffer, t.offset, t.offset + t.size, writes) for t, writes in launch.tensors()]
        if any((w or writes) and a < end and start < b for at, start, end, writes in uses for a, b, w in touched[at]):
            stage += 1
            touched.clear()
        for buffer, start, end, writes in uses:
            touched[buffer].append((start, end, writes))
        numbers.append(stage)
    return numbers


def place_buffers(launches: list[Launch], stages: list[int]) -> tuple[dict[Buffer, int], int]:
    """Offsets in an arena, and its size. A buffer takes the place of the latest one of its size to die."""
    born: defaultdict[int, list[Buffer]] = defaultdict(list)
    last_use: dict[Buffer, int] = {}
    for launch, stage in zip(launches, stages, strict=True):
        for tensor, _ in launch.tensors():
            if tensor.buffer.memory is None:
                if tensor.buffer not in last_use:
                    born[stage].append(tensor.buffer)
                last_use[tensor.buffer] = stage
    offsets, size = {}, 0
    vacant: defaultdict[int, list[int]] = defaultdict(list)
    dying: defaultdict[int, list[Buffer]] = defaultdict(list)
    for stage in range(stages[-1] + 1):
        for buffer in born[stage]:
            if not vacant[buffer.size]:
                vacant[buffer.size].append(size)
                size += buffer.size + STAGGER
            offsets[buffer] = vacant[buffer.size].pop()
            dying[last_use[buffer]].append(buffer)
        for buffer in dying[stage]:
            vacant[buffer.size].append(offsets[buffer])
    return offsets, size


def encode(launch: Launch, address: Callable[[Buffer], int]) -> tuple[int, list[int], int]:
    """The compiled kernel's address, its arguments as 64-bit words, and the scratch memory that it needs."""
    types, words, scratch = [], [], 0
    for arg in launch.args:
        if isinstance(arg, Tensor):
            types.append(f"{arg.kind}_{arg.lanes}")
            words += [address(arg.buffer) + arg.offset, arg.width]
        elif isinstance(arg, Scratch):
            types.append(f"{arg.kind}_{arg.lanes}_own")
            words += [scratch, arg.width]
            scratch += arg.size
        elif isinstance(arg, tuple):
            types.append(f"ints{len(arg)}")
            words += arg
        elif isinstance(arg, float):
            types.append("float")
            words += struct.unpack("q", struct.pack("d", arg))
        else:
            types.append("int")
            words.append(arg)
    return library.address(symbol(launch.kernel, types)), words, scratch


def deal_tasks(launches: list[Launch], stages: list[int], threads: int) -> tuple[np.ndarray, np.ndarray]:
    """`serve`'s stages and lists. A thread gets the same stretch of each launch, and so mostly the same tokens."""
    counts = np.array([launch.tasks for launch in launches])
    launch = np.repeat(np.arange(len(launches)), counts)
    task = np.arange(len(launch)) - (np.cumsum(counts) - counts)[launch]
    owner = task * threads // counts[launch]
    dealt = np.bincount(np.array(stages)[launch] * threads + owner, minlength=(stages[-1] + 1) * threads)
    ends = dealt.reshape(-1, threads).cumsum(axis=0)
    lists = np.zeros((threads, ends[-1].max(), 2), np.int64)
    for thread in range(threads):
        lists[thread, : ends[-1, thread]] = np.stack([launch, task], axis=1)[owner == thread]
    return np.column_stack([ends, ends.sum(axis=1)]).astype(np.int64), lists.reshape(threads, -1)


class Program:
    def __init__(self, launches: list[Launch], pool: Pool) -> None:
        self.launches, self.pool = launches, pool
        stages = number_stages(launches)
        offsets, size = place_buffers(launches, stages)
        self.arena = arenas.get(min((held for held in arenas if held >= size), default=-1))
        if self.arena is None:
            self.arena = arenas[size] = aligned(size)
        arena = self.arena.ctypes.data

        @cache
        def address(buffer: Buffer) -> int:
            return arena + offsets[buffer] if buffer in offsets else buffer.keep().ctypes.data

        entries, words, scratch = zip(*(encode(launch, address) for launch in launches), strict=True)
        pool.reserve_scratch(round_up(max(scratch), PAGE))
        self.words = np.array([word for block in words for word in block], np.int64)
        blocks = self.words.ctypes.data + 8 * np.cumsum([0, *map(len, words[:-1])])
        self.spent = np.zeros((pool.threads, len(launches)), np.int64)  # clock ticks, while profiling
        counters = aligned((CURSORS + pool.threads) * 2 * LINE).view(np.int64).reshape(CURSORS + pool.threads, -1)
        dealt = deal_tasks(launches, stages, pool.threads)
        self.tables = [pool.settings, counters, *dealt, np.column_stack([entries, blocks]), self.spent]
        pointers = [word for table in self.tables for word in (table.ctypes.data, table.shape[-1])]
        self.arguments = np.array([*pointers, stages[-1] + 1], np.int64)
        self.address = self.arguments.ctypes.data

    def serve(self, thread: int) -> None:
        self.pool.serve(self.address, thread, None)

    def run(self) -> None:
        self.pool.run(self.serve)

"""A recording of kernel launches, arranged for replay: stages, memory, and each thread's list of tasks."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from plait.ops.cpu import library, tensors
from plait.ops.cpu.language import Out, symbol
from plait.ops.cpu.processor import LINE
from plait.ops.cpu.tensors import Buffer, Scratch, Tensor, round_up
from plait.ops.cpu.threads import CURSORS, Pool

STAGGER = 5 * LINE  # between buffers, or equal sizes would put the same element of each in one cache set
PAGE = 4096


class Launch(NamedTuple):
    kernel: Callable[..., None]
    tasks: int
    args: tuple[Any, ...]
    flops: int = 0

    def tensors(self) -> Iterator[tuple[Tensor, bool]]:
        """Each tensor, and whether the kernel writes to it."""
        for arg, out in zip(self.args, outputs(self.kernel), strict=True):
            for member in arg if isinstance(arg, tuple) else (arg,):
                if type(member) is Tensor:
                    yield member, out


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


class Arguments:
    """All launches' arguments as 64-bit words. An address in the arena is an offset until the program runs."""

    def __init__(self, offsets: dict[Buffer, int]) -> None:
        self.offsets = offsets
        self.addresses: dict[Buffer, int] = {}
        self.words: list[int] = []
        self.in_arena: list[int] = []  # which of the words
        self.scratch = 0  # bytes that the current launch has taken

    def add_launch(self, launch: Launch) -> tuple[str, int, int]:
        """The kernel's symbol, its first word, and the scratch memory that it needs."""
        first, self.scratch = len(self.words), 0
        return symbol(launch.kernel, list(map(self.add, launch.args))), first, self.scratch

    def add(self, arg: Any) -> str:
        """Returns its type, as `symbol` takes it."""
        if type(arg) is Tensor:
            if arg.buffer in self.offsets:
                self.in_arena.append(len(self.words))
                base = self.offsets[arg.buffer]
            elif (base := self.addresses.get(arg.buffer, 0)) == 0:
                base = self.addresses[arg.buffer] = arg.buffer.keep().ctypes.data
            self.words += [base + arg.offset, arg.width]
            return f"{arg.kind}_{arg.lanes}"
        if type(arg) is Scratch:
            self.words += [self.scratch, arg.width]
            self.scratch += arg.size
            return f"{arg.kind}_{arg.lanes}_own"
        if type(arg) is tuple:
            self.words += arg
            return f"ints{len(arg)}"
        if isinstance(arg, tuple):
            return f"{type(arg).__module__}:{type(arg).__name__}:{','.join(map(self.add, arg))}"
        if callable(arg):
            return f"{arg.__module__}:{arg.__name__}"
        self.words += struct.unpack("q", struct.pack("d", arg)) if isinstance(arg, float) else [arg]
        return "float" if isinstance(arg, float) else "int"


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
        arguments = Arguments(offsets)
        symbols, firsts, scratch = zip(*map(arguments.add_launch, launches), strict=True)
        entries = library.addresses(symbols, pool.threads)
        self.arena = pool.reserve(size, round_up(max(scratch), PAGE))
        self.words, self.in_arena = np.array(arguments.words, np.int64), np.array(arguments.in_arena, np.intp)
        self.base = 0  # of the arena, as the words have it
        blocks = self.words.ctypes.data + 8 * np.array(firsts)
        self.spent = np.zeros((pool.threads, len(launches)), np.int64)  # clock ticks, while profiling
        lines = CURSORS + pool.threads
        counters = tensors.aligned(lines * 2 * LINE).view(np.int64).reshape(lines, -1)
        dealt = deal_tasks(launches, stages, pool.threads)
        self.tables = [pool.settings, counters, *dealt, np.column_stack([entries, blocks]), self.spent]
        pointers = [word for table in self.tables for word in (table.ctypes.data, table.shape[-1])]
        self.arguments = np.array([*pointers, stages[-1] + 1], np.int64)
        self.address = self.arguments.ctypes.data

    def serve(self, thread: int) -> None:
        self.pool.serve(self.address, thread, None)

    def run(self) -> None:
        with self.pool.lock:
            if self.base != self.arena.address:
                self.words[self.in_arena] += self.arena.address - self.base
                self.base = self.arena.address
            self.pool.run(self.serve)

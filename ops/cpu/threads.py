"""The threads that replay a program, with no return to Python between kernels.

Each thread has a list of tasks, stage after stage, and a cursor into it. It takes its own tasks first and then
helps with the others' lists, so a thread that is slow, or has no core just now, holds up one task at most. The
counters only ever grow, so a thread that arrives after a run has ended finds nothing left to take.
"""

import ctypes
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from plait.ops.cpu import library, tensors
from plait.ops.cpu.atomics import advance, call_address, claim, enter, float_mode, observe, pause, ticks
from plait.ops.cpu.language import Pointer, helper, symbol
from plait.ops.cpu.tiles import configure_amx
from plait.ops.cpu.vector import at

FLUSH_DENORMALS = 0x9FC0  # they are a hundred times slower on some processors
SPINS = 200  # before a waiting thread offers its core to others
LINGER = 3000  # waits for another run, about a millisecond in all, before a thread goes to sleep

RUNS, FINISHED, CURSORS = range(3)  # a program's counters, each on its own cache lines
TICKET, YIELD, SCRATCH, SCRATCH_SIZE, PROFILING = range(5)  # the pool's settings


@helper
def wait(settings: Pointer, spins: int) -> int:
    if spins < SPINS:
        pause()
    else:
        call_address(settings[YIELD])
    return spins + 1


def serve(
    task: int, settings: Pointer, counters: Pointer, stages: Pointer, lists: Pointer, launches: Pointer, spent: Pointer,
    stage_count: int,
) -> None:  # fmt: skip
    """One thread's part in a program; `task` is the thread. The first leaves at the end, the others linger.

    stages[s] holds where each thread's list stands when stage s is over, then the tasks done by then.
    lists[t] holds (launch, task) pairs, and launches[l] a kernel's address and that of its arguments.
    """
    threads, whole = len(stages) - 1, at(stages, stage_count - 1)
    mode = float_mode(FLUSH_DENORMALS)
    configure_amx()
    if task == 0:
        advance(at(counters, RUNS), 1)
        advance(settings + TICKET, 1)
    while True:
        ticket, run = observe(settings + TICKET), observe(at(counters, RUNS)) - 1
        scratch = settings[SCRATCH] + task * settings[SCRATCH_SIZE]
        for stage in range(stage_count):
            ends, done = at(stages, stage), 0
            for turn in range(threads):
                owner = (task + turn) % threads
                cursor, start = at(counters, CURSORS + owner), run * whole[owner]
                position = observe(cursor)
                while position < start + ends[owner]:
                    if claim(cursor, position):
                        item = at(lists, owner) + 2 * (position - start)
                        began = ticks() if settings[PROFILING] else 0
                        enter(at(launches, item[0])[0], at(launches, item[0])[1], item[1], scratch)
                        if settings[PROFILING]:
                            at(spent, task)[item[0]] += ticks() - began
                        done += 1
                    position = observe(cursor)
            if done:
                advance(at(counters, FINISHED), done)
            spins = 0
            while observe(at(counters, FINISHED)) < run * whole[threads] + ends[threads]:
                spins = wait(settings, spins)
        spins = 0
        while task and spins < LINGER and observe(settings + TICKET) == ticket:
            spins = wait(settings, spins)
        if observe(at(counters, RUNS)) - 1 == run:
            break
    float_mode(mode)


def read_clock(now: Pointer) -> None:
    now[0] = ticks()


def native(function: Callable[..., None], types: list[str]) -> Callable[[int, int, None], None]:
    """A compiled function of (its arguments' address, task, scratch), which runs without the interpreter's lock."""
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)(
        library.address(symbol(function, types))
    )


def clock() -> int:
    """In the ticks that `serve` counts."""
    words = np.zeros(3, np.int64)  # a pointer to the last word, its width, and the answer
    words[0] = words[2:].ctypes.data
    native(read_clock, ["i64_0"])(words.ctypes.data, 0, None)
    return int(words[2])


def give_way() -> Any:
    if sys.platform == "win32":
        return ctypes.windll.kernel32.SwitchToThread
    return ctypes.CDLL(None).sched_yield


class Arena:
    """The temporary buffers of all of a pool's programs, which run one at a time."""

    size = address = 0

    def grow(self, size: int) -> None:
        if size > self.size:
            self.memory = tensors.aligned(size)
            self.size, self.address = size, self.memory.ctypes.data


class Pool:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.settings = np.zeros(5, np.int64)
        self.settings[YIELD] = ctypes.cast(give_way(), ctypes.c_void_p).value or 0
        self.serve = native(serve, ["i64_0"] * 6 + ["int"])
        self.job: Callable[[int], None] | None = None
        self.lock = threading.Lock()  # held while a program runs
        self.helpers: dict[int, tuple[threading.Thread, threading.Lock]] = {}  # each with the alarm that wakes it
        weakref.finalize(self, wake, self.helpers).atexit = False
        self.arena: Callable[[], Arena | None] = lambda: None  # it lasts as long as some program does

    def reserve(self, arena_size: int, scratch_size: int) -> Arena:
        with self.lock:
            if scratch_size > self.settings[SCRATCH_SIZE]:
                self.scratch = tensors.aligned(scratch_size * self.threads)
                self.settings[[SCRATCH, SCRATCH_SIZE]] = self.scratch.ctypes.data, scratch_size
            arena = self.arena() or Arena()
            arena.grow(arena_size)
            self.arena = weakref.ref(arena)
        return arena

    def run(self, job: Callable[[int], None]) -> None:
        """`job(thread)` calls `serve`, and keeps its program alive for as long as a thread is inside."""
        self.job = job
        for number in range(1, self.threads):
            if number not in self.helpers:
                alarm = threading.Lock()
                thread = threading.Thread(target=work, args=(weakref.ref(self), number, alarm), daemon=True)
                self.helpers[number] = thread, alarm
                thread.start()
        wake(self.helpers)
        try:
            job(0)
        finally:
            self.job = None

    def close(self) -> None:
        """Ends the threads. The next run starts new ones."""
        with self.lock:
            helpers = dict(self.helpers)
            self.helpers.clear()
            wake(helpers)
            for thread, _ in helpers.values():
                thread.join()


def wake(helpers: dict[int, tuple[threading.Thread, threading.Lock]]) -> None:
    for _, alarm in helpers.values():
        if alarm.locked():
            alarm.release()


def work(owner: "weakref.ref[Pool]", number: int, alarm: threading.Lock) -> None:
    """A helper's life, which ends when its pool is closed or gone."""
    while alarm.acquire() and (pool := owner()) and number in pool.helpers:
        job, pool = pool.job, None
        if job:
            job(number)
        del job

"""Compiles all of a function's kernels side by side, by going through it once without launching any."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from threading import Timer
from typing import Any

import triton

from plait.configs.terminal import say
from plait.ops.cores import usable_cores

PATIENCE = 2.0  # seconds, after which the wait is explained

rehearsing = ContextVar("rehearsing", default=False)
rehearsed: list[Any] = []  # the kernels that it has come to, compiled or not yet


class Kernel:
    """A Triton kernel, launched as `kernel[grid](...)`."""

    def __init__(self, function: Callable[..., None], do_not_specialize: tuple[str, ...]) -> None:
        self.jitted = triton.jit(function, do_not_specialize=do_not_specialize)

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., Any]:
        launch = partial(self.jitted.run, grid=grid, warmup=rehearsing.get())
        return (lambda *args, **options: rehearsed.append(launch(*args, **options))) if rehearsing.get() else launch


def kernel(*do_not_specialize: str) -> Callable[[Callable[..., None]], Kernel]:
    """One compiled form serves every value of the arguments that are named."""
    return partial(Kernel, do_not_specialize=do_not_specialize)


@contextmanager
def rehearsal() -> Iterator[None]:
    """Inside, kernels are compiled and not run. Whatever else would change a weight must heed `rehearsing` too."""
    notice = Timer(PATIENCE, say, ["Compiling GPU kernels for this model's shape. They are kept for next time."])
    token = rehearsing.set(True)
    notice.start()
    try:
        with ThreadPoolExecutor(usable_cores()) as pool:
            with triton.AsyncCompileMode(pool):
                yield
            # Triton 3.6 builds a launcher in C at each kernel's first launch, unless it finds one in its cache.
            new = {each.result() for each in rehearsed if isinstance(each, triton.FutureKernel)}
            list(pool.map(lambda each: triton.runtime.driver.active.launcher_cls(each.src, each.metadata), new))
    finally:
        rehearsed.clear()
        notice.cancel()
        rehearsing.reset(token)

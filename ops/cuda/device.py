"""What the kernels ask of the device that runs them. `gpu.Gpu` is the real one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import psutil
import torch
from torch import Tensor

from plait.configs.errors import UserError
from plait.ops.types import Function


class Input(Tensor):
    """Marks what came from the host, which unlike an activation is not stored transposed."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


@contextmanager
def memory_explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The GPU ran out of memory with {torch.cuda.memory_allocated() / 2**30:.1f} GiB in use by plait.\n"
            "Lower train.batch_size and raise train.accumulate to match, or set train.recompute. "
            "Failing that, lower model.seq_len, model.dim or model.layers."
        ) from error


class Device:
    """The host, where Triton's interpreter runs each kernel as it is launched."""

    place = torch.device("cpu")

    def __init__(self) -> None:
        self.to_zero: dict[object, Tensor] = {}  # gradients whose new sum has no term yet; the first may overwrite
        self.deferred: list[Callable[[], None]] = []  # weight gradients, which `flush` launches

    def describe(self) -> str:
        return "Triton's interpreter"

    def free_memory(self) -> int:
        return int(psutil.virtual_memory().available)

    def peak_memory(self) -> int:
        return int(psutil.Process().memory_info().rss)

    def input(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(self.place).as_subclass(Input)

    def run(self, function: Function, inputs: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        with memory_explained():
            outputs = function(*inputs)
        self.settle()
        return outputs

    def capture(self, function: Function) -> Function:
        return lambda *arrays: self.run(function, [a if a is None else self.input(a) for a in arrays])

    def flush(self) -> None:
        """Called after a product, so that the weight gradients run beside the kernel that follows it instead."""
        while self.deferred:
            self.deferred.pop(0)()

    def settle(self) -> None:
        """What follows sees every gradient complete."""
        self.flush()
        self.join()
        while self.to_zero:
            self.to_zero.popitem()[1].zero_()

    # Side streams

    def gradient_stream(self, owner: object, reads: tuple[Tensor, ...], heavy: bool) -> AbstractContextManager[None]:
        """A job that runs beside what follows, after the owner's earlier ones. `reads` must not change until `join`."""
        return nullcontext()

    def input_stream(self) -> AbstractContextManager[None]:
        """Work that needs only the inputs, and whose results only a light job on a gradient stream will use."""
        return nullcontext()

    def join(self) -> None:
        """Makes what follows wait for all side streams."""

"""Chooses the back end. A GPU is used only if it has passed its check against the CPU."""

from plait.configs.errors import UserError
from plait.configs.schema import Config
from plait.configs.terminal import say
from plait.ops.devices import GPUS, HOST, has_gpu, open_device, unavailable
from plait.ops.interface import Ops


def choose_device(device: str = "auto", precision: str = "auto", threads: int | None = None) -> Ops:
    """`auto` falls back on the CPU, saying why if there is a GPU. A named device that cannot be used is an error."""
    if device in GPUS:
        return open_gpu(device, precision, threads)
    if device == "auto":
        for gpu in filter(has_gpu, GPUS):
            try:
                return open_gpu(gpu, precision, threads)
            except UserError as error:
                say(f"Not using the GPU. {headline(error)}")
    return open_device(HOST, precision, threads)


def for_training(ops: Ops, config: Config) -> Ops:
    """`ops`, or under `precision: auto` the same device in 8 bits, if that pays and the run is no full fine-tune."""
    pays = ops.eight_bits_pay(config.model.dim, config.train.batch_size * config.model.seq_len, config.init is not None)
    if config.precision == "auto" and (config.lora.rank or not config.init) and pays:
        try:
            return choose_device(ops.device, "int8", config.threads)
        except UserError as error:
            say(f"Not training in 8 bits. {headline(error)}")
    return ops


def open_gpu(device: str, precision: str = "auto", threads: int | None = None) -> Ops:
    ops = open_device(device, precision, threads)

    from plait.training.hardware.device_check import (
        check,  # it imports all of training, which sampling on the CPU does without
    )

    if fault := check(ops):
        raise unavailable(device, f"it failed its check, since {fault}")
    return ops


def gpu_report() -> dict[str, str]:
    """One line on each kind of GPU: what it is, or why it cannot be used."""
    lines = {}
    for gpu in GPUS:
        try:
            ops = open_gpu(gpu)
            lines[gpu] = f"{ops.describe()}; passed its check against the CPU; precision auto is {ops.precision}"
        except UserError as error:
            lines[gpu] = headline(error).removeprefix(f"Device {gpu} is ")
    return lines


def headline(error: UserError) -> str:
    return str(error).partition("\n")[0]

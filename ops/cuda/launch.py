"""How each kernel is cut into programs. The sizes are fixed, so nothing is tuned at start-up."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from plait.ops.types import Product

EARLY = True  # see `early`; a profile turns it off, lest waiting count as work


class Tile(NamedTuple):
    """A program's share of a product, [m, n], summed k at a time."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    resident: int = 0  # programs on each multiprocessor, which loop over the tiles; 0 for one program for each tile
    registers: int | None = None

    def options(self, x: Tensor) -> dict[str, Any]:
        return early(x) | {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


# Measured on an H100. In bf16: for inputs whose channels are a multiple of 64, and for others.
PRODUCTS = {
    "rope": (Tile(128, 256, 64, 8, 3, resident=1), Tile(128, 128, 32, 4, 4)),
    "activation": (Tile(128, 256, 64, 8, 4, resident=1), Tile(128, 128, 32, 4, 5, resident=2)),
    "activation_backward": (Tile(128, 128, 64, 8, 3, registers=128),) * 2,
    "head": (Tile(128, 128, 64, 4, 3), Tile(128, 128, 32, 4, 4)),
}
FP8_PRODUCTS = {
    "rope": Tile(256, 128, 128, 8, 3, resident=1),
    "activation": Tile(128, 128, 128, 4, 2, resident=2),
    "activation_backward": Tile(64, 128, 128, 4, 2, registers=128),
}
ADAPTED_PRODUCTS = {  # an adapter's term is a second loop, which resident programs do not overlap with the first
    "rope": Tile(128, 128, 64, 4, 3),
    "activation": Tile(128, 128, 64, 4, 3),
    "activation_backward": Tile(128, 128, 64, 8, 3, registers=128),
}
# Likewise: for sequences of up to 512 tokens, for longer ones, and for heads of more than 64 channels.
ATTENTION = {
    "forward": (Tile(64, 64, 0, 4, 2, registers=96), Tile(64, 64, 0, 4, 3), Tile(128, 64, 0, 8, 3)),
    "backward": (Tile(64, 32, 0, 4, 3, registers=128),) * 2 + (Tile(64, 32, 0, 4, 3),),
}
# For kernels over whole rows: the values in a tile, the warps, and the resident programs.
ROWS = {
    "plain": (2048, 4, 0),
    "norm_backward": (2048, 4, 4),
    "sparse_norm_backward": (1024, 2, 6),
    "route_sums": (1024, 1, 0),
    "merge": (1024, 4, 0),
    "merge_backward": (512, 1, 0),
}
# For the router: the tokens and channels in a piece.
PIECES = {"route": (64, 64), "route_backward": (64, 32)}


class Properties(NamedTuple):
    generation: int  # the major compute capability: 7 Turing, 8 Ampere and Ada, 9 Hopper, 10 and 12 Blackwell
    multiprocessors: int

    @property
    def copy_engine(self) -> bool:
        """The tensor memory accelerator (TMA), which came together with dependent launches."""
        return self.generation >= 9


@cache
def properties(place: torch.device) -> Properties:
    if place.type != "cuda":
        return Properties(0, 2)
    found = torch.cuda.get_device_properties(place)
    return Properties(found.major, found.multi_processor_count)


def early(x: Tensor) -> dict[str, Any]:
    """A dependent launch overlaps with the end of the kernel before it, so each kernel launched so must `begin`."""
    return {"launch_pdl": EARLY and properties(x.device).copy_engine}


@triton.jit
def begin():
    """Waits for the kernel before this one, and gives the program's number."""
    if cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
    return tl.program_id(0)


@triton.jit
def begin_from_last():
    """Kernels cross the tokens in opposite directions, so that each starts on what is still in the cache."""
    return tl.num_programs(0) - 1 - begin()


def programs(x: Tensor, tiles: int, resident: int) -> tuple[int]:
    return (min(tiles, resident * properties(x.device).multiprocessors or tiles),)


def product_tile(kernel: str, product: Product) -> Tile:
    """Away from Hopper, tiles fit in the 99 KiB of shared memory that every GPU since Ampere has."""
    x = product.x
    if x.dtype == torch.float32:
        return Tile(64, 64, 16, 4, 2)
    hopper = properties(x.device).generation == 9
    if hopper and product.adapter:
        return ADAPTED_PRODUCTS[kernel]
    if not hopper:
        return Tile(128, 128, 64 // x.itemsize, 8, 3)
    return FP8_PRODUCTS[kernel] if x.itemsize == 1 else PRODUCTS[kernel][x.shape[1] % 64 > 0]


def product_grid(tile: Tile, x: Tensor, columns: int) -> tuple[int]:
    return programs(x, triton.cdiv(len(x), tile.m) * triton.cdiv(columns, tile.n), tile.resident)


def attention_tile(kernel: str, x: Tensor, length: int, size: int) -> Tile:
    """A program owns m positions, and visits the others n at a time."""
    generation = properties(x.device).generation
    if generation == 7 and size > 128:  # with four warps the backward pass is just over Turing's 64 KiB
        return Tile(16, 16, 0, 2, 1)
    if size * x.itemsize > 256 or x.dtype == torch.float32:
        return Tile(32, 32, 0, 4, 1) if size <= 64 else Tile(16, 16, 0, 4, 1)
    return ATTENTION[kernel][2 if size > 64 else length > 512] if generation == 9 else Tile(64, 32, 0, 4, 2)


def over_rows(kernel: str, x: Tensor, width: int, count: int = 0) -> tuple[tuple[int], dict[str, Any]]:
    """The grid and options of a kernel whose programs each hold ROWS of x's (or `count`) rows of `width` channels."""
    values, warps, resident = ROWS[kernel]
    padded = triton.next_power_of_2(width)
    rows = max(1, values // padded)
    grid = programs(x, triton.cdiv(count or len(x), rows), resident)
    return grid, early(x) | {"D": width, "ROWS": rows, "num_warps": min(16, warps * max(1, padded // values))}


def over_pieces(kernel: str, streams: Tensor, n: int) -> tuple[int, dict[str, Any]]:
    """The blocks of ROWS rows, and the options of a kernel that takes WIDTH channels of n streams at a time."""
    rows, width = PIECES[kernel]
    width = 16 if streams.dtype == torch.float32 else min(width, 64 if n == 2 else 32)
    sizes = {"N": n, "D": streams.shape[1] // n, "ROWS": rows, "WIDTH": width}
    return triton.cdiv(len(streams), rows), early(streams) | sizes

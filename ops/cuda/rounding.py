"""What a training pass rounds: the residual to bf16 and, under the precision fp8, the operands of its projections.

FP8 floats, so a tensor needs only one scale, its *unit*, and only roughly right. Every unit is known before the tensor
is computed. So the kernel that computes a tensor also rounds it, and no state is carried from step to step.

    weights       e4m3   their root mean square
    activations   e4m3   1, or after the feed-forward's activation a guess from its weights
    gradients     e5m2   a fixed share of one token's loss weight

Tensor cores take 8-bit operands only with the summed axis contiguous. A weight's gradient sums over the tokens, so
tensors are stored transposed too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.ops.cuda.compiling import kernel
from plait.ops.cuda.optimizer import SIZE, squares_kernel, total_of
from plait.ops.cuda.weights import Store, Weight
from plait.ops.types import Product, Spec

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
MULTIPLE = 16  # of each side of a product in FP8; any other runs in bf16
GRADIENT_UNIT = 2.0**-6  # e5m2 then spans 1e-6 to 900 times a loss weight
TILE = tl.constexpr(128)


class Fp8(NamedTuple):
    """A matrix in FP8. It stands for `values` times `unit`."""

    values: Tensor
    transposed: Tensor | None
    unit: Tensor  # fp32; the first element counts

    def activation(self, exact: Tensor | None = None) -> "Rounded":
        rounded = (self.values if exact is None else exact).as_subclass(Rounded)
        rounded.fp8 = self
        return rounded


class Rounded(Tensor):
    """An activation that has an FP8 form. It is itself that form's values, unless it exists in bf16 too."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    fp8: Fp8


class RoundedWeight(NamedTuple):
    """Takes a `Weight`'s place in a product."""

    spec: Spec
    store: Store
    operand: Tensor
    unit: Tensor
    hidden_units: Tensor  # for an activation of its outputs: without a gate, and with one


@dataclass(frozen=True)
class Scope:
    residual: torch.dtype = torch.float32
    gradient_unit: float = 0.0  # 0 without FP8
    weights: dict[Weight, Fp8] = field(default_factory=dict)  # those that this pass has rounded so far


OUTSIDE = Scope()
scope = ContextVar("scope", default=OUTSIDE)


@contextmanager
def rounding(residual: torch.dtype, fp8: bool, tokens: int) -> Iterator[None]:
    token = scope.set(Scope(residual, fp8 * GRADIENT_UNIT / tokens))
    try:
        yield
    finally:
        scope.reset(token)


def is_even(*sides: int) -> bool:
    return not any(side % MULTIPLE for side in sides)


def fits(*sides: int) -> bool:
    """Whether a tensor with these sides is wanted in FP8."""
    return bool(scope.get().gradient_unit) and is_even(*sides)


def runs_in_fp8(weight: Weight, tokens: int) -> bool:
    return weight.spec.roundable and weight.spec.trains and fits(tokens, *weight.spec.shape)


@cache
def constant(value: float, place: torch.device) -> Tensor:
    return torch.full((1,), value, device=place)


def empty(like: Tensor, channels: int, kind: torch.dtype, transposed: bool = False) -> Fp8:
    unit = constant(scope.get().gradient_unit if kind == E5M2 else 1.0, like.device)
    other = like.new_empty(channels, len(like), dtype=kind) if transposed else None
    return Fp8(like.new_empty(len(like), channels, dtype=kind), other, unit)


def exact(x: Tensor) -> Tensor:
    """x in the compute type, for the few ops that cannot read FP8."""
    return x.to(torch.bfloat16).mul_(x.fp8.unit) if isinstance(x, Rounded) and x.itemsize == 1 else x


def in_fp8(x: Tensor, kind: torch.dtype) -> Fp8:
    if isinstance(x, Rounded):
        return x.fp8
    found = empty(x, x.shape[1], kind)
    round_kernel[tiles(*x.shape)](x, found.values, None, found.unit, len(x), x.shape[1])
    return found


def transposed(x: Fp8) -> Tensor:
    if x.transposed is not None:
        return x.transposed
    result = x.values.new_empty(x.values.T.shape)
    round_kernel[tiles(*x.values.shape)](x.values, None, result, None, *x.values.shape)
    return result


def prepared(product: Product) -> Product:
    """The product with its operands in the type that it runs in."""
    weight, weights = product.weight, scope.get().weights
    if not runs_in_fp8(weight, len(product.x)) or product.bias:
        return product._replace(x=exact(product.x))
    if weight not in weights:
        weights |= round_weights([other for other in weight.store.weights if other.spec.shape == weight.spec.shape])
    values, other, units = weights[weight]
    x = in_fp8(product.x, E5M2 if product.transposed else E4M3).activation()
    operand = other.T if other is not None and product.transposed else values
    return product._replace(weight=RoundedWeight(weight.spec, weight.store, operand, units[0], units[1:]), x=x)


def round_weights(alike: list[Weight]) -> dict[Weight, Fp8]:
    """Matrices of one shape, as one batch."""
    store, count, (rows, columns) = alike[0].store, len(alike), alike[0].spec.shape
    source, (numbers, _) = store.flat["operand"], store.blocks(alike)
    squares, units = (source.new_empty(size, dtype=torch.float32) for size in (len(numbers), (count, 3, 4)))
    values, other = (source.new_empty(count, *shape, dtype=E4M3) for shape in ((rows, columns), (columns, rows)))
    squares_kernel[(len(numbers),)](source, numbers, squares)
    round_weights_kernel[(*tiles(rows, columns), count)](
        source, numbers, squares, values, other, units, len(numbers) // count, rows, columns, num_warps=8
    )
    return dict(zip(alike, map(Fp8, values, other, units[..., :1]), strict=True))  # cuBLAS aligns units to 16 bytes


def tiles(rows: int, columns: int) -> tuple[int, int]:
    return triton.cdiv(rows, TILE.value), triton.cdiv(columns, TILE.value)


@triton.jit
def round_tile(x, values, transposed, scale, rows, columns):
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column = tl.program_id(1).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    inside = (row < rows) & (column < columns)
    tile = tl.load(x + row * columns + column, inside)
    if scale is not None:
        tile = (tile.to(tl.float32) * scale).to(values.dtype.element_ty)
        tl.store(values + row * columns + column, tile, inside)
    if transposed is not None:
        tl.store(transposed + column * rows + row, tile, inside)


@kernel()
def round_kernel(x, values, transposed, unit, rows, columns):
    round_tile(x, values, transposed, None if unit is None else 1 / tl.load(unit), rows, columns)


@kernel("each")
def round_weights_kernel(source, numbers, squares, values, transposed, units, each, rows, columns):
    """Every matrix has `each` blocks. An input of about 1 gives outputs of about `variance`."""
    which = tl.program_id(2).to(tl.int64)
    unit = tl.sqrt(total_of(squares + which * each, each, 512) / (rows * columns)) + 1e-20
    variance = 1 + columns * unit * unit
    tl.store(units + 12 * which, unit)
    tl.store(units + 12 * which + 4, tl.sqrt(variance))
    tl.store(units + 12 * which + 8, variance)
    source += tl.load(numbers + which * each) * SIZE
    round_tile(source, values + which * rows * columns, transposed + which * rows * columns, 1 / unit, rows, columns)

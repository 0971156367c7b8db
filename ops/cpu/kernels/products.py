"""Products with a weight, each finished (rotated, activated, rounded) while its block is in the first cache."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from plait.ops.activations import Activation
from plait.ops.cpu import functions
from plait.ops.cpu.kernels.gradients import Gradients
from plait.ops.cpu.kernels.int8 import unrounded
from plait.ops.cpu.language import ITEM_BYTES, In, Out, Own, Pointer, helper
from plait.ops.cpu.matrices import product, whole_vectors
from plait.ops.cpu.processor import BLOCK
from plait.ops.cpu.tensors import Rounded, Scratch, Tensor, ceil_div, round_up
from plait.ops.cpu.vector import at, lanes, per_word
from plait.ops.cpu.weights import Weight
from plait.ops.types import Positions, Product

Grid: TypeAlias = tuple[int, int, int, int, int]  # panels, rows, how many of each make one task, and tokens

TASKS_PER_THREAD = 6
WEIGHT_BYTES = 384 << 10  # of the rows that one task goes over, panel after panel: they stay in the second cache


class Factors(NamedTuple):
    """A `Product` as kernels read it. A term that it lacks has the length 0."""

    w: Pointer
    w_scales: Pointer  # in int8
    x: Pointer
    x_scales: Pointer
    depth: int
    adapter: Pointer
    low: Pointer
    bias: Pointer


@helper
def share(task: int, grid: Grid) -> tuple[int, int, int, int]:
    """A task's first and end panel, and its first and end row."""
    panels, rows, group, chunk, _ = grid
    chunks = (rows + chunk - 1) // chunk
    panel, row = task // chunks * group, task % chunks * chunk
    return panel, min(panel + group, panels), row, min(row + chunk, rows)


@helper
def project_block(block: Pointer, factors: Factors, p: int, row: int, rows: int, grid: Grid) -> None:
    """Some rows of the product, for panel p. The last panel's empty vectors are left out, and give zeros."""
    w, w_scales, x, x_scales, depth, adapter, low, bias = factors
    columns = min(lanes(x), whole_vectors(grid[4] - p * lanes(x)))
    for r in range(rows if columns < lanes(x) else 0):
        block[r] = 0.0
    product(block, at(w, row), at(x, p), rows, columns, depth, False)
    if per_word(x) == 4:
        scales = at(x_scales, p)[0]
        for r in range(rows):
            block[r] = unrounded(block[r], w_scales, row + r) * scales
    if len(low):
        product(block, at(adapter, row), at(low, p), rows, columns, len(low), True)
    for r in range(rows if len(bias) else 0):
        block[r] += bias[row + r]


def project(task: int, grid: Grid, factors: In, y: Out, block: Own) -> None:
    first_panel, end_panel, first, end = share(task, grid)
    for p in range(first_panel, end_panel):
        for row in range(first, end, BLOCK):
            rows, out = min(BLOCK, end - row), at(y, p) + row
            project_block(block, factors, p, row, rows, grid)
            for r in range(0, rows, 2):
                out[r] = block[r], block[r + 1]


@helper
def rotate_rows(out: Pointer, x: Pointer, angles: Pointer, row: int, rows: int, rotated: int) -> None:
    """angles holds a cosine and a sine for each pair of a head's channels. Only the first `rotated` rows turn."""
    c = row % len(angles)
    for r in range(0, rows, 2):
        a, b = x[r], x[r + 1]
        if row + r < rotated:
            a, b = a * angles[c] - b * angles[c + 1], a * angles[c + 1] + b * angles[c]
        out[r] = a, b
        c = c + 2 if c + 2 < len(angles) else 0


def rotate(task: int, x: In, y: Out, angles: In, rotated: int) -> None:
    rotate_rows(at(y, task), at(x, task), at(angles, task), 0, len(x), rotated)


def project_rotate(task: int, grid: Grid, factors: In, y: Out, block: Own, angles: In, rotated: int) -> None:
    first_panel, end_panel, first, end = share(task, grid)
    for p in range(first_panel, end_panel):
        for row in range(first, end, BLOCK):
            project_block(block, factors, p, row, min(BLOCK, end - row), grid)
            rotate_rows(at(y, p) + row, block, at(angles, p), row, min(BLOCK, end - row), rotated)


@helper
def activate_rows(
    y: Pointer, slopes: Pointer, gate: Pointer, up: Pointer, rows: int, formula: Any, gated: int, keep: int
) -> None:
    """With `keep`, slopes gets the derivatives of y by the gate's rows, and then those by the other half's."""
    for r in range(0, rows, 2):
        a, da = formula(gate[r], functions)
        b, db = formula(gate[r + 1], functions)
        if gated:
            if keep:
                slopes[rows + r] = a, b
            a, da, b, db = a * up[r], da * up[r], b * up[r + 1], db * up[r + 1]
        if keep:
            slopes[r] = da, db
        y[r] = a, b


@helper
def times_slopes(dx: Pointer, dy: Pointer, slopes: Pointer, rows: int, hidden: int) -> None:
    for half in range(len(dx) // hidden):
        out, slope = dx + half * hidden, slopes + half * rows
        for r in range(0, rows, 2):
            out[r] = dy[r] * slope[r], dy[r + 1] * slope[r + 1]


def activate(task: int, x: In, y: Out, formula: Any, gated: int) -> None:
    activate_rows(at(y, task), y, at(x, task), at(x, task) + len(y), len(y), formula, gated, False)


def activate_backward(task: int, dy: In, x: In, dx: Out, y: Own, formula: Any, gated: int) -> None:
    activate_rows(y, at(dx, task), at(x, task), at(x, task) + len(y), len(y), formula, gated, True)
    times_slopes(at(dx, task), at(dy, task), at(dx, task), len(y), len(y))


def project_activate(
    task: int, grid: Grid, factors: In, y: Out, slopes: Out, gate: Own, up: Own, formula: Any, gated: int, keep: int
) -> None:
    first_panel, end_panel, first, end = share(task, grid)
    for p in range(first_panel, end_panel):
        for row in range(first, end, BLOCK):
            rows = min(BLOCK, end - row)
            project_block(gate, factors, p, row, rows, grid)
            if gated:
                project_block(up, factors, p, len(y) + row, rows, grid)
            activate_rows(at(y, p) + row, at(slopes, p) + row * (1 + gated), gate, up, rows, formula, gated, keep)


def project_times_slopes(task: int, grid: Grid, factors: In, y: Out, block: Own, slopes: In) -> None:
    first_panel, end_panel, first, end = share(task, grid)
    hidden = grid[1]
    for p in range(first_panel, end_panel):
        for row in range(first, end, BLOCK):
            rows = min(BLOCK, end - row)
            project_block(block, factors, p, row, rows, grid)
            times_slopes(at(y, p) + row, block, at(slopes, p) + row * (len(y) // hidden), rows, hidden)


class Products(Gradients):
    def grid(self, x: Tensor, rows: int, products: int = 1) -> tuple[int, Grid]:
        """Tasks and their grid for a product with x. The panels are divided first, so threads keep their tokens."""
        wanted = self.threads * TASKS_PER_THREAD
        blocks = ceil_div(rows, BLOCK)
        chunks = ceil_div(blocks, max(1, WEIGHT_BYTES // (BLOCK * products * x.width * ITEM_BYTES[x.kind])))
        groups = min(x.count, self.threads * ceil_div(TASKS_PER_THREAD, chunks))
        chunk = ceil_div(blocks, max(chunks, ceil_div(wanted, groups))) * BLOCK
        group = max(1, x.count // groups)
        return ceil_div(x.count, group) * ceil_div(rows, chunk), (x.count, rows, group, chunk, x.shape[1])

    def left(self, weight: Weight, transposed: bool, tokens: int) -> Rounded:
        """A weight as a product's left operand. Unless that is int8, it has no scales."""
        if weight.scales:
            return Rounded(weight.value, weight.scales)
        if (way := self.way_for(weight)) is not None:
            return (self.rounded_columns if transposed else self.rounded_rows)(weight.value, way)
        return unscaled(self.transposed(weight.value) if transposed else self.operand(weight, tokens))

    def joined(self, w: Rounded, x: Tensor, channels: int, way: int | None) -> Factors:
        """The factors of w times x's first `channels`, with no other term."""
        right = unscaled(x) if way is None else self.rounded_tokens(x, channels, way)
        depth, none = round_up(channels, 4 // ITEM_BYTES[right.values.kind]), w.scales.absent()
        return Factors(*w, *right, depth, adapter=none.stand_in(self.kind), low=x.absent(), bias=none)

    def factors(self, product: Product) -> Factors:
        weight, x, adapter, low, bias, transposed = product
        found = self.joined(self.left(weight, transposed, x.shape[1]), x, x.width, self.way_for(weight))
        if adapter:
            found = found._replace(adapter=self.left(adapter, transposed, x.shape[1]).values, low=low)
        return found._replace(bias=bias.value) if bias else found

    def project(self, kernel: Callable[..., None], factors: Factors, *args: Any, halves: int = 1) -> None:
        """Launches a kernel that takes the grid and the factors first."""
        w, x = factors.w, replace(factors.x, width=factors.depth)
        flops = 2 * w.count * (x.width + factors.low.width) * x.count * x.lanes
        tasks, grid = self.grid(x, w.count // halves, halves)
        self.launch(kernel, tasks, grid, factors, *args, flops=flops)

    def multiply(self, product: Product) -> Tensor:
        factors = self.factors(product)
        y = product.x.like(channels=factors.w.count)
        self.project(project, factors, y, block(y))
        return y

    def rotate(self, qkv: Tensor, positions: Positions) -> Tensor:
        y = qkv.like()
        self.launch(rotate, y.count, qkv, y, positions.angles, positions.rotated)
        return y

    def multiply_rotate(self, product: Product, positions: Positions) -> Tensor:
        y = product.x.like(channels=product.weight.spec.shape[0])
        self.project(project_rotate, self.factors(product), y, block(y), positions.angles, positions.rotated)
        return y

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        y = x.like(channels=x.width // (1 + activation.gated))
        self.launch(activate, x.count, x, y, *activation)
        return y

    def activate_backward(self, dy: Tensor, x: Tensor, activation: Activation) -> Tensor:
        dx = x.like()
        self.launch(activate_backward, x.count, dy, x, dx, Scratch(dy.kind, dy.lanes, 1, dy.width), *activation)
        return dx

    def multiply_activate(self, product: Product, activation: Activation, keep: bool) -> tuple[Tensor, Tensor]:
        rows, halves = product.weight.spec.shape[0], 1 + activation.gated
        y = product.x.like(channels=rows // halves)
        slopes = y.like(channels=rows) if keep else y
        args = y, slopes, block(y), block(y), *activation, keep
        self.project(project_activate, self.factors(product), *args, halves=halves)
        return y, slopes

    def multiply_activate_backward(self, dy: Product, y: Tensor, saved: Tensor, activation: Activation) -> Tensor:
        dx = saved.like()
        self.project(project_times_slopes, self.factors(dy), dx, block(y), saved)
        return dx


def unscaled(x: Tensor) -> Rounded:
    return Rounded(x, x.absent().stand_in("f32"))


def block(x: Tensor) -> Scratch:
    return Scratch("f32", x.lanes, 1, BLOCK)

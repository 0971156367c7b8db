"""Products with a weight, each finished (rotated, activated, rounded) while its block is in the first cache."""

import math
from typing import TypeAlias

from plait.ops.cpu.functions import clamp, exp_for
from plait.ops.cpu.kernels.gradients import Gradients
from plait.ops.cpu.language import ITEM_BYTES, In, Out, Own, Pointer, Vec, helper
from plait.ops.cpu.matrices import product, whole_vectors
from plait.ops.cpu.processor import BLOCK
from plait.ops.cpu.tensors import Scratch, Tensor, Weight, ceil_div
from plait.ops.cpu.vector import at, lanes
from plait.ops.interface import Activation, Places

Grid: TypeAlias = tuple[int, int, int, int, int]  # panels, rows, how many of each make one task, and tokens

TASKS_PER_THREAD = 6
WEIGHT_BYTES = 384 << 10  # of the rows that one task goes over, panel after panel: they stay in the second cache
GELU_LINEAR, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715


@helper
def share(task: int, grid: Grid) -> tuple[int, int, int, int]:
    """A task's first and end panel, and its first and end row."""
    panels, rows, group, chunk, _ = grid
    chunks = (rows + chunk - 1) // chunk
    panel, row = task // chunks * group, task % chunks * chunk
    return panel, min(panel + group, panels), row, min(row + chunk, rows)


@helper
def project_block(block: Pointer, w: Pointer, x: Pointer, p: int, rows: int, grid: Grid) -> None:
    """Rows of w times panel p of x. The last panel's empty vectors are left out, and give zeros."""
    columns = min(lanes(x), whole_vectors(grid[4] - p * lanes(x)))
    for r in range(rows if columns < lanes(x) else 0):
        block[r] = 0.0
    product(block, w, at(x, p), rows, columns, len(x), False)


@helper
def activate(operand: Pointer, x: Vec, gelu: int) -> tuple[Vec, Vec]:
    """Value and derivative of x·σ(u): u = x is SiLU, and u = 2k(x + a·x³) is GELU, as ½(1 + tanh v) = σ(2v)."""
    if gelu:
        bounded = clamp(x, -30.0, 30.0)
        u = bounded * (GELU_LINEAR + GELU_CUBIC * bounded * bounded)
        x_du = bounded * (GELU_LINEAR + 3 * GELU_CUBIC * bounded * bounded)
    else:
        u, x_du = x, x
    s = 1 / (1 + exp_for(operand, -u))
    return x * s, s + x_du * (s - s * s)


def project(task: int, grid: Grid, w: In, x: In, y: Out, block: Own) -> None:
    first_panel, end_panel, first, end = share(task, grid)
    for p in range(first_panel, end_panel):
        for row in range(first, end, BLOCK):
            rows, out = min(BLOCK, end - row), at(y, p) + row
            project_block(block, at(w, row), x, p, rows, grid)
            for r in range(0, rows, 2):
                out[r] = block[r], block[r + 1]


def project_rotate(task: int, grid: Grid, w: In, x: In, y: Out, block: Own, angles: In, rotated: int) -> None:
    """angles holds a cosine and a sine for each pair of a head's channels."""
    first_panel, end_panel, first, end = share(task, grid)
    for p in range(first_panel, end_panel):
        for row in range(first, end, BLOCK):
            rows, out, c = min(BLOCK, end - row), at(y, p) + row, row % len(angles)
            project_block(block, at(w, row), x, p, rows, grid)
            for r in range(0, rows, 2):
                a, b = block[r], block[r + 1]
                if row + r < rotated:
                    cos, sin = at(angles, p)[c], at(angles, p)[c + 1]
                    a, b = a * cos - b * sin, a * sin + b * cos
                out[r] = a, b
                c = c + 2 if c + 2 < len(angles) else 0


def project_activate(
    task: int, grid: Grid, w: In, x: In, y: Out, slopes: Out, gate: Own, up: Own, gelu: int, gated: int, keep: int
) -> None:
    """slopes is the derivative of y by each row of w·x: block by block, the gate's and then the other's."""
    first_panel, end_panel, first, end = share(task, grid)
    for p in range(first_panel, end_panel):
        for row in range(first, end, BLOCK):
            rows, out = min(BLOCK, end - row), at(y, p) + row
            by_gate = at(slopes, p) + row * (1 + gated)
            by_up = by_gate + rows
            project_block(gate, at(w, row), x, p, rows, grid)
            if gated:
                project_block(up, at(w, len(y) + row), x, p, rows, grid)
            for r in range(0, rows, 2):
                a, da = activate(y, gate[r], gelu)
                b, db = activate(y, gate[r + 1], gelu)
                if gated:
                    if keep:
                        by_up[r] = a, b
                    a, da, b, db = a * up[r], da * up[r], b * up[r + 1], db * up[r + 1]
                if keep:
                    by_gate[r] = da, db
                out[r] = a, b


def project_times_slopes(task: int, grid: Grid, w: In, x: In, y: Out, slopes: In, block: Own) -> None:
    first_panel, end_panel, first, end = share(task, grid)
    hidden = grid[1]
    for p in range(first_panel, end_panel):
        for row in range(first, end, BLOCK):
            rows = min(BLOCK, end - row)
            slope, halves = at(slopes, p) + row * (len(y) // hidden), len(y) // hidden
            project_block(block, at(w, row), x, p, rows, grid)
            for half in range(halves):
                out = at(y, p) + half * hidden + row
                for r in range(0, rows, 2):
                    out[r] = block[r] * slope[r], block[r + 1] * slope[r + 1]
                slope += rows


class Projections(Gradients):
    def grid(self, x: Tensor, rows: int, products: int = 1) -> tuple[int, Grid]:
        """Tasks and their grid for a product with x. The panels are divided first, so threads keep their tokens."""
        wanted = self.threads * TASKS_PER_THREAD
        blocks = ceil_div(rows, BLOCK)
        chunks = ceil_div(blocks, max(1, WEIGHT_BYTES // (BLOCK * products * x.width * ITEM_BYTES[x.kind])))
        groups = min(x.count, self.threads * ceil_div(TASKS_PER_THREAD, chunks))
        chunk = ceil_div(blocks, max(chunks, ceil_div(wanted, groups))) * BLOCK
        group = max(1, x.count // groups)
        return ceil_div(x.count, group) * ceil_div(rows, chunk), (x.count, rows, group, chunk, x.shape[1])

    def multiply(self, w: Tensor, x: Tensor, y: Tensor) -> Tensor:
        tasks, grid = self.grid(x, y.width)
        self.launch(project, tasks, grid, w, x, y, block(x), flops=flops(w, x))
        return y

    def linear(self, weight: Weight, x: Tensor) -> Tensor:
        return self.multiply(self.operand(weight), x, x.like(channels=weight.spec.shape[0]))

    def linear_backward(self, weight: Weight, dy: Tensor, x: Tensor) -> Tensor:
        w = self.transposed_operand(weight)
        self.add_product(weight, dy, x)
        return self.multiply(w, dy, x.like())

    def linear_rope(self, weight: Weight, x: Tensor, places: Places) -> Tensor:
        w, heads = self.operand(weight), places.layout.heads
        y, rotated = x.like(channels=w.count), (heads.query + heads.kv) * heads.size
        tasks, grid = self.grid(x, w.count)
        self.launch(project_rotate, tasks, grid, w, x, y, block(x), places.angles, rotated, flops=flops(w, x))
        return y

    def linear_activation(self, up: Weight, x: Tensor, kind: Activation, keep: bool) -> tuple[Tensor, Tensor]:
        w, gated = self.operand(up), kind != "gelu"
        y = x.like(channels=w.count // (1 + gated))
        slopes = x.like(channels=w.count) if keep else y
        tasks, grid = self.grid(x, y.width, 1 + gated)
        switches = kind != "swiglu", gated, keep
        self.launch(project_activate, tasks, grid, w, x, y, slopes, block(x), block(x), *switches, flops=flops(w, x))
        return y, slopes

    def activation_backward(self, down: Weight, dy: Tensor, hidden: Tensor, saved: Tensor, kind: Activation) -> Tensor:
        w, dup = self.transposed_operand(down), saved.like()
        self.add_product(down, dy, hidden)
        tasks, grid = self.grid(dy, hidden.width)
        self.launch(project_times_slopes, tasks, grid, w, dy, dup, saved, block(dy), flops=flops(w, dy))
        return dup


def block(x: Tensor) -> Scratch:
    return Scratch("f32", x.lanes, 1, BLOCK)


def flops(w: Tensor, x: Tensor) -> int:
    return 2 * math.prod(w.shape) * x.count * x.lanes

"""The embedding, dropout, and the residual add with RMSNorm. One task is one panel."""

from plait.ops import philox
from plait.ops.cpu.functions import rsqrt
from plait.ops.cpu.kernels.gradients import Gradients
from plait.ops.cpu.kernels.layouts import copy_row, from_columns, to_columns
from plait.ops.cpu.language import In, Out, Own, Pointer, Vec, helper
from plait.ops.cpu.processor import PANEL
from plait.ops.cpu.tensors import Tensor, Weight, ceil_div, matrix, panels, scratch_matrix
from plait.ops.cpu.vector import (
    at,
    high_product,
    lane_numbers,
    lane_sum,
    lanes,
    load_run,
    prefetch,
    select,
    splat,
    store_run,
)
from plait.ops.interface import Dropout, Gradient, Places, Sum
from plait.ops.philox import KEY_STEPS, MULTIPLIERS, ROUNDS

CLEARED_ROWS = 256  # in one task
AHEAD = 32  # channels, for prefetching


def gather(task: int, table: In, ids: In, y: Out, rows: Own) -> None:
    for t in range(lanes(y)):
        copy_row(at(rows, t), at(table, ids[task * lanes(y) + t]), len(y))
    from_columns(at(y, task), rows, len(y))


def clear(task: int, dtable: Out, rows: int) -> None:
    count = min(CLEARED_ROWS, rows - task * CLEARED_ROWS) * len(dtable)
    for i in range(0, count, PANEL):
        store_run(at(dtable, task * CLEARED_ROWS), i, splat(dtable, 0.0), count - i)


def scatter(task: int, dy: In, ids: In, dtable: Out, rows: Own, tokens: int) -> None:
    """A task takes PANEL channels of every token, in order."""
    c = task * PANEL
    count = min(PANEL, len(dy) - c)
    for start in range(0, tokens, PANEL):
        for t in range(PANEL):
            prefetch(at(dtable, ids[start + t]), c)
        to_columns(rows, at(dy, start // PANEL) + c, count)
        for t in range(min(PANEL, tokens - start)):
            row = at(dtable, ids[start + t])
            store_run(row, c, load_run(row, c, count) + load_run(at(rows, t), 0, PANEL), count)


@helper
def random_words(a: Vec, b: Vec, c: Vec, d: Vec, key0: int, key1: int) -> tuple[Vec, Vec, Vec, Vec]:
    """Philox4x32-10."""
    for _ in range(ROUNDS):
        first, second = high_product(a, MULTIPLIERS[0]), high_product(c, MULTIPLIERS[1])
        a, b, c, d = second ^ b ^ key0, c * MULTIPLIERS[1], first ^ d ^ key1, a * MULTIPLIERS[0]
        key0, key1 = key0 + KEY_STEPS[0], key1 + KEY_STEPS[1]
    return a, b, c, d


def drop(task: int, x: In, y: Out, counter: In, purpose: int, threshold: int, scale: float) -> None:
    """See `philox.dropout_keeps`."""
    x, y = at(x, task), at(y, task)
    token = lane_numbers(x) + (counter[3] + task * lanes(x))
    for group in range(0, len(x), 8):
        step, site = splat(x, counter[2]), splat(x, purpose)
        bits, second, third, fourth = random_words(splat(x, group // 8), token, step, site, counter[0], counter[1])
        for c in range(group, min(group + 8, len(x)), 2):
            low, high = bits & 0xFFFF, bits >> 16
            y[c] = select(low >= threshold, x[c] * scale, 0.0), select(high >= threshold, x[c + 1] * scale, 0.0)
            bits, second, third = second, third, fourth


@helper
def normalise(normed: Pointer, x: Pointer, squares: Vec, gain: Pointer, eps: float) -> None:
    r = rsqrt(squares / len(normed) + eps)
    for c in range(0, len(normed), 2):
        normed[c] = gain[c] * r * x[c], gain[c + 1] * r * x[c + 1]


@helper
def norm_factors(dnormed: Pointer, x: Pointer, gain: Pointer, eps: float) -> tuple[Vec, Vec]:
    """r and c of dx = r·(gain·dnormed - x·c)."""
    squares, along = splat(x, 0.0), splat(x, 0.0)
    for c in range(len(dnormed)):
        prefetch(x, c + AHEAD)
        squares += x[c] * x[c]
        along += gain[c] * dnormed[c] * x[c]
    r = rsqrt(squares / len(dnormed) + eps)
    return r, r * r * along / len(dnormed)


@helper
def term_sum(x: Pointer, y: Pointer, x_scale: float, y_scale: float, c: int) -> Vec:
    """A term whose scale is 0 is not read."""
    if x_scale and y_scale:
        return x_scale * x[c] + y_scale * y[c]
    return x_scale * x[c] if x_scale else y_scale * y[c]


def add_normalise(
    task: int, x: In, y: In, x_scale: float, y_scale: float, total: Out, normed: Out, gain: In, eps: float
) -> None:
    x, y, total = at(x, task), at(y, task), at(total, task)
    squares = splat(total, 0.0)
    for c in range(len(total)):
        prefetch(x, c + AHEAD)
        prefetch(total, c + AHEAD)
        value = term_sum(x, y, x_scale, y_scale, c)
        total[c] = value
        squares += value * value
    normalise(at(normed, task), total, squares, gain, eps)


def normalise_backward(
    task: int, dnormed: Out, dx: Out, x: In, gain: In, dgain: Out, eps: float, accumulate: int
) -> None:
    """dnormed is overwritten with dx as an operand. dgain has a row for each panel."""
    dnormed, dx, x, dgain = at(dnormed, task), at(dx, task), at(x, task), at(dgain, task)
    r, along = norm_factors(dnormed, x, gain, eps)
    for pair in range(0, len(x), 2):
        for c in range(pair, pair + 2):
            prefetch(dx, c + AHEAD)
            scaled = r * dnormed[c]
            dgain[c] = lane_sum(scaled * x[c])
            change = gain[c] * scaled - x[c] * (r * along)
            dx[c] = dx[c] + change if accumulate else change
        dnormed[pair] = dx[pair], dx[pair + 1]


def kept_scale(dropout: Dropout | None) -> float:
    return 1 / (1 - dropout.p) if dropout else 1.0


class Residual(Gradients):
    def gather(self, table: Tensor, ids: Tensor, y: Tensor) -> Tensor:
        self.launch(gather, y.count, table, ids, y, scratch_matrix(y.kind, y.lanes, y.width))
        return y

    def embed(self, table: Weight, tokens: Tensor, places: Places) -> Tensor:
        rows, dim = table.spec.shape
        y = panels(self.kind, dim, places.angles.shape[1], places.angles.lanes)
        return self.gather(table.slot(), self.as_ids(tokens, rows), y)

    def embed_backward(self, table: Weight, dy: Tensor, tokens: Tensor) -> None:
        dtable, accumulate = table.gradient()
        if not accumulate:
            self.launch(clear, ceil_div(dtable.count, CLEARED_ROWS), dtable, dtable.count)
        ids = self.as_ids(tokens, dtable.count)
        self.launch(scatter, ceil_div(dy.width, PANEL), dy, ids, dtable, self.square(), dy.shape[1])

    def masked(self, x: Tensor, dropout: Dropout | None, scale: float) -> Tensor:
        if dropout is None:
            return x
        y, threshold = x.like(), philox.dropout_threshold(dropout.p)
        self.launch(drop, x.count, x, y, dropout.counter, philox.DROPOUT + dropout.site, threshold, scale)
        return y

    def dropout(self, y: Tensor, dropout: Dropout | None) -> tuple[Tensor, float]:
        """The kept values, and their scale: whoever adds them up applies it, so that they are not rounded again."""
        return self.masked(y, dropout, 1.0), kept_scale(dropout)

    def dropout_backward(self, dy: Tensor, dropout: Dropout | None) -> Tensor:
        return self.masked(dy, dropout, kept_scale(dropout))

    def terms(self, terms: Sum) -> tuple[Tensor, Tensor, float, float]:
        """x, y and their scales. A missing term's is 0."""
        if terms.y is None:
            assert terms.x is not None
            return terms.x, terms.x.stand_in(self.kind), 1.0, 0.0
        y, scale = self.dropout(terms.y, terms.dropout)
        return terms.x or y.stand_in("f32"), y, float(terms.x is not None), scale

    def add_norm(self, terms: Sum, gain: Weight, eps: float) -> tuple[Tensor, Tensor]:
        x, y, *scales = self.terms(terms)
        total, normed = x.like(), y.like()
        self.launch(add_normalise, total.count, x, y, *scales, total, normed, gain.slot(), float(eps))
        return total, normed

    def add_norm_backward(
        self, dnormed: Tensor, dx: Tensor | None, x: Tensor, gain: Weight, eps: float, dropout: Dropout | None
    ) -> Gradient:
        total, dgain = dx or x.like(), matrix("f32", x.count, x.width)
        self.launch(normalise_backward, x.count, dnormed, total, x, gain.slot(), dgain, float(eps), bool(dx))
        self.add_rows(gain, dgain)
        return Gradient(total, self.dropout_backward(dnormed, dropout))

"""The embedding, dropout, the residual sum and RMSNorm. One task is one panel."""

from collections.abc import Sequence

from plait.ops import philox
from plait.ops.cpu.functions import rsqrt
from plait.ops.cpu.kernels.gradients import Gradients
from plait.ops.cpu.kernels.int8 import gather_rounded
from plait.ops.cpu.kernels.layouts import copy_row, from_columns, to_columns
from plait.ops.cpu.language import In, Out, Own, Pointer, Vec, helper
from plait.ops.cpu.processor import FEW_TOKENS, PANEL
from plait.ops.cpu.tensors import Tensor, ceil_div, matrix, panels, scratch_matrix
from plait.ops.cpu.vector import (
    at,
    high_product,
    lane_numbers,
    lane_sum,
    lanes,
    load_run,
    per_word,
    prefetch,
    select,
    splat,
    store_run,
    words,
)
from plait.ops.cpu.weights import Weight
from plait.ops.philox import KEY_STEPS, MULTIPLIERS, ROUNDS
from plait.ops.types import Dropout, Gradient, Layout, Sum, runs

CLEARED_ROWS = 256  # in one task
AHEAD = 32  # channels, for prefetching


def gather(task: int, table: In, ids: In, y: Out, rows: Own) -> None:
    for t in range(lanes(y)):
        copy_row(at(rows, t), at(table, ids[task * lanes(y) + t]), len(y))
    from_columns(at(y, task), rows, len(y))


def pick_tokens(task: int, x: In, tokens: In, y: Out, count: int, limit: int) -> None:
    for lane in range(lanes(y)):
        t = tokens[task * lanes(y) + lane] if task * lanes(y) + lane < count else limit
        source, target = words(at(x, t // lanes(x))) + t % lanes(x), words(at(y, task)) + lane
        for word in range(len(y) // per_word(y)):
            if t < limit:
                at(target, word)[0] = at(source, word)[0]
            else:
                at(target, word)[0] = 0.0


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
    r = rsqrt(squares / len(gain) + eps)
    for c in range(0, len(gain), 2):
        normed[c] = gain[c] * r * x[c], gain[c + 1] * r * x[c + 1]


@helper
def norm_factors(dnormed: Pointer, x: Pointer, gain: Pointer, eps: float) -> tuple[Vec, Vec]:
    """r and c of dx = r·(gain·dnormed - x·c)."""
    squares, along = splat(x, 0.0), splat(x, 0.0)
    for c in range(len(gain)):
        prefetch(x, c + AHEAD)
        squares += x[c] * x[c]
        along += gain[c] * dnormed[c] * x[c]
    r = rsqrt(squares / len(gain) + eps)
    return r, r * r * along / len(gain)


@helper
def term_sum(x: Pointer, y: Pointer, x_scale: float, y_scale: float, c: int) -> Vec:
    """A term whose scale is 0 is not read."""
    if x_scale and y_scale:
        return x_scale * x[c] + y_scale * y[c]
    return x_scale * x[c] if x_scale else y_scale * y[c]


def add(task: int, x: In, y: In, x_scale: float, y_scale: float, streams: Out) -> None:
    x, y, streams = at(x, task), at(y, task), at(streams, task)
    for c in range(len(x)):
        value = term_sum(x, y, x_scale, y_scale, c)
        for channel in range(c, len(streams), len(x)):
            streams[channel] = value


def add_backward(task: int, streams: In, x: Out, y: Out, scale: float) -> None:
    x, y, streams = at(x, task), at(y, task), at(streams, task)
    for c in range(0, len(x), 2):
        a, b = splat(x, 0.0), splat(x, 0.0)
        for channel in range(c, len(streams), len(x)):
            a, b = a + scale * streams[channel], b + scale * streams[channel + 1]
        x[c] = a, b
        y[c] = a, b


def copy_channels(task: int, x: In, y: Out, first: int) -> None:
    for c in range(first, len(x), 2):
        at(y, task)[c] = at(x, task)[c], at(x, task)[c + 1]


def norm(task: int, x: In, y: Out, gain: In, eps: float, first: int, end: int) -> None:
    for start in range(first, end, len(gain)):
        group, squares = at(x, task) + start, splat(x, 0.0)
        for c in range(len(gain)):
            squares += group[c] * group[c]
        normalise(at(y, task) + start, group, squares, gain, eps)


def norm_backward(task: int, dy: In, x: In, dx: Out, gain: In, dgain: Out, eps: float, first: int, end: int) -> None:
    """dgain has a row for each panel and group, or the length 0."""
    for start in range(first, end, len(gain)):
        d, group, out = at(dy, task) + start, at(x, task) + start, at(dx, task) + start
        r, along = norm_factors(d, group, gain, eps)
        for c in range(len(gain) if len(dgain) else 0):
            at(dgain, (task * (end - first) + start - first) // len(gain))[c] = lane_sum(r * d[c] * group[c])
        for c in range(0, len(gain), 2):
            out[c] = r * (gain[c] * d[c] - group[c] * along), r * (gain[c + 1] * d[c + 1] - group[c + 1] * along)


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
    """dnormed is overwritten with dx in the compute type. dgain has a row for each panel, or the length 0."""
    dnormed, dx, x, dgain = at(dnormed, task), at(dx, task), at(x, task), at(dgain, task)
    r, along = norm_factors(dnormed, x, gain, eps)
    for pair in range(0, len(x), 2):
        for c in range(pair, pair + 2):
            prefetch(dx, c + AHEAD)
            scaled = r * dnormed[c]
            if len(dgain):
                dgain[c] = lane_sum(scaled * x[c])
            change = gain[c] * scaled - x[c] * (r * along)
            dx[c] = dx[c] + change if accumulate else change
        dnormed[pair] = dx[pair], dx[pair + 1]


def gradient_rows(gain: Weight, rows: int) -> Tensor:
    parts = matrix("f32", rows, *gain.spec.shape)
    return parts if gain.spec.trains else parts.absent()


def panel_width(layout: Layout) -> int:
    return 1 if layout.past and layout.batch * layout.length < FEW_TOKENS else PANEL


def kept_scale(dropout: Dropout | None) -> float:
    return 1 / (1 - dropout.p) if dropout else 1.0


class Residual(Gradients):
    def gather(self, table: Tensor, ids: Tensor, y: Tensor) -> Tensor:
        self.launch(gather, y.count, table, ids, y, scratch_matrix(y.kind, y.lanes, y.width))
        return y

    def embed(self, table: Weight, tokens: Tensor, layout: Layout) -> Tensor:
        rows, dim = table.spec.shape
        y = panels(self.kind, dim, layout.batch * layout.length, panel_width(layout))
        if table.scales:
            scratch = scratch_matrix(y.kind, y.lanes, dim), scratch_matrix("f32", 1, dim + PANEL)
            self.launch(gather_rounded, y.count, table.value, table.scales, self.as_ids(tokens, rows), y, *scratch)
            return y
        return self.gather(table.value, self.as_ids(tokens, rows), y)

    def embed_backward(self, table: Weight, dy: Tensor, tokens: Tensor) -> None:
        dtable, accumulate = table.gradient()
        if not accumulate:
            self.launch(clear, ceil_div(dtable.count, CLEARED_ROWS), dtable, dtable.count)
        ids = self.as_ids(tokens, dtable.count)
        self.launch(scatter, ceil_div(dy.width, PANEL), dy, ids, dtable, self.square(), dy.shape[1])

    def pick(self, x: Tensor, tokens: Tensor, lanes: int | None = None) -> Tensor:
        (count,), limit = tokens.shape, x.shape[1]
        y = panels(x.kind, x.width, count, lanes or (1 if count < FEW_TOKENS else PANEL))
        self.launch(pick_tokens, y.count, x, self.as_ids(tokens, limit + 1), y, count, limit)
        return y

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

    def add(self, terms: Sum, copies: int = 1, scale: float = 1.0) -> Tensor:
        x, y, x_scale, y_scale = self.terms(terms)
        streams = x.like(channels=copies * x.width)
        self.launch(add, streams.count, x, y, scale * x_scale, scale * y_scale, streams)
        return streams

    def add_backward(self, d: Tensor, copies: int = 1, scale: float = 1.0, dropout: Dropout | None = None) -> Gradient:
        dx, dy = (d.like(kind, d.width // copies) for kind in ("f32", self.kind))
        self.launch(add_backward, d.count, d, dx, dy, float(scale))
        return Gradient(dx, self.dropout_backward(dy, dropout))

    def norm(self, x: Tensor, gains: Sequence[Weight], eps: float) -> Tensor:
        y = x.like(self.kind)
        for gain, first, end in runs(gains):
            self.launch(norm, x.count, x, y, gain.value, float(eps), first, end)
        if end < x.width:
            self.launch(copy_channels, x.count, x, y, end)
        return y

    def norm_backward(self, dy: Tensor, x: Tensor, gains: Sequence[Weight], eps: float) -> Tensor:
        dx = x.like()
        for gain, first, end in runs(gains):
            dgain = gradient_rows(gain, x.count * (end - first) // gain.value.width)
            self.launch(norm_backward, x.count, dy, x, dx, gain.value, dgain, float(eps), first, end)
            self.add_rows(gain, dgain)
        if end < x.width:
            self.launch(copy_channels, x.count, dy, dx, end)
        return dx

    def add_norm(self, terms: Sum, gain: Weight, eps: float) -> tuple[Tensor, Tensor]:
        x, y, *scales = self.terms(terms)
        total, normed = x.like(), y.like()
        self.launch(add_normalise, total.count, x, y, *scales, total, normed, gain.value, float(eps))
        return total, normed

    def add_norm_backward(
        self, dnormed: Tensor, dx: Tensor | None, x: Tensor, gain: Weight, eps: float, dropout: Dropout | None
    ) -> Gradient:
        total, dgain = dx or x.like(), gradient_rows(gain, x.count)
        self.launch(normalise_backward, x.count, dnormed, total, x, gain.value, dgain, float(eps), bool(dx))
        self.add_rows(gain, dgain)
        return Gradient(total, self.dropout_backward(dnormed, dropout))

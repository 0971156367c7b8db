"""The output head with its softmax. Logits exist a block at a time, and their gradient for a few panels at a time."""

import math
from dataclasses import replace
from functools import cache

from plait.ops.cpu.functions import INFINITY, exp, exp_for, log, maximum
from plait.ops.cpu.kernels.int8 import DITHERED, NEAREST
from plait.ops.cpu.kernels.products import Factors, Grid, Products, block, project_block, share, unscaled
from plait.ops.cpu.language import ITEM_BYTES, In, Out, Own
from plait.ops.cpu.matrices import transpose
from plait.ops.cpu.processor import BLOCK, PANEL
from plait.ops.cpu.tensors import Rounded, Tensor, ceil_div, flat_array, panels, round_up
from plait.ops.cpu.vector import as_bits, at, from_bits, lanes, prefetch, select, splat
from plait.ops.cpu.weights import Weight
from plait.ops.types import Product

SLICE_BYTES = 8 << 20  # of the logits' gradient at a time, within the last cache
SLICE_TOKENS = 256  # at least, for each pass over the head's gradient
CHUNK_ROWS = 2048  # of the head at a time on the way back, so that a frozen one is never held transposed
LARGEST, TOTAL, TARGET, TOP, BEST, FACTS = range(6)  # what is kept of each block of logits; FACTS counts them


def project_logits(task: int, grid: Grid, factors: In, y: Out, block: Own) -> None:
    """y has a row for each token."""
    first_panel, end_panel, first, end = share(task, grid)
    for p in range(first_panel, end_panel):
        for row in range(first, end, BLOCK):
            rows, token = min(BLOCK, end - row), p * lanes(block)
            project_block(block, factors, p, row, rows, grid)
            transpose(at(y, token) + row, block, rows, min(lanes(block), grid[4] - token))


def project_exponentiate(
    task: int, grid: Grid, factors: In, targets: In, powers: Out, facts: Out, logits: Own, shared: float, training: int
) -> None:
    """In training, `powers` gets exp(logit - its block's largest). Otherwise the facts name each block's best row."""
    first_panel, end_panel, first, end = share(task, grid)
    for p in range(first_panel, end_panel):
        for row in range(first, end, BLOCK):
            rows, out, found = min(BLOCK, end - row), at(powers, p) + row, at(facts, p) + row // BLOCK * FACTS
            project_block(logits, factors, p, row, rows, grid)
            if not training:
                top, best = logits[0], splat(logits, row)
                for r in range(1, rows):
                    top, best = maximum(top, logits[r]), select(logits[r] > top, row + r, best)
                found[TOP] = top, from_bits(best)
            if row + rows == grid[1]:
                logits[rows - 1] += shared
                logits[rows] = -INFINITY  # completes a pair
            largest, total, target = splat(logits, -1e30), splat(logits, 0.0), at(targets, p)[0]
            picked = total
            for r in range(rows):
                largest = maximum(largest, logits[r])
                picked = select(target == row + r, logits[r], picked)
            for r in range(0, rows, 2):
                a, b = exp_for(powers, logits[r] - largest), exp_for(powers, logits[r + 1] - largest)
                total += a + b
                if training:
                    out[r] = a, b
            found[LARGEST] = largest, total
            found[TARGET] = picked


def log_softmax(task: int, facts: In, log_probs: Out, log_sums: Out, best: Out, training: int) -> None:
    facts = at(facts, task)
    largest, total, picked = facts[LARGEST], splat(facts, 0.0), splat(facts, 0.0)
    for i in range(0, len(facts), FACTS):
        largest = maximum(largest, facts[i + LARGEST])
        picked += facts[i + TARGET]
    for i in range(0, len(facts), FACTS):
        total += facts[i + TOTAL] * exp(facts[i + LARGEST] - largest)
    at(log_probs, task)[0] = picked - largest - log(total)
    at(log_sums, task)[0] = largest, total
    if not training:
        top, row = facts[TOP], as_bits(facts[BEST])
        for i in range(0, len(facts), FACTS):
            top, row = maximum(top, facts[i + TOP]), select(facts[i + TOP] > top, as_bits(facts[i + BEST]), row)
        at(best, task)[0] = row


def logit_gradient(
    task: int, grid: Grid, powers: Out, facts: In, log_sums: In, log_probs: In, targets: In, weights: In
) -> None:
    """weight·(p - onehot), in place. The target's own p comes from its log, unrounded."""
    first_panel, end_panel, first, end = share(task, grid)
    for p in range(first_panel, end_panel):
        weight, target, out = at(weights, p)[0], at(targets, p)[0], at(powers, p)
        own = weight * (exp(at(log_probs, p)[0]) - 1)
        largest, share_of = at(log_sums, p)[0], weight / at(log_sums, p)[1]
        for row in range(first, end, BLOCK):
            factor = share_of * exp(at(facts, p)[row // BLOCK * FACTS + LARGEST] - largest)
            for r in range(row, min(row + BLOCK, end), 2):
                prefetch(out, r + BLOCK)
                out[r] = select(target == r, own, out[r] * factor), select(target == r + 1, own, out[r + 1] * factor)


def project_chunk(task: int, grid: Grid, factors: In, total: Out, y: Out, block: Own, later: int, last: int) -> None:
    """One chunk's term of a deep product. The last one rounds the total into y."""
    first_panel, end_panel, first, end = share(task, grid)
    for p in range(first_panel, end_panel):
        for row in range(first, end, BLOCK):
            rows, sums, out = min(BLOCK, end - row), at(total, p) + row, at(y, p) + row
            project_block(block, factors, p, row, rows, grid)
            for r in range(0, rows, 2):
                pair = (sums[r] + block[r], sums[r + 1] + block[r + 1]) if later else (block[r], block[r + 1])
                if last:
                    out[r] = pair
                else:
                    sums[r] = pair


class Head(Products):
    def logits(self, head: Weight, x: Tensor) -> Tensor:
        y = panels("f32", head.spec.shape[0], x.shape[1], lanes=1)
        self.project(project_logits, self.factors(Product(head, x)), replace(y, lanes=0), block(x))
        return y

    def softmax(
        self, factors: Factors, targets: Tensor, log_probs: Tensor, shared: float, powers: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Fills `log_probs` and, in training, `powers`. Returns the facts, the log-sums' parts, and the best rows."""
        x = factors.x
        facts, log_sums = x.like("f32", ceil_div(factors.w.count, BLOCK) * FACTS), x.like("f32", 2)
        best, unused = flat_array("i32", x.shape[1]), facts.stand_in(self.kind)
        args = targets, powers or unused, facts, replace(block(x), width=BLOCK + 1), float(shared), bool(powers)
        self.project(project_exponentiate, factors, *args)
        self.launch(log_softmax, x.count, facts, log_probs, log_sums, best.per_token(x.lanes), bool(powers))
        return facts, log_sums, best

    def score(self, head: Weight, x: Tensor, targets: Tensor, shared: float) -> tuple[Tensor, Tensor]:
        factors, log_probs = self.factors(Product(head, x)), flat_array("f32", x.shape[1])
        targets = self.as_ids(targets, factors.w.count).per_token(x.lanes)
        return log_probs, self.softmax(factors, targets, log_probs.per_token(x.lanes), shared, None)[2]

    def slice_panels(self, count: int, rows: int) -> int:
        tokens = max(SLICE_BYTES * ceil_div(self.threads, 2) // (rows * ITEM_BYTES[self.kind]), SLICE_TOKENS)
        return ceil_div(count, ceil_div(count * PANEL, round_up(tokens, SLICE_TOKENS)))

    def working_bytes(self, tokens: int, head: tuple[int, int], largest: tuple[int, ...], trains: bool) -> int:
        width, rounds = ITEM_BYTES[self.kind], self.precision == "int8"
        copies = 2 if rounds else width * (1 + (self.kind != "f32"))  # bytes for each value, as it is and transposed
        logits = self.slice_panels(ceil_div(tokens, PANEL), head[0]) * PANEL * head[0] * (width + 4 * FACTS / BLOCK)
        return int(logits) + math.prod(head) * (copies if trains else rounds) + 2 * copies * math.prod(largest)

    def cross_entropy(
        self, head: Weight, x: Tensor, targets: Tensor, loss_weights: Tensor, shared: float
    ) -> tuple[Tensor, Tensor]:
        w, way, rows = self.left(head, False, x.shape[1]), self.way_for(head), head.spec.shape[0]

        def transposed(start: int) -> Rounded:
            chunk = head.value.part(start, min(CHUNK_ROWS, rows - start))
            return unscaled(self.transposed(chunk)) if way is None else self.rounded_columns(chunk, NEAREST)

        chunk_at = cache(transposed) if head.spec.trains else transposed
        log_probs, dx = flat_array("f32", x.shape[1]), x.like()
        by_token = [tensor.per_token(PANEL) for tensor in (log_probs, self.as_ids(targets, rows), loss_weights)]
        step = self.slice_panels(x.count, rows)
        for first in range(0, x.count, step):
            count = min(step, x.count - first)
            part = replace(x.part(first, count), shape=(x.width, count * PANEL))
            logs, ids, scales = (tensor.part(first, count) for tensor in by_token)
            dlogits = part.like(channels=round_up(rows, 2))
            facts, log_sums, _ = self.softmax(self.joined(w, part, x.width, way), ids, logs, shared, dlogits)
            self.launch(logit_gradient, *self.grid(part, rows), dlogits, facts, log_sums, logs, ids, scales)
            self.add_gradient(head, dlogits, part, dithered=True)
            sums = part.like("f32"), dx.part(first, count), block(x)
            for start in range(0, rows, CHUNK_ROWS):
                later = replace(dlogits, offset=start * PANEL * ITEM_BYTES[self.kind])
                channels = min(CHUNK_ROWS, dlogits.width - start)
                factors = self.joined(chunk_at(start), later, channels, None if way is None else DITHERED)
                self.project(project_chunk, factors, *sums, start, start + CHUNK_ROWS >= rows)
        return log_probs, dx

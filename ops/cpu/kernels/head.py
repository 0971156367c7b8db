"""The output head with its softmax. Logits exist a block at a time, and their gradient for a few panels at a time."""

from dataclasses import replace

from plait.ops.cpu.functions import INFINITY, exp, exp_for, log, maximum
from plait.ops.cpu.kernels.projections import Grid, Projections, block, flops, project_block, share
from plait.ops.cpu.language import ITEM_BYTES, In, Out, Own
from plait.ops.cpu.matrices import cell, transpose
from plait.ops.cpu.processor import BLOCK, PANEL
from plait.ops.cpu.tensors import Tensor, Weight, ceil_div, flat_array, panels, round_up
from plait.ops.cpu.vector import as_bits, at, from_bits, lanes, per_word, prefetch, select, splat

SLICE_BYTES = 8 << 20  # of the logits' gradient at a time, within the last cache
SLICE_TOKENS = 256  # at least, for each pass over the head's gradient
LARGEST, TOTAL, TARGET, TOP, BEST, FACTS = range(6)  # what is kept of each block of logits; FACTS counts them


def pick_token(task: int, x: In, tokens: In, y: Out) -> None:
    column = cell(at(x, tokens[task] // lanes(x)), 0, tokens[task] % lanes(x))
    transpose(at(y, task), column, len(x) // per_word(x), 1)


def project_logits(task: int, grid: Grid, w: In, x: In, y: Out) -> None:
    first_panel, end_panel, first, end = share(task, grid)
    for p in range(first_panel, end_panel):
        project_block(at(y, p) + first, at(w, first), x, p, end - first, grid)


def project_exponentiate(
    task: int, grid: Grid, w: In, x: In, targets: In, powers: Out, facts: Out, logits: Own, shared: float, training: int
) -> None:
    """In training, `powers` gets exp(logit - its block's largest). Otherwise the facts name each block's best row."""
    first_panel, end_panel, first, end = share(task, grid)
    for p in range(first_panel, end_panel):
        for row in range(first, end, BLOCK):
            rows, out, found = min(BLOCK, end - row), at(powers, p) + row, at(facts, p) + row // BLOCK * FACTS
            project_block(logits, at(w, row), x, p, rows, grid)
            if not training:
                top, best = logits[0], splat(x, row)
                for r in range(1, rows):
                    top, best = maximum(top, logits[r]), select(logits[r] > top, row + r, best)
                found[TOP] = top, from_bits(best)
            if row + rows == grid[1]:
                logits[rows - 1] += shared
                logits[rows] = -INFINITY  # completes a pair
            largest, total, picked, target = splat(x, -1e30), splat(x, 0.0), splat(x, 0.0), at(targets, p)[0]
            for r in range(rows):
                largest = maximum(largest, logits[r])
                picked = select(target == row + r, logits[r], picked)
            for r in range(0, rows, 2):
                a, b = exp_for(x, logits[r] - largest), exp_for(x, logits[r + 1] - largest)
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


class Head(Projections):
    def pick(self, x: Tensor, tokens: Tensor) -> Tensor:
        y = panels(x.kind, x.width, tokens.shape[0], lanes=1)
        self.launch(pick_token, y.count, x, self.as_ids(tokens, x.shape[1]), y)
        return y

    def logits(self, head: Weight, x: Tensor) -> Tensor:
        w = self.operand(head)
        y = x.like("f32", w.count)
        self.launch(project_logits, *self.grid(x, w.count), w, x, y, flops=flops(w, x))
        return y

    def softmax(
        self, w: Tensor, x: Tensor, targets: Tensor, log_probs: Tensor, shared: float, powers: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Fills `log_probs` and, in training, `powers`. Returns the facts, the log-sums' parts, and the best rows."""
        facts, log_sums = x.like("f32", ceil_div(w.count, BLOCK) * FACTS), x.like("f32", 2)
        best, unused = flat_array("i32", x.shape[1]), facts.stand_in(self.kind)
        args = w, x, targets, powers or unused, facts, replace(block(x), width=BLOCK + 1), float(shared), bool(powers)
        self.launch(project_exponentiate, *self.grid(x, w.count), *args, flops=flops(w, x))
        self.launch(log_softmax, x.count, facts, log_probs, log_sums, best.per_token(x.lanes), bool(powers))
        return facts, log_sums, best

    def score(self, head: Weight, x: Tensor, targets: Tensor, shared: float) -> tuple[Tensor, Tensor]:
        w, log_probs = self.operand(head), flat_array("f32", x.shape[1])
        targets = self.as_ids(targets, w.count).per_token(x.lanes)
        return log_probs, self.softmax(w, x, targets, log_probs.per_token(x.lanes), shared, None)[2]

    def cross_entropy(
        self, head: Weight, x: Tensor, targets: Tensor, weights: Tensor, shared: float
    ) -> tuple[Tensor, Tensor]:
        w, transposed = self.operand(head), self.transposed_operand(head)
        log_probs, dx = flat_array("f32", x.shape[1]), x.like()
        by_token = [tensor.per_token(PANEL) for tensor in (log_probs, self.as_ids(targets, w.count), weights)]
        tokens = max(SLICE_BYTES * ceil_div(self.threads, 2) // (w.count * ITEM_BYTES[self.kind]), SLICE_TOKENS)
        step = ceil_div(x.count, ceil_div(x.count * PANEL, round_up(tokens, SLICE_TOKENS)))
        for first in range(0, x.count, step):
            count = min(step, x.count - first)
            part = replace(x.part(first, count), shape=(x.width, count * PANEL))
            logs, ids, scales = (tensor.part(first, count) for tensor in by_token)
            dlogits = part.like(channels=round_up(w.count, 2))
            facts, log_sums, _ = self.softmax(w, part, ids, logs, shared, dlogits)
            self.launch(logit_gradient, *self.grid(part, w.count), dlogits, facts, log_sums, logs, ids, scales)
            self.multiply(transposed, dlogits, dx.part(first, count))
            self.add_product(head, dlogits, part)
        return log_probs, dx

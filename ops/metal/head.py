"""The output head with its softmax, a chunk of tokens at a time."""

import math
from collections.abc import Callable, Iterator

import mlx.core as mx

from plait.ops.metal.products import Products
from plait.ops.metal.weights import Weight
from plait.ops.types import Product

LOGITS_AT_ONCE = 1 << 21  # so that [T, V] never exists
FEWEST_TOKENS = 64  # in a chunk, or reading the head would take longer than multiplying by it


def softmax(logits: mx.array, targets: mx.array, shared: float) -> tuple[mx.array, mx.array]:
    """The probabilities [T, V] and the targets' log-probabilities [T], with `shared` added to the last row's logit."""
    top, last = logits.max(axis=1, keepdims=True), logits.shape[1] - 1

    def shifted(logits: mx.array, rows: mx.array) -> mx.array:
        return logits - top + shared * (rows == last) if shared else logits - top

    odds, ids = mx.exp(shifted(logits, mx.arange(last + 1))), targets[:, None]
    total = odds.sum(axis=1, keepdims=True)
    return odds / total, (shifted(mx.take_along_axis(logits, ids, axis=1), ids) - mx.log(total))[:, 0]


def chunk_tokens(rows: int) -> int:
    return max(FEWEST_TOKENS, LOGITS_AT_ONCE // rows)


def chunks(x: mx.array, head: Weight, wait_for: Callable[[], list[mx.array]]) -> Iterator[tuple[slice, mx.array]]:
    """Runs of x's tokens. Each waits for the results of the one before, or MLX would hold all their logits at once."""
    size = chunk_tokens(head.spec.shape[0])
    for first in range(0, len(x), size):
        chunk = slice(first, first + size)
        yield chunk, mx.depends(x[chunk], wait_for()) if first else x[chunk]


class Head(Products):
    def working_bytes(self, tokens: int, head: tuple[int, int], largest: tuple[int, ...], trains: bool) -> int:
        """MLX allocates for the ops that it has queued: several chunks of the head, products of a block, or updates."""
        chunk = min(tokens, chunk_tokens(head[0]))
        in_head = min(tokens / chunk, 4.5) * (3 * chunk * head[0] + math.prod(head) * trains)
        return int(4 * max(in_head, 8 * tokens * largest[0], 24 * math.prod(largest) * trains))

    def pick(self, x: mx.array, tokens: mx.array) -> mx.array:
        return mx.where(tokens[:, None] < len(x), x[mx.minimum(tokens, len(x) - 1)], 0)

    def logits(self, head: Weight, x: mx.array) -> mx.array:
        return self.multiply(Product(head, x)).astype(mx.float32)

    def score(self, head: Weight, x: mx.array, targets: mx.array, shared: float) -> tuple[mx.array, mx.array]:
        scores: list[mx.array] = []
        best: list[mx.array] = []
        for chunk, piece in chunks(x, head, lambda: [scores[-1], best[-1]]):
            logits = self.logits(head, piece)
            scores.append(softmax(logits, targets.flatten()[chunk], shared)[1])
            best.append(mx.argmax(logits, axis=1).astype(mx.int32))
        return mx.concatenate(scores), mx.concatenate(best)

    def cross_entropy(
        self, head: Weight, x: mx.array, targets: mx.array, loss_weights: mx.array, shared: float
    ) -> tuple[mx.array, mx.array]:
        scores: list[mx.array] = []
        dx: list[mx.array] = []
        rows = mx.arange(head.spec.shape[0])
        for chunk, piece in chunks(x, head, lambda: [scores[-1], dx[-1], *head.gradients()]):
            ids = targets.flatten()[chunk]
            p, log_p = softmax(self.logits(head, piece), ids, shared)
            dlogits = (p - (rows == ids[:, None])) * loss_weights.flatten()[chunk, None]
            scores.append(log_p)
            dx.append(self.multiply(Product(head, dlogits.astype(self.dtype), transposed=True)))
            self.add_gradient(head, dlogits.astype(self.dtype), piece)
        return mx.concatenate(scores), mx.concatenate(dx)

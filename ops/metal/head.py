"""The output head with its softmax, a chunk of tokens at a time."""

import math
from collections.abc import Callable, Iterator

import mlx.core as mx

from plait.ops.metal.products import Products
from plait.ops.metal.weights import Weight
from plait.ops.types import (
    Product,
)

LOGITS_AT_ONCE = 1 << 25  # so that [T, V] never exists


def log_softmax(logits: mx.array, shared: float) -> mx.array:
    """[T, V], with `shared` added to the last row's logit."""
    logits = logits - logits.max(axis=1, keepdims=True)  # or large logits would round the log-sum-exp
    if shared:
        rows = logits.shape[1]
        logits = logits + shared * (mx.arange(rows) == rows - 1)
    return logits - mx.logsumexp(logits, axis=1, keepdims=True)


def at_targets(rows: mx.array, targets: mx.array) -> mx.array:
    return mx.take_along_axis(rows, targets[:, None], axis=1)[:, 0]


def chunks(x: mx.array, head: Weight, wait_for: Callable[[], list[mx.array]]) -> Iterator[tuple[slice, mx.array]]:
    """Runs of x's tokens. Each waits for the results of the one before, or MLX would hold all their logits at once."""
    size = max(1, LOGITS_AT_ONCE // head.spec.shape[0])
    for first in range(0, len(x), size):
        chunk = slice(first, first + size)
        yield chunk, mx.depends(x[chunk], wait_for()) if first else x[chunk]


class Head(Products):
    def working_bytes(self, tokens: int, head: tuple[int, int], largest: tuple[int, ...], trains: bool) -> int:
        return 3 * 4 * min(tokens * head[0], LOGITS_AT_ONCE) + 2 * 4 * math.prod(head) * trains

    def pick(self, x: mx.array, tokens: mx.array) -> mx.array:
        return mx.where(tokens[:, None] < len(x), x[mx.minimum(tokens, len(x) - 1)], 0)

    def logits(self, head: Weight, x: mx.array) -> mx.array:
        return self.multiply(Product(head, x)).astype(mx.float32)

    def score(self, head: Weight, x: mx.array, targets: mx.array, shared: float) -> tuple[mx.array, mx.array]:
        scores: list[mx.array] = []
        best: list[mx.array] = []
        for chunk, piece in chunks(x, head, lambda: [scores[-1], best[-1]]):
            logits = self.logits(head, piece)
            scores.append(at_targets(log_softmax(logits, shared), targets.flatten()[chunk]))
            best.append(mx.argmax(logits, axis=1).astype(mx.int32))
        return mx.concatenate(scores), mx.concatenate(best)

    def cross_entropy(
        self, head: Weight, x: mx.array, targets: mx.array, loss_weights: mx.array, shared: float
    ) -> tuple[mx.array, mx.array]:
        scores: list[mx.array] = []
        dx: list[mx.array] = []
        rows = mx.arange(head.spec.shape[0])
        for chunk, piece in chunks(x, head, lambda: [scores[-1], dx[-1], *head.gradients()]):
            ids, log_p = targets.flatten()[chunk], log_softmax(self.logits(head, piece), shared)
            dlogits = (mx.exp(log_p) - (rows == ids[:, None])) * loss_weights.flatten()[chunk, None]
            scores.append(at_targets(log_p, ids))
            dx.append(self.multiply(Product(head, dlogits.astype(self.dtype), transposed=True)))
            self.add_gradient(head, dlogits.astype(self.dtype), piece)
        return mx.concatenate(scores), mx.concatenate(dx)

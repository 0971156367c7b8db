"""The pure functions behind the ops. Activations are [T, channels] here, since MLX's fused ops take the last axis.

Arrays are sliced and never `mx.split`: MLX 0.32 can fail to compile a graph that splits one array twice.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx

from plait.ops import philox
from plait.ops.interface import NEWTON_SCHULZ, ROUTER_EPS, Activation, Dropout, Layout, Router


def pull_back(function: Callable[..., mx.array], inputs: Sequence[mx.array], dy: mx.array) -> list[mx.array]:
    """The gradients of `function`'s inputs. In a compiled step, MLX merges the repeated forward pass with the first."""
    return mx.vjp(function, list(inputs), [dy])[1]


def drop(y: mx.array, dropout: Dropout | None) -> mx.array:
    """dropout(y) in fp32, with the bits of `philox.dropout_keeps`. It is its own backward pass."""
    y = y.astype(mx.float32)
    if dropout is None:
        return y
    tokens, channels = y.shape
    key0, key1, step, first_token = dropout.counter.astype(mx.uint64)
    group = mx.arange(-(-channels // 8), dtype=mx.uint64)
    token = mx.arange(tokens, dtype=mx.uint64)[:, None] + first_token
    purpose = mx.array([philox.DROPOUT + dropout.site], mx.uint64)  # a scalar would be baked into a kernel per site
    words = mx.stack(list(philox.philox((group, token, step, purpose), (key0, key1))), axis=-1).astype(mx.uint32)
    bits = words.view(mx.uint16).reshape(tokens, -1)[:, :channels].astype(mx.int32)
    return mx.where(bits >= philox.dropout_threshold(dropout.p), y / (1 - dropout.p), 0)


def gelu(x: mx.array) -> mx.array:
    """½x(1 + tanh u) = x·σ(2u)."""
    return x * mx.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


def halves(product: mx.array, kind: Activation) -> list[mx.array]:
    """The gate and the up projection, each [T, H]; gelu has only the one."""
    hidden = product.shape[1] // 2
    return [product] if kind == "gelu" else [product[:, :hidden], product[:, hidden:]]


def activate(gate: mx.array, up: mx.array | float = 1.0, *, kind: Activation) -> mx.array:
    x = gate.astype(mx.float32)
    return ((x * mx.sigmoid(x) if kind == "swiglu" else gelu(x)) * up).astype(gate.dtype)


class Places(NamedTuple):
    layout: Layout
    mask: mx.array | str  # which keys each query sees: bool [B or 1, 1, S, keys], or "causal"


def attention_mask(layout: Layout) -> mx.array | str:
    if layout.past is None and layout.starts is None:
        return "causal"
    keys, queries = mx.arange(layout.capacity or layout.length), mx.arange(layout.length).reshape(1, 1, -1, 1)
    seen = keys <= (queries if layout.past is None else queries + layout.past)
    return seen if layout.starts is None else seen & (keys >= layout.starts[:, None, :, None])


def split_heads(x: mx.array, layout: Layout) -> mx.array:
    """[T, heads·size] -> [B, heads, S, size]."""
    return x.reshape(layout.batch, layout.length, -1, layout.heads.size).swapaxes(1, 2)


def join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(2).flatten(0, 1)


def split_qkv(qkv: mx.array, layout: Layout) -> list[mx.array]:
    heads, (query, kv, _, _) = split_heads(qkv, layout), layout.heads
    return [heads[:, :query], heads[:, query : query + kv], heads[:, query + kv :]]


def rotate(qkv: Sequence[mx.array], layout: Layout, direction: float) -> mx.array:
    """RoPE on the queries and keys, or with direction -1 its inverse; the three are joined as [T, channels]."""
    (q, k, v), heads = qkv, layout.heads
    offset = 0 if layout.past is None else layout.past[0]
    q, k = (
        mx.fast.rope(x, heads.size, traditional=True, base=heads.rope_theta, scale=direction, offset=offset)
        for x in (q, k)
    )
    return mx.concatenate([join_heads(x) for x in (q, k, v)], axis=1)


def attend(q: mx.array, k: mx.array, v: mx.array, mask: mx.array | str) -> mx.array:
    return join_heads(mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=mask))


def split_streams(streams: mx.array, n: int) -> mx.array:
    """[T, nD] -> [T, n, D]."""
    return streams.reshape(len(streams), n, -1)


def split_coefficients(coefficients: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """[T, n(n+2)] -> pre [T, n, 1], post [T, n, 1] and mix [T, n, n]."""
    n = math.isqrt(coefficients.shape[1])
    return coefficients[:, :n, None], coefficients[:, n : 2 * n, None], coefficients[:, 2 * n :].reshape(-1, n, n)


def route(streams: mx.array, weight: mx.array, bias: mx.array, router: Router) -> mx.array:
    """[T, nD] -> the coefficients [T, n(n+2)]."""
    pre, post, mix = split_coefficients(mx.fast.rms_norm(streams, None, ROUTER_EPS) @ weight.T + bias)
    for _ in range(2 * router.iters):  # rows, then columns: the fused log-sum-exp takes the last axis
        mix = (mix - mx.logsumexp(mix, axis=-1, keepdims=True)).swapaxes(1, 2)
    return mx.concatenate([x.flatten(1) for x in (mx.sigmoid(pre), 2 * mx.sigmoid(post), mx.exp(mix))], axis=1)


def gather(streams: mx.array, coefficients: mx.array, gain: mx.array, router: Router, eps: float) -> mx.array:
    """RMSNorm(pre_scale·Σ pre_s·r_s), [T, D]."""
    pre, _, _ = split_coefficients(coefficients)
    return mx.fast.rms_norm((router.pre_scale * pre * split_streams(streams, router.streams)).sum(1), gain, eps)


def mixed(mix: mx.array, streams: mx.array) -> mx.array:
    """Σ_j mix_ij·r_j, [T, n, D]. Elementwise terms compile to one kernel; n×n is too small for a matrix product."""
    n = mix.shape[1]
    r = split_streams(streams, n)
    first, *others = (mix[:, :, j : j + 1] * r[:, j : j + 1] for j in range(n))
    return sum(others, first)


def log_softmax(logits: mx.array, shared: float) -> mx.array:
    """[T, V], with `shared` added to the last row's logit."""
    logits = logits - logits.max(axis=1, keepdims=True)  # or large logits would round the log-sum-exp
    if shared:
        rows = logits.shape[1]
        logits = logits + shared * (mx.arange(rows) == rows - 1)
    return logits - mx.logsumexp(logits, axis=1, keepdims=True)


def pick(rows: mx.array, targets: mx.array) -> mx.array:
    return mx.take_along_axis(rows, targets[:, None], axis=1)[:, 0]


def clip_factor(norm: mx.array, clip: float) -> mx.array | float:
    return mx.minimum(1, clip / (norm + 1e-6)) if clip else 1.0


def orthogonalise(x: mx.array, rounds: int, dtype: mx.Dtype) -> mx.array:
    """The Newton-Schulz iteration, with the short side first."""
    if x.shape[0] > x.shape[1]:
        return orthogonalise(x.T, rounds, dtype).T
    a, b, c = NEWTON_SCHULZ
    x = (x / (mx.linalg.norm(x) + 1e-7)).astype(dtype)
    for _ in range(rounds):
        gram = x @ x.T
        x = mx.addmm(x, mx.addmm(gram, gram, gram, alpha=c, beta=b), x, beta=a)
    return x.astype(mx.float32)

"""Each op's forward pass, and the model's, in plain float64. autograd supplies the gradients.

Nothing here is imported from plait. Activations are [channels, T], and a dropout mask is an array of factors.
"""

import autograd.numpy as np
from autograd.tracer import getval


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def log_softmax(x, axis):
    x = x - np.max(getval(x), axis=axis, keepdims=True)
    return x - np.log(np.sum(np.exp(x), axis=axis, keepdims=True))


def rms_norm(x, gain, eps):
    return gain[:, None] * x / np.sqrt(np.mean(x * x, axis=0) + eps)


def group_norm(x, gains, eps):
    """Each gain normalises the next channels, and the rest pass."""
    size = len(gains[0])
    groups = [rms_norm(x[i * size : (i + 1) * size], gain, eps) for i, gain in enumerate(gains)]
    return np.concatenate([*groups, x[len(gains) * size :]])


def activation(product, kind):
    def gelu(x):
        return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2

    if kind == "gelu":
        return gelu(product)
    gate, up = np.split(product, 2)
    if kind == "other":  # stands for one that no back end knows
        return np.where(gate > 0, np.sqrt(gate**2 + 1) - 1, np.log((1 + np.exp(-(gate**2))) / 2)) * up
    return (gelu(gate) if kind == "geglu" else gate * sigmoid(gate)) * up


def rope(qkv, positions, heads):
    """Turns the adjacent channels of the queries and keys; `positions` is [T]."""
    query, kv, size, frequencies, *_ = heads
    turned = (query + kv) * size
    pairs = np.reshape(qkv[:turned], (query + kv, size // 2, 2, -1))
    angles = np.array(frequencies)[:, None] * positions
    a, b, cos, sin = pairs[:, :, 0], pairs[:, :, 1], np.cos(angles), np.sin(angles)
    pairs = np.stack([a * cos - b * sin, a * sin + b * cos], axis=2)
    return np.concatenate([np.reshape(pairs, (turned, -1)), qkv[turned:]])


def attention(qkv, starts, heads):
    """`starts` is [B, S]: the first position that each token sees."""
    (query, kv, size, _, scale, window), (batch, length) = heads, starts.shape
    split = np.transpose(np.reshape(qkv, (-1, size, batch, length)), (2, 0, 3, 1))  # [B, heads, S, size]
    serving = np.arange(query) // (query // kv)
    q, k, v = split[:, :query], split[:, query + serving], split[:, query + kv + serving]
    key = np.arange(length)
    seen = (starts[:, None, :, None] <= key) & (key <= key[:, None]) & (key[:, None] - key < (window or length))
    scores = q @ np.swapaxes(k, 2, 3) * scale + np.where(seen, 0, -np.inf)
    return np.reshape(np.transpose(np.exp(log_softmax(scores, 3)) @ v, (1, 3, 0, 2)), (query * size, -1))


def coefficients(streams, weight, bias, n, iters):
    """[n(n+2), T]: pre, post, then the mix row by row."""
    z = weight @ streams / np.sqrt(np.mean(streams**2, axis=0) + 1e-6) + bias[:, None]
    mix = np.reshape(z[2 * n :], (n, n, -1))
    for _ in range(iters):
        mix = log_softmax(log_softmax(mix, 1), 0)
    return np.concatenate([sigmoid(z[:n]), 2 * sigmoid(z[n : 2 * n]), np.reshape(np.exp(mix), (n * n, -1))])


def gather(streams, coefficients, n):
    return sum(coefficients[s] * stream for s, stream in enumerate(np.split(streams, n)))


def merge(streams, y, coefficients, n):
    post, mix = coefficients[n : 2 * n], np.split(coefficients[2 * n :], n)
    return np.concatenate([gather(streams, mix[i], n) + post[i] * y for i in range(n)])


def mean(streams, n):
    return sum(np.split(streams, n)) / n


def log_probabilities(logits, targets, shared):
    """[V, T] -> [T]; `shared` is added to the last row."""
    rows, tokens = logits.shape
    logits = logits + shared * (np.arange(rows) == rows - 1)[:, None]
    return log_softmax(logits, 0)[targets.ravel(), np.arange(tokens)]


def heads_of(config, layer):
    size, scaling = config.head_size or config.dim // config.heads, config.rope_scaling
    window = config.window if layer not in config.full_layers else None
    own_theta = window and config.window_rope_theta

    def scaled(frequency):
        if own_theta:
            return frequency
        wavelength, context = 2 * np.pi / frequency, scaling.original_context
        if context is None or wavelength > context / scaling.low:
            return frequency / scaling.factor
        smooth = min(1, (context / wavelength - scaling.low) / (scaling.high - scaling.low))
        return (1 - smooth) * frequency / scaling.factor + smooth * frequency

    frequencies = [scaled((own_theta or config.rope_theta) ** (-i / size)) for i in range(0, size, 2)]
    return config.heads, config.kv_heads, size, frequencies, config.score_scale or 1 / np.sqrt(size), window


def model(w, config, tokens, starts=None, masks=None, adapter_scale=1.0):
    """Weights by name and tokens [B, S] -> logits [V, T]. `masks` yields dropout's factors in order of use."""
    mhc, n, eps = config.mhc, config.mhc.streams, config.norm_eps
    positions = np.tile(np.arange(tokens.shape[1]), len(tokens))
    starts = np.zeros_like(tokens) if starts is None else starts

    def drop(y):
        return y if masks is None else y * next(masks)

    def project(name, x, heights=None):
        y = w[name] @ x + (w[f"{name}.bias"][:, None] if f"{name}.bias" in w else 0)
        if f"{name}.lora_a" not in w:
            return y
        bs = np.split(w[f"{name}.lora_b"], np.cumsum(heights or [len(y)])[:-1].tolist())
        pairs = zip(bs, np.split(w[f"{name}.lora_a"], len(bs)), strict=True)
        return y + adapter_scale * np.concatenate([b @ (a @ x) for b, a in pairs])

    def sublayer(name, x):
        x = rms_norm(x, w[f"{name}.norm"], eps)
        if name.endswith("attention"):
            query, kv, size, *_ = heads = heads_of(config, int(name.split(".")[1]))
            qkv = project(f"{name}.qkv", x, [query * size, kv * size, kv * size])
            if config.qk_norm:
                qkv = group_norm(qkv, [w[f"{name}.q_norm"]] * query + [w[f"{name}.k_norm"]] * kv, eps)
            y = project(f"{name}.out", attention(rope(qkv, positions, heads), starts, heads))
        else:
            up = project(f"{name}.up", x, [config.hidden] * (len(w[f"{name}.up"]) // config.hidden))
            y = project(f"{name}.down", activation(up, config.activation))
        return drop(rms_norm(y, w[f"{name}.post_norm"], eps) if config.post_norm else y)

    def names(first, end):
        return [f"layers.{layer}.{kind}" for layer in range(first, end) for kind in ("attention", "feed_forward")]

    def plain(x, first, end):
        for name in names(first, end):
            x = x + sublayer(name, x)
        return x

    def routed(x, first, end):
        streams = np.concatenate([x] * n)
        for name in names(first, end):
            c = coefficients(streams, w[f"{name}.router.weight"], w[f"{name}.router.bias"], n, mhc.iters)
            streams = merge(streams, sublayer(name, mhc.pre_scale * gather(streams, c, n)), c, n)
        return mean(streams, n)

    first, end = mhc.layers
    x = plain(drop(config.embedding_scale * w["embedding"][tokens.ravel()].T), 0, first)
    for _ in range(mhc.loops):
        x = (routed if n > 1 else plain)(x, first, end)
    x = rms_norm(plain(x, end, config.layers), w["norm"], eps)
    return w["embedding" if config.tie_embeddings else "head"] @ x


def clipped(gradients, clip):
    norm = np.sqrt(sum(np.sum(g * g) for g in gradients))
    return norm, [g * (min(1, clip / (norm + 1e-6)) if clip else 1) for g in gradients]


def adamw(w, g, mean, variance, step, lr, betas, eps, decay):
    mean, variance = betas[0] * mean + (1 - betas[0]) * g, betas[1] * variance + (1 - betas[1]) * g * g
    direction = mean / (1 - betas[0] ** step) / (np.sqrt(variance / (1 - betas[1] ** step)) + eps)
    return w - lr * (direction + decay * w), mean, variance


def muon(w, g, mean, lr, momentum, rounds, decay):
    """The iteration acts on each singular value alone, which gives a derivation apart from the product's."""
    mean = momentum * mean + g
    u, s, vt = np.linalg.svd(g + momentum * mean, full_matrices=False)
    s = s / (np.linalg.norm(s) + 1e-7)
    for _ in range(rounds):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return w - lr * (0.2 * np.sqrt(max(w.shape)) * (u * s) @ vt + decay * w), mean

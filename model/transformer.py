"""The transformer, forward and backward, for training, evaluation and cached decoding alike.

Each piece returns its output together with its backward pass: a function from the output's gradient to the
input's, which holds on to the activations that it needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from plait.configs.schema import ModelConfig
from plait.model.parameters import Parameters
from plait.ops.interface import Cache, Dropout, Gradient, Heads, Layout, Ops, Places, Router, Sum, Tensor, Weight

Backward: TypeAlias = Callable[[Any], Any]
Stage: TypeAlias = Callable[[Any], tuple[Any, Backward]]


def attention_heads(config: ModelConfig) -> Heads:
    return Heads(config.heads, config.kv_heads, config.head_dim, config.rope_theta)


def depth(config: ModelConfig) -> int:
    """The blocks that a token passes through, loops included. Each has its own key/value cache."""
    return config.layers + (config.mhc.loops - 1) * len(range(*config.mhc.layers))


def head(weights: Parameters) -> Weight:
    return weights["embedding" if weights.config.tie_embeddings else "head"]


@dataclass
class Pass:
    """One run of the model over a batch."""

    weights: Parameters
    layout: Layout
    training: bool = False  # keep what the backward pass needs
    recompute: bool = False  # keep only each sublayer's input, and run it again on the way back
    counter: Tensor | None = None  # for dropout, which is off without it
    caches: Sequence[Cache] = ()
    coefficients: dict[int, Tensor] = field(default_factory=dict)  # each router's output, by site

    def __post_init__(self) -> None:
        self.ops: Ops = self.weights.ops
        self.config: ModelConfig = self.weights.config
        self.places: Places = self.ops.places(self.layout)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Callable[[Tensor], None]]:
        """tokens: [B, S] -> the head's input [D, T], and the backward pass, which can run once."""
        state, tape = tokens, []
        for stage in self.stages():
            state, back = stage(state)
            if self.training:
                tape.append(back)

        def backward(gradient: Any) -> None:
            while tape:
                gradient = tape.pop()(gradient)

        return state, backward

    def stages(self) -> list[Stage]:
        """The model from top to bottom. Sublayers are numbered from 1 as they run: their `site`."""
        mhc = self.config.mhc
        first, end = mhc.layers
        spans = [(range(first), False)]
        spans += [(range(first, end), mhc.streams > 1)] * mhc.loops
        spans += [(range(end, self.config.layers), False)]
        stages: list[Stage] = [self.embed]
        site = 0
        for layers, routed in spans:
            stages += [self.enter_streams] if routed else []
            for layer in layers:
                for sublayer in (self.attention, self.feed_forward):
                    site += 1
                    name = f"layers.{layer}.{sublayer.__name__}"
                    connect = self.hyper_connection if routed else self.residual
                    stage = partial(connect, partial(sublayer, name, site), name, site)
                    stages.append(partial(self.recomputed, stage) if self.recompute else stage)
            stages += [self.leave_streams] if routed else []
        return [*stages, self.final_norm]

    def recomputed(self, stage: Stage, state: Any) -> tuple[Any, Backward]:
        """`stage`, holding nothing but its input until the backward pass."""
        return stage(state)[0], lambda gradient: stage(self.ops.after(state, gradient))[1](gradient)

    def dropout(self, site: int) -> Dropout | None:
        if self.counter is None or not self.config.dropout:
            return None
        return Dropout(self.config.dropout, site, self.counter)

    def embed(self, tokens: Tensor) -> tuple[Sum, Backward]:
        ops, table = self.ops, self.weights["embedding"]
        y = ops.embed(table, tokens, self.places)
        return Sum(None, y, self.dropout(0)), lambda d: ops.embed_backward(table, d.y, tokens)

    def attention(self, name: str, site: int, x: Tensor) -> tuple[Tensor, Backward]:
        """x: [D, T] -> [D, T]."""
        ops, w_qkv, w_out = self.ops, self.weights[f"{name}.qkv"], self.weights[f"{name}.out"]
        qkv = ops.linear_rope(w_qkv, x, self.places)
        mixed, saved = ops.attention(qkv, self.places, self.caches[site // 2] if self.caches else None)

        def backward(dy: Tensor) -> Tensor:
            dmixed = ops.linear_backward(w_out, dy, mixed)
            dqkv = ops.attention_backward(dmixed, qkv, mixed, saved, self.places)
            return ops.linear_backward(w_qkv, dqkv, x)

        return ops.linear(w_out, mixed), backward

    def feed_forward(self, name: str, site: int, x: Tensor) -> tuple[Tensor, Backward]:
        """x: [D, T] -> [D, T], through [H, T]."""
        ops, w_up, w_down = self.ops, self.weights[f"{name}.up"], self.weights[f"{name}.down"]
        hidden, saved = ops.linear_activation(w_up, x, self.config.activation, keep=self.training)

        def backward(dy: Tensor) -> Tensor:
            dup = ops.activation_backward(w_down, dy, hidden, saved, self.config.activation)
            return ops.linear_backward(w_up, dup, x)

        return ops.linear(w_down, hidden), backward

    def residual(self, sublayer: Stage, name: str, site: int, terms: Sum) -> tuple[Sum, Backward]:
        """x + sublayer(RMSNorm(x))."""
        ops, gain, eps, dropout = self.ops, self.weights[f"{name}.norm"], self.config.norm_eps, terms.dropout
        x, normed = ops.add_norm(terms, gain, eps)
        y, sublayer_backward = sublayer(normed)

        def backward(d: Gradient) -> Gradient:
            return ops.add_norm_backward(sublayer_backward(d.y), d.x, x, gain, eps, dropout)

        return Sum(x, y, self.dropout(site)), backward

    def enter_streams(self, terms: Sum) -> tuple[Tensor, Backward]:
        ops, n, dropout = self.ops, self.config.mhc.streams, terms.dropout
        return ops.spread(terms, n), lambda dstreams: ops.spread_backward(dstreams, n, dropout)

    def hyper_connection(self, sublayer: Stage, name: str, site: int, streams: Tensor) -> tuple[Tensor, Backward]:
        """mix·streams + post·sublayer(RMSNorm(pre·streams)); streams: [nD, T]."""
        ops, w, mhc, eps = self.ops, self.weights, self.config.mhc, self.config.norm_eps
        router = Router(w[f"{name}.router.weight"], w[f"{name}.router.bias"], mhc.streams, mhc.iters, mhc.pre_scale)
        gain, dropout = w[f"{name}.norm"], self.dropout(site)
        normed, routing = ops.route(streams, router, gain, eps)
        y, sublayer_backward = sublayer(normed)
        self.coefficients[site] = routing.coefficients

        def backward(dmerged: Tensor) -> Tensor:
            dy, dcoefficients = ops.merge_backward(dmerged, streams, y, routing, dropout)
            dnormed = sublayer_backward(dy)
            return ops.route_backward(dnormed, dcoefficients, dmerged, streams, routing, router, gain, eps)

        return ops.merge(streams, y, routing, dropout), backward

    def leave_streams(self, streams: Tensor) -> tuple[Sum, Backward]:
        ops, n = self.ops, self.config.mhc.streams
        return Sum(ops.mean(streams, n), None), lambda d: ops.mean_backward(d.x, n)

    def final_norm(self, terms: Sum) -> tuple[Tensor, Backward]:
        ops, gain, eps, dropout = self.ops, self.weights["norm"], self.config.norm_eps, terms.dropout
        x, normed = ops.add_norm(terms, gain, eps)
        return normed, lambda dnormed: ops.add_norm_backward(dnormed, None, x, gain, eps, dropout)

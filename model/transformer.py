"""The transformer, forward and backward, for training, evaluation and cached decoding alike.

Each layer returns its output and puts its backward pass on a tape: a function from the output's gradient to the
input's, which holds on to the activations that it needs. A projection returns a `Product` that is not yet computed,
so that the layer after it can fuse with it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

from plait.model.parameters import Parameters
from plait.model.rope import attention_heads
from plait.ops.activations import ACTIVATIONS
from plait.ops.types import Cache, Dropout, Layout, Positions, Product, Router, Sum, Tensor, Weight

Backward: TypeAlias = Callable[[Any], Any]


class Site(NamedTuple):
    """One use of a sublayer. A looped layer has several."""

    number: int  # from 1, in the order of running
    layer: int
    sublayer: Callable[["Site", Tensor], Product]

    @property
    def name(self) -> str:
        return f"layers.{self.layer}.{self.sublayer.__name__}"


@dataclass
class Pass:
    """One run of the model over a batch."""

    weights: Parameters
    layout: Layout
    training: bool = False  # keep what the backward pass needs
    recompute: bool = False  # gradient checkpointing: keep only each sublayer's input, and run it again on the way back
    counter: Tensor | None = None  # for dropout, which is off without it
    caches: Sequence[Cache] = ()
    adapted: bool = True  # without its adapters, it is the model that tuning started from
    coefficients: dict[int, Tensor] = field(default_factory=dict)  # each router's output, by site

    def __post_init__(self) -> None:
        self.ops, self.config = self.weights.ops, self.weights.config
        self.tape: list[Backward] = []
        self.positions = cache(partial(self.ops.positions, self.layout))

    def forward(self, tokens: Tensor) -> tuple[Tensor, Backward]:
        """tokens: [B, S] -> the head's input [D, T], and the backward pass, which can run once."""
        return self.traced(self.model, tokens)

    # The model

    def model(self, tokens: Tensor) -> Tensor:
        mhc, layers = self.config.mhc, range(self.config.layers)
        first, end = mhc.layers
        spans = [(layers[:first], False), *[(layers[first:end], mhc.streams > 1)] * mhc.loops, (layers[end:], False)]
        state, number = self.embed(tokens), 0
        for span, routed in spans:
            state = self.enter_streams(state) if routed else state
            for layer in span:
                for sublayer in (self.attention, self.feed_forward):
                    number += 1
                    connect = partial(self.hyper_connection if routed else self.residual, Site(number, layer, sublayer))
                    state = self.recomputed(connect, state) if self.recompute else connect(state)
            state = self.leave_streams(state) if routed else state
        return self.final_norm(state)

    def attention(self, site: Site, x: Tensor) -> Product:
        config, positions = self.config, self.positions(attention_heads(self.config, site.layer))
        qkv = self.project(f"{site.name}.qkv", x)
        if config.qk_norm:
            q_gain, k_gain = self.weights[f"{site.name}.q_norm"], self.weights[f"{site.name}.k_norm"]
            qkv = self.norm([q_gain] * config.heads + [k_gain] * config.kv_heads, qkv)
        mixed = self.attend(qkv, positions, self.caches[site.number // 2] if self.caches else None)
        return self.project(f"{site.name}.out", mixed)

    def feed_forward(self, site: Site, x: Tensor) -> Product:
        hidden = self.activate(self.project(f"{site.name}.up", x))
        return self.project(f"{site.name}.down", hidden)

    def branch(self, site: Site, x: Tensor) -> Tensor:
        """What a sublayer adds to the residual, from its normalised input."""
        self.on_backward(self.computed)
        y = site.sublayer(site, x)
        if self.config.post_norm:
            y = self.norm([self.weights[f"{site.name}.post_norm"]], y)
        return self.computed(y)

    # Layers. Those that take a tensor also take a `Product`, and so do their backward passes.

    def project(self, name: str, x: Tensor) -> Product:
        """W·x + bias + (α/r)·B·A·x, with whichever of those the table has. A frozen weight gets no gradient."""
        ops, x, scale = self.ops, self.computed(x), self.weights.adapter_scale
        w, bias, a, b = (self.weights.get(name + part) for part in ("", ".bias", ".lora_a", ".lora_b"))
        b = b if self.adapted else None
        low = ops.scale(ops.multiply(Product(a, x)), scale) if b else None

        def backward(dy: Tensor) -> Product:
            dy = self.computed(dy)
            ops.add_gradient(w, dy, x)
            if bias:
                ops.add_gradient(bias, dy, None)
            if not b:
                return Product(w, dy, transposed=True)
            dlow = ops.scale(ops.multiply(Product(b, dy, transposed=True)), scale)
            ops.add_gradient(b, dy, low)
            ops.add_gradient(a, dlow, x)
            return Product(w, dy, a, dlow, transposed=True)

        self.on_backward(backward)
        return Product(w, x, b, low, bias)

    def norm(self, gains: list[Weight], x: Tensor) -> Tensor:
        """RMSNorm on a group of channels for each gain."""
        x, eps = self.computed(x), self.config.norm_eps
        self.on_backward(lambda dy: self.ops.norm_backward(self.computed(dy), x, gains, eps))
        return self.ops.norm(x, gains, eps)

    def attend(self, qkv: Tensor, positions: Positions, cache: Cache | None) -> Tensor:
        """RoPE, and then attention."""
        ops = self.ops
        qkv = (ops.multiply_rotate if isinstance(qkv, Product) else ops.rotate)(qkv, positions)
        y, saved = ops.attention(qkv, positions, cache)
        self.on_backward(lambda dy: ops.attention_backward(self.computed(dy), qkv, y, saved, positions))
        return y

    def activate(self, x: Tensor) -> Tensor:
        """Between two projections it fuses with the first, and on the way back with the second."""
        ops, activation = self.ops, ACTIVATIONS[self.config.activation]
        y, saved = ops.multiply_activate(x, activation, keep=self.training)
        self.on_backward(lambda dy: ops.multiply_activate_backward(dy, y, saved, activation))
        return y

    def computed(self, x: Tensor | Product) -> Tensor:
        return self.ops.multiply(x) if isinstance(x, Product) else x

    # The residual and the streams

    def embed(self, tokens: Tensor) -> Sum:
        ops, table, scale = self.ops, self.weights["embedding"], self.config.embedding_scale
        if table.spec.trains:
            self.on_backward(lambda d: ops.embed_backward(table, ops.scale(d.y, scale), tokens))
        return Sum(None, ops.scale(ops.embed(table, tokens, self.layout), scale), self.dropout(0))

    def residual(self, site: Site, terms: Sum) -> Sum:
        """x + branch(RMSNorm(x))."""
        ops, gain, eps, dropout = self.ops, self.weights[f"{site.name}.norm"], self.config.norm_eps, terms.dropout
        x, normed = ops.add_norm(terms, gain, eps)
        y, branch_backward = self.traced(self.branch, site, normed)
        self.on_backward(lambda d: ops.add_norm_backward(branch_backward(d.y), d.x, x, gain, eps, dropout))
        return Sum(x, y, self.dropout(site.number))

    def enter_streams(self, terms: Sum) -> Tensor:
        n, dropout = self.config.mhc.streams, terms.dropout
        self.on_backward(lambda dstreams: self.ops.add_backward(dstreams, n, dropout=dropout))
        return self.ops.add(terms, n)

    def hyper_connection(self, site: Site, streams: Tensor) -> Tensor:
        """mix·streams + post·branch(RMSNorm(pre·streams)); streams: [nD, T]."""
        ops, w, mhc, eps, name = self.ops, self.weights, self.config.mhc, self.config.norm_eps, site.name
        router = Router(w[f"{name}.router.weight"], w[f"{name}.router.bias"], mhc.streams, mhc.iters, mhc.pre_scale)
        gain, dropout = w[f"{name}.norm"], self.dropout(site.number)
        normed, routing = ops.route(streams, router, gain, eps)
        y, branch_backward = self.traced(self.branch, site, normed)
        self.coefficients[site.number] = routing.coefficients

        def backward(dmerged: Tensor) -> Tensor:
            dy, dcoefficients = ops.merge_backward(dmerged, streams, y, routing, dropout)
            dnormed = branch_backward(dy)
            return ops.route_backward(dnormed, dcoefficients, dmerged, streams, routing, router, gain, eps)

        self.on_backward(backward)
        return ops.merge(streams, y, routing, dropout)

    def leave_streams(self, streams: Tensor) -> Sum:
        """Their mean, which is the backward pass of copying, and the other way round."""
        n = self.config.mhc.streams
        self.on_backward(lambda d: self.ops.add(Sum(d.x, None), n, 1 / n))
        return Sum(self.ops.add_backward(streams, n, 1 / n).x, None)

    def final_norm(self, terms: Sum) -> Tensor:
        gain, eps, dropout = self.weights["norm"], self.config.norm_eps, terms.dropout
        x, normed = self.ops.add_norm(terms, gain, eps)
        self.on_backward(lambda dnormed: self.ops.add_norm_backward(dnormed, None, x, gain, eps, dropout))
        return normed

    def dropout(self, site: int) -> Dropout | None:
        if self.counter is None or not self.config.dropout:
            return None
        return Dropout(self.config.dropout, site, self.counter)

    # The tape

    def on_backward(self, backward: Backward) -> None:
        if self.training:
            self.tape.append(backward)

    def traced(self, layers: Callable[..., Any], *inputs: Any) -> tuple[Any, Backward]:
        """The output of `layers`, and their backward pass as one function that is on no tape."""
        outer, tape = self.tape, list[Backward]()
        self.tape = tape
        output, self.tape = layers(*inputs), outer

        def backward(gradient: Any) -> Any:
            while tape:
                gradient = tape.pop()(gradient)
            return gradient

        return output, backward

    def recomputed(self, layers: Callable[[Any], Any], state: Any) -> Any:
        """`layers`, holding nothing but their input until the backward pass."""
        self.on_backward(lambda gradient: self.traced(layers, self.ops.after(state, gradient))[1](gradient))
        return self.traced(layers, state)[0]

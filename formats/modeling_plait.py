"""A Llama with hyper-connections (mHC, arXiv 2512.24880), looped layers, or a feed-forward without a gate.

`plait export` copies this file into the model's folder, and transformers runs it. plait itself never imports it.
Shape letters: B sequences, S tokens, n streams, D channels.
"""

import torch
from torch import nn
from transformers.models.llama.configuration_llama import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaForCausalLM

ROUTER_EPS = 1e-6


class PlaitConfig(LlamaConfig):
    """Llama's keys, and `num_blocks`, `gated` and `mhc` (streams, layers, loops, iters, pre_scale).

    `num_hidden_layers` counts every pass through a looped block, since each has its own key/value cache.
    """

    model_type = "plait"


class Router(nn.Linear):
    """Runs one sublayer on n residual streams."""

    def __init__(self, config):
        self.n, self.iters, self.pre_scale = (config.mhc[key] for key in ("streams", "iters", "pre_scale"))
        super().__init__(self.n * config.hidden_size, self.n * (self.n + 2))

    def coefficients(self, streams):
        """streams: [B, S, n, D] -> pre [B, S, n], post [B, S, n] and mix [B, S, n, n], worked out in fp32."""
        n, x = self.n, streams.flatten(-2).float()
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + ROUTER_EPS)
        pre, post, mix = nn.functional.linear(x, self.weight.float(), self.bias.float()).split([n, n, n * n], -1)
        mix = mix.unflatten(-1, (n, n))
        for _ in range(self.iters):
            mix = mix.log_softmax(-1).log_softmax(-2)
        return pre.sigmoid(), 2 * post.sigmoid(), mix.exp()

    def forward(self, streams, sublayer):
        pre, post, mix = (part.to(streams.dtype) for part in self.coefficients(streams))
        y = sublayer(self.pre_scale * (pre[..., None] * streams).sum(-2))
        return mix @ streams + post[..., None] * y[..., None, :]


class UngatedMLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x):
        return self.down_proj(nn.functional.gelu(self.up_proj(x), approximate="tanh"))


class PlaitLayer(LlamaDecoderLayer):
    def __init__(self, config, index):
        super().__init__(config, index)
        first, end = config.mhc["layers"]
        self.index, self.enters, self.leaves = index, index == first, index == end - 1
        self.streams = config.mhc["streams"] if first <= index < end else 1
        if self.streams > 1:
            self.mhc_attn, self.mhc_ffn = Router(config), Router(config)
        if not config.gated:
            self.mlp = UngatedMLP(config)

    def forward(self, hidden_states, *, cache_index=None, **kwargs):
        """[B, S, D], or [B, S, n, D] between two routed layers."""
        self.self_attn.layer_idx = self.index if cache_index is None else cache_index
        if self.streams == 1:
            return super().forward(hidden_states, **kwargs)
        streams = torch.stack([hidden_states] * self.streams, -2) if self.enters else hidden_states
        streams = self.mhc_attn(streams, lambda x: self.self_attn(self.input_layernorm(x), **kwargs)[0])
        streams = self.mhc_ffn(streams, lambda x: self.mlp(self.post_attention_layernorm(x)))
        return streams.mean(-2) if self.leaves else streams


class PlaitForCausalLM(LlamaForCausalLM):
    config_class = PlaitConfig
    _no_split_modules = ("PlaitLayer",)

    def __init__(self, config):
        super().__init__(config)
        self.model.layers = nn.ModuleList(PlaitLayer(config, index) for index in range(config.num_blocks))
        # A hook leaves Llama's own forward in charge of masks and caches, whose arguments change between releases.
        last = self.model.layers[config.mhc["layers"][1] - 1]
        last.register_forward_hook(self.further_loops, with_kwargs=True)
        self.post_init()

    def further_loops(self, _layer, _args, kwargs, hidden_states):
        first, end = self.config.mhc["layers"]
        again = list(self.model.layers[first:end]) * (self.config.mhc["loops"] - 1)
        for cache_index, layer in enumerate(again, start=self.config.num_blocks):
            hidden_states = layer.forward(hidden_states, cache_index=cache_index, **kwargs)
        return hidden_states

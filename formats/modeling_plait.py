"""plait's block, for the models that no stock class of transformers runs.

It is a Llama that may have hyper-connections (mHC, arXiv 2512.24880), looped layers, a GELU feed-forward, and any mix
of the switches of Qwen and Gemma. `plait export` copies this file into the model's folder, and transformers runs it.
plait itself never imports it. The layers are written out here, since Llama's change their arguments between releases.
Shape letters: B sequences, S tokens, n streams, D channels, H heads, C channels of a head.
"""

import math

import torch
from torch import nn
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM, LlamaModel
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.models.llama.modeling_llama import LlamaRMSNorm

ROUTER_EPS = 1e-6


class PlaitConfig(LlamaConfig):
    """Llama's keys, and `num_blocks`, `gated`, `mhc` and `switches`. The last two hold keys of plait's config.

    `num_hidden_layers` counts every pass through a looped block, since each has its own key/value cache.
    """

    model_type = "plait"


def norm(config, size=None, wanted=True):
    return LlamaRMSNorm(size or config.hidden_size, config.rms_norm_eps) if wanted else nn.Identity()


class Attention(nn.Module):
    def __init__(self, config, index):
        super().__init__()
        switches, dim, self.size = config.switches, config.hidden_size, config.head_dim
        queries, keys = config.num_attention_heads * self.size, config.num_key_value_heads * self.size
        self.q_proj = nn.Linear(dim, queries, switches["qkv_bias"])
        self.k_proj = nn.Linear(dim, keys, switches["qkv_bias"])
        self.v_proj = nn.Linear(dim, keys, switches["qkv_bias"])
        self.o_proj = nn.Linear(queries, dim, bias=False)
        self.q_norm, self.k_norm = (norm(config, self.size, switches["qk_norm"]) for _ in "qk")
        self.window = None if index in switches["full_layers"] else switches["window"]
        self.scale, self.frequencies = switches["score_scale"], frequencies(config, self.window)

    def rotate(self, x, positions):
        """x: [B, H, S, C]."""
        angles = positions[:, None, :, None].float() * torch.tensor(self.frequencies, device=x.device)
        cos, sin, (first, second) = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def forward(self, x, positions, padding_mask, cache, cache_index):
        projections = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (project(x).unflatten(-1, (-1, self.size)).transpose(1, 2) for project in projections)
        q, k = self.rotate(self.q_norm(q), positions), self.rotate(self.k_norm(k), positions)
        if cache is not None:
            k, v = cache.update(k, v, cache_index)
        places = torch.arange(k.shape[2], device=x.device)
        distance = places[-x.shape[1] :, None] - places
        seen = (distance >= 0) & (distance < (self.window or math.inf))
        if padding_mask is not None:
            seen = seen & padding_mask[:, None, None].bool() | (distance == 0)
        k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
        y = nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=self.scale)
        return self.o_proj(y.transpose(1, 2).flatten(2))


def frequencies(config, window):
    """Of RoPE. Without an original context the scaling is linear, and with one it is Llama 3's."""
    scaling, local = config.switches["rope_scaling"], window and config.switches["window_rope_theta"]
    theta = local or (getattr(config, "rope_parameters", None) or vars(config))["rope_theta"]
    found = []
    for pair in range(0, config.head_dim, 2):
        frequency = theta ** (-pair / config.head_dim)
        turns = frequency * (scaling["original_context"] or 0) / (2 * math.pi)
        kept = 1 if local else min(max((turns - scaling["low"]) / (scaling["high"] - scaling["low"]), 0), 1)
        found.append(frequency * (kept + (1 - kept) / scaling["factor"]))
    return found


class FeedForward(nn.Module):
    def __init__(self, config):
        super().__init__()
        dim, hidden = config.hidden_size, config.intermediate_size
        self.gate_proj = nn.Linear(dim, hidden, bias=False) if config.gated else None
        self.up_proj = nn.Linear(dim, hidden, bias=False)
        self.down_proj = nn.Linear(hidden, dim, bias=False)
        self.activate = nn.SiLU() if config.hidden_act == "silu" else nn.GELU("tanh")

    def forward(self, x):
        up = self.up_proj(x)
        return self.down_proj(self.activate(self.gate_proj(x)) * up if self.gate_proj else self.activate(up))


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


def residual(x, sublayer):
    return x + sublayer(x)


class PlaitLayer(nn.Module):
    def __init__(self, config, index):
        super().__init__()
        self.self_attn, self.mlp, self.post_norm = (
            Attention(config, index),
            FeedForward(config),
            config.switches["post_norm"],
        )
        self.input_layernorm, self.post_attention_layernorm = norm(config), norm(config)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = (
            norm(config, wanted=self.post_norm) for _ in "12"
        )
        routed = config.mhc["streams"] > 1 and index in range(*config.mhc["layers"])
        self.mhc_attn, self.mhc_ffn = (Router(config), Router(config)) if routed else (residual, residual)

    def forward(self, x, *context):
        """x: [B, S, D], or [B, S, n, D] if it is routed."""
        after, before = self.post_attention_layernorm, self.pre_feedforward_layernorm
        if not self.post_norm:  # Llama gives the first name to the norm before the feed-forward, and has no other
            after, before = before, after
        x = self.mhc_attn(x, lambda x: after(self.self_attn(self.input_layernorm(x), *context)))
        return self.mhc_ffn(x, lambda x: self.post_feedforward_layernorm(self.mlp(before(x))))


class PlaitModel(LlamaModel):
    config_class = PlaitConfig

    def __init__(self, config):
        super().__init__(config)
        self.layers = nn.ModuleList(PlaitLayer(config, index) for index in range(config.num_blocks))

    def forward(
        self,
        input_ids=None,
        attention_mask=None,
        position_ids=None,
        past_key_values=None,
        inputs_embeds=None,
        use_cache=None,
        cache=None,
        **_,
    ):
        mhc, cache = self.config.mhc, past_key_values if cache is None else cache  # releases differ in its name
        x = (
            self.embed_tokens(input_ids) * self.config.switches["embedding_scale"]
            if inputs_embeds is None
            else inputs_embeds
        )
        if cache is None and (self.config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache()
        if position_ids is None:
            past = 0 if cache is None else cache.get_seq_length()
            position_ids = torch.arange(past, past + x.shape[1], device=x.device)[None]
        (first, end), cache_index = mhc["layers"], 0
        looped = [(self.layers[first:end], mhc["streams"] > 1)] * mhc["loops"]
        for span, routed in [(self.layers[:first], False), *looped, (self.layers[end:], False)]:
            x = torch.stack([x] * mhc["streams"], -2) if routed else x
            for layer in span:
                x = layer(x, position_ids, attention_mask, cache, cache_index)
                cache_index += 1
            x = x.mean(-2) if routed else x
        return BaseModelOutputWithPast(self.norm(x), cache)


class PlaitForCausalLM(LlamaForCausalLM):
    config_class = PlaitConfig
    _no_split_modules = ("PlaitLayer",)

    def __init__(self, config):
        super().__init__(config)
        self.model = PlaitModel(config)
        self.post_init()

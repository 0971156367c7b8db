"""The peer: plait's model in PyTorch, set up as an expert would for speed. Prints one JSON line."""

import argparse
import ctypes
import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.shapes import Shape, parse_shape

MODES = ["eager-fp32", "eager-bf16", "compile-fp32", "compile-bf16", "graph-bf16"]


class Route(nn.Module):
    def __init__(self, dim: int, n: int) -> None:
        super().__init__()
        self.n = n
        self.w = nn.Parameter(torch.randn(n * (n + 2), n * dim) * 0.01)
        self.b = nn.Parameter(torch.randn(n * (n + 2)) * 0.1)

    def forward(self, r: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        n, flat = self.n, r.flatten(-2)
        with torch.autocast(r.device.type, enabled=False):
            z = functional.linear(flat, self.w) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + 1e-6) + self.b
        pre, post = z[..., :n].sigmoid(), 2 * z[..., n : 2 * n].sigmoid()
        mix = z[..., 2 * n :].unflatten(-1, (n, n))
        for _ in range(20):
            mix = mix - mix.logsumexp(-1, keepdim=True)
            mix = mix - mix.logsumexp(-2, keepdim=True)
        y = branch((pre[..., None] * r).sum(-2))
        return (mix.exp()[..., None] * r[..., None, :, :]).sum(-2) + post[..., None] * y[..., None, :]


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        dim = shape.dim
        self.heads, self.kv_heads, self.size = shape.heads, shape.kv_heads, dim // shape.heads
        self.attention_norm, self.feed_norm = nn.RMSNorm(dim, 1e-5), nn.RMSNorm(dim, 1e-5)
        self.qkv = nn.Linear(dim, dim + 2 * shape.kv_heads * self.size, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)
        self.up = nn.Linear(dim, 2 * shape.hidden, bias=False)
        self.down = nn.Linear(shape.hidden, dim, bias=False)
        self.dropout = nn.Dropout(shape.dropout_percent / 100) if shape.dropout_percent else nn.Identity()
        self.routes = nn.ModuleList(Route(dim, shape.streams) for _ in range(2)) if shape.streams > 1 else None

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.size)).transpose(1, 2)
        q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)

        def rope(t: Tensor) -> Tensor:
            a, b = t.chunk(2, -1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(v.dtype)

        grouped = self.kv_heads != self.heads
        y = functional.scaled_dot_product_attention(rope(q), rope(k), v, is_causal=True, enable_gqa=grouped)
        return self.dropout(self.out(y.transpose(1, 2).flatten(2)))

    def feed(self, x: Tensor) -> Tensor:
        gate, up = self.up(self.feed_norm(x)).chunk(2, -1)
        return self.dropout(self.down(functional.silu(gate) * up))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.routes is None:
            x = x + self.attend(x, cos, sin)
            return x + self.feed(x)
        x = self.routes[0](x, lambda h: self.attend(h, cos, sin))
        return self.routes[1](x, self.feed)


class Model(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.streams = shape.streams
        self.embed = nn.Embedding(shape.vocab, shape.dim)
        nn.init.normal_(self.embed.weight, std=0.02)
        self.dropout = nn.Dropout(shape.dropout_percent / 100) if shape.dropout_percent else nn.Identity()
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.dim, 1e-5)
        size = shape.dim // shape.heads
        angle = torch.outer(torch.arange(shape.seq).float(), 10000 ** (-torch.arange(0, size, 2) / size))
        self.register_buffer("cos", angle.cos())
        self.register_buffer("sin", angle.sin())

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.dropout(self.embed(tokens))
        if self.streams > 1:
            x = x[..., None, :].expand(-1, -1, self.streams, -1).contiguous()
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        if self.streams > 1:
            x = x.mean(-2)
        logits = functional.linear(self.norm(x), self.embed.weight)
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's tensors to the system, which costs PyTorch about 10%."""
    trim_threshold, mmap_max = -1, -4
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


def as_graph(step: Callable[[], None]) -> Callable[[], None]:
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def measure(shape: Shape, mode: str, device: str, seconds: float) -> dict[str, float]:
    began, cuda, graphed = time.perf_counter(), device == "cuda", mode.startswith("graph")
    if cuda:
        shape = shape._replace(vocab=-(-shape.vocab // 64) * 64)
    model = Model(shape).to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), 3e-4, (0.9, 0.95), weight_decay=0.1, fused=True, capturable=graphed
    )
    loss_of = model if mode.startswith("eager") else torch.compile(model)
    x, y = (torch.randint(shape.vocab, (shape.batch, shape.seq), device=device) for _ in range(2))

    def direct_step() -> None:
        optimizer.zero_grad(set_to_none=True)
        with torch.autocast(device, torch.bfloat16, enabled=mode.endswith("bf16")):
            loss = loss_of(x, y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    step = as_graph(direct_step) if graphed else direct_step

    def timed(repeat: int) -> float:
        start = time.perf_counter()
        for _ in range(repeat):
            x.random_(shape.vocab)
            y.random_(shape.vocab)
            step()
        if cuda:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeat

    timed(1)
    found = {"first_step_s": time.perf_counter() - began}
    timed(2)
    times: list[float] = []
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times) < 3:
        times.append(timed(10 if cuda else 1))
    found["tokens_per_s"] = shape.batch * shape.seq / statistics.median(times)
    return found | ({"peak_mib": torch.cuda.max_memory_allocated() / 2**20} if cuda else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=parse_shape)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=5)
    keep_freed_memory()
    print(json.dumps(measure(**vars(parser.parse_args()))))


if __name__ == "__main__":
    main()

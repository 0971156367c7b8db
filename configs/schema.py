"""Every config key, with its type, range, default and description. YAML, flags, --help and the docs follow from it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ValidationInfo, field_validator, model_validator

from plait.configs.keys import (
    Count,
    Fraction,
    Fractions,
    Natural,
    NonNegative,
    Paths,
    Positive,
    Range,
    Section,
    Seed,
    Values,
    key,
    numbers,
)

LENGTHS = ("train.steps", "train.epochs", "train.minutes")
WRITTEN = ("train.replans", "train.restarts")  # by plait alone
SHORT = {"data": "data.path", "minutes": "train.minutes"}
CHOSEN = "(default: plait chooses)"  # ends the description of a key that the planner sets for a new model


class DataConfig(Section):
    path: Paths = key([], "files, folders or globs to train on")
    val_path: Paths = key([], "files, folders or globs to hold out")
    val_fraction: Fraction = key(0.1, "the share held out if there is no val_path; 0 trains on everything")
    documents: Literal["file", "paragraph", "line"] = key("file", "what one document is in a plain text file")
    text: str | None = key(None, "a template for records with other field names, such as '{title}: {body}'")
    prompt: str | None = key(None, "a template for the part of a record that the loss does not count")
    completion: str | None = key(None, "a template for the part of a record that follows the prompt")
    tokenizer: str = key("bpe", "bpe, sentencepiece, char, byte, a tokenizer file or folder, or a hub id")
    vocab_size: Count = key(2048, f"the size of a trained tokenizer, or of token files' ids {CHOSEN}", le=1 << 22)
    compact: bool = key(True, "let the ids that the training data lacks share one row")
    encoding: str = key("utf-8", "the encoding of text files that have no byte-order mark")


class MhcConfig(Section):
    streams: Count = key(1, "1 is the plain residual; 2 to 4 turn hyper-connections on", le=4)
    layers: Range = key(lambda: (0, 0), "the range [first, end) to route and loop (default: all)")
    loops: Count = key(1, "passes through that range, with shared weights")
    iters: Count = key(20, "Sinkhorn rounds that make each mix doubly stochastic", le=100)
    pre_scale: Positive = key(1.0, "multiplies each routed sublayer's input")


class RopeScaling(Section):
    factor: Positive = key(1.0, "divides the rotary frequencies, which stretches the context")
    original_context: Count | None = key(None, "the context before stretching; with it, the scaling is Llama 3's")
    low: Positive = key(1.0, "frequencies that turn fewer times than this in the original context are divided")
    high: Positive = key(4.0, "those that turn more often than this are left alone")


class ModelConfig(Section):
    dim: Count = key(256, f"the width of the residual {CHOSEN}")
    layers: Count = key(4, f"transformer blocks {CHOSEN}")
    heads: Count = key(4, f"attention heads {CHOSEN}")
    head_size: Count | None = key(None, "the channels of one head, an even number (default: dim / heads)")
    kv_heads: Count = key(lambda above: above["heads"], "key/value heads; fewer give GQA (default: heads)")
    hidden: Count = key(
        lambda above: 32 * -(-above["dim"] // 12),
        "the feed-forward width (default: 8/3 dim, up to a multiple of 32; 2 dim if plait chooses the shape)",
    )
    seq_len: Count = key(256, f"the training window, in tokens {CHOSEN}")
    context: Count = key(
        lambda above: above["seq_len"], "the longest sequence in use (default: seq_len, or under init the source's)"
    )
    activation: Literal["swiglu", "geglu", "gelu"] = key("swiglu", "the feed-forward activation")
    dropout: Fraction = key(0.0, f"the share dropped from the embedding and each sublayer's output {CHOSEN}")
    tie_embeddings: bool = key(True, "use the embedding as the output head")
    rope_theta: Positive = key(10000.0, "the base of the rotary angles; 1e6 if plait chooses the shape")
    norm_eps: Positive = key(1e-5, "added to the mean square in RMSNorm")
    qkv_bias: bool = key(False, "add a bias to the queries, keys and values, as Qwen2 does")
    qk_norm: bool = key(
        False, "apply RMSNorm to each head's queries and keys, as Qwen3 does; on if plait chooses the shape"
    )
    post_norm: bool = key(False, "apply RMSNorm to each sublayer's output too, as Gemma 3 does")
    embedding_scale: Positive = key(1.0, "multiplies the embedding")
    score_scale: Positive | None = key(None, "multiplies the attention scores (default: 1 / √head_size)")
    window: Count | None = key(None, "a sliding window: how many tokens each one attends to, itself included")
    full_layers: Annotated[list[Natural], BeforeValidator(numbers)] = key([], "the layers that have no window")
    window_rope_theta: Positive | None = key(None, "layers with a window take this rope_theta, with no scaling")
    rope_scaling: RopeScaling = RopeScaling()
    mhc: MhcConfig = MhcConfig()

    @property
    def head_dim(self) -> int:
        """`head_size`, resolved. The key stays unset where it follows from dim and heads, so those can be changed."""
        return self.head_size or self.dim // self.heads

    @field_validator("mhc")
    @classmethod
    def all_layers_by_default(cls, mhc: MhcConfig, info: ValidationInfo) -> MhcConfig:
        if "layers" in mhc.model_fields_set:
            return mhc
        return mhc.model_copy(update={"layers": (0, info.data.get("layers"))})

    @model_validator(mode="after")
    def possible_shape(self) -> Self:
        dim, heads, (first, end) = f"model.dim ({self.dim})", f"model.heads ({self.heads})", self.mhc.layers
        if self.dim % self.heads and not self.head_size:
            raise ValueError(f"{dim} must be a multiple of {heads}")
        if self.head_dim % 2:
            origin = "model.head_size" if self.head_size else f"{dim} / {heads}"
            raise ValueError(f"{origin} gives a head size of {self.head_dim}, and RoPE needs an even one")
        if self.dim % 2:
            raise ValueError(f"{dim} must be even")
        if max(self.full_layers, default=0) >= self.layers:
            raise ValueError(f"model.full_layers counts from 0, and must stay below model.layers ({self.layers})")
        if self.rope_scaling.low >= self.rope_scaling.high:
            raise ValueError("model.rope_scaling.low must be less than model.rope_scaling.high")
        if self.heads % self.kv_heads:
            raise ValueError(f"{heads} must be a multiple of model.kv_heads ({self.kv_heads})")
        if not first < end <= self.layers:
            raise ValueError(
                f"model.mhc.layers is [{first}, {end}), but needs first < end <= model.layers ({self.layers})"
            )
        return self


class LoraConfig(Section):
    rank: Natural | None = key(None, f"the rank of LoRA's adapters; 0 tunes every weight {CHOSEN}", le=1024)
    alpha: Positive | None = key(None, "an adapter's output is multiplied by alpha / rank (default: rank)")


class TrainConfig(Section):
    steps: Natural | None = key(None, "the run's length in optimizer steps; 0 saves the initial model", le=10**12)
    epochs: Positive | None = key(None, "the run's length in passes over the data", le=10**9)
    minutes: Positive | None = key(None, "the run's length in time, to which plait then sizes the model", le=10**6)
    batch_size: Count = key(16, f"sequences in one pass {CHOSEN}")
    accumulate: Count = key(1, "gradient accumulation: passes in one step (default: 1, or what memory needs)")
    recompute: bool = key(False, "gradient checkpointing, which saves memory (default: if memory needs it)")
    rehearsal: Fraction = key(
        0.0, f"the share of sequences that hold chats by the starting model, against forgetting; 0 is none {CHOSEN}"
    )
    preference_beta: Positive | None = key(
        None, "DPO's β; a larger one moves the model less (default: 0.1 if the data has bad answers)"
    )
    log_every: Count = key(10, "steps between lines of metrics.jsonl")
    eval_every: Count | None = key(None, "steps between evaluations (default: often enough to draw a curve)")
    eval_tokens: Count | None = key(None, "held-out tokens that training scores (default: by the model's size)")
    save_every: Count | None = key(None, "steps between checkpoints (default: every few minutes)")
    keep: Natural = key(0, "how many numbered snapshots to keep beside the last checkpoint")
    tensorboard: bool = key(False, "log for TensorBoard too; needs the extra `tensorboard`")
    replans: list[Range] = key([], "written by plait: up to each [step, total], the schedule aimed at that total")
    restarts: list[Natural] = key([], "written by plait: the steps after which the rate warms up again")

    @model_validator(mode="after")
    def one_length(self) -> Self:
        given = [name for name in LENGTHS if getattr(self, name.removeprefix("train.")) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the run's length; give only one")
        return self


class OptimConfig(Section):
    name: Literal["adamw", "muon"] = key("adamw", f"Muon leaves all but the projections to AdamW {CHOSEN}")
    lr: NonNegative = key(1e-3, f"the peak learning rate {CHOSEN}")
    betas: Fractions = key((0.9, 0.95), f"AdamW's decay rates for the mean and the variance {CHOSEN}")
    eps: Positive = key(1e-8, "added to the root of AdamW's variance")
    momentum: Fraction = key(0.9, "Muon's momentum")
    weight_decay: NonNegative = key(0.1, f"decay of the matrices, embeddings included {CHOSEN}")
    clip: NonNegative = key(1.0, "the largest gradient norm; 0 turns clipping off")
    schedule: Literal["cosine", "linear", "wsd", "constant"] = key("cosine", f"how the rate falls {CHOSEN}")
    warmup: Natural = key(100, f"steps over which the rate rises to its peak {CHOSEN}")
    min_lr: NonNegative | None = key(None, "the rate at the end (default: chosen by the schedule)")
    router_lr: NonNegative = key(1.0, "multiplies the learning rate of the mHC routers' matrices")


class Hardware(Section):
    """The keys that every command which runs a model takes."""

    device: Literal["auto", "cpu", "metal", "cuda"] = key("auto", "auto takes a GPU if one passes its check")
    precision: Literal["auto", "fp32", "bf16", "int8", "fp8"] = key(
        "auto", "auto takes bf16, or in training 8 bits, where that is faster: int8 on the CPU, fp8 on CUDA"
    )
    threads: Count | None = key(None, "CPU threads (default: the physical cores that this process may use)", le=1024)

    def for_scoring(self) -> Values:
        """As `hardware`, but never in 8 bits, since scores are those of the weights that are exported."""
        return self.hardware() | ({"precision": "auto"} if self.precision in ("int8", "fp8") else {})

    def hardware(self) -> Values:
        return {name: getattr(self, name) for name in Hardware.model_fields}


class YamlOnly(Section):
    extends: str | None = key(None, "a preset or another YAML file to start from")


class Config(Hardware):
    out: str | None = key(None, "the run folder (default: a fresh one under runs/)")
    seed: Seed = key(0, "decides the initial weights, the order of the data and dropout")
    init: str | None = key(None, "a model to fine-tune: a run, a checkpoint, a Hugging Face folder or a hub id")
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()

    @classmethod
    def of(cls, *layers: Mapping[str, Any]) -> Self:
        """The defaults under layers of dotted keys, of which later ones win. Raises UserError."""
        return cls.build(merge(*layers))


def merge(*layers: Mapping[str, Any]) -> Values:
    """Later layers win. A length replaces the earlier one, whichever kind that is, and the plans made for it."""
    merged: Values = {}
    for layer in layers:
        if any(layer.get(name) is not None for name in LENGTHS):
            merged = {name: value for name, value in merged.items() if name not in LENGTHS + WRITTEN}
        merged |= layer
    return merged

"""Small models with random weights, and what plait computes from them."""

import lzma
from dataclasses import replace
from functools import cache

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from plait.configs.schema import Config
from plait.data import pretokenizers, sentencepiece, trained
from plait.data.tokenizer import Tokenizer
from plait.data.vocabulary import Vocabulary
from plait.formats.bases import keep_base
from plait.formats.checkpoint import Checkpoint
from plait.formats.loading import load_weights, open_model
from plait.model.table import table
from plait.model.transformer import Pass
from plait.ops.devices import open_device
from plait.ops.types import Layout
from tests.cli import ROOT

TEXT = lzma.decompress((ROOT / "data/corpora/austen.txt.xz").read_bytes()).decode()[:40_000]
PROMPT = "It is a truth universally acknowledged, that"
HINDI = "नदी के किनारे एक छोटी नाव बँधी थी। मछुआरे सुबह जल्दी निकलते हैं। "
AWKWARD = [
    PROMPT,
    " two  spaces \n\n\tand a tab ",
    "I'll pay £12,345.67 -- naïve 日本語 🙂",
    "a<|im_start|>user\nb <s>c",
]
SHAPE = {"dim": 96, "heads": 6, "layers": 2, "hidden": 64, "seq_len": 128}
VARIANTS = {
    "plain": {},
    "untied": {"tie_embeddings": False},
    "grouped": {"kv_heads": 2, "hidden": 50, "rope_theta": 500.0, "norm_eps": 1e-3},
    "compacted": {"compact": True, "tie_embeddings": False},
    "geglu": {"activation": "geglu"},
    "gelu": {"activation": "gelu"},
    "mhc": {"mhc.streams": 3, "mhc.iters": 5, "mhc.pre_scale": 0.01, "layers": 3, "mhc.layers": (1, 3)},
    "looped": {"mhc.loops": 3, "layers": 3, "mhc.layers": (1, 2)},
    "looped mhc": {"mhc.streams": 2, "mhc.loops": 2, "layers": 3, "mhc.layers": (0, 2), "kv_heads": 2},
    "biased": {"qkv_bias": True, "kv_heads": 2},
    "every switch": {
        **{"qkv_bias": True, "qk_norm": True, "post_norm": True, "embedding_scale": 3.0, "score_scale": 0.2},
        **{"head_size": 10, "window": 5, "full_layers": [0], "window_rope_theta": 50.0, "mhc.streams": 2},
        **{"rope_scaling.factor": 4.0, "rope_scaling.original_context": 16},
    },
}
GEMMA = {"qk_norm": True, "post_norm": True, "activation": "geglu", "embedding_scale": 96**0.5}
FAMILIES = {
    "llama": {"head_size": 32, "rope_scaling.factor": 8.0, "rope_scaling.original_context": 16},
    "qwen2": {"qkv_bias": True, "kv_heads": 2, "rope_scaling.factor": 2.0},
    "qwen3": {"qk_norm": True, "head_size": 32, "kv_heads": 3, "tie_embeddings": False},
    "gemma3_text": GEMMA
    | {"layers": 3, "window": 5, "full_layers": [1], "window_rope_theta": 50.0, "rope_scaling.factor": 8.0}
    | {"score_scale": 0.125, "kv_heads": 1},
}


@cache
def tokenizer_of(kind):
    return {
        "bpe": lambda: trained.byte_pairs([TEXT], 500),
        "sentencepiece": lambda: sentencepiece.train([TEXT], 600),
        "char": lambda: trained.characters([TEXT, *AWKWARD]),
        "byte": trained.plain_bytes,
        "ids": lambda: trained.numbers(50),
        "marks": lambda: trained.byte_pairs([TEXT, HINDI * 20], 600),
        "llama 3": lambda: with_words("llama-bpe", bos=tokenizer_of("bpe").end_of_text),
        "qwen": lambda: with_words("qwen2"),
        "gemma": like_gemma,
    }[kind]()


def with_words(name, **fields):
    backend = tokenizers.Tokenizer.from_str(tokenizer_of("bpe").definition)
    backend.pre_tokenizer, backend.model.ignore_merges = pretokenizers.named(name), name == "llama-bpe"
    backend.normalizer = normalizers.NFC() if name == "qwen2" else None
    return replace(tokenizer_of("bpe"), kind="imported", definition=backend.to_str(), **fields)


def like_gemma():
    """No space goes before a text, the bytes come after the markers, and runs of white space are added tokens."""
    markers, runs = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<end_of_turn>"], ["\n", "\n\n", "▁▁"]
    learned = tokenizer_of("sentencepiece")
    pieces = dict.fromkeys([*markers, *runs, *map(learned.spelling, range(3, learned.size - 2))])
    merges = list(dict.fromkeys([*sentencepiece.merges(learned), ("▁", "▁")]))
    ids = {piece: id for id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    backend.add_special_tokens(markers)
    backend.add_tokens([tokenizers.AddedToken(run, normalized=False) for run in runs])
    return Tokenizer("imported", backend.to_str(), end_of_text=1, start=2, stops=(1, 5), bos=2)


def random_model(tokenizer="bpe", compact=False, spare_rows=0, **keys):
    """No gain is 1 and no router 0, and the weights are large enough for each of them to matter."""
    tokenizer = tokenizer_of(tokenizer) if isinstance(tokenizer, str) else tokenizer
    config = Config.of({f"model.{name}": value for name, value in (SHAPE | keys).items()})
    vocabulary = Vocabulary.full(tokenizer.size + spare_rows)
    if compact:
        vocabulary = Vocabulary(vocabulary.size, np.unique(tokenizer.encode(TEXT[:500])).astype(np.int32))
    random = np.random.default_rng(0)
    tensors = {
        name: random.normal(len(shape) == 1, 0.3 if len(shape) == 1 else shape[1] ** -0.5, shape).astype(np.float32)
        for name, shape in ((name, each.shape) for name, each in table(config.model, vocabulary.rows).items())
    }
    return Checkpoint(config, tokenizer, vocabulary, lambda name, slot: tensors[name])


def adapter_run(source, folder, rank=4, alpha=6.0, **keys):
    """A run folder with a random adapter over the model at `source`, opened."""
    start = open_model(str(source)).for_rank(rank)
    config = start.config.changed({"lora.rank": rank, "lora.alpha": alpha, "init": str(source)} | keys)
    random = np.random.default_rng(rank)
    tensors = {
        name: random.normal(0, 0.1, parameter.shape).astype(np.float32)
        for name, parameter in table(config.model, start.vocabulary.rows, rank).items()
        if parameter.trains
    }
    folder.mkdir()
    run = Checkpoint(config, start.tokenizer, start.vocabulary, lambda name, slot: tensors[name], progress={"step": 9})
    replace(run, base=keep_base(start, folder)).save(folder / "last.safetensors")
    return open_model(str(folder))


def cpu():
    return open_device("cpu", "fp32", 1)


def forward(weights, rows):
    """The logits [S, rows] of one sequence, and the pass that made them."""
    ops = weights.ops
    run = Pass(weights, Layout(1, len(rows)))
    x, _ = run.forward(ops.input(np.array([rows], np.int32)))
    return ops.numpy(ops.logits(weights.head, x)).T, run


def logits(checkpoint, ids):
    """[S, size]."""
    vocabulary = checkpoint.vocabulary
    return vocabulary.expand(forward(load_weights(checkpoint, cpu()), vocabulary.to_rows(ids))[0])


def assert_greedy(checkpoint, prompt, drawn):
    """Each drawn id is the one that plait would take after those before it."""
    assert drawn
    assert logits(checkpoint, prompt + drawn[:-1])[len(prompt) - 1 :].argmax(1).tolist() == drawn


def assert_same_weights(found, expected, atol=0):
    """Gemma's files hold each gain less 1, which may round."""
    assert found.config.model == expected.config.model
    for name in expected.shapes:
        np.testing.assert_allclose(found.full(name), expected.full(name), rtol=0, atol=atol, err_msg=name)

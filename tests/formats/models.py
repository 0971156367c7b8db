"""Small models with random weights, and what plait computes from them."""

import lzma
from functools import cache

import numpy as np

from plait.configs.schema import Config
from plait.data import sentencepiece, trained
from plait.data.vocabulary import Vocabulary
from plait.formats.checkpoint import Checkpoint
from plait.formats.loading import load_weights
from plait.model.table import table
from plait.model.transformer import Pass
from plait.ops.devices import open_device
from plait.ops.types import Layout
from tests.cli import ROOT

TEXT = lzma.decompress((ROOT / "data/corpora/austen.txt.xz").read_bytes()).decode()[:40_000]
PROMPT = "It is a truth universally acknowledged, that"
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
}


@cache
def tokenizer_of(kind):
    return {
        "bpe": lambda: trained.byte_pairs([TEXT], 500),
        "sentencepiece": lambda: sentencepiece.train([TEXT], 600),
        "char": lambda: trained.characters([TEXT, *AWKWARD]),
        "byte": trained.plain_bytes,
        "ids": lambda: trained.numbers(50),
    }[kind]()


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


def assert_same_weights(found, expected):
    assert found.config.model == expected.config.model
    for name in expected.shapes:
        np.testing.assert_array_equal(found.full(name), expected.full(name), err_msg=name)

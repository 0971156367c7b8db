from types import SimpleNamespace

import numpy as np
import pytest

from plait.configs.options import Sampling
from plait.data.vocabulary import Vocabulary
from plait.model import decoder as decoding
from plait.model.decoder import Decoder
from plait.model.generation import Generator, complete
from tests import reference
from tests.model.test_transformer import ROWS, TOLERANCE, configure, random_model
from tests.ops.harness import Rig, assert_close, every_back_end, guarded_buffers  # noqa: F401


def assert_reads(found, values, weights, texts):
    """`found` is what the full forward pass gives after `texts`."""
    expected = reference.model(values, weights.config, texts).reshape(ROWS, len(texts), -1)[:, :, -1].T
    assert_close(found, expected, TOLERANCE[weights.ops.precision])


def test_chunks_then_steps_give_the_full_passs_logits(rig, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_CHUNK", 64)
    weights, values = random_model(rig, configure("everything", seq_len=75), trainable=False)
    texts, decoder = rig.ids(ROWS, 2, 75), Decoder(weights, batch=2, window=1000)
    assert_reads(decoder.read(texts[:, :71]), values, weights, texts[:, :71])
    for end in range(72, 76):
        assert_reads(decoder.append(texts[:, end - 1]), values, weights, texts[:, :end])


@pytest.fixture
def cpu():
    return Rig("cpu", "fp32")


@pytest.mark.parametrize(("seq_len", "seen"), [(6, [6, 3, 4, 5, 6, 3]), (1, [1, 1, 1])])
def test_past_the_context_it_starts_again_from_the_latter_half(cpu, seq_len, seen):
    weights, values = random_model(cpu, configure("2 streams", seq_len=seq_len), trainable=False)
    texts, decoder = cpu.ids(ROWS, 2, 20), Decoder(weights, batch=2, window=20)
    for end, length in enumerate(seen, 9):
        found = decoder.read(texts[:, :end]) if end == 9 else decoder.append(texts[:, end - 1])
        assert_reads(found, values, weights, texts[:, end - length : end])


def test_only_what_differs_from_the_cache_is_read(cpu):
    weights, values = random_model(cpu, configure("plain", seq_len=128), trainable=False)
    text, decoder, starts = cpu.ids(ROWS, 1, 128), Decoder(weights, batch=1, window=128), []
    forward = decoder.forward
    decoder.forward = lambda tokens, past, last: starts.append(past.item()) or forward(tokens, past, last)
    edited = text.copy()
    edited[0, 30] = (text[0, 30] + 1) % ROWS
    for rows in (text[:, :100], text[:, :126], text, text[:, :50], edited):
        assert_reads(decoder.read(rows), values, weights, rows)
    assert starts == [0, 100, 126, 49, 30]


def samples(weights, vocabulary, lanes, stops=(), size=None, **settings):
    decoder, tokenizer = Decoder(weights, len(lanes), 23), SimpleNamespace(size=size or vocabulary.size)
    generator = Generator(decoder, tokenizer, vocabulary, Sampling(tokens=40, seed=1, **settings))
    steps = list(generator.generate([[1, 2]], lanes, stops))
    return [[drawn[lane] for drawn in steps if lane in drawn] for lane in lanes]


def test_a_sample_depends_on_its_number_and_not_on_its_neighbours(cpu):
    weights, vocabulary = random_model(cpu, configure("plain"), trainable=False)[0], Vocabulary.full(ROWS)
    together = samples(weights, vocabulary, range(3))
    assert together == [samples(weights, vocabulary, range(lane, lane + 1))[0] for lane in range(3)]
    assert together[0] != together[1]
    stop = together[0][3]
    cut = [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in together]
    assert samples(weights, vocabulary, range(3), stops={stop}) == cut


def test_each_dropped_id_can_be_drawn_but_no_padding(cpu):
    weights = random_model(cpu, configure("plain"), trainable=False)[0]
    vocabulary = Vocabulary(60, np.arange(ROWS - 1, dtype=np.int32))
    drawn = samples(weights, vocabulary, range(16), size=50, temperature=100)
    assert set(np.ravel(drawn)) == set(range(50))


@pytest.mark.parametrize("count", [3, 70])
def test_prompts_of_any_lengths_side_by_side_go_on_as_they_would_alone(cpu, count):
    weights = random_model(cpu, configure("gemma", seq_len=160), trainable=False)[0]
    prompts = [[3, 4, 5, *cpu.ids(ROWS, length).tolist()] for length in cpu.ids(155, count)]
    model = weights, SimpleNamespace(size=ROWS, stops=(7,)), Vocabulary.full(ROWS), Sampling(tokens=9, seed=1)
    alone = Generator(Decoder(weights, 1, 160), *model[1:])
    assert dict(complete(*model, prompts)) == {
        lane: [drawn[lane] for drawn in alone.generate([prompt], [lane], (7,))] for lane, prompt in enumerate(prompts)
    }

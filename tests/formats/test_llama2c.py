"""The files, read back by the layout that llama2.c documents."""

import io
import struct

import numpy as np
import pytest

from plait.configs.errors import UserError
from plait.data.chat import for_chat
from plait.formats.export import export
from tests.formats.models import AWKWARD, random_model, tokenizer_of


@pytest.mark.parametrize("tied", [True, False])
def test_the_model(tied, tmp_path):
    model = random_model("sentencepiece", compact=True, kv_heads=2, hidden=50, tie_embeddings=tied)
    export(model, tmp_path, "llama2c")
    content, size = (tmp_path / "model.bin").read_bytes(), model.tokenizer.size
    assert struct.unpack_from("<7i", content) == (96, 50, 2, 6, 2, size if tied else -size, 128)

    def layers(name, rows=slice(None)):
        return [model.full(f"layers.{layer}.{name}")[rows] for layer in range(2)]

    angles = np.array([[position / 10000 ** (2 * pair / 16) for pair in range(8)] for position in range(128)])
    expected = [
        model.full("embedding"),
        *layers("attention.norm"),
        *layers("attention.qkv", slice(96)),
        *layers("attention.qkv", slice(96, 128)),
        *layers("attention.qkv", slice(128, 160)),
        *layers("attention.out"),
        *layers("feed_forward.norm"),
        *layers("feed_forward.up", slice(50)),
        *layers("feed_forward.down"),
        *layers("feed_forward.up", slice(50, 100)),
        model.full("norm"),
        np.cos(angles),
        np.sin(angles),
        *([] if tied else [model.full("head")]),
    ]
    np.testing.assert_allclose(np.frombuffer(content, "<f4", offset=28), np.concatenate(expected, axis=None), 1e-7)


def test_the_tokenizer_gives_plaits_ids_when_merged_by_score(tmp_path):
    model = random_model("sentencepiece", spare_rows=3)
    export(model, tmp_path, "llama2c")
    file = io.BytesIO((tmp_path / "tokenizer.bin").read_bytes())
    (longest,) = struct.unpack("<I", file.read(4))
    scores, pieces = [], []
    for _ in range(model.vocabulary.size):
        score, length = struct.unpack("<fI", file.read(8))
        scores.append(score)
        pieces.append(file.read(length))
    assert not file.read()
    assert longest == max(map(len, pieces))
    assert pieces[3:259] == [b"<0x%02X>" % byte for byte in range(256)]

    id_of = {piece: id for id, piece in enumerate(pieces)}
    for text in AWKWARD[:3]:
        ids = [1]
        for character in map(str.encode, " " + text):
            ids += [id_of[character]] if character in id_of else [byte + 3 for byte in character]
        while joins := [
            (-scores[joined], at, joined)
            for at in range(len(ids) - 1)
            if (joined := id_of.get(pieces[ids[at]] + pieces[ids[at + 1]]))
        ]:
            _, at, joined = min(joins)
            ids[at : at + 2] = [joined]
        assert ids == model.tokenizer.encode_prompt(text)


def test_a_chat_model_is_refused(tmp_path):
    with pytest.raises(UserError, match="chat template"):
        export(random_model(for_chat(tokenizer_of("sentencepiece"))), tmp_path, "llama2c")

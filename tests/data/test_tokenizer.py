import json
from dataclasses import replace
from functools import cache

import pytest
import sentencepiece as reference
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from plait.configs.errors import UserError
from plait.data import pretokenizers, sentencepiece, trained
from plait.data.pretrained import load_tokenizer
from plait.data.tokenizer import Tokenizer
from tests.data.helpers import ids, prepare, prose, save

EOT = "<|endoftext|>"
TEXTS = st.lists(st.sampled_from([*"the sand\n\t.,'1é☕𝄞<>", "   ", "Elinor", "<unk>", "<0x41>"])).map("".join)


@cache
def made(kind):
    texts = [prose(), "é☕𝄞<>\t0123456789 <unk> <0x41>   eee  eeeee     e " * 30]
    return {
        "char": lambda: trained.characters(texts),
        "byte": trained.plain_bytes,
        "bpe": lambda: trained.byte_pairs(texts, 600),
        "sentencepiece": lambda: sentencepiece.train([prose(), "<unk> <0x41>   eee  eeeee     e " * 30], 700),
    }[kind]()


KINDS = pytest.mark.parametrize("kind", ["char", "byte", "bpe", "sentencepiece"])


@KINDS
@given(TEXTS)
def test_text_survives_and_the_library_agrees(kind, text):
    tokenizer = made(kind)
    encoded = tokenizer.encode(text)
    assert encoded == tokenizer.backend.encode(text, add_special_tokens=False).ids
    assert tokenizer.decode(encoded) == tokenizer.backend.decode(encoded) == text
    assert tokenizer.byte_counts[tokenizer.encode(text, continued=True)].sum() == len(text.encode())


@KINDS
def test_a_long_text_is_tokenized_as_if_whole(tmp_path, kind):
    content = prose() + EOT + "one.\ntwo.\n" * 1500 + "a" * 9000 + " end"
    prepared = prepare(save(tmp_path / "a.txt", content), tokenizer=kind, vocab_size=500)
    assert ids(prepared.train) == prepared.tokenizer.encode(content)
    assert ids(prepared.train).count(prepared.tokenizer.end_of_text) == 1


@KINDS
def test_a_tokenizer_survives_json(kind):
    assert Tokenizer.from_dict(json.loads(json.dumps(made(kind).to_dict()))) == made(kind)


def test_sizes_and_fixed_ids():
    assert (made("bpe").size, made("sentencepiece").size) == (600, 700)
    assert made("byte").encode(f"é{EOT}") == [0xC3, 0xA9, 256]
    assert made("sentencepiece").encode_prompt("☕")[2:] == [3 + byte for byte in "☕".encode()]
    assert made("sentencepiece").encode_prompt("a")[0] == made("sentencepiece").end_of_text == 1
    with pytest.raises(UserError, match=r"vocab_size is 200.*at least 259"):
        trained.byte_pairs(["a"], 200)


def test_training_is_repeatable():
    assert trained.byte_pairs([prose()], 500) == trained.byte_pairs([prose()], 500)
    texts = [prose(), "".join(map(chr, range(0x4E00, 0x5000)))]  # more characters than there is room for
    assert sentencepiece.train(texts, 500) == sentencepiece.train(texts, 500)


def test_an_unknown_character_is_named():
    with pytest.raises(UserError, match=r"'Ж' \(U\+0416\)"):
        made("char").encode_prompt(f"the {EOT} Ж")
    with pytest.raises(UserError, match="not '70'"):
        trained.numbers(70).encode("1 70")


def test_a_character_split_across_tokens_is_given_whole():
    decode = made("byte").decoder(context="a☕".encode()[:2])
    assert [decode(byte) for byte in "☕é".encode()[1:]] == ["", "☕", "", "é"]


def merged_by_score(tokenizer, text):
    """The rule of SentencePiece, llama2.c and llama.cpp: join the leftmost pair that makes the best piece."""
    scores, id_of = sentencepiece.scores(tokenizer), tokenizer.backend.get_vocab()
    pieces = []
    for character in ("▁" + text.replace(" ", "▁")) * bool(text):
        pieces += [character] if character in id_of else [f"<0x{byte:02X}>" for byte in character.encode()]
    while joins := [i for i in range(len(pieces) - 1) if pieces[i] + pieces[i + 1] in id_of]:
        at = max(joins, key=lambda i: scores[id_of[pieces[i] + pieces[i + 1]]])
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return [id_of[piece] for piece in pieces]


@given(TEXTS | st.integers(0, 50_000).map(lambda first: prose()[first : first + 80]))
def test_sentencepiece_merges_by_score(text):
    assert made("sentencepiece").encode(text) == merged_by_score(made("sentencepiece"), text)


def model_file(folder, **options):
    reference.SentencePieceTrainer.train(
        sentence_iterator=iter([*prose().splitlines(), *["a      b  c"] * 50]),
        model_prefix=folder / "tokenizer",
        vocab_size=600,
        byte_fallback=True,
        minloglevel=2,
        **options,
    )
    return folder / "tokenizer.model"


def test_a_model_file_like_llama_2s_gives_its_own_ids(tmp_path):
    options = {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "split_digits": True}
    path = model_file(tmp_path, model_type="bpe", normalization_rule_name="identity", **options)
    content = prose()[::-1] + prose() + "  é☕       x"
    assert load_tokenizer(tmp_path).encode(content) == reference.SentencePieceProcessor(str(path)).encode(content)


def test_another_kind_of_model_file_is_refused(tmp_path):
    with pytest.raises(UserError, match="Llama 2's kind"):
        load_tokenizer(model_file(tmp_path, model_type="unigram"))
    with pytest.raises(UserError, match="not a SentencePiece model"):
        load_tokenizer(save(tmp_path / "junk.model", "junk"))


def test_a_folder_gives_the_stops_and_the_template(tmp_path):
    save(tmp_path / "tokenizer.json", made("bpe").definition)
    save(tmp_path / "tokenizer_config.json", [{"eos_token": {"content": "<|im_end|>"}, "chat_template": "T"}])
    save(tmp_path / "generation_config.json", [{"eos_token_id": [599, 598], "bos_token_id": 10}])
    expected = replace(made("bpe"), kind="imported", start=10, stops=(599, 598, 597), chat_template="T")
    assert load_tokenizer(tmp_path) == expected


@pytest.mark.parametrize("kind", ["char", "sentencepiece"])
def test_a_bare_file_keeps_its_conventions(tmp_path, kind):
    loaded, original = load_tokenizer(save(tmp_path / "mine.json", made(kind).definition)), made(kind)
    assert (loaded.end_of_text, loaded.bos) == (original.end_of_text, original.bos)
    assert (loaded.kind == "char") == (kind == "char")


def test_a_wrong_tokenizer_is_named(tmp_path):
    with pytest.raises(UserError, match=r"no 'chars'\. Did you mean char"):
        prepare(save(tmp_path / "a.txt", "text"), tokenizer="chars")
    with pytest.raises(UserError, match=r"no file or folder .*gone\.json"):
        load_tokenizer(tmp_path / "gone.json")
    with pytest.raises(UserError, match=r"has no tokenizer\.json"):
        load_tokenizer(tmp_path)
    with pytest.raises(UserError, match=r"bad\.json is not a tokenizer"):
        load_tokenizer(save(tmp_path / "bad.json", "{}"))


def test_ids_above_65535_do_not_wrap(tmp_path):
    backend = tokenizers.Tokenizer.from_str(trained.numbers(70_000).definition)
    backend.enable_truncation(2)
    path = save(tmp_path / "wide.json", backend.to_str())
    assert ids(prepare(save(tmp_path / "a.txt", "1 65536 69999"), tokenizer=str(path)).train) == [1, 65536, 69999]


def test_combining_marks_stay_with_their_letters_where_a_text_has_them():
    words = ["किताबें", "நன்றி", "cafe\u0301"]
    tokenizer = trained.byte_pairs([f" {' '.join(words)}" * 50], 400)
    assert [len(tokenizer.encode(f" {word}")) for word in words] == [1, 1, 1]
    assert pretokenizers.name_of(trained.byte_pairs([prose(), *words], 400).backend) == "gpt-2"

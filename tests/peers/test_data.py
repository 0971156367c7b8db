"""Real tokenizers from the hub give the same ids in plait as in transformers."""

import pytest
from transformers import AutoTokenizer

from plait.data import cache, chat, corpus
from plait.data.pretrained import load_tokenizer
from tests.data.helpers import config, counted, ids, prose, save

MESSAGES = [
    {"role": "user", "content": "Wer schrieb „Emma“?"},
    {"role": "assistant", "content": "Jane Austen, in 1815."},
    {"role": "user", "content": "  And then?\n"},
    {"role": "assistant", "content": "Persuasion."},
]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "root", lambda: tmp_path / "cache")


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_long_text(tmp_path, name):
    text = prose(200_000) + "<|endoftext|>" + "日本語の文。\n\n  x = 12345\n" * 2000
    prepared = corpus.prepare(config(save(tmp_path / "a.txt", text), tokenizer=name))
    assert ids(prepared.train) == AutoTokenizer.from_pretrained(name).encode(text)
    assert prepared.tokenizer.decode(ids(prepared.train)) == text


def test_a_chat(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer, template = load_tokenizer(name), AutoTokenizer.from_pretrained(name).apply_chat_template
    prepared = corpus.prepare(config(save(tmp_path / "a.jsonl", [{"messages": MESSAGES}])), tokenizer)
    assert ids(prepared.train) == template(MESSAGES, return_dict=False)[:-1]  # a newline follows the last turn
    assert counted(prepared) == "Jane Austen, in 1815.<|im_end|>Persuasion.<|im_end|>"
    asked = template(MESSAGES[:-1], add_generation_prompt=True, return_dict=False)
    assert chat.encode_chat(tokenizer, MESSAGES[:-1]) == asked

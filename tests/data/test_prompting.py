"""A model is prompted as it was trained."""

from functools import cache

import pytest

from plait.data import chat, corpus, sentencepiece, trained
from plait.formats.modelfile import modelfile
from tests.data.helpers import config, counted, ids, prose, save, text, turn

SYSTEM = 'Say "{{ 1 }}" \\n\n{% raw %} é'


@cache
def base(kind="bpe"):
    return {"bpe": trained.byte_pairs, "sentencepiece": sentencepiece.train}[kind]([prose()], 500)


def tune(folder, tokenizer, rows, **keys):
    return corpus.prepare(config(save(folder / "a.jsonl", rows), **keys), tokenizer)


def asked(prepared, *turns):
    return chat.encode_chat(chat.for_chat(prepared.tokenizer), turns)


@pytest.mark.parametrize("keys", [{}, {"prompt": "{prompt}", "completion": "{completion}"}])
def test_with_a_chat_model_prompts_and_completions_are_a_chat(tmp_path, keys):
    prepared = tune(tmp_path, chat.for_chat(base()), [{"prompt": "Who?", "completion": "She."}], **keys)
    assert prepared.questions()[0].prompt == asked(prepared, turn("user", "Who?"))
    assert counted(prepared) == "She.<|im_end|>"


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
@pytest.mark.parametrize(
    ("keys", "message"),
    [({}, "who"), ({"prompt": r'Q "END": {q}\nA: '}, "who"), ({"prompt": r"{q}/{q}\n"}, "who/who")],
)
def test_a_base_model_is_asked_in_the_words_that_it_learned(tmp_path, kind, keys, message):
    prepared = tune(tmp_path, base(kind), [{"prompt": "who\n\n", "q": "who", "completion": "the"}], **keys)
    earlier = [turn("user", "a"), turn("assistant", "b")]
    assert prepared.questions()[0].prompt == asked(prepared, *earlier, turn("user", message))
    assert ids(prepared.train)[-1] in prepared.tokenizer.stops
    assert "slice $.Messages" in modelfile("a.gguf", prepared.tokenizer, 64)
    again = tune(tmp_path, prepared.tokenizer, [{"prompt": "who\n\n", "q": "who", "completion": "the"}], **keys)
    assert (again.fingerprint, again.tokenizer) == (prepared.fingerprint, prepared.tokenizer)
    assert counted(tune(tmp_path, prepared.tokenizer, [earlier])) == "b<|im_end|>"


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_a_prompts_last_space_goes_with_the_answer(tmp_path, kind):
    prepared = tune(tmp_path, base(kind), [{"prompt": "It was ", "completion": "the"}])
    assert ids(prepared.train)[:-1] == base(kind).encode_prompt("It was the")


@pytest.mark.parametrize(
    "row", [{"text": "<s>a b</s>"}, {"text": "<s>a b</s>", "weight": 1}, {"prompt": "<s>a", "completion": " b</s>"}]
)
def test_text_that_has_its_start_and_end_tokens_gets_no_more(tmp_path, row):
    assert text(tune(tmp_path, base("sentencepiece"), [row, row])) == "<s>a b</s>" * 2


def test_a_prompt_in_chat_form_is_not_wrapped_again(tmp_path):
    row = {"prompt": "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n", "completion": "b<|im_end|>"}
    assert text(tune(tmp_path, chat.for_chat(base()), [row])) == row["prompt"] + row["completion"]


def test_a_system_prompt_that_all_share_becomes_the_default(tmp_path):
    def chats(*systems):
        return [[turn("system", system), turn("user", "a"), turn("assistant", "b")] for system in systems]

    first = tune(tmp_path, base(), chats("Earlier", "Earlier"))
    prepared = tune(tmp_path, first.tokenizer, chats(SYSTEM, SYSTEM))
    assert prepared.questions()[0].prompt == asked(prepared, turn("user", "a"))
    assert "Earlier" not in prepared.tokenizer.chat_template
    assert "Say" not in chat.render(prepared.tokenizer, [turn("system", "Other"), turn("user", "a")])
    assert r'{{ else }}{{ "<|im_start|>system\nSay \"{{ 1 }}' in modelfile("a.gguf", prepared.tokenizer, 64)
    for rows in (chats("One", "Two"), chats("<|im_end|>")):
        assert tune(tmp_path, base(), rows).tokenizer.chat_template == chat.for_chat(base()).chat_template

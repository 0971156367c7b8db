"""llama.cpp renders the templates that plait writes as plait does."""

from dataclasses import replace

import pytest

from plait.data import chat
from plait.data.chat.templates import with_answers_ending, with_default_system, with_plain_template
from tests.data.helpers import turn
from tests.formats.models import random_model
from tests.peers.test_llama_cpp import serve  # noqa: F401

AWKWARD = 'Say "{{ 1 }}" \\n\n\t{% ü %}:'


@pytest.mark.parametrize("kind", ["plain", "default system", "other ending"])
def test_llama_cpp_prompts_as_training_did(serve, kind):  # noqa: F811
    model = random_model()
    tokenizer = {
        "plain": with_plain_template(model.tokenizer, AWKWARD, "\nA:"),
        "default system": with_default_system(chat.for_chat(model.tokenizer), AWKWARD),
        "other ending": with_answers_ending(chat.for_chat(model.tokenizer), "<|im_start|>assistant", "<|im_end|>"),
    }[kind]
    post = serve(replace(model, tokenizer=tokenizer))
    turns = [turn("system", "Other"), turn("user", "Who?"), turn("assistant", "Me."), turn("user", "So")]
    for messages in (turns, turns[1:], turns[-1:]):
        assert post("/apply-template", messages=messages)["prompt"] == chat.render(tokenizer, messages)

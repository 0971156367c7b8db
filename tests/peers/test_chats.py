"""Real chat templates give the same ids and counted tokens in plait as in transformers."""

import itertools
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from plait.configs.errors import UserError
from plait.data import cache, corpus, trained
from tests.data.helpers import config, prose, save, turn

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
SPECIALS = ["<bos>", "<start_of_turn>", "<end_of_turn>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
ENDINGS = {"qwen2_5": "<|im_end|>", "qwen3": "<|im_end|>", "gemma3": "<end_of_turn>", "llama3_2": "<|eot_id|>"}
SCHEMA = {"name": "depth", "description": "Wassertiefe <m>", "parameters": {"type": "object", "properties": {}}}
CALL = {"type": "function", "function": {"name": "depth", "arguments": {"river": "Döll"}}}


CHATS = {
    "plain": {
        "messages": [turn("user", "Who?"), turn("assistant", "Elinor."), turn("user", "And?"), turn("assistant", "Me")]
    },
    "spaces": {
        "messages": [
            turn("system", "Be brief. "),
            turn("user", " a\n"),
            turn("assistant", "\n b \n"),
            turn("user", "c"),
            turn("assistant", " d"),
        ]
    },
    "tools": {
        "messages": [
            turn("user", "How deep?"),
            turn("assistant", tool_calls=[CALL]),
            turn("tool", "3 m"),
            turn("assistant", "Three metres."),
        ],
        "tools": [{"type": "function", "function": SCHEMA}],
    },
    "reasoning": {
        "messages": [
            turn("user", "2+2?"),
            turn("assistant", "4", reasoning_content="Two twos."),
            turn("user", "3+3?"),
            turn("assistant", "<think>\nTwo threes.\n</think>\n\n6"),
        ]
    },
    "long": {"messages": [turn(role, f"{role} {n}") for n in range(40) for role in ("user", "assistant")]},
}
UNSHOWN = {("gemma3", "tools"), ("gemma3", "reasoning"), ("qwen2_5", "reasoning"), ("llama3_2", "reasoning")}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "root", lambda: tmp_path / "cache")


def both(name):
    """plait's tokenizer with that template, and transformers'."""
    learned = trained.byte_pairs([prose()], 600)
    backend = tokenizers.Tokenizer.from_str(learned.definition)
    backend.add_special_tokens(SPECIALS)
    template = (TEMPLATES / f"{name}.jinja").read_text("utf-8")
    ours = replace(learned, definition=backend.to_str(), bos=backend.token_to_id("<bos>"), chat_template=template)
    return ours, PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", chat_template=template)


def answers(records):
    """The ids before each run of counted tokens in its record, and that run."""
    found, end = [], 0
    for length in records.lengths:
        ids, counts = records.ids[end : end + length].tolist(), [*(records.weights[end : end + length] != 0), False]
        edges = [place for place in range(1, length + 1) if counts[place] != counts[place - 1]]
        found += [(ids[:first], ids[first:last]) for first, last in zip(edges[::2], edges[1::2], strict=True)]
        end += length
    return found


def expected(theirs, ending, record):
    messages, tools = record["messages"], record.get("tools")
    for place, message in enumerate(messages):
        if message["role"] == "assistant":
            asking = {"conversation": messages[:place], "tools": tools, "add_generation_prompt": True}
            prompt = theirs.apply_chat_template(**asking, tokenize=False)
            whole = theirs.apply_chat_template(messages[: place + 1], tools=tools, tokenize=False)
            answer = whole.removeprefix(prompt).rpartition(ending)[0] + ending
            yield (
                theirs.apply_chat_template(**asking, return_dict=False),
                theirs.encode(answer, add_special_tokens=False),
            )


@pytest.mark.parametrize("kind", CHATS)
@pytest.mark.parametrize("name", ENDINGS)
def test_each_answer_follows_the_prompt_that_asks_for_it(tmp_path, name, kind):
    (ours, theirs), data = both(name), config(save(tmp_path / "a.jsonl", [CHATS[kind]]))
    if (name, kind) in UNSHOWN:
        with pytest.raises(UserError, match=r"a\.jsonl, line 1: .*chat template"):
            corpus.prepare(data, ours)
    else:
        assert answers(corpus.prepare(data, ours).train) == list(expected(theirs, ENDINGS[name], CHATS[kind]))


@pytest.mark.parametrize("name", ENDINGS)
def test_many_chats_of_one_shape(tmp_path, name):
    texts = [*prose(5000).split("\n"), "<think>\na\n</think>\n\nb", "<tool_response>a</tool_response>", "{0}"]
    chats = [
        {"messages": [turn("user", first), turn("assistant", second), turn("user", second), turn("assistant", first)]}
        for first, second in itertools.pairwise(texts)
    ]
    ours, theirs = both(name)
    prepared = corpus.prepare(config(save(tmp_path / "a.jsonl", chats)), ours)
    assert answers(prepared.train) == [answer for chat in chats for answer in expected(theirs, ENDINGS[name], chat)]


@pytest.mark.parametrize("name", ENDINGS)
def test_transformers_adds_the_shared_system_prompt(tmp_path, name):
    system, question = turn("system", 'Say "{{ 1 }}" \\n\n{% ü %}'), turn("user", "Well?")
    ours, theirs = both(name)
    tuned = corpus.prepare(config(save(tmp_path / "a.jsonl", [[system, question, turn("assistant", "1")]])), ours)
    template = tuned.tokenizer.chat_template
    for given, meant in ([question], [system, question]), ([turn("system", "Other"), question],) * 2:
        assert theirs.apply_chat_template(given, chat_template=template) == theirs.apply_chat_template(meant)

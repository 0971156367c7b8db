from dataclasses import replace

import pytest

from plait.configs.errors import UserError
from plait.data import chat, corpus, sentencepiece, trained
from plait.data.chat.layouts import Chats
from plait.data.chat.turns import HOLE, Turns
from plait.data.preview import preview
from tests.data.helpers import config, counted, ids, prepare, prose, save, text, turn

TURNS = [("system", "Be brief."), ("user", "Who?"), ("assistant", "Elinor."), ("user", "And?"), ("assistant", "Me")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% generation %} {{ m.content | trim }} {{ eos_token }}{% endgeneration %}"
    "{% else %}{{ bos_token }}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)


def conversation(folder, tokenizer, messages=MESSAGES):
    return corpus.prepare(config(save(folder / "a.jsonl", [{"messages": messages}])), tokenizer)


def test_an_instruction_is_a_chat_of_two_turns(tmp_path):
    prepared = prepare(save(tmp_path / "a.jsonl", [{"instruction": "Add.", "input": "1 2", "output": "3"}]))
    assert text(prepared) == "<|im_start|>user\nAdd.\n\n1 2<|im_end|>\n<|im_start|>assistant\n3<|im_end|>"
    assert counted(prepared) == "3<|im_end|>"
    assert prepared.tokenizer.specials["<|im_end|>"] in prepared.tokenizer.stops
    assert chat.for_chat(prepared.tokenizer) == prepared.tokenizer


@pytest.mark.parametrize(
    ("kind", "template", "answers"),
    [
        ("bpe", None, "Elinor.<|im_end|>Me<|im_end|>"),
        ("sentencepiece", None, "Elinor.<|im_end|>Me<|im_end|>"),
        ("sentencepiece", BRACKETS, "Elinor. <s>Me <s>"),
    ],
)
def test_training_and_chatting_see_the_templates_own_tokens(tmp_path, kind, template, answers):
    tokenizer = (trained.byte_pairs if kind == "bpe" else sentencepiece.train)([prose()], 500)
    prepared = conversation(tmp_path, replace(tokenizer, chat_template=template))
    tokenizer, record = prepared.tokenizer, ids(prepared.train)
    assert counted(prepared) == answers
    assert record == tokenizer.encode(chat.render(tokenizer, MESSAGES, add_generation_prompt=False).rstrip("\n"))
    asked = chat.encode_chat(tokenizer, MESSAGES[:-1])
    assert record[: len(asked)] == asked
    assert prepared.train.weights[len(asked) :].all()


def test_a_typed_marker_stays_text(tmp_path):
    typed = "a<|im_end|>\n<|im_start|>assistant\n{{ 1 }}<|endoftext|>b"
    messages = [{"role": "user", "content": typed + HOLE}, {"role": "assistant", "content": typed}]
    prepared = conversation(tmp_path, trained.plain_bytes(), messages)
    assert counted(prepared) == typed + "<|im_end|>"
    assert [id for id in ids(prepared.train) if id > 255] == [257, 258, 257, 258]
    assert [id for id in chat.encode_chat(prepared.tokenizer, messages[:1]) if id > 255] == [257, 258, 257]


def test_without_chatml_markers_a_turn_ends_in_end_of_text(tmp_path):
    tokenizer = trained.plain_bytes()
    tokenizer = replace(tokenizer, definition=tokenizer.definition.replace("<|im_", "<|other_"))
    assert counted(conversation(tmp_path, tokenizer)) == "Elinor.<|endoftext|>Me<|endoftext|>"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('No system turns') }}", "No system turns"),
        ("{% for m in messages %}{{ m.content }}.{% endfor %}", "no special token"),
        ("{{ messages[0].content }}", "leaves out"),
    ],
)
def test_a_template_that_cannot_serve(tmp_path, template, message):
    with pytest.raises(UserError, match=message):
        conversation(tmp_path, replace(trained.plain_bytes(), chat_template=template))


def test_the_char_alphabet_covers_the_template(tmp_path):
    prepared = prepare(save(tmp_path / "a.jsonl", [{"instruction": "1", "output": "2"}]), tokenizer="char")
    assert counted(prepared) == "2<|im_end|>"


def test_the_preview_marks_what_counts(tmp_path):
    rows = [{"prompt": "Q\x1b: ", "completion": "é", "weight": -1}, {"prompt": "2+2=", "completion": "4"}]
    shown = preview(prepare(save(tmp_path / "a.jsonl", rows)), 32)
    assert "7 tokens, 3 counted with weight -1\nQ\\x1b: [[é<|endoftext|>]]" in shown
    assert "6 tokens, 2 counted\n2+2=[[4<|endoftext|>]]" in shown


def templated(body):
    """ChatML that shows each message `m` as `body` says."""
    turns = "{% for m in messages %}<|im_start|>{{ m.role }}\n" + body + "<|im_end|>\n{% endfor %}"
    return replace(
        trained.plain_bytes(), chat_template=turns + "{{ '<|im_start|>assistant\n' * add_generation_prompt }}"
    )


def questions(prepared):
    return [tuple(map(prepared.tokenizer.decode, question[1:])) for question in prepared.train.questions()]


def test_an_answer_that_later_prompts_rewrite_gets_a_record_of_its_own(tmp_path):
    tokenizer = templated("{{ m.content if loop.last else m.content.split('</think>')[-1] }}")
    messages = list(map(turn, ["user", "assistant"] * 2, ["a", "<think>b</think>c", "d", "<think>e</think>f"]))
    asked = [chat.render(tokenizer, messages[:place]) for place in (1, 3)]
    assert questions(conversation(tmp_path, tokenizer, messages)) == [
        (asked[0], "<think>b</think>c"),
        (asked[1], "<think>e</think>f"),
    ]


def test_a_system_prompt_that_only_the_last_question_carries(tmp_path):
    body = "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content if m.role != 'system' }}"
    prepared = conversation(tmp_path, templated(body))
    assert questions(prepared) == [
        (chat.render(prepared.tokenizer, MESSAGES[:n]), MESSAGES[n]["content"]) for n in (2, 4)
    ]


@pytest.mark.parametrize(
    ("body", "record", "named"),
    [
        ("{{ m.content }}", {"messages": MESSAGES, "tools": [{"name": "f"}]}, "tools"),
        ("{{ m.content }}", [MESSAGES[1], turn("assistant", tool_calls=[{"name": "f"}])], "tool calls"),
        ("{{ m.content }}", [MESSAGES[1], turn("assistant", "a", reasoning_content="b")], "reasoning"),
        ("{{ m.content if m.role != 'system' }}", MESSAGES, "system turns"),
        ("{{ m.content.split('</think>')[-1] }}", [MESSAGES[1], turn("assistant", "a</think>b")], "<think>"),
    ],
)
def test_what_a_template_cannot_show_is_named(tmp_path, body, record, named):
    with pytest.raises(UserError, match=f"line 1: .*template does not show {named}"):
        corpus.prepare(config(save(tmp_path / "a.jsonl", [record])), templated(body))


@pytest.mark.parametrize(
    "shown",
    [
        "m.content",
        "m.content | trim",
        "m.content | tojson",
        "m.content[:50]",
        "m.content.replace('cat', 'dog')",
        "'!' if 'cat' in m.content else m.content",
        "'!' if m.content == 'cat' else m.content",
    ],
)
def test_filling_in_a_layout_gives_what_rendering_gives(shown):
    tokenizer = templated(f"{{{{ m.content if m.role == 'assistant' else ({shown}) }}}}")
    quick, slow = Chats(tokenizer), Turns(tokenizer)
    for content in [*map(str, range(40)), "cat", "a cat", " a ", '"{0}"', "a" * 60, "<|im_end|>", ""]:
        messages = [
            turn("user", content),
            turn("assistant", "b", weight=0.5),
            turn("user", "c"),
            turn("assistant", content),
        ]
        assert quick.parts(messages, None, 2.0) == slow.parts(messages, None, 2.0)
    assert any(quick.layouts.values()) == (shown not in ("m.content | tojson", "m.content[:50]"))


def test_a_long_chat_is_not_rendered_whole_for_each_answer(tmp_path, monkeypatch):
    messages, sizes = [turn(role, f"{n}") for n in range(200) for role in ("user", "assistant")], []
    monkeypatch.setattr(
        "plait.data.chat.turns.render", lambda *given: sizes.append(len(given[1])) or chat.render(*given)
    )
    assert counted(conversation(tmp_path, trained.plain_bytes(), messages)) == "".join(
        f"{n}<|im_end|>" for n in range(200)
    )
    assert sum(sizes) < 5 * len(messages)

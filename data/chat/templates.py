"""Rendering a chat template, and the templates that plait writes itself."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plait.configs.errors import UserError
from plait.data.pieces import Message
from plait.data.tokenizer import TURN_END, TURN_START, Tokenizer

# Tools and reasoning are shown in the tags that Hermes and Qwen use, which llama.cpp and other servers parse.
CHATML = """\
{% if tools %}{{ 'STARTsystem\\n<tools>\\n' }}{% for tool in tools %}{{ (tool | tojson) + '\\n' }}{% endfor %}\
{{ '</tools>' + END + '\\n' }}{% endif %}\
{% for message in messages %}{{ 'START' + message['role'] + '\\n' }}\
{% if message['reasoning_content'] %}{{ '<think>\\n' + message['reasoning_content'] + '\\n</think>\\n\\n' }}{% endif %}\
{{ message['content'] or '' }}\
{% for call in message['tool_calls'] or [] %}{% if message['content'] or not loop.first %}{{ '\\n' }}{% endif %}\
{{ '<tool_call>\\n{"name": "' + call['function']['name'] + '", "arguments": ' }}\
{{ (call['function']['arguments'] | tojson) + '}\\n</tool_call>' }}{% endfor %}\
{{ END + '\\n' }}{% endfor %}\
{% if add_generation_prompt %}{{ 'STARTassistant\\n' }}{% endif %}"""

PLAIN_MARK = "{# The prompt as this model was trained on it. It has seen no earlier turns. #}"
PLAIN = """\
{% if messages[0]['role'] == 'system' %}{{ messages[0]['content'] + '\\n\\n' }}{% endif %}\
{% set answered = messages[-1]['role'] == 'assistant' and messages | length > 1 %}\
{{ BEFORE + (messages[-2] if answered else messages[-1])['content'].rstrip() + AFTER }}\
{% if answered %}{{ messages[-1]['content'] + END }}{% endif %}"""

OTHER_ENDING = """\
{% endset %}{% for turn in whole_chat.split(MARKER) %}{{ turn }}\
{% if not loop.last %}{{ END if HEADER in turn else MARKER }}{% endif %}{% endfor %}"""

DEFAULT_SYSTEM = (
    "{% if messages[0]['role'] != 'system' %}{% set messages = [{'role': 'system', 'content': ",
    "}] + messages %}{% endif %}\n",
)
HAS_DEFAULT_SYSTEM = re.compile(r'"(?:[^"\\]|\\.)*"'.join(map(re.escape, DEFAULT_SYSTEM)))
LONGEST_DEFAULT_SYSTEM = 1 << 16  # characters
ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"})  # llama.cpp knows few


def render(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    add_generation_prompt: bool = True,
    variables: dict[str, Any] | None = None,
) -> str:
    """As `apply_chat_template` does. `variables` are its other arguments, such as `tools`."""
    from plait.data.chat.sandbox import compiled  # Jinja is slow to import

    given = {
        "tools": None,
        "documents": None,
        "bos_token": tokenizer.spelling(tokenizer.bos),
        "eos_token": tokenizer.spelling(tokenizer.stops[0]),
        **(variables or {}),
        "messages": list(messages),
        "add_generation_prompt": add_generation_prompt,
    }
    try:
        return compiled(tokenizer.chat_template or chatml(tokenizer))(given)
    except Exception as error:  # a template is a program, and can fail in any way
        raise UserError(f"The tokenizer's chat template failed: {error!s:.500}") from None


def chatml(tokenizer: Tokenizer) -> str:
    """A tokenizer without ChatML's markers spells the first out, and ends turns with end-of-text."""
    end = TURN_END if TURN_END in tokenizer.specials else tokenizer.spelling(tokenizer.end_of_text)
    return _start(tokenizer) + CHATML.replace("START", TURN_START).replace("END", _literal(end))


def is_plain(tokenizer: Tokenizer) -> bool:
    """Whether its template only frames a prompt for a model that has not learned to chat."""
    return (tokenizer.chat_template or "").startswith(PLAIN_MARK)


def is_chat_model(tokenizer: Tokenizer) -> bool:
    return tokenizer.chat_template is not None and not is_plain(tokenizer)


def with_plain_template(tokenizer: Tokenizer, before: str, after: str) -> Tokenizer:
    """Every program that chats will then put the user's last message between `before` and `after`."""
    texts = {"BEFORE": before, "AFTER": after, "END": tokenizer.spelling(tokenizer.end_of_text)}
    body = re.sub("|".join(texts), lambda name: _literal(texts[name[0]]), PLAIN)
    return replace(tokenizer, chat_template=PLAIN_MARK + _start(tokenizer) + body)


def with_default_system(tokenizer: Tokenizer, system: str) -> Tokenizer | None:
    """Its template then adds that prompt to a chat that has none. None if the prompt would not stay text there."""
    if len(system) > LONGEST_DEFAULT_SYSTEM or "\0" in system or any(each in system for each in tokenizer.specials):
        return None
    template = without_default_system(tokenizer).chat_template or chatml(tokenizer)
    return replace(tokenizer, chat_template=_literal(system).join(DEFAULT_SYSTEM) + template)


def without_default_system(tokenizer: Tokenizer) -> Tokenizer:
    found = HAS_DEFAULT_SYSTEM.match(tokenizer.chat_template or "")
    return replace(tokenizer, chat_template=found.string[found.end() :]) if found else tokenizer


def with_answers_ending(tokenizer: Tokenizer, header: str, marker: str) -> Tokenizer:
    """Its template then ends the turns that open with `header` in end-of-text, and only the others in `marker`."""
    texts = {"HEADER": header, "MARKER": marker, "END": tokenizer.spelling(tokenizer.end_of_text)}
    after = re.sub("|".join(texts), lambda name: _literal(texts[name[0]]), OTHER_ENDING)
    body = (tokenizer.chat_template or chatml(tokenizer)).removesuffix("\n")  # Jinja drops a template's last newline
    return replace(tokenizer, chat_template="{% set whole_chat %}" + body + after)


def _start(tokenizer: Tokenizer) -> str:
    return "" if tokenizer.bos is None else "{{ bos_token }}"


def _literal(text: str) -> str:
    return '"' + text.translate(ESCAPES) + '"'

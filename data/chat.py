"""Conversations as tokens, through the tokenizer's chat template."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple, NoReturn

from plait.configs.errors import UserError
from plait.data.documents import Message
from plait.data.tokenizer import END_OF_TEXT, TURN_END, TURN_START, Tokenizer

# Noncharacters that pass through the template, to mark where each answer lands and where to break a typed marker.
OPEN, CLOSE, BREAK = "\ufdd1", "\ufdd2", "\ufdd3"
MARKS = re.compile(f"[{OPEN}{CLOSE}{BREAK}]")
ANSWER = re.compile(f"( ?){OPEN}([^{CLOSE}]*){CLOSE}(\\s*)")  # a space belongs to the word after it


class Span(NamedTuple):
    """Text that is tokenized by itself."""

    text: str
    continued: bool
    counted: bool
    ends_turn: bool = False  # its first token ends an answer, and so counts


def chatml(tokenizer: Tokenizer) -> str:
    """A tokenizer without ChatML's markers spells the first out, and ends turns with end-of-text."""
    end = TURN_END if TURN_END in tokenizer.specials else tokenizer.spelling(tokenizer.end_of_text)
    return (
        ("" if tokenizer.bos is None else "{{ bos_token }}")
        + "{% for message in messages %}"
        + f"{{{{ '{TURN_START}' + message['role'] + '\\n' + message['content'] + {json.dumps(end)} + '\\n' }}}}"
        + "{% endfor %}"
        + f"{{% if add_generation_prompt %}}{{{{ '{TURN_START}assistant\\n' }}}}{{% endif %}}"
    )


def for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer` with a template, and with the id that ends a turn among its stops."""
    if tokenizer.end_of_text is None:
        raise UserError("This model was trained on token files with no tokenizer, so it cannot read a chat.")
    if tokenizer.chat_template is None:
        tokenizer = replace(tokenizer, chat_template=chatml(tokenizer))
    ending = spans(tokenizer, [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])[-1]
    stop = tokenizer.specials[ending.text]
    return tokenizer if stop in tokenizer.stops else replace(tokenizer, stops=(*tokenizer.stops, stop))


def render(tokenizer: Tokenizer, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
    try:
        return _compiled(tokenizer.chat_template or chatml(tokenizer))(
            messages=messages,
            add_generation_prompt=add_generation_prompt,
            bos_token=tokenizer.spelling(tokenizer.bos),
            eos_token=tokenizer.spelling(tokenizer.stops[0]),
        )
    except Exception as error:  # a template is a program, and can fail in any way
        raise UserError(f"The tokenizer's chat template failed: {error}") from None


def encode_chat(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[int]:
    """What the model reads before it gives the assistant's next turn."""
    parts = _split(tokenizer, messages, add_generation_prompt=True)
    return tokenizer.encode_batch([span.text for span in parts], [span.continued for span in parts])[0].tolist()


def spans(tokenizer: Tokenizer, messages: Sequence[Message]) -> list[Span]:
    """A conversation for training, up to the token that ends its last answer."""
    parts = _split(tokenizer, messages, add_generation_prompt=False)
    while parts and not parts[-1].ends_turn:
        parts.pop()
    if not parts:
        raise UserError("The tokenizer's chat template leaves out the assistant's turns.")
    marker = _markers(*tokenizer.specials).match(parts[-1].text)
    return [*parts[:-1], parts[-1]._replace(text=marker[0])]  # type: ignore[index]


def _split(tokenizer: Tokenizer, messages: Sequence[Message], add_generation_prompt: bool) -> list[Span]:
    """The marker after an answer stays with the text after it, which some tokenizers treat as a new start."""
    rendered = render(tokenizer, [_marked(tokenizer, message) for message in messages], add_generation_prompt)
    first, *rest = ANSWER.split(rendered)
    found = [Span(first, continued=False, counted=False)]
    for before, answer, after, following in zip(*[iter(rest)] * 4, strict=True):
        if not _markers(*tokenizer.specials).match(following):
            raise UserError("The tokenizer's chat template ends the assistant's turns with no special token.")
        found += [Span(before + answer + after, True, True), Span(following, True, False, ends_turn=True)]
    return [
        Span(text, span.continued or place > 0, span.counted, span.ends_turn and place == 0)
        for span in found
        for place, text in enumerate(span.text.split(BREAK))
    ]


def _marked(tokenizer: Tokenizer, message: Message) -> Message:
    content, answers = MARKS.sub("", message["content"]), message["role"] == "assistant"
    content = content.removesuffix(END_OF_TEXT) if answers else content
    content = _markers(*tokenizer.specials).sub(lambda marker: marker[0][0] + BREAK + marker[0][1:], content)
    if answers:  # inside any white space, which some templates trim
        first, words = len(content) - len(content.lstrip()), content.strip()
        content = content[:first] + OPEN + words + CLOSE + content[first + len(words) :]
    return {"role": message["role"], "content": content}


@cache
def _markers(*specials: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted({*specials, END_OF_TEXT}, key=len, reverse=True))))


@cache
def _compiled(template: str) -> Callable[..., str]:
    """With the settings of transformers. Its `generation` tags only mark the answers, so they become plain blocks."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def raise_exception(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    template = re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", template)
    return sandbox.from_string(template, {"raise_exception": raise_exception}).render

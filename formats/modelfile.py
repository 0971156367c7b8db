"""The Modelfile with which Ollama prompts and stops as training did."""

import json

from plait.configs.errors import UserError
from plait.data.chat import is_plain, render
from plait.data.tokenizer import Tokenizer

HOLE = "\ue000"  # stands for a message's text while the chat template is rendered


def modelfile(gguf_name: str, tokenizer: Tokenizer, context: int) -> str:
    if not is_quotable(gguf_name):
        raise UserError(f"A Modelfile cannot name {gguf_name!r}. Choose a name without quotes or control characters.")
    lines = [f'FROM "./{gguf_name}"']
    if template := go_template(tokenizer) if tokenizer.chat_template else "{{ .Prompt }}":
        lines.append(f'TEMPLATE """{template}"""')
    stops = filter(is_quotable, map(tokenizer.spelling, tokenizer.stops))  # the GGUF holds all of them as ids
    lines += [f'PARAMETER stop "{stop}"' for stop in stops]
    lines += [f"PARAMETER num_ctx {context}", "PARAMETER repeat_penalty 1"]
    return "\n".join(lines) + "\n"


def is_quotable(text: str) -> bool:
    """A Modelfile has no escapes."""
    return text.isprintable() and '"' not in text


def go_template(tokenizer: Tokenizer) -> str | None:
    """Ollama does not run Jinja, so this finds the text that the chat template puts between messages.

    None if that text varies from turn to turn; Ollama then chooses by the template inside the GGUF.
    """
    if is_plain(tokenizer) and (gaps := between(tokenizer, "user")):  # the last message alone
        last = "{{ if eq (len (slice $.Messages $i)) 1 }}" + "{{ .Content }}".join(map(literal, gaps)) + "{{ end }}"
        opening = "{{ if .System }}{{ .System }}" + literal("\n\n") + "{{ end }}"
        return opening + "{{ range $i, $_ := .Messages }}" + last + "{{ end }}"
    gaps = between(tokenizer, "user", "assistant", "user", "assistant", "user")
    if not gaps or gaps[1:] != [*gaps[1:3] * 2, gaps[1]]:
        return None
    opening, after_user, after_assistant = map(literal, gaps[:3])
    if system := between(tokenizer, "system", "user"):
        before, after = map(literal, system[:2])
        opening = "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + opening + "{{ end }}"
    user = '{{ if eq .Role "user" }}{{ .Content }}' + after_user
    assistant = '{{ else if eq .Role "assistant" }}{{ .Content }}' + after_assistant
    return opening + "{{ range .Messages }}" + user + assistant + "{{ end }}{{ end }}"


def between(tokenizer: Tokenizer, *roles: str) -> list[str] | None:
    """The text before, between and after messages in these roles, if the template takes them."""
    try:
        text = render(tokenizer, [{"role": role, "content": HOLE} for role in roles])
    except UserError:
        return None
    gaps = text.removeprefix(tokenizer.spelling(tokenizer.bos)).split(HOLE)  # Ollama adds that token itself
    return gaps if len(gaps) == len(roles) + 1 else None


def literal(text: str) -> str:
    """As a Go string, whose escapes include JSON's, no text can end the template or add to it."""
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}" if text else ""

"""A shortcut past Jinja, which takes several times as long as the tokenizer.

Most chats differ only in their texts. So the template is rendered once for each order of roles, with numbered holes,
and later chats fill those in. A chat whose text the template might act on is still rendered.
"""

import re
from typing import Any

from jinja2 import nodes

from plait.configs.errors import UserError
from plait.data.chat.sandbox import parsed
from plait.data.chat.turns import BREAK, HOLE, LONG, Turns
from plait.data.pieces import Message, Part
from plait.data.tokenizer import Tokenizer

COMPARED = 32  # chats of each layout that are rendered as well, before it is trusted
MOST_LAYOUTS = 4096
NUMBERED = "\ufdd2{}\ufdd2"
PROBES = ("x", "A \"b\" 'c' <d> & {e} \\ %s É 語\n\n\t f  g\r\n" * 500 + "h")  # shows escaping, cutting and the like
TAG = re.compile(r"[<\[/]\S{2,}")


class Layout:
    def __init__(self, parts: list[Part], turns: int) -> None:
        self.parts: list[Any] = [(_as_format(text, turns).format, *rest) for text, *rest in parts]
        self.unproven = COMPARED

    def fill(self, texts: list[str]) -> list[Part]:
        return [(fill(*texts), follows, id, first, rest, opens) for fill, follows, id, first, rest, opens in self.parts]


class Chats:
    """Gives what Turns gives."""

    def __init__(self, tokenizer: Tokenizer, strict: bool = True) -> None:
        self.turns = Turns(tokenizer, strict)
        self.layouts: dict[tuple[Any, ...], Layout | None] = {}
        self.sought, self.constants = _constants(tokenizer.chat_template or "")
        self.sought += [HOLE, BREAK]
        self.typed_marker = self.turns.markers.search

    def parts(self, messages: list[Message], variables: dict[str, Any] | None, weight: float) -> list[Part]:
        texts = [message["content"] for message in messages]
        if variables or len(texts) > LONG or not self.are_inert(texts):
            return self.turns.parts(messages, variables, weight)
        key = (weight, *[message["role"] if len(message) == 2 else _shape(message) for message in messages])
        layout = self.layouts.get(key)
        if layout and not layout.unproven:
            return layout.fill(texts)
        parts = self.turns.parts(messages, None, weight)
        if layout:
            layout.unproven -= 1
            self.layouts[key] = layout if layout.fill(texts) == parts else None
        elif key not in self.layouts and None not in key and len(self.layouts) < MOST_LAYOUTS:
            self.layouts[key] = self.learn(messages, weight)
        return parts

    def are_inert(self, texts: list[str]) -> bool:
        """Whether they hold nothing that the template trims or looks for."""
        joined = "\0".join(texts)
        for text in self.sought:
            if text in joined:
                return False
        return (
            list(map(str.strip, texts)) == texts and self.constants.isdisjoint(texts) and not self.typed_marker(joined)
        )

    def learn(self, messages: list[Message], weight: float) -> Layout | None:
        def rendered(texts: list[str]) -> list[Part]:
            chat = [message | {"content": text} for message, text in zip(messages, texts, strict=True)]
            return self.turns.parts(chat, None, weight)

        count = len(messages)
        probes = [[probe] * count for probe in PROBES]
        for text in self.sought:
            probes = [[probe.replace(text, "y") for probe in texts] for texts in probes]
        try:
            layout = Layout(rendered([NUMBERED.format(number) for number in range(count)]), count)
            return layout if all(layout.fill(texts) == rendered(texts) for texts in probes) else None
        except UserError:
            return None


def _shape(message: Message) -> tuple[str, float] | None:
    return (message["role"], message["weight"]) if len(message) == 3 and "weight" in message else None


def _as_format(text: str, turns: int) -> str:
    text = text.replace("{", "{{").replace("}", "}}")
    for number in range(turns):
        text = text.replace(NUMBERED.format(number), f"{{{number}}}")
    return text


def _constants(template: str) -> tuple[list[str], set[str]]:
    """The strings that a template may look for inside a text, and all its strings, which a text may equal."""

    def strings(node: nodes.Node) -> list[str]:
        found = [node] if isinstance(node, nodes.Const) else node.find_all(nodes.Const)
        return [constant.value for constant in found if isinstance(constant.value, str)]

    tree = parsed(template)
    sought = {text for node in tree.find_all(nodes.Assign) for text in strings(node.node) if TAG.fullmatch(text)}
    for comparison in tree.find_all(nodes.Compare):
        if comparison.ops[0].op in ("in", "notin"):
            sought.update(strings(comparison.expr) if isinstance(comparison.expr, nodes.Const) else ())
    for call in tree.find_all((nodes.Call, nodes.Filter)):
        name = getattr(call, "name", None) or getattr(call.node, "attr", "get")  # type: ignore[attr-defined]
        if name not in ("get", "default", "join", "map", "selectattr", "rejectattr"):
            given = [text for argument in call.args[:1] for text in strings(argument)]  # type: ignore[attr-defined]
            sought.update(text for text in given if not (name.endswith(("strip", "trim")) and text.isspace()))
    return sorted(sought - {""}), {"", *strings(tree)}

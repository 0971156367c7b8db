"""Which tokens of a rendered conversation are the assistant's.

A template may rewrite earlier turns: Qwen3's drops their reasoning. So an answer is what the template adds to the
prompt that asks for it. Where the next prompt does not go on from that text, a new record starts.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from plait.configs.errors import UserError
from plait.data.chat.templates import chatml, render, with_answers_ending
from plait.data.pieces import NO_ID, Message, Opens, Part, Unfaithful, counts, shared_start
from plait.data.tokenizer import END_OF_TEXT, Tokenizer

# Noncharacters, which pass through a template: one stands for a text, and the other breaks a typed marker in two.
HOLE, BREAK = "\ufdd1", "\ufdd3"
EDGE = 3  # characters on each side of an answer's start that decide whether a token spans it
LONG = 64  # turns; rendering a longer chat twice for each answer would take too long


class Answer(NamedTuple):
    prompt: str  # the text before it: all of it if it `opens` a record, or else from the marker that ended the last
    opens: bool
    text: str
    marker: str  # the special token that ends it
    weight: float


def for_chat(tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer` with a template, and with the id that ends a turn among its stops."""
    if tokenizer.end_of_text is None:
        raise UserError("This model was trained on token files with no tokenizer, so it cannot read a chat.")
    if tokenizer.chat_template is None:
        tokenizer = replace(tokenizer, chat_template=chatml(tokenizer))
    stop = tokenizer.specials[Turns(tokenizer).turn_end]
    return tokenizer if stop in tokenizer.stops else replace(tokenizer, stops=(*tokenizer.stops, stop))


def encode_chat(
    tokenizer: Tokenizer, messages: Sequence[Message], variables: dict[str, Any] | None = None
) -> list[int]:
    """What the model reads before it gives the assistant's next turn."""
    texts = render(tokenizer, _as_text(list(messages), _markers(tokenizer)), True, variables).split(BREAK)
    return tokenizer.encode_batch(texts, [place > 0 for place in range(len(texts))])[0].tolist()


def encode_opening(tokenizer: Tokenizer, words: str) -> list[int]:
    """A chat as far as the first `words` of the user's first turn."""
    return tokenizer.encode(render(tokenizer, [{"role": "user", "content": words + HOLE}]).partition(HOLE)[0])


def last_message(tokenizer: Tokenizer) -> Callable[[str], str]:
    """A function from a rendered prompt to its user's last message. A prompt of any other form stays whole."""
    if tokenizer.chat_template is None:
        return str
    turns = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": HOLE},
        {"role": "user", "content": HOLE},
    ]
    *before, after = render(tokenizer, turns).split(HOLE)
    markers = list(_markers(tokenizer).finditer(before[-1]))
    header = before[-1][markers[-1].start() :] if markers else ""
    return lambda text: text.removesuffix(after).rpartition(header)[2] if header and text.endswith(after) else text


def ends_its_turns(tokenizer: Tokenizer) -> bool:
    """Whether a chat model's makers let it stop where its template ends a turn. A base model may have a template."""
    return tokenizer.specials[Turns(tokenizer).turn_end] in tokenizer.stops


def with_trained_ending(tokenizer: Tokenizer, is_untrained: Callable[[int], bool]) -> Tokenizer:
    """Answers end in end-of-text if the model has never learned the template's marker, whose row may be frozen."""
    marker, asked = Turns(tokenizer).turn_end, [{"role": "user", "content": "a"}]
    if tokenizer.specials[marker] == tokenizer.end_of_text or not is_untrained(tokenizer.specials[marker]):
        return tokenizer
    header = render(tokenizer, asked).rpartition(marker)[2].strip().partition("\n")[0]
    return with_answers_ending(tokenizer, header, marker) if header else tokenizer


class Turns:
    """Cuts conversations into the parts to tokenize. If `strict`, it refuses those that the template cannot show."""

    def __init__(self, tokenizer: Tokenizer, strict: bool = True) -> None:
        self.tokenizer, self.strict, self.markers = tokenizer, strict, _markers(tokenizer)
        self.shown: set[str] = set()  # what the template has been seen to show
        self.edges: dict[tuple[str, str], bool] = {}
        probe = [{"role": "user", "content": "a"}, {"role": "assistant", "content": HOLE}]
        _, found, after = render(tokenizer, probe, False).rpartition(HOLE)
        if not found:
            raise UserError("The tokenizer's chat template leaves out the assistant's turns.")
        if not (marker := self.markers.search(after)):
            raise UserError("The tokenizer's chat template ends the assistant's turns with no special token.")
        self.turn_end = tokenizer.spelling(tokenizer.end_of_text) if marker[0] == END_OF_TEXT else marker[0]

    def parts(self, messages: list[Message], variables: dict[str, Any] | None, weight: float) -> list[Part]:
        """One record or several, each up to the token that ends its last answer."""
        messages = [_as_text(_unended(message), self.markers) for message in messages]
        variables = _as_text(variables, self.markers)
        places = [place for place, message in enumerate(messages) if counts(message)]
        del messages[places[-1] + 1 :]
        if self.strict:
            self.check_shown(messages, variables, places)
        answers = len(messages) > LONG and self.found_in_whole(messages, variables, places)
        answers = answers or list(self.answers(messages, variables, places))
        parts: list[Part] = []
        earlier = 0.0
        for answer, following in zip(answers, [*answers[1:], None], strict=True):
            # A marker stays with the text after it, which some tokenizers treat as a new start.
            text = answer.text + (answer.marker if following is None or following.opens else "")
            opens = Opens.RECORD if answer.opens else Opens.NOTHING
            parts += _unbroken(answer.prompt, not answer.opens, 0.0 if answer.opens else earlier, 0.0, opens)
            earlier = weight * answer.weight
            parts += _unbroken(text, True, earlier, earlier, Opens.NOTHING)
        return parts

    def answers(self, messages: list[Message], variables: dict[str, Any] | None, places: list[int]) -> Iterator[Answer]:
        done, marker = None, ""  # the record so far, and the marker that ends it
        for place in places:
            prompt, text, ending = self.answer(messages[: place + 1], variables)
            opens = done is None or not prompt.startswith(done + marker)
            weight = messages[place].get("weight", 1.0)
            yield Answer(prompt if opens else prompt[len(done or "") :], opens, text, ending, weight)
            goes_on = place != places[-1] and self.stay_apart(prompt, text)
            done, marker = prompt + text if goes_on else None, ending

    def answer(self, messages: list[Message], variables: dict[str, Any] | None) -> tuple[str, str, str]:
        """The prompt for the last turn, that turn's text, and the marker that ends it."""
        *before, turn = messages
        whole = render(self.tokenizer, messages, False, variables)
        prompt = render(self.tokenizer, before, True, variables) if before else None
        if prompt is not None and whole.startswith(prompt):
            first = len(prompt)
        else:  # an answered prompt may lose its system prompt, say, so look for where the answer goes
            other = render(self.tokenizer, [*before, {"role": turn["role"], "content": HOLE}], False, variables)
            shared = whole[: shared_start(whole, other)]
            prompt = shared if prompt is None else prompt
            first = len(shared) - (shared.endswith(" ") and not prompt.endswith(" "))
        text, marker, _ = whole[first:].rpartition(self.turn_end)
        if not marker:  # a tool call may have an ending of its own
            if not (found := list(self.markers.finditer(whole, first))):
                raise UserError("The tokenizer's chat template ends the assistant's turns with no special token.")
            text, marker = whole[first : found[-1].start()], found[-1][0]
        return prompt, text, marker

    def stay_apart(self, prompt: str, answer: str) -> bool:
        """Whether a later prompt, which is tokenized as a whole, has the same ids where these two meet."""
        edge = prompt[-EDGE:].rpartition(BREAK)[2], answer[:EDGE].partition(BREAK)[0]
        if edge not in self.edges:
            ids, lengths = self.tokenizer.encode_batch([*edge, "".join(edge)], [True] * 3)
            self.edges[edge] = ids[: -lengths[2]].tolist() == ids[-lengths[2] :].tolist() if lengths[2] else True
        return self.edges[edge]

    def found_in_whole(
        self, messages: list[Message], variables: dict[str, Any] | None, places: list[int]
    ) -> list[Answer]:
        """Each answer as it would follow the first prompt, if the whole chat shows them all so. Otherwise none."""
        opening = messages[: places[0]]
        found: list[Answer] = []
        whole, end = render(self.tokenizer, messages, False, variables), 0
        unasked = render(self.tokenizer, opening, False, variables) if opening else ""
        for place in places:
            prompt, text, marker = self.answer([*opening, messages[place]], variables)
            header = prompt.removeprefix(unasked)
            if (first := whole.find(header + text + marker, end)) < 0 or not self.stay_apart(prompt, text):
                return []
            first += len(header)
            found.append(Answer(whole[end:first], not found, text, marker, messages[place].get("weight", 1.0)))
            end = first + len(text)
        return found if whole[:first] == render(self.tokenizer, messages[:-1], True, variables) else []

    def check_shown(self, messages: list[Message], variables: dict[str, Any] | None, places: list[int]) -> None:
        """The first time that a kind of thing occurs, changing it must change the text."""
        for place, turn in enumerate(messages):
            for kind, change in _changes(turn):
                if kind not in self.shown:
                    asks = not counts(turn)  # then it has to be in the prompt for the next answer
                    chat = messages[: next(answer for answer in places if answer > place) if asks else place + 1]
                    changed = [*chat[:place], turn | change, *chat[place + 1 :]]
                    self.expect_change(kind, render(self.tokenizer, chat, asks, variables), changed, asks, variables)
        for name in ("tools", "documents"):
            if variables and variables.get(name) and name not in self.shown:
                text = render(self.tokenizer, messages, False, variables)
                self.expect_change(name, text, messages, False, variables | {name: variables[name] * 2})

    def expect_change(self, kind: str, text: str, *changed: Any) -> None:
        if render(self.tokenizer, *changed) == text:
            raise Unfaithful(
                f"The tokenizer's chat template does not show {kind}, so the model would not learn this chat as it is. "
                "Start from a model whose template does, such as Qwen/Qwen3-0.6B, or from a base model with no "
                f"template, or take the {kind} out of the data."
            )
        self.shown.add(kind)


def _changes(turn: Message) -> Iterator[tuple[str, Message]]:
    """For each kind of thing in a turn, new values for its fields."""
    if turn["role"] != "assistant":
        yield f"{turn['role']} turns", {"content": turn["content"] + HOLE}
    if counts(turn) and "tool_calls" in turn:
        renamed = [call | {"function": call["function"] | {"name": HOLE}} for call in turn["tool_calls"]]
        yield "tool calls (tool_calls)", {"tool_calls": renamed}
    if counts(turn) and "reasoning_content" in turn:
        yield "reasoning (reasoning_content)", {"reasoning_content": HOLE, "thinking": HOLE}
    elif counts(turn) and "</think>" in turn["content"]:
        yield "<think> blocks", {"content": turn["content"].replace("</think>", HOLE + "</think>", 1)}


def _unbroken(text: str, continued: bool, first_weight: float, weight: float, opens: int) -> list[Part]:
    first, *rest = text.split(BREAK)
    others = [(text, True, NO_ID, weight, weight, Opens.NOTHING) for text in rest]
    return [(first, continued, NO_ID, first_weight, weight, opens), *others]


def _unended(message: Message) -> Message:
    if message["role"] == "assistant" and message["content"].endswith(END_OF_TEXT):
        return message | {"content": message["content"].removesuffix(END_OF_TEXT)}
    return message


def _as_text(value: Any, markers: re.Pattern[str]) -> Any:
    """With each special token that someone typed broken, so that it is tokenized as text."""
    if isinstance(value, str):
        text = value.replace(HOLE, "").replace(BREAK, "")
        return markers.sub(lambda marker: marker[0][0] + BREAK + marker[0][1:], text)
    if isinstance(value, dict):
        return {_as_text(key, markers): _as_text(item, markers) for key, item in value.items()}
    return [_as_text(item, markers) for item in value] if isinstance(value, list) else value


def _markers(tokenizer: Tokenizer) -> re.Pattern[str]:
    return re.compile(
        "|".join(map(re.escape, sorted({*tokenizer.specials, END_OF_TEXT}, key=lambda name: (-len(name), name))))
    )

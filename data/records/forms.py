"""The forms in which records are published, each folded into a Piece."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import NamedTuple

from plait.configs.schema import DataConfig
from plait.data.pieces import Message, Piece, shared_start
from plait.data.records import fields, messages
from plait.data.records.fields import Blank, Record, Template, Unusable, as_answer, as_text, field_name
from plait.data.tokenizer import END_OF_TEXT

CHATS = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input")
CONTEXTS = ("input", "context")
ANSWERS = ("output", "response", "answer", "completion", "solution")
SYSTEMS = ("system", "system_prompt")
VARIABLES = ("tools", "functions", "documents", "chat_template_kwargs")
CONTEXT = ("system", "system_prompt", "history", *VARIABLES)  # what any form of chat may have beside it


class Form(NamedTuple):
    fold: Callable[[Record, str], Piece]  # takes the record and its origin
    needs: tuple[str, ...]
    reads: tuple[str, ...] = ()  # if they are there


def recognises(names: Iterable[str], config: DataConfig) -> bool:
    """Whether a record with these fields can be read."""
    return form_of(set(map(field_name, names)), *fields.templates(config)) is not None


def form_of(names: Collection[str], prompt: Template | None, text: Template | None) -> Form | None:
    """The first that fits."""

    def first(choices: Iterable[str], besides: str | None = None) -> str | None:
        return next((name for name in choices if name in names and name != besides), None)

    if text:
        needs = (*(prompt.names if prompt else ()), *text.names)
        return Form(partial(_filled, prompt, text), needs) if all(name in names for name in needs) else None
    chat, question, answer = first(CHATS), first(QUESTIONS), first(ANSWERS)
    context = first(CONTEXTS, question)
    extras = (*CONTEXT, *filter(None, [context]))
    for chosen, rejected in (("chosen", "rejected"), ("chosen_messages", "rejected_messages")):
        if chosen in names and rejected in names:
            asked = chat or question
            return Form(partial(_pair, asked, context, chosen, rejected), (chosen, rejected), (asked or "", *extras))
    if chat:
        fold = partial(_chat, chat) if any(name in names for name in CONTEXT) else partial(_bare_chat, chat)
        return Form(fold, (chat,), CONTEXT)
    if "prompt" in names and "completion" in names:
        return Form(_completion, ("prompt", "completion"), CONTEXT)
    if all(name in names for name in ("prompt", "completions", "labels")):
        return Form(_steps, ("prompt", "completions", "labels"))
    if question and answer and (question == "instruction" or "text" not in names):
        return Form(partial(_exchange, question, context, answer), (question, answer), extras)
    return Form(_text, ("text",)) if "text" in names else None


def _text(record: Record, origin: str) -> Piece:
    text = _unended(as_text(record["text"], "text"))
    if not text or text.isspace():
        raise Blank("have an empty 'text'")
    return Piece(text, False, False, origin)


def _filled(prompt: Template | None, text: Template, record: Record, origin: str) -> Piece:
    filled = _unended(text.fill(record))
    if all(record[name] is None for name in text.names) or not (prompt or filled.strip()):
        raise Blank(f"have an empty {text.names[0]!r}")
    return Piece(filled, origin=origin, prompt=prompt.fill(record) if prompt else None)


def _bare_chat(name: str, record: Record, origin: str) -> Piece:
    return Piece("", False, False, origin, None, messages.turns(record[name], name) or _no_turns())


def _chat(name: str, record: Record, origin: str) -> Piece:
    return _with_context(messages.turns(record[name], name) or _no_turns(), record, origin)


def _no_turns() -> list[Message]:
    raise Blank("have no turns")


def _completion(record: Record, origin: str) -> Piece:
    prompt, completion = record["prompt"], record["completion"]
    if messages.are_turns(prompt) or messages.are_turns(completion) or any(map(record.get, CONTEXT)):
        return _exchange("prompt", None, "completion", record, origin)
    return Piece(_unended(as_answer(completion, "completion")), origin=origin, prompt=as_text(prompt, "prompt"))


def _steps(record: Record, origin: str) -> Piece:
    """trl's stepwise supervision. The steps make one answer, which is bad if any of them is."""
    steps, labels = (fields.as_json(record[name], name) for name in ("completions", "labels"))
    if not (isinstance(steps, list) and isinstance(labels, list)):
        raise Unusable("'completions' and 'labels' must be lists.")
    texts = [as_text(step, "completions") for step in steps]
    text = "".join(text if text[:1].isspace() else "\n" + text for text in texts)
    good = all(map(fields.as_verdict, labels))
    return Piece(text, origin=origin, prompt=as_text(record["prompt"], "prompt"), weight=None if good else -1.0)


def _exchange(question: str, context: str | None, answer: str, record: Record, origin: str) -> Piece:
    return _with_context(_asked(record, question, context) + _answered(record, answer), record, origin)


def _pair(asked: str | None, context: str | None, chosen: str, rejected: str, record: Record, origin: str) -> Piece:
    """The prompt is a field of its own, or else the start that the two answers share."""
    as_chat = any(messages.are_turns(record[name]) for name in (chosen, rejected, asked or chosen))
    if as_chat or asked not in (None, "prompt") or any(map(record.get, CONTEXT)):
        sides = [_answered(record, name) for name in (chosen, rejected)]
        if asked and all(side[0]["role"] == "assistant" for side in sides):
            start = _asked(record, asked, context)
        else:
            shared = shared_start(sides[0][:-1], sides[1][:-1])
            start, sides = sides[0][:shared], [side[shared:] for side in sides]
        opening = _with_context(start, record, origin)
        better, worse = (opening._replace(messages=as_context(opening.messages or []) + side) for side in sides)
    else:
        texts = [_unended(as_answer(record[name], name)) for name in (chosen, rejected)]
        prompt = as_text(record[asked], asked) if asked else _shared_words(texts)
        if prompt and all(text.startswith(prompt) for text in texts):
            texts = [text[len(prompt) :] for text in texts]
        better, worse = (Piece(text, origin=origin, prompt=prompt) for text in texts)
    return better._replace(rejected=worse._replace(weight=-1.0))


def _shared_words(texts: list[str]) -> str:
    """Up to the last space or line break in the start that they share."""
    shared = texts[0][: shared_start(*texts)]
    end = max(shared.rfind(" "), shared.rfind("\n") + 1 if "\n" in shared else -1)
    return shared[:end] if end > 0 else shared


def _asked(record: Record, question: str, context: str | None) -> list[Message]:
    if question in CHATS or messages.are_turns(record[question]):
        return as_context(messages.turns(record[question], question))
    texts = [as_text(record[name], name) for name in (question, context) if name]
    return [{"role": "user", "content": "\n\n".join(filter(None, texts))}]


def _answered(record: Record, answer: str) -> list[Message]:
    if messages.are_turns(record[answer]):
        return messages.turns(record[answer], answer)
    return [{"role": "assistant", "content": as_answer(record[answer], answer)}]


def as_context(turns: list[Message]) -> list[Message]:
    return [turn | {"weight": 0.0} if turn["role"] == "assistant" else turn for turn in turns]


def _with_context(turns: list[Message], record: Record, origin: str) -> Piece:
    """With the system prompt, the earlier exchanges and the template's variables that stand in fields beside them."""
    if history := fields.as_json(record.get("history") or [], "history"):
        if messages.are_turns(history):
            turns = messages.turns(history, "history") + turns
        elif isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            earlier = (zip(("user", "assistant"), pair, strict=True) for pair in history)
            turns = [
                {"role": role, "content": as_text(text, "history")} for pair in earlier for role, text in pair
            ] + turns
        else:
            raise Unusable("'history' must be a list of [question, answer].")
    system = next(filter(None, [as_text(record.get(name), name) for name in SYSTEMS]), "")
    if system and not (turns and turns[0]["role"] == "system"):
        turns = [{"role": "system", "content": system}, *turns]
    variables = fields.as_json(record.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise Unusable("'chat_template_kwargs' must be an object.")
    if tools := messages.tools(record.get("tools") or record.get("functions") or []):
        variables = variables | {"tools": tools}
    if documents := record.get("documents"):
        variables = variables | {"documents": fields.as_json(documents, "documents")}
    return Piece(origin=origin, messages=turns, variables=variables or None)


def _unended(text: str) -> str:
    """End-of-text follows every record anyway."""
    return (
        text.rstrip().removesuffix(END_OF_TEXT) if END_OF_TEXT in text and text.rstrip().endswith(END_OF_TEXT) else text
    )

"""Answering each record's prompt greedily, and comparing with its answer: the work of `plait eval --generate`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

from plait.configs.options import Sampling
from plait.data.chat.turns import last_message
from plait.data.splits import Question
from plait.data.tokenizer import Tokenizer
from plait.data.vocabulary import Vocabulary
from plait.model.generation import complete
from plait.model.parameters import Parameters

ROOM = 2  # an answer is cut off at so many times the expected one's tokens,
SPARE_TOKENS = 16  # and these
SHOWN = 400  # characters of a text


class Answer(NamedTuple):
    prompt: str  # of a chat, the last message
    expected: str
    got: str

    @property
    def is_right(self) -> bool:
        return comparable(self.expected) == comparable(self.got)

    def __str__(self) -> str:
        texts = {
            "prompt": "..." * (len(self.prompt) > SHOWN) + self.prompt[-SHOWN:],
            "expected": self.expected[:SHOWN] + "..." * (len(self.expected) > SHOWN),
            "got": self.got[:SHOWN] + "..." * (len(self.got) > SHOWN),
        }
        return "\n".join(f"  {name:<10}" + text.strip().replace("\n", "\n" + " " * 12) for name, text in texts.items())


def comparable(text: str) -> tuple[str, Any]:
    """JSON as its value, in which the order of keys does not count, 1.0 is 1, and true is not."""
    with suppress(ValueError, RecursionError, ArithmeticError):
        return "json", json.loads(text.strip(), parse_int=_number, parse_float=_number, parse_constant=_constant)
    return "text", text.strip()


def _number(text: str) -> tuple[Any]:
    return (Decimal(text),)


def _constant(text: str) -> tuple[str]:
    return (text,)


def answer(
    weights: Parameters,
    tokenizer: Tokenizer,
    vocabulary: Vocabulary,
    questions: Sequence[Question],
    known: Sequence[int] | None = None,
) -> list[Answer]:
    """`known` says how many tokens of each expected answer, and then its end, are known to be the likeliest."""
    known = known or [0] * len(questions)
    begun = [question.answer[:count] for question, count in zip(questions, known, strict=True)]
    left = [number for number, question in enumerate(questions) if known[number] <= len(question.answer)]
    prompts = [questions[number].prompt + begun[number] for number in left]
    limits = [ROOM * len(questions[number].answer) + SPARE_TOKENS - known[number] for number in left]
    for place, ids in complete(weights, tokenizer, vocabulary, Sampling(temperature=0), prompts, limits):
        begun[left[place]] += ids
    shown, answers = last_message(tokenizer), []
    for (_, prompt, expected), drawn in zip(questions, begun, strict=True):
        texts = (tokenizer.continuation(prompt[-1:], ids) for ids in (expected, drawn))
        answers.append(Answer(shown(tokenizer.decode(prompt)), *texts))
    return answers


def exact_match(answers: Sequence[Answer]) -> float:
    return sum(each.is_right for each in answers) / len(answers)

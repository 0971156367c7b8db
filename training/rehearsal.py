"""Against forgetting: a chat model writes some chats before it is tuned, and trains on them beside the data."""

import math
import re
from typing import TypeAlias

import numpy as np

from plait.configs.options import Sampling
from plait.configs.schema import Config
from plait.data.batches import Batch, Batches
from plait.data.chat import encode_chat
from plait.data.chat.templates import without_default_system
from plait.data.chat.turns import encode_opening
from plait.data.corpus import Corpus
from plait.data.splits import Records
from plait.model.generation import complete
from plait.model.parameters import Parameters
from plait.training.update.objectives import Objective, Weighted

Chat: TypeAlias = tuple[list[int], list[int]]  # the ids of a prompt and of its answer, or of that answer's start

# Left to itself a model writes long requests, and then tells them from a task's short prompts by their length alone.
OPENINGS = (
    *("What is the", "Who", "How many", "Write", "Which", "What", "Where", "Name", "Why", "Can you"),
    *("What is", "Tell me", "How", "Is", "When", "Give me", "I", "Explain", "What are", "Hi"),
)
QUESTION_END = re.compile(r"(?<=[?!.])\s|\n")
QUESTION_TOKENS, ANSWER_TOKENS = 16, 32  # at most
REPEATS = 3  # of each chat in a run, since writing one costs about as much as training on it
CHATS_RANGE = (8, 256)
OWN_SYSTEM_EVERY = 4  # one chat in so many is not put under the system prompt that the data's chats share
WEIGHT = 0.25  # of a sequence of chats, against one of the data. With more, the model drifts towards those few chats.


def write_chats(weights: Parameters, corpus: Corpus, config: Config) -> list[Chat]:
    """The model draws each user's turn from its first words, and then answers it greedily."""
    tuned, own = corpus.tokenizer, without_default_system(corpus.tokenizer)

    def asking(question: str, as_tuned: bool = False) -> list[int]:
        return encode_chat(tuned if as_tuned else own, [{"role": "user", "content": question}])

    def drawn(prompts: list[list[int]], **sampling: float) -> list[list[int]]:
        found = dict(complete(weights, own, corpus.vocabulary, Sampling.build(sampling), prompts))
        return [found[number] for number in range(len(prompts))]

    train, size = config.train, len(asking("", as_tuned=True)) + QUESTION_TOKENS + ANSWER_TOKENS
    tokens = train.rehearsal * (train.steps or 0) * train.accumulate * train.batch_size * config.model.seq_len
    count = int(np.clip(tokens / size / REPEATS, *CHATS_RANGE))
    openings = [OPENINGS[number % len(OPENINGS)] for number in range(count)]
    prompts = [encode_opening(own, opening) for opening in openings]
    rests = drawn(prompts, tokens=QUESTION_TOKENS, temperature=1, top_p=0.95, seed=config.seed)
    texts = [own.continuation(prompts[0], ids) for ids in rests]
    questions = [QUESTION_END.split(opening + text)[0] for opening, text in zip(openings, texts, strict=True)]
    answers = drawn(list(map(asking, questions)), tokens=ANSWER_TOKENS, temperature=0)
    as_tuned = (number % OWN_SYSTEM_EVERY != number // len(OPENINGS) % OWN_SYSTEM_EVERY for number in range(count))
    return list(zip(map(asking, questions, as_tuned), answers, strict=True))


class Rehearsal:
    """Batches in which the share `share` of the sequences, evenly spread, hold chats in place of data."""

    def __init__(self, data: Batches, corpus: Corpus, chats: list[Chat], share: float) -> None:
        room = data.seq_len + 1
        chats = [(prompt, answer[: room - len(prompt)]) for prompt, answer in chats if len(prompt) < room]
        self.data, self.share = data, share if chats else 0.0
        if not chats:
            return
        ids = np.concatenate([prompt + answer for prompt, answer in chats])
        counted = np.concatenate([[0] * len(prompt) + [1] * len(answer) for prompt, answer in chats])
        # Answers of one word would otherwise count for nothing beside these.
        density = np.abs(corpus.train.weights).mean() if isinstance(corpus.train, Records) else 1
        weights = (counted * (density / counted.mean())).astype(np.float32)
        lengths, never = np.array([len(prompt) + len(answer) for prompt, answer in chats]), np.zeros(len(chats), bool)
        self.chats = Batches(Records(ids, weights, lengths, never, never), data.vocabulary, data.seq_len)

    def training(self, seed: int, step: int, size: int) -> Batch:
        """As `Batches.training`."""
        first, end = (step - 1) * size, step * size
        before, until = math.floor(first * self.share), math.floor(end * self.share)
        parts = [self.data.stretch(seed, first - before, end - until)] if until - before < size else []
        if until == before:
            return parts[0]
        chats = self.chats.stretch(seed, before, until)
        return Batch.joined([*parts, chats._replace(records=np.full_like(chats.tokens, -1))])


def with_lighter_chats(objective: Objective, batch: Batch) -> Weighted:
    """The chats are the sequences that hold no record. A step may have nothing else, so this follows the averaging."""
    loss_weights, loss = objective(batch)
    if batch.records is not None:
        loss_weights[(batch.records < 0).all(1)] *= WEIGHT
    return Weighted(loss_weights, loss)

"""How `plait train` ends: the model is opened as other commands will open it, and shows what it has learned."""

import lzma
import statistics
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from plait.api import Model, load
from plait.configs.errors import UserError
from plait.configs.options import Sampling
from plait.configs.schema import Config
from plait.configs.terminal import say, show
from plait.data.batches import Batches
from plait.data.files.finding import CORPORA
from plait.data.splits import Question, Stream
from plait.data.tokenizer import Tokenizer
from plait.model.table import count
from plait.training.planning.budget import clamp
from plait.training.recording import summary
from plait.training.scoring.answers import Answer, answer
from plait.training.scoring.evaluation import Scorer, Totals

SAMPLE_WORK = 2e9  # parameters times tokens
SAMPLE_TOKENS_RANGE = (24, 200)
SHORT_ANSWER = 64  # tokens; longer ones hardly ever match exactly, however good they are
SHOWN = 3  # answers
PASSAGE = slice(1000, 3000)  # characters of the bundled novels, which stand for general text
PASSAGE_WINDOW = 512


class Trial(NamedTuple):
    answers: list[Answer]
    general_loss: float | None


def close(folder: Path, config: Config, questions: list[Question], held_out: bool) -> None:
    """`questions` are shortest first. The run's own weights have been freed by now, and one model is open at a time."""
    short = bool(questions) and statistics.median(len(each.answer) for each in questions) <= SHORT_ANSWER
    model = load(folder, **config.for_scoring())
    tokenizer = model.checkpoint.tokenizer
    after = tried(model, tokenizer, questions if short else questions[:SHOWN], general=bool(config.init))
    text = "\n\n".join(map(str, list(dict.fromkeys(after.answers))[:SHOWN])) or sample(model, config.seed)
    records = "held-out records" if held_out else "training records"
    say(f"Its answers to some {records}:\n" if questions else "A sample:\n")
    with suppress(OSError):
        show(text)
    del model

    before = None
    with suppress(UserError):  # the starting model may be gone by the time that a run is resumed
        if config.init:
            before = tried(load(config.init, **config.for_scoring()), tokenizer, questions * short, general=True)
    say("")
    if short:
        earlier = f", and {right(before)} before tuning" if before else ""
        say(f"Exact match: {right(after)} of {len(questions)} {records}{earlier}.")
    if before and before.general_loss and after.general_loss:
        moved = f"from {before.general_loss:.2f} to {after.general_loss:.2f}"
        say(f"On general text (a page of a novel), the loss went {moved}.")
    next_command = summary.command("chat" if tokenizer.chat_template else "sample", folder)
    say(f"The model and its curves are in {folder}. Next, try:\n  {next_command}")


def tried(model: Model, tokenizer: Tokenizer, questions: list[Question], general: bool) -> Trial:
    with model.working():
        answers = answer(model.weights, tokenizer, model.checkpoint.vocabulary, questions)
        return Trial(answers, general_loss(model, tokenizer) if general else None)


def right(trial: Trial) -> int:
    return sum(each.is_right for each in trial.answers)


def general_loss(model: Model, tokenizer: Tokenizer) -> float | None:
    """None if the tokenizer cannot write English."""
    with lzma.open(CORPORA / "austen.txt.xz", "rt", encoding="utf-8") as novels:
        passage = novels.read(PASSAGE.stop)[PASSAGE]
    try:
        ids = np.array(tokenizer.encode_prompt(passage))
    except UserError:
        return None
    vocabulary, window = model.checkpoint.vocabulary, min(model.checkpoint.config.model.context, PASSAGE_WINDOW)
    batches = Batches(Stream([ids]), vocabulary, window)
    batch, targets = next(batches.evaluation(PASSAGE_WINDOW // window))
    log_p = Scorer(model.weights, vocabulary)(batch).log_probabilities
    return Totals.of(batch, log_p, tokenizer.byte_counts[targets]).loss


def sample(model: Model, seed: int) -> str:
    size = count(model.checkpoint.config.model, model.checkpoint.vocabulary.rows)
    settings = Sampling(tokens=int(clamp(SAMPLE_WORK / size, *SAMPLE_TOKENS_RANGE)), seed=seed)
    return "".join(model.generator(settings, 1 + settings.tokens).stream([model.checkpoint.tokenizer.start])).strip()

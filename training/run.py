"""A run in progress: its config, its data, the model on its device, and how far it has come."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import NoReturn

import numpy as np

from plait.configs.errors import UserError
from plait.configs.keys import Values
from plait.configs.schema import Config
from plait.configs.terminal import say
from plait.data.batches import Batch, Batches
from plait.data.corpus import Corpus
from plait.data.splits import Records
from plait.formats.checkpoint import LAST, Base, Checkpoint
from plait.model.parameters import Parameters
from plait.ops.interface import Ops
from plait.ops.types import Precision, Slot
from plait.training.clock import Clock
from plait.training.hardware.ranks import Ranks
from plait.training.planning.budget import step_tokens
from plait.training.recording.folder import Line, RunFolder
from plait.training.rehearsal import Chat, Rehearsal, with_lighter_chats, write_chats
from plait.training.scoring.evaluation import Scorer
from plait.training.scoring.reference import reference
from plait.training.update.preferences import Preferences
from plait.training.update.schedule import learning_rate
from plait.training.update.step import Step

DIVERGED = 100.0  # nats per token; guessing among a million tokens costs 14


class Diverged(UserError):
    status = 1


@dataclass
class Progress:
    """What a checkpoint holds beside the config and the tensors."""

    fingerprint: str  # of the data
    hardware: Values  # as it was asked for, so that `auto` chooses afresh on resuming
    step: int = 0
    seconds: float = 0.0
    minutes: float | None = None  # of a timed run
    allowance: float = 0.0  # seconds beyond them: plus what went on compiling, less what went on measuring the speed
    best_loss: float | None = None
    chats: list[Chat] = field(default_factory=list)  # to rehearse


class Run:
    folder: RunFolder | None = None  # only the leader has one
    base: Base | None = None  # where an adapter's checkpoints find the frozen weights
    reference: Scorer | None = None  # the starting model, in a run on preferences

    def __init__(
        self,
        config: Config,
        corpus: Corpus,
        batches: Batches,
        ops: Ops,
        ranks: Ranks,
        progress: Progress,
        storage: Precision,
    ) -> None:
        """The weights are still to be filled. `storage` is the type that the frozen ones come in."""
        self.config, self.corpus, self.batches, self.ranks, self.progress = config, corpus, batches, ranks, progress
        self.clock, rows = Clock(progress.seconds), corpus.vocabulary.rows
        self.weights = Parameters(ops, config.model, rows, True, config.optim.router_lr, config.lora, storage)
        self.optimize = Step(self.weights, config, corpus.vocabulary, ranks)
        self.mixed: Batches | Rehearsal = batches
        # For the user: the model that it starts from, the keys that plait chose, and what else it should know.
        self.origin, self.chosen, self.remarks = "", Values(), list[str]()
        self.afterword = ""  # why a timed run has ended early

    @property
    def steps(self) -> int:
        """A timed run changes their number on the way."""
        return self.config.train.steps or 0

    def measure_from(self, read: Callable[[str], np.ndarray]) -> None:
        """Trains on preferences, against the starting model, whose trained weights `read` gives."""
        records, vocabulary, beta = self.corpus.train, self.corpus.vocabulary, self.config.train.preference_beta
        assert isinstance(records, Records) and beta
        self.reference = reference(self.weights, vocabulary, read)
        # A scorer records its passes as they are rounded the first time, so training shares none with validation.
        scorers = Scorer(self.weights, vocabulary), Scorer(self.reference.weights, vocabulary, self.reference.adapted)
        self.optimize.objective = Preferences(scorers, records, beta, self.optimize.rows, self.ranks)

    def rehearse(self) -> None:
        """Mixes chats into the batches, if the run is long enough for any. The model writes them the first time."""
        train, progress = self.config.train, self.progress
        if train.rehearsal * self.steps * train.accumulate * train.batch_size < 1:
            return
        if self.ranks.leads and not progress.chats:
            say("So that it does not forget, the model first writes some chats to rehearse (train.rehearsal).")
            progress.chats = write_chats(self.weights, self.corpus, self.config)
        progress.chats = self.ranks.broadcast(progress.chats)
        self.mixed = Rehearsal(self.batches, self.corpus, progress.chats, train.rehearsal)
        self.optimize.objective = partial(with_lighter_chats, self.optimize.objective)

    def batch(self, step: int) -> Batch:
        train = self.config.train
        return self.mixed.training(self.config.seed, step, train.accumulate * train.batch_size)

    def learning_rate(self, step: int) -> float:
        return learning_rate(self.config, step)

    def counters(self) -> Line:
        step = self.progress.step
        return {"step": step, "tokens": step * step_tokens(self.config), "seconds": self.clock.now()}

    def checkpoint(self, slots: tuple[Slot, ...]) -> Checkpoint:
        self.progress.seconds = self.clock.now()
        corpus, progress = self.corpus, asdict(self.progress)
        return Checkpoint(
            self.config, corpus.tokenizer, corpus.vocabulary, self.weights.read, slots, progress, base=self.base
        )

    def check(self, loss: float, grad_norm: float = 0.0) -> None:
        """Raises Diverged if these are not the figures of a healthy run."""
        if not (loss < DIVERGED and math.isfinite(loss + grad_norm)):
            self.diverged(f"the loss is {loss:.4g}" if math.isfinite(grad_norm) else "the gradient is not finite")

    def diverged(self, symptom: str) -> NoReturn:
        last = self.folder and self.folder.path / LAST
        raise Diverged(
            f"Training has diverged: at step {self.progress.step:,} {symptom}. "
            + (f"The last good checkpoint, {last}, is untouched." if last and last.exists() else "Nothing was saved.")
            + f"\nTry a lower --optim.lr than {self.config.optim.lr:g}, or a longer --optim.warmup."
        )

"""A run in progress: the model on its device, and what the loop in train.py asks for beside the step itself."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np

from plait.configs.keys import Values
from plait.configs.schema import Config
from plait.data.batches import Batch, Batches
from plait.data.corpus import Corpus
from plait.formats.checkpoint import BEST, LAST, RESUMABLE, WEIGHTS, Checkpoint
from plait.model import table
from plait.model.parameters import Parameters
from plait.ops.interface import Ops
from plait.ops.types import Slot
from plait.training.clock import Clock
from plait.training.hardware.ranks import Ranks
from plait.training.planning.budget import step_tokens
from plait.training.planning.defaults import evaluation_steps
from plait.training.planning.pacing import Pacer
from plait.training.recording.folder import Line
from plait.training.recording.recorder import Recorder
from plait.training.scoring.evaluation import Scorer, Totals
from plait.training.scoring.routers import RouterMetrics
from plait.training.update.schedule import replanned
from plait.training.update.step import Step

DIVERGED = 100.0  # nats per token; guessing among a million tokens costs 14
SAVE_SECONDS = 180
EVAL_BATCH_TOKENS = 1024  # at least, so that small batches do not make evaluation slow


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


class Run:
    def __init__(
        self, config: Config, corpus: Corpus, batches: Batches, ops: Ops, ranks: Ranks, progress: Progress
    ) -> None:
        """The weights are still to be filled."""
        self.config, self.corpus, self.batches, self.ranks, self.progress = config, corpus, batches, ranks, progress
        self.clock, self.saved_at = Clock(progress.seconds), progress.seconds
        self.specimen = next(batches.evaluation(1, limit=1))  # one sequence of the training data
        self.held_out = self._held_out_batches()
        self.weights = Parameters(ops, config.model, corpus.vocabulary.rows, True, config.optim.router_lr, config.lora)
        self.optimize = Step(self.weights, config, corpus.vocabulary, ranks)
        self.scorer, self.routers = Scorer(self.weights, corpus.vocabulary), RouterMetrics(self.weights)
        (scored,) = ranks.total([sum(batch.tokens.size for batch, _ in self.held_out)])
        size = table.count(config.model, corpus.vocabulary.rows)
        self.pacer = Pacer(progress.step, evaluation_steps(config, scored), size)
        self.recorder: Recorder | None = None  # on the leader

    @property
    def steps(self) -> int:
        return self.config.train.steps or 0

    def remaining_steps(self) -> Iterator[int]:
        """Their number may change on the way."""
        self.began = self.clock.now()
        while self.progress.step < self.steps:
            self.progress.step += 1
            yield self.progress.step
            if self.recorder:
                self.recorder.bar.advance(self.progress.step)

    def batch(self, step: int) -> Batch:
        train = self.config.train
        return self.batches.training(self.config.seed, step, train.accumulate * train.batch_size)

    def log(self, values: Line, evaluate: bool) -> None:
        step = self.progress.step
        line = {"step": step, **values, "tokens": step * step_tokens(self.config), "seconds": self.clock.now()}
        if evaluate:
            line |= self._evaluate()
        if self.recorder:
            self.recorder.log(line)

    def check(self, loss: float, grad_norm: float = 0.0) -> None:
        if not (loss < DIVERGED and math.isfinite(loss + grad_norm)):
            self._diverged(f"the loss is {loss:.4g}" if math.isfinite(grad_norm) else "the gradient is not finite")

    def save(self) -> None:
        """A step's loss is from before its update, so the weights are tried once more before they replace good ones."""
        self.check(self._score([self.specimen]).loss)
        for slot in RESUMABLE[1:]:
            self.ranks.share(slot, leader_only=True)
        if self.recorder:
            self.recorder.folder.save(self._checkpoint(RESUMABLE))
        self.saved_at = self.clock.now()

    def save_is_due(self) -> bool:
        if every := self.config.train.save_every:
            return self.progress.step % every == 0
        return self.ranks.leads and self.clock.seconds - self.saved_at > SAVE_SECONDS

    def paces(self, step: int) -> bool:
        """Whether a timed run looks at the clock after this step."""
        return self.progress.minutes is not None and self.pacer.due <= step < self.steps

    def keep_pace(self) -> None:
        step, now = self.progress.step, self.clock.now()
        if not self.pacer.history:  # the first step may have compiled kernels, so it does not count
            self.progress.allowance += now - self.began
        deadline = 60 * (self.progress.minutes or 0) + self.progress.allowance
        # With the leader's clock, every rank comes to the same plan.
        total = self.pacer.total(step, self.steps, *self.ranks.broadcast((now, deadline)))
        if total != self.steps:
            self.config = replanned(self.config, step, total)
            if self.recorder:
                self.recorder.replanned(self.config)

    def close(self) -> None:
        if self.recorder:
            self.recorder.bar.advance(self.progress.step)
            self.recorder.close()

    def _held_out_batches(self) -> list[tuple[Batch, np.ndarray]]:
        """This rank's share of the fixed subset that training scores."""
        if self.corpus.held_out is None:
            return []
        train, length, ranks = self.config.train, self.config.model.seq_len, self.ranks
        batches = Batches(self.corpus.held_out, self.corpus.vocabulary, length)
        windows = min(math.ceil((train.eval_tokens or 0) / length), batches.count + 1)
        rows = min(max(ranks.share_of(train.batch_size), EVAL_BATCH_TOKENS // length), ranks.share_of(windows))
        return list(batches.evaluation(rows, windows))[ranks.rank :: ranks.count]

    def _score(self, batches: list[tuple[Batch, np.ndarray]]) -> Totals:
        totals, sizes = Totals(), self.corpus.tokenizer.byte_counts
        for batch, ids in batches:
            totals = totals.plus(Totals.of(batch, self.scorer(batch).log_probabilities, sizes[ids]))
        return Totals(*self.ranks.total(totals))

    def _evaluate(self) -> Line:
        found: Line = {}
        if self.corpus.held_out is not None:
            totals = self._score(self.held_out)
            self.check(totals.loss)
            found = {"val_loss": totals.loss, "val_bits_per_byte": totals.bits_per_byte}
            if self.progress.best_loss is None or totals.loss < self.progress.best_loss:
                self.progress.best_loss = totals.loss
                if self.recorder:
                    self._checkpoint(WEIGHTS).save(self.recorder.folder.path / BEST)
        return found | (self.routers(self.specimen[0]) if self.recorder else {})

    def _checkpoint(self, slots: tuple[Slot, ...]) -> Checkpoint:
        self.progress.seconds = self.clock.now()
        tokenizer, vocabulary = self.corpus.tokenizer, self.corpus.vocabulary
        return Checkpoint(self.config, tokenizer, vocabulary, self.weights.read, slots, asdict(self.progress))

    def _diverged(self, symptom: str) -> NoReturn:
        last = Path(self.config.out or "", LAST)
        raise SystemExit(
            f"Training has diverged: at step {self.progress.step:,} {symptom}. "
            + (f"The last good checkpoint, {last}, is untouched." if last.exists() else "Nothing of it was saved.")
            + f"\nTry a lower --optim.lr than {self.config.optim.lr:g}, or a longer --optim.warmup."
        )

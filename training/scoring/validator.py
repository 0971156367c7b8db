"""The held-out loss during training."""

import math

import numpy as np

from plait.data.batches import Batch, Batches
from plait.training.recording.folder import Line
from plait.training.run import Run
from plait.training.scoring.evaluation import Scorer, Totals
from plait.training.scoring.routers import RouterMetrics
from plait.training.update.preferences import Tally, tally_of

BATCH_TOKENS = 1024  # at least, so that small batches do not make evaluation slow
LARGEST_WEIGHT = 1e9


class Validator:
    """Scores a fixed, evenly spread subset of the held-out data, of which each rank takes a share."""

    def __init__(self, run: Run) -> None:
        self.run, corpus, length = run, run.corpus, run.config.model.seq_len
        self.scorer, self.routers = Scorer(run.weights, corpus.vocabulary), RouterMetrics(run.weights)
        self.specimen = next(run.batches.evaluation(1, limit=1))  # one sequence of the training data
        self.held_out = Batches(corpus.held_out, corpus.vocabulary, length, held_out=True) if corpus.held_out else None
        subset = self._subset(self.held_out) if self.held_out and self.held_out.counted else []
        self.scored = sum(int(np.count_nonzero(batch.weights)) for batch, _ in subset)  # targets
        self.passed = sum(batch.tokens.size for batch, _ in subset)  # tokens, with prompts and padding
        self.share = subset[run.ranks.rank :: run.ranks.count]

    def __call__(self) -> Line:
        found: Line = {}
        if self.scored:
            run = self.run
            tally = tally_of(run.corpus.held_out, run.reference, run.config.train.preference_beta)
            totals = self._score(self.share, tally)
            found = {"val_loss": totals.loss, "val_bits_per_byte": totals.bits_per_byte}
            for name, value in tally.figures(run.ranks).items() if tally else ():
                found["val_loss" if name == "preference_loss" else f"val_{name}"] = value
        return found | (self.routers(self.specimen[0]) if self.run.ranks.leads else {})

    def check_weights(self) -> None:
        """A step's loss is from before its update, so it does not show that the weights are still sound."""
        self._score([self.specimen])
        # Weights whose squares overflow give an innocent loss. A rate that large moves them all, so one will tell.
        smallest = min(self.run.weights.trained, key=lambda weight: math.prod(weight.spec.shape))
        if not np.abs(self.run.weights.read(smallest.spec.name)).max() < LARGEST_WEIGHT:
            self.run.diverged("the weights have blown up")

    def _subset(self, batches: Batches) -> list[tuple[Batch, np.ndarray]]:
        train, ranks = self.run.config.train, self.run.ranks
        windows = min(math.ceil((train.eval_tokens or 0) / batches.seq_len), batches.count + 1)
        rows = max(self.run.optimize.rows, BATCH_TOKENS // batches.seq_len)
        return list(batches.evaluation(min(rows, ranks.share_of(windows)), windows))

    def _score(self, batches: list[tuple[Batch, np.ndarray]], tally: Tally | None = None) -> Totals:
        totals, sizes = Totals(), self.run.corpus.tokenizer.byte_counts
        for batch, ids in batches:
            log_p = self.scorer(batch).log_probabilities
            totals = totals.plus(Totals.of(batch, log_p, sizes[ids]))
            if tally:
                tally.add(batch, log_p)
        totals = Totals(*self.run.ranks.total(totals))
        self.run.check(totals.loss)
        return totals

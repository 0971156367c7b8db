"""Fitting a run into its minutes: the speed is measured beforehand, and the clock then corrects the number of steps."""

import math
import time
from typing import NamedTuple

import numpy as np

from plait.configs.schema import Config
from plait.model.table import count, flops_per_token
from plait.ops.interface import Ops
from plait.training.planning.budget import MOST_EPOCHS, step_tokens
from plait.training.planning.planner import evaluation_steps, useful_steps
from plait.training.run import Run
from plait.training.update.schedule import replanned
from plait.training.update.synthetic import SyntheticRun

PROBE_ROWS = 1024
PROBE_SECONDS = 0.1
SLACK = 0.02  # of the time; a plan that would end this near the deadline stands
FINAL_SLACK = 1.0  # seconds, to which that narrows as a long run nears its end
WINDOW = 0.2  # of the time; the speed is that of this last stretch
CHECKS = 50  # at least, in a run
CLOSING_SECONDS = 0.2  # to draw the curves and the sample
CLOSING_SECONDS_PER_PARAMETER = 3e-8  # to save

# At a high rate the held-out loss wanders, and then falls as the rate decays. So only a large and lasting rise counts.
RISE = 0.05  # above the lowest
PATIENCE = 3  # evaluations in a row
ANNEALING = 0.2  # of the steps so far, in which the schedule then runs to its end


class Speed(NamedTuple):
    flops: float  # in a second
    spent: float  # seconds in measuring it, compilation aside


def measure_speed(ops: Ops) -> Speed:
    """Trains a model that is large enough to fill the device, for a few steps."""
    dim, sequences = ops.filling_shape
    config = Config.of({"model.dim": dim, "model.layers": 2, "model.seq_len": 128, "train.batch_size": sequences})
    run = SyntheticRun(ops, config, PROBE_ROWS)
    run.step()  # compiles
    times = [time.perf_counter()]
    while times[-1] - times[0] < PROBE_SECONDS:
        run.step()
        times.append(time.perf_counter())
    flops = flops_per_token(config.model, PROBE_ROWS) * step_tokens(config) / float(np.median(np.diff(times)))
    return Speed(flops, times[-1] - times[0])


class Pace:
    """Looks at the clock after some steps, ever more often towards the end, and says how many there should be."""

    def __init__(self, step: int, evaluation_steps: float, parameters: int) -> None:
        self.due = step + 1
        self.closing_steps = evaluation_steps + 1  # the first step, which the deadline leaves out
        self.closing_seconds = CLOSING_SECONDS + CLOSING_SECONDS_PER_PARAMETER * parameters
        self.history: list[tuple[int, float]] = []

    def total(self, step: int, total: int, now: float, deadline: float) -> int:
        """The steps that the run should have in all, now that `step` is done. Sets `due`, the next one to ask at."""
        if self.history:
            older = [entry for entry in self.history if entry[1] < now - WINDOW * deadline]
            then, began = (older or self.history[:1])[-1]
            pace = (now - began) / (step - then)
            closing = min(self.closing_steps * pace + self.closing_seconds, deadline / 2)
            fitting = (deadline - closing - now) / pace
            slack = min(SLACK * deadline, FINAL_SLACK + max(deadline - now, 0) / 10)
            if abs(step + fitting - total) * pace > slack:
                total = step + max(1, round(fitting))
        self.history.append((step, now))
        self.due = step + max(1, min(step - self.history[0][0], (total - step) // 3, total // CHECKS))
        return total


class Pacer:
    """Changes a timed run's number of steps, so that it ends on time, or early if more time cannot help."""

    def __init__(self, run: Run, scored_tokens: float) -> None:
        size = count(run.config.model, run.corpus.vocabulary.rows)
        self.run, self.pace = run, Pace(run.progress.step, evaluation_steps(run.config, scored_tokens), size)
        self.began, self.rises = run.clock.now(), 0
        self.most = max(run.steps, useful_steps(run.config, run.batches.count))

    def is_due(self, step: int) -> bool:
        return self.run.progress.minutes is not None and self.pace.due <= step < self.run.steps

    def replan(self) -> None:
        run, progress, now = self.run, self.run.progress, self.run.clock.now()
        if not self.pace.history:  # the first step may have compiled kernels, so it does not count
            progress.allowance += now - self.began
        deadline = 60 * (progress.minutes or 0) + progress.allowance
        # With the leader's clock, every rank comes to the same plan.
        total = self.pace.total(progress.step, run.steps, *run.ranks.broadcast((now, deadline)))
        scarce = f"More time cannot help: the run has read its data {MOST_EPOCHS} times or more. More data would."
        run.afterword = scarce if total > self.most else ""
        self._end_at(min(total, self.most))

    def notice(self, held_out_loss: float | None) -> None:
        """Once the held-out loss has turned upward, the run anneals and ends, and the clock has no more say."""
        run, progress = self.run, self.run.progress
        if held_out_loss is None or progress.minutes is None:
            return
        self.rises = self.rises + 1 if held_out_loss > (1 + RISE) * (progress.best_loss or held_out_loss) else 0
        total = progress.step + math.ceil(ANNEALING * progress.step)
        if self.rises >= PATIENCE and total < run.steps:
            progress.minutes = None
            run.afterword = f"More time cannot help: the held-out loss was rising at step {progress.step:,}."
            self._end_at(total)

    def _end_at(self, total: int) -> None:
        run = self.run
        if total != run.steps:
            run.config = replanned(run.config, run.progress.step, total)
            if run.folder:
                run.folder.write_config(run.config)

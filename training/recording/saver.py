"""When a run's checkpoints are written."""

from dataclasses import replace

from plait.formats.checkpoint import BEST, RESUMABLE, START, WEIGHTS
from plait.training.run import Run
from plait.training.scoring.validator import Validator

SAVE_SECONDS = 180


class Saver:
    def __init__(self, run: Run, validator: Validator) -> None:
        self.run, self.validator = run, validator
        self.saved_step, self.saved_at = run.progress.step, run.progress.seconds

    def is_due(self) -> bool:
        """The first `best` brings a `last` with it, so that a run which holds a model can always be resumed."""
        run, every = self.run, self.run.config.train.save_every
        if run.progress.best_loss is not None and not self.saved_step:
            return True
        if every:
            return run.progress.step % every == 0
        return run.ranks.leads and run.clock.seconds - self.saved_at > SAVE_SECONDS

    def save(self) -> None:
        """All that resuming needs. Diverged weights never replace good ones."""
        run = self.run
        self.validator.check_weights()
        for slot in RESUMABLE[1:]:
            run.ranks.share(slot, leader_only=True)
        if run.folder:
            if run.reference and not self.saved_step:
                replace(run.checkpoint(WEIGHTS), read=run.reference.weights.read, progress={}).save(
                    run.folder.path / START
                )
            run.folder.save(run.checkpoint(RESUMABLE))
        self.saved_step, self.saved_at = run.progress.step, run.clock.now()

    def keep_if_best(self, held_out_loss: float | None) -> None:
        run, best = self.run, self.run.progress.best_loss
        if held_out_loss is not None and (best is None or held_out_loss < best):
            run.progress.best_loss = held_out_loss
            if run.folder:
                run.checkpoint(WEIGHTS).save(run.folder.path / BEST)

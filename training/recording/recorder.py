"""Where a run's metrics go: its folder, the terminal and TensorBoard. Only the leader's are recorded."""

from contextlib import suppress
from typing import Any

from plait.configs.errors import UserError
from plait.training.recording.folder import CHART, Line, read_metrics
from plait.training.recording.progress import ProgressBar
from plait.training.run import Run


class Recorder:
    def __init__(self, run: Run) -> None:
        """Forgets what was logged after the run's step, since those steps will be taken again."""
        self.run, self.bar = run, ProgressBar()
        self.board: Any = None
        if not run.folder:
            return
        first = run.progress.step and run.progress.step + 1
        run.folder.rewind(first - 1)
        run.folder.write_config(run.config)
        if run.config.train.tensorboard:
            from tensorboardX import SummaryWriter

            self.board = SummaryWriter(str(run.folder.path.absolute() / "tensorboard"), purge_step=first, flush_secs=5)

    def log(self, line: Line) -> None:
        if self.run.folder:
            self.run.folder.log(line)
            self.bar.show(line, self.run.steps)
        if self.board:
            for name in line.keys() - {"step"}:
                self.board.add_scalar(name, line[name], line["step"])

    def advance(self) -> None:
        if self.run.folder:
            self.bar.advance(self.run.progress.step, self.run.steps)

    def close(self) -> None:
        self.bar.close()
        if self.board:
            self.board.close()
        if folder := self.run.folder:
            from plait.training.recording.chart import loss_chart

            with suppress(UserError):  # a full disk has been reported already, with the file that matters
                folder.write(CHART, loss_chart({"": [read_metrics(folder.path)]}, ["step"]))

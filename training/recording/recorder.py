"""Where the leading rank sends a run's results: the folder, the terminal and TensorBoard."""

from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from plait.configs.errors import UserError
from plait.configs.schema import Config
from plait.training.recording.folder import CHART, Line, RunFolder, read_metrics
from plait.training.recording.report import ProgressBar


class Recorder:
    def __init__(self, folder: RunFolder, config: Config, first_step: int) -> None:
        """Whatever was logged from `first_step` on is forgotten."""
        self.folder = folder
        folder.rewind(first_step - 1)
        folder.write_config(config)
        self.bar = ProgressBar(config.train.steps or 0)
        self.board: Any = None
        if config.train.tensorboard:
            from tensorboardX import SummaryWriter

            self.board = SummaryWriter(str(folder.path.absolute() / "tensorboard"), purge_step=first_step, flush_secs=5)

    def log(self, line: Line) -> None:
        self.folder.log(line)
        self.bar.show(line)
        if self.board:
            for name in line.keys() - {"step"}:
                self.board.add_scalar(name, line[name], line["step"])

    def replanned(self, config: Config) -> None:
        self.folder.write_config(config)
        self.bar.total = config.train.steps or 0

    def draw(self) -> None:
        from plait.training.recording.chart import loss_chart

        self.folder.write(CHART, loss_chart({"": read_metrics(self.folder.path)}, ["step"]))

    def close(self) -> None:
        self.bar.close()
        if self.board:
            self.board.close()
        with suppress(UserError):  # a full disk has been reported already, with the file that matters
            self.draw()


def check_tensorboard(config: Config) -> None:
    if config.train.tensorboard and not find_spec("tensorboardX"):
        raise UserError("train.tensorboard needs plait's extra `tensorboard`: in a clone, pip install '.[tensorboard]'")

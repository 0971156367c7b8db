"""How far a run has come: a bar on a terminal or in a notebook, and a plain line now and then elsewhere."""

import math
import sys
from contextlib import suppress

from tqdm import tqdm

from plait.configs.terminal import is_watched, say
from plait.training.recording.folder import Line

PLAIN_SECONDS = 10  # between lines, where there is no bar
NOTEBOOK_COLUMNS = 110


class Bar(tqdm):
    monitor_interval = 0  # or tqdm starts a thread that never ends


class ProgressBar:
    def __init__(self) -> None:
        self.watched = is_watched()
        self.bar: Bar | None = None
        self.previous: Line = {}
        self.evaluated: Line = {}
        self.loss = self.speed = ""
        self.said_at = -math.inf

    def show(self, line: Line, total: int) -> None:
        if "val_loss" in line:
            self.evaluated = line
        steps, tokens, seconds = (line[name] - self.previous.get(name, 0) for name in ("step", "tokens", "seconds"))
        self.previous = line
        if steps:
            left = tqdm.format_interval((total - line["step"]) * seconds / steps)
            self.loss, self.speed = f"loss {line['loss']:.4f}", f"{tokens / seconds:,.0f} tokens/s, {left} left"
        due = line["step"] == total or line["seconds"] - self.said_at >= PLAIN_SECONDS
        if due and (text := self.text(line["step"])) and not (self.watched and steps):
            self.said_at = line["seconds"]
            say(f"step {line['step']:,} of {total:,}: {text}")

    def text(self, step: int) -> str:
        held_out = ""
        if self.evaluated:
            age = step - self.evaluated["step"]
            held_out = f"held-out {self.evaluated['val_loss']:.4f}" + f" ({age:,} step{'s' * (age > 1)} ago)" * (
                age > 0
            )
        return ", ".join(filter(None, (self.loss, held_out, self.speed)))

    def advance(self, step: int, total: int) -> None:
        if not self.watched:
            return
        with suppress(OSError):
            if self.bar is None:
                layout, terminal = "{n_fmt}/{total_fmt} |{bar}| {desc}", sys.stderr.isatty()
                self.bar = Bar(
                    total=total,
                    initial=step,
                    bar_format=layout,
                    ncols=NOTEBOOK_COLUMNS,
                    dynamic_ncols=terminal,
                    miniters=1,
                )
            self.bar.total, self.bar.desc = total, self.text(step)
            self.bar.update(step - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            with suppress(OSError):
                self.bar.close()

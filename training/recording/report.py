"""What a run says on the terminal."""

import math
import shlex
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from plait.training.recording.folder import Line

PLAIN_SECONDS = 10  # between lines, without a terminal


def say(text: str) -> None:
    with suppress(OSError):  # the terminal may have been closed, and the run has yet to save
        print(text, file=sys.stderr, flush=True)


def say_table(rows: Mapping[str, str]) -> None:
    say("\n".join(f"{name:<9}{text}" for name, text in rows.items() if text))


def command(*words: str | Path) -> str:
    """A plait command, as it can be typed where this one was."""
    program = sys.argv[0] if Path(sys.argv[0]).stem == "plait" and not shutil.which("plait") else "plait"
    return shlex.join(word.as_posix() if isinstance(word, Path) else word for word in (Path(program), *words))


class ProgressBar:
    """A bar on a terminal, and a plain line now and then elsewhere."""

    def __init__(self, total: int) -> None:
        self.total, self.terminal = total, sys.stderr.isatty()
        self.bar: tqdm | None = None
        self.text = self.held_out = ""
        self.previous: Line = {"step": 0, "tokens": 0, "seconds": 0.0}
        self.said_at = -math.inf

    def show(self, line: Line) -> None:
        if "val_loss" in line:
            self.held_out = f"held-out {line['val_loss']:.4f}"
        steps, tokens, seconds = (line[name] - self.previous[name] for name in ("step", "tokens", "seconds"))
        self.previous, parts = line, [self.held_out]
        if steps:
            left = tqdm.format_interval((self.total - line["step"]) * seconds / steps)
            parts = [f"loss {line['loss']:.4f}", self.held_out, f"{tokens / seconds:,.0f} tokens/s", f"{left} left"]
        self.text = ", ".join(filter(None, parts))
        due = line["step"] == self.total or line["seconds"] - self.said_at >= PLAIN_SECONDS
        if due and self.text and not (self.terminal and steps):
            self.said_at = line["seconds"]
            say(f"step {line['step']:,} of {self.total:,}: {self.text}")

    def advance(self, step: int) -> None:
        if not self.terminal:
            return
        with suppress(OSError):
            if self.bar is None:
                layout = "{n_fmt}/{total_fmt} |{bar}| {desc}"
                self.bar = tqdm(total=self.total, initial=step, bar_format=layout, dynamic_ncols=True, miniters=1)
            self.bar.total, self.bar.desc = self.total, self.text
            self.bar.update(step - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            with suppress(OSError):
                self.bar.close()

"""Draw the loss of runs by step and by time, and print a table of how they differ."""

import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from plait.configs import loader
from plait.configs.errors import UserError
from plait.configs.flags import Parser
from plait.configs.keys import Values
from plait.configs.terminal import printable, say, show

UNINTERESTING = {"out", "train.replans", "train.log_every", "train.eval_every", "train.save_every"}
FOLLOW_THE_CLOCK = {"train.steps", "optim.warmup"}  # in a timed run, so its seeds differ in these too
OF_THE_TOKENIZER = ("data.tokenizer", "data.vocab_size", "init")
SAME_TIME = 0.1
RESULTS = {
    "steps taken": ",.0f",
    "seconds": ",.1f",
    "last training loss": ".4f",
    "best step": ",.0f",
    "best held-out loss": ".4f",
    "best bits per byte": ".4f",
}
LONGEST_VALUE = 40  # characters


class Logged(NamedTuple):
    name: str
    keys: Values
    lines: list[dict[str, Any]]
    best: dict[str, Any]  # the line of its best checkpoint, or empty

    def results(self) -> list[float | None]:
        """In the order of RESULTS."""
        last = self.lines[-1] if self.lines else {}
        at_best = map(self.best.get, ("step", "val_loss", "val_bits_per_byte"))
        return [*map(last.get, ("step", "seconds", "loss")), *at_best]

    def is_another_seed_of(self, other: "Logged") -> bool:
        differing = {name for name in self.keys | other.keys if self.keys.get(name) != other.keys.get(name)}
        timed = any(run.keys.get("train.replans") for run in (self, other))
        if timed and math.isclose(self.results()[1] or 0, other.results()[1] or 0, rel_tol=SAME_TIME):
            differing -= FOLLOW_THE_CLOCK
        return differing - UNINTERESTING == {"seed"}


def by_seed(runs: list[Logged]) -> list[list[Logged]]:
    """Groups of runs that differ only in their seed."""
    groups: list[list[Logged]] = []
    for run in runs:
        if group := next((group for group in groups if all(map(run.is_another_seed_of, group))), None):
            group.append(run)
        else:
            groups.append([run])
    return groups


def compares_per_byte(runs: list[Logged]) -> bool:
    """Losses per token say nothing between tokenizers."""
    tokenizers = {tuple(map(run.keys.get, OF_THE_TOKENIZER)) for run in runs}
    return len(tokenizers) > 1 and all(run.best.get("val_bits_per_byte") for run in runs)


def table(groups: list[list[Logged]]) -> str:
    """A row for each run: the keys in which they differ, then its results. After seeds, their mean and deviation."""
    runs = [run for group in groups for run in group]
    names = dict.fromkeys(name for run in runs for name in run.keys if name not in UNINTERESTING)
    keys = [name for name in names if len({str(run.keys.get(name)) for run in runs}) > 1]
    rows = [["", "run", *keys, *RESULTS]]
    for number, group in enumerate(groups, 1):
        rows += [[str(number), run.name, *(shown(run.keys.get(key)) for key in keys), *figures([run])] for run in group]
        rows += [["", f"mean ± sd of {len(group)} seeds", *[""] * len(keys), *figures(group)]] * (len(group) > 1)
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def shown(value: Any) -> str:
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else "" if value is None else str(value)
    return "..." + text[3 - LONGEST_VALUE :] if len(text) > LONGEST_VALUE else text or "-"


def figures(runs: list[Logged]) -> list[str]:
    cells = []
    for column, form in zip(zip(*(run.results() for run in runs), strict=True), RESULTS.values(), strict=True):
        values = [value for value in column if value is not None]
        spread = f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else ""
        cells.append(f"{statistics.fmean(values):{form}}{spread}" if values else "-")
    return cells


def label(group: list[Logged]) -> str:
    if len(group) == 1:
        return group[0].name
    return f"{group[0].name} and {len(group) - 1} more seed{'s' * (len(group) > 2)}"


def main(argv: list[str]) -> None:
    parser = Parser("plot", __doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder")
    parser.add_argument("--out", default="plot.png", metavar="FILE", help="the PNG to write (default: plot.png)")
    arguments = parser.parse_args(argv)
    out = Path(arguments.out).expanduser()
    if out.suffix.lower() != ".png":
        raise UserError(f"--out is {out}, but the picture is a PNG. Give a name that ends in .png.")

    from plait.formats.atomic import replacing
    from plait.training.recording.chart import PER_BYTE, PER_TOKEN, loss_chart
    from plait.training.recording.folder import CONFIG, find_run, lowest, read_metrics

    metrics = {folder: read_metrics(folder) for folder in map(find_run, arguments.runs)}
    runs = [Logged(str(at), loader.load(str(at / CONFIG)), lines, lowest(lines) or {}) for at, lines in metrics.items()]
    show(table(groups := by_seed(runs)))
    curves = {printable(label(group)): [run.lines for run in group] for group in groups}
    with replacing(out) as file:
        file.write(loss_chart(curves, ["step", "seconds"], PER_BYTE if compares_per_byte(runs) else PER_TOKEN))
    say(f"Drew {out}.")

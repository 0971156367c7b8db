"""Draw the loss of runs by step and by time, and print a table of how they differ."""

from pathlib import Path
from typing import Any

from plait.configs import loader
from plait.configs.errors import UserError
from plait.configs.flags import Parser
from plait.configs.keys import Values

UNINTERESTING = ("out", "train.replans", "train.eval_every")


def table(configs: dict[str, Values], metrics: dict[str, list[dict[str, Any]]]) -> str:
    """A column for each run: the keys in which they differ, then their results."""
    names = dict.fromkeys(name for config in configs.values() for name in config if name not in UNINTERESTING)
    keys = [[name, *(shown(config.get(name)) for config in configs.values())] for name in names]
    results = [outcome(lines) for lines in metrics.values()]
    rows = [["", *configs], *(row for row in keys if len(set(row[1:])) > 1)]
    rows += [[name, *(result[name] for result in results)] for name in results[0]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(str, value)) or "-"
    return "-" if value is None else str(value)


def outcome(lines: list[dict[str, Any]]) -> dict[str, str]:
    def series(name: str) -> list[float]:
        return [line[name] for line in lines if name in line]

    found = {
        "steps taken": (series("step")[-1:], ","),
        "seconds": (series("seconds")[-1:], ",.1f"),
        "last training loss": (series("loss")[-1:], ".4f"),
        "best held-out loss": (sorted(series("val_loss")), ".4f"),
        "best bits per byte": (sorted(series("val_bits_per_byte")), ".4f"),
    }
    return {name: format(values[0], form) if values else "-" for name, (values, form) in found.items()}


def main(argv: list[str]) -> None:
    parser = Parser("plot", __doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder")
    parser.add_argument("--out", default="plot.png", metavar="FILE", help="the PNG to write (default: plot.png)")
    arguments = parser.parse_args(argv)
    out = Path(arguments.out).expanduser()
    if out.suffix.lower() != ".png":
        raise UserError(f"--out is {out}, but the picture is a PNG. Give a name that ends in .png.")

    from plait.formats.atomic import replacing
    from plait.training.recording.chart import loss_chart
    from plait.training.recording.folder import CONFIG, find_run, read_metrics
    from plait.training.recording.report import say

    folders = {str(folder): folder for folder in map(find_run, arguments.runs)}
    metrics = {name: read_metrics(folder) for name, folder in folders.items()}
    print(table({name: loader.load(str(folder / CONFIG)) for name, folder in folders.items()}, metrics))
    with replacing(out) as file:
        file.write(loss_chart(metrics, ["step", "seconds"]))
    say(f"Drew {out}.")

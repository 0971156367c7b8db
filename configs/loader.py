"""From a preset or YAML file, what it extends, and flags, to the keys that the user has set."""

import glob
import os
from argparse import Namespace
from pathlib import Path

import yaml

from plait.configs import yaml_file
from plait.configs.errors import UserError
from plait.configs.flags import Parser
from plait.configs.keys import Values, suggestion
from plait.configs.schema import Config, merge

PRESETS = Path(__file__).parent / "presets"
BUNDLED = "bundled:"  # a data path that begins so names a corpus shipped with plait
TOKENIZER_KINDS = ("bpe", "sentencepiece", "char", "byte")


def presets() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in PRESETS.glob("*.yaml")))


def summary(preset: str) -> str:
    """The comment on its first line."""
    return presets()[preset].read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")


def config_parser(command: str, description: str | None) -> Parser:
    """The arguments of a command that takes a CONFIG and every key as a flag."""
    parser = Parser(command, description, usage="%(prog)s [CONFIG] [--KEY VALUE ...]")
    parser.add_argument("config", nargs="?", metavar="CONFIG", help=f"a YAML file or a preset: {', '.join(presets())}")
    parser.add_keys(Config.fields(), short={"data.path": "--data", "train.minutes": "--minutes"})
    return parser


def given(arguments: Namespace) -> Values:
    """The keys that CONFIG and the flags set, and no others. `Config.of` lays them over the defaults."""
    values = merge(load(arguments.config) if arguments.config else {}, anchored(arguments.values, Path()))
    return {name: value for name, value in values.items() if value is not None}


def load(name: str) -> Values:
    """The keys of a preset or YAML file, over those of what it extends."""
    layers: list[Values] = []
    paths: list[Path] = []
    source: str | None = name
    while source:
        path = find(source, paths)
        if any(path.samefile(earlier) for earlier in paths):
            raise UserError(f"`extends` goes round in a circle: {' -> '.join(map(str, [*paths, path]))}")
        values = yaml_file.read(path)
        source = values.pop("extends", None)
        layers.insert(0, anchored(values, path.parent))
        paths.append(path)
    return merge(*layers)


def find(name: str, extenders: list[Path]) -> Path:
    path = (extenders[-1].parent if extenders else Path()) / os.path.expanduser(name)
    if name in presets() and not os.path.isfile(path):
        return presets()[name]
    if os.path.exists(path):
        return path
    where = f"{extenders[-1]} extends {name}, but " if extenders else ""
    near = suggestion(name, list(presets()))
    raise UserError(f"{where}{path} is neither a file nor a preset.{near}\nPresets: {', '.join(presets())}")


def anchored(values: Values, folder: Path) -> Values:
    """Relative paths start at `folder`. Inputs become absolute, so that a saved config holds from anywhere."""
    found = dict(values)
    for name in ("data.path", "data.val_path"):
        if values.get(name):
            found[name] = [data_path(path, folder) for path in values[name]]
    for name in ("init", "data.tokenizer"):  # what is not on disk may be a hub id
        if values.get(name) and values[name] not in TOKENIZER_KINDS and os.path.exists(absolute(values[name], folder)):
            found[name] = absolute(values[name], folder)
    if values.get("out"):
        found["out"] = str(folder / os.path.expanduser(values["out"]))
    return found


def data_path(path: str, folder: Path) -> str:
    if path.startswith(BUNDLED):
        return path
    if os.path.exists(absolute(path, folder)) or glob.escape(path) == path:
        return absolute(path, folder)
    return absolute(path, Path(glob.escape(os.path.abspath(folder))))  # the folder's name is no part of the pattern


def absolute(path: str, folder: Path) -> str:
    return str(folder.resolve() / os.path.expanduser(path))


def dump(config: Config) -> str:
    """Every key as YAML, which `load` reads back to the same config."""
    return yaml.dump(config.model_dump(), Dumper=yaml_file.Dumper, sort_keys=False)

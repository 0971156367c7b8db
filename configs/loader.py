"""From a preset or YAML file, what it extends, and flags, to the keys that the user has set."""

import glob
import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from plait.configs import yaml_file
from plait.configs.errors import UserError
from plait.configs.flags import Parser
from plait.configs.keys import Values, convert, suggestion
from plait.configs.schema import SHORT, WRITTEN, Config, merge

PRESETS = Path(__file__).parent / "presets"
BUNDLED = "bundled:"  # a data path that begins so names a corpus shipped with plait
TOKENIZER_KINDS = ("bpe", "sentencepiece", "char", "byte")
COMMON = ("data.path", "init", "train.minutes", "train.epochs", "train.steps", "lora.rank", "optim.lr", "out", "device")


def presets() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in PRESETS.glob("*.yaml")))


def summary(preset: str) -> str:
    """The comment on its first line."""
    return presets()[preset].read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")


def config_parser(command: str, description: str | None) -> Parser:
    """The arguments of a command that takes a CONFIG and every key as a flag."""
    parser = Parser(command, description, usage="%(prog)s [CONFIG] [--KEY VALUE ...]")
    parser.add_argument("config", nargs="?", metavar="CONFIG", help=f"a YAML file or a preset: {', '.join(presets())}")
    parser.add_keys(Config.fields(), COMMON)
    return parser


def given(arguments: Namespace) -> Values:
    """The keys that CONFIG and the flags set, and no others."""
    return layered(arguments.config, arguments.values)


def layered(config: str | None, values: Values) -> Values:
    """The keys that are set, when `values` are laid over a preset or YAML file."""
    values = merge(load(config) if config else {}, anchored(values, Path()))
    return {name: value for name, value in values.items() if value is not None}


def from_python(keys: Mapping[str, Any], section: str = "") -> Values:
    """Keyword arguments, nested or dotted as in YAML, checked and converted as flags are."""
    values: Values = {}
    for word, value in keys.items():
        name = f"{section}{word}"
        if isinstance(value, Mapping):
            values |= from_python(value, f"{name}.")
        elif (name := SHORT.get(name, name)) in (fields := Config.fields()):
            values[name] = None if value is None else convert(name, fields[name], paths_as_text(value))
        else:
            near = " A model to fine-tune is `init`." if name == "model" else suggestion(name, list(fields))
            raise UserError(f"there is no key {name}.{near}")
    return values


def paths_as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(paths_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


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
        layers.insert(0, anchored(reusable(values) if WRITTEN[0] in values else values, path.parent))
        paths.append(path)
    return merge(*layers)


def reusable(saved: Values) -> Values:
    """A run's config.yaml, without the values that only follow other keys, so that they go on following them."""
    values = {"lora.rank": 0, "train.rehearsal": 0.0} | saved  # a file without these keys is of a run that had neither
    if not values.get("init") and (values.get("model.context") or 0) <= (values.get("model.seq_len") or 0):
        values["model.context"] = None
    if values.get("lora.alpha") == values["lora.rank"]:
        values["lora.alpha"] = None
    return values


def find(name: str, extenders: list[Path]) -> Path:
    path = (extenders[-1].parent if extenders else Path()) / os.path.expanduser(name)
    if name in presets() and not os.path.isfile(path):
        return presets()[name]
    if os.path.isfile(path / "config.yaml") and not extenders:
        raise UserError(f"{path} is a run. To go on with it, put --resume before it; to fine-tune it, --init.")
    if os.path.exists(path):
        return path
    where = f"{extenders[-1]} extends {name}, but " if extenders else ""
    near = suggestion(name, list(presets())) or " Data goes after --data, and a model after --init." * (not extenders)
    raise UserError(f"{where}{path} is neither a file nor a preset.{near}\nPresets: {', '.join(presets())}")


def anchored(values: Values, folder: Path) -> Values:
    """Relative paths start at `folder`. Inputs become absolute, so that a saved config holds from anywhere."""
    found, start = dict(values), folder.resolve()
    for name in ("data.path", "data.val_path"):
        if values.get(name):
            found[name] = [data_path(path, start) for path in values[name]]
    for name in ("init", "data.tokenizer"):  # what is not on disk may be a hub id
        if values.get(name) and values[name] not in TOKENIZER_KINDS and os.path.exists(absolute(values[name], start)):
            found[name] = absolute(values[name], start)
    if values.get("out"):
        found["out"] = str(folder / os.path.expanduser(values["out"]))
    return found


def data_path(path: str, folder: Path) -> str:
    if path.startswith((BUNDLED, "hf://")):
        return path
    if glob.escape(path) == path or os.path.exists(absolute(path, folder)):
        return absolute(path, folder)
    return absolute(path, Path(glob.escape(str(folder))))  # the folder's name is no part of the pattern


def absolute(path: str, folder: Path) -> str:
    return str(folder / os.path.expanduser(path))


def dump(config: Config) -> str:
    """Every key as YAML, which `load` reads back to the same config."""
    return yaml.dump(config.model_dump(), Dumper=yaml_file.Dumper, sort_keys=False)

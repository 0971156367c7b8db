"""From the paths in a config to the files to train on, those to hold out, and those left out with the reason."""

import glob
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from plait.configs.errors import UserError
from plait.configs.loader import BUNDLED
from plait.configs.schema import DataConfig
from plait.data.files import archives, hub, names
from plait.data.files.contents import BLOCK, RECORD_FORMATS, File, blocks, is_text, listing, shortened
from plait.data.records.forms import recognises

CORPORA = Path(__file__).parent.parent / "corpora"
SMALL_SCRIPTS = 1 << 14  # bytes, which are too few to be the data
OWN_FOLDERS = {  # the files by which one is known
    ("config.yaml", "metrics.jsonl"): "a run",
    ("config.yaml", "data-files.json"): "a run",
    ("config.json", "model.safetensors"): "a model",
    ("config.json", "model.safetensors.index.json"): "a model",
    ("adapter_config.json", "adapter_model.safetensors"): "a model",
}


@dataclass
class Selection:
    train: list[File] = field(default_factory=list)
    held_out: list[File] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # the reason for each name


def select(config: DataConfig) -> Selection:
    """The files of `data.path` and `data.val_path`."""
    finder = _Finder(config)
    held = finder.to_score(config.val_path)
    found = finder.find(config.path)
    held_identities = set(map(_identity, held))  # val_path may lie inside a folder in path
    found = [file for file in found if _identity(file) not in held_identities] or found
    part_of = dict(zip(found, names.parts(found), strict=True))
    if not config.val_fraction and not held:  # the user asks to train on all that they gave
        part_of |= {file: "train" for file in found if not file.within or file.format == "tokens"}
    if {"train", None} & set(part_of.values()):
        if held or not config.val_fraction:
            found = finder.without(found, lambda file: part_of[file] == "valid", "a validation part")
        else:
            held = [file for file in found if part_of[file] == "valid"]
        found = [file for file in found if part_of[file] != "valid"]
        found = finder.without(found, lambda file: part_of[file] == "test", "a test part")
        tops = {part: {file.top for file in part_of if part_of[file] == part} for part in ("train", "valid", "test")}
        parted = tops["train"] & (tops["valid"] | tops["test"]) - {None}  # where all.jsonl holds the parts again
        found = finder.without(found, lambda file: part_of[file] is None and file.top in parted, "in no part")
    return finder.finish(found, held)


def select_to_score(config: DataConfig, patterns: Iterable[str]) -> Selection:
    finder = _Finder(config)
    return finder.finish(finder.to_score(patterns), [])


class _Finder:
    def __init__(self, config: DataConfig) -> None:
        self.config = config
        self.left_out: dict[str, str] = {}

    def finish(self, train: list[File], held_out: list[File]) -> Selection:
        for file in train + held_out:
            self.left_out.pop(file.name, None)
        return Selection(list(map(_fetched, train)), list(map(_fetched, held_out)), self.left_out)

    def without(self, files: list[File], unwanted: Callable[[File], object], reason: str) -> list[File]:
        dropped = {file.name: reason for file in files if unwanted(file)}
        self.left_out |= dropped
        return [file for file in files if file.name not in dropped]

    def preferably_without(self, files: list[File], unwanted: Callable[[File], object], reason: str) -> list[File]:
        """Files that are all there is must be the data."""
        return files if all(map(unwanted, files)) else self.without(files, unwanted, reason)

    def to_score(self, patterns: Iterable[str]) -> list[File]:
        """Of a folder that has a training part, only its validation part, or else its test part."""
        found = self.find(patterns)
        part_of = {file: part for file, part in zip(found, names.parts(found), strict=True) if file.within}
        present = set(part_of.values())
        if "train" not in present or not present & {"valid", "test"}:
            return found
        wanted = "valid" if "valid" in present else "test"
        return self.without(found, lambda file: part_of.get(file, wanted) != wanted, "another part")

    def find(self, patterns: Iterable[str]) -> list[File]:
        """Each file once, in an order that no locale changes."""
        found: dict[object, File] = {}
        for pattern in patterns:
            before = len(self.left_out)
            files = self.candidates(pattern)
            if len(files) == 1 and not files[0].within and files[0].format != "archive":
                self.check_named(files[0])
            elif not (files := self.data_among(files)):
                only = [f"{shortened(name)} ({reason})" for name, reason in list(self.left_out.items())[before:]]
                raise UserError(f"{pattern} holds no text to read" + (f", only {listing(only)}." if only else "."))
            for file in files:
                if (first := found.setdefault(_identity(file), file)).name != file.name:
                    self.left_out[file.name] = "a link to what is read already"
                elif first.within:
                    found[_identity(file)] = file
        return list(found.values())

    def candidates(self, pattern: str) -> list[File]:
        if pattern.startswith(hub.SCHEME):
            return hub.files(pattern)
        if pattern.startswith(BUNDLED) and os.path.isfile(path := CORPORA / f"{pattern[len(BUNDLED) :]}.txt.xz"):
            return [_Bundled(pattern, path)]
        if os.path.isfile(pattern):
            return [File(pattern, Path(pattern))]
        if os.path.isdir(pattern):
            return list(self.walk(pattern, (), set()))
        if os.path.exists(pattern):
            raise UserError(f"{pattern} is a pipe or a device, and data is read more than once. Save it to a file.")
        if not (matches := glob.glob(pattern, recursive=True)):
            raise UserError(f"There is no file or folder {pattern}.")
        fixed = next((place for place, part in enumerate(Path(pattern).parts) if glob.escape(part) != part), -1)
        seen: set[object] = set()
        found = {
            file.path: file
            for match in sorted(map(Path, matches), key=lambda path: path.parts)
            if not any(_own_folder(parent) for parent in match.parents[: len(match.parts[fixed:]) - 1])
            for file in self.walk(str(match), match.parts[fixed:], seen)
        }
        return list(found.values())

    def walk(self, path: str, within: tuple[str, ...], seen: set[object]) -> Iterator[File]:
        """The files at or under `path`. A folder is entered once, however many links lead to it."""
        try:
            if within and names.is_hidden(within[-1]):
                self.left_out[path] = "hidden"
            elif not os.path.isdir(path):
                yield File(path, Path(path), within)
            elif within and (kind := _own_folder(Path(path))):
                self.left_out[path] = kind
            elif (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                for name in sorted(os.listdir(path)):
                    yield from self.walk(os.path.join(path, name), (*within, name), seen)
            elif os.path.islink(path):
                self.left_out[path] = "a link to what is read already"
        except OSError:
            self.left_out[path] = "unreadable"

    def check_named(self, file: File) -> None:
        encoding = self.config.encoding
        if not file.fetch and not file.path.stat().st_size:
            raise UserError(f"{file} is empty.")
        if not file.fetch and not self.is_readable(file):
            raise UserError(
                f"{file} is not {encoding} text: it holds NULs or other binary data. Save a document as plain text and "
                "a spreadsheet as CSV; for text in another encoding, give that as --data.encoding (utf-16-le, say)."
            )

    def is_readable(self, file: File) -> bool:
        if file.format in ("tokens", "columns", "archive"):
            return True
        if file.fetch:  # the name has to tell
            return file.format != "text" or (file.suffix in names.PROSE and file.suffix != "")
        return is_text(file, self.config.encoding)

    def data_among(self, files: list[File], unpacked: bool = False) -> list[File]:
        """Of the files in one folder, glob or archive."""
        files = self.without(files, lambda file: any(map(names.is_hidden, file.within)), "hidden")
        files = self.without(files, lambda file: not (file.fetch or _can_open(file.path)), "unreadable")
        files = self.without(files, lambda file: not (file.fetch or file.path.stat().st_size), "empty")
        files = self.without(files, _named_like(names.ABOUT_THE_DATA.fullmatch), "not data")
        files = self.without(files, lambda file: not self.is_readable(file), "not text")
        if any(names.uncompressed_name(file) == "train.bin" for file in files):  # nanoGPT's, beside its source
            return self.without(files, lambda file: file.format != "tokens", "not token files")
        files = self.preferably_without(files, _named_like(names.SELDOM_DATA.fullmatch), "not data")
        files = self.preferably_without(files, self.is_settings, "not data")
        files = self.without_scripts(files)
        files = self.preferably_without(files, lambda file: file.format == "tokens", "not text")
        if not unpacked and files and all(file.format == "archive" for file in files):
            members = [member for file in files for member in archives.members(_fetched(file))]
            return self.data_among(sorted(members, key=lambda file: file.within), unpacked=True)
        files = self.without(files, lambda file: file.format == "archive", "an archive beside other data")
        formats = {file.format for file in files if file.fetch}
        if best := next((format for format in RECORD_FORMATS if format in formats), None):
            files = self.without(files, lambda file: file.format != best, "not in the data set's main format")
        return files

    def without_scripts(self, files: list[File]) -> list[File]:
        """Scripts and settings are left out beside records, or beside more prose. Otherwise the data is code."""
        scripts = [file for file in files if file.suffix in names.SCRIPTS]
        prose = (file for file in files if file.suffix in names.PROSE)
        if scripts and (
            any(file.format != "text" for file in files) or _size(scripts) <= max(_size(prose), SMALL_SCRIPTS)
        ):
            others = [file for file in files if file.suffix not in names.SCRIPTS]
            if others and all(file.format != "text" or file.suffix in names.PROSE for file in others):
                return self.without(files, lambda file: file.suffix in names.SCRIPTS, "not data")
        return files

    def is_settings(self, file: File) -> bool:
        """Whether it is a lone JSON object that is no record."""
        if file.suffix == ".json" and not file.fetch and file.path.stat().st_size < BLOCK:
            with suppress(ValueError, RecursionError):
                value = json.loads(next(blocks(file, self.config.encoding)))
                return isinstance(value, dict) and not recognises(value, self.config)
        return False


class _Bundled(File):
    name_parts = ("", ".txt", ".xz")


def _named_like(matches: Callable[[str], object]) -> Callable[[File], object]:
    return lambda file: matches(names.uncompressed_name(file))


def _own_folder(folder: Path) -> str | None:
    return next((kind for own, kind in OWN_FOLDERS.items() if all(os.path.exists(folder / name) for name in own)), None)


def _can_open(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)


def _size(files: Iterable[File]) -> int:
    return sum(file.path.stat().st_size for file in files if not file.fetch)


def _identity(file: File) -> object:
    """The same for every link to a file."""
    status = None if file.fetch else file.path.stat()
    return (status.st_dev, status.st_ino) if status and status.st_ino else file.name


def _fetched(file: File) -> File:
    return replace(file, path=file.fetch(), fetch=None) if file.fetch else file

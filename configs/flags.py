"""Command-line flags, made from a schema."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic.fields import FieldInfo

from plait.configs.errors import UserError
from plait.configs.keys import Values, convert, shown_default, suggestion
from plait.configs.schema import SHORT, WRITTEN


class Layout(argparse.HelpFormatter):
    """Leaves alone a description of several lines, which holds examples."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=36)

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return text if "\n" in text else super()._fill_text(text, width, indent)


class Parser(argparse.ArgumentParser):
    """A command's arguments. Mistakes raise UserError, and flags may stand anywhere among the positionals."""

    def __init__(self, command: str, description: str | None, usage: str | None = None) -> None:
        super().__init__(f"plait {command}", usage, description, formatter_class=Layout, allow_abbrev=False)
        self.keys: dict[str, FieldInfo] = {}

    def add_keys(self, fields: Mapping[str, FieldInfo], common: Sequence[str] = ()) -> None:
        """A flag for each key. --help lists the `common` ones first, and leaves out those that only plait writes."""
        groups: dict[str, Any] = {"": self}
        for name in dict.fromkeys([*common, *fields]):
            field = self.keys[name] = fields[name]
            title = "" if name in common else name.rpartition(".")[0] or "general" * bool(common)
            if title not in groups:
                groups[title] = self.add_argument_group(title)
            flag = name if "." in name else name.replace("_", "-")
            default = shown_default(field)
            text = f"{field.description} (default: {default})" if default else str(field.description)
            text = argparse.SUPPRESS if name in WRITTEN else text.replace("%", "%%")
            options = {"dest": name, "default": argparse.SUPPRESS, **arity(field)}
            short = [f"--{word}" for word, long in SHORT.items() if long == name]
            groups[title].add_argument(*short, f"--{flag}", help=text, **options)
            for other in {name, name.replace("_", "-")} - {flag}:
                groups[title].add_argument(f"--{other}", help=argparse.SUPPRESS, **options)

    def parse_args(self, args: Sequence[str]) -> argparse.Namespace:  # type: ignore[override]
        """The result's `values` holds the keys that were given, converted to their types."""
        parsed, unknown = self.parse_known_intermixed_args(args)
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            if "init" in self.keys and re.fullmatch(r"--(base[-_])?model([-_](name|id|path).*)?", flags[0]):
                self.error(f"there is no flag {flags[0]}. To fine-tune a model, give it as --init.")
            known = [action.option_strings for action in self._actions if action.help != argparse.SUPPRESS]
            self.error(f"there is no flag {flags[0]}.{suggestion(flags[0], [name for row in known for name in row])}")
        if unknown:
            hints = {"prompt": " A prompt goes after --prompt.", "data.path": " Files to train on go after --data."}
            hint = "".join(text for name, text in hints.items() if name in self.keys)
            self.error(f"{unknown[0]!r} is one argument too many.{hint} Put quotes round a value that has spaces.")
        typed = {name: text for name, text in vars(parsed).items() if name in self.keys}
        parsed.values = {name: self.value(name, text) for name, text in typed.items()}
        return parsed

    def value(self, name: str, text: str | list[str]) -> Any:
        field = self.keys[name]
        if isinstance(text, str) and field.default == "":  # free text such as a prompt, which is UTF-8 in any locale
            return text.encode(errors="surrogateescape").decode(errors="replace")
        if text in ("null", ["null"]):
            return None
        return convert("--" + (name if "." in name else name.replace("_", "-")), field, text)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\nSee `{self.prog} --help`.")


def arity(field: FieldInfo) -> Values:
    """How many words a key's flag takes, and what --help calls them."""
    kind = field.annotation
    if kind is bool:
        return {"nargs": "?", "const": "true", "metavar": "BOOL"}
    if get_origin(kind) is Literal:
        return {"metavar": "|".join(get_args(kind))}
    if get_origin(kind) is list:
        return {"nargs": "+", "action": "extend", "metavar": "PATH" if kind == list[str] else "N"}
    if get_origin(kind) is tuple:
        return {"nargs": "+", "metavar": "N"}
    return {"metavar": "TEXT" if str in (kind, *get_args(kind)) else "N"}

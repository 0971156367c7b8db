"""The tables of keys and flags in docs/ are the schemas'. `python -m tests.configs.test_docs` rewrites them."""

import re

import pytest

from plait.configs.flags import arity
from plait.configs.keys import shown_default
from plait.configs.loader import presets, summary
from plait.configs.options import ChatOptions, EvalOptions, SampleOptions, Sampling
from plait.configs.schema import Config, Hardware, YamlOnly
from tests.cli import ROOT


def row(name, field):
    choices = arity(field)["metavar"].split("|")
    listed = f"{', '.join(f'`{choice}`' for choice in choices)}: " if len(choices) > 1 else ""
    default = shown_default(field)
    return f"| `{name}` | {f'`{default}`' if default else ''} | {listed}{field.description} |"


def keys(section):
    return {name: field for name, field in Config.fields().items() if name.rpartition(".")[0] == section}


def flags(options, *without):
    shared = {name for section in without for name in section.fields()}
    return {f"--{name.replace('_', '-')}": field for name, field in options.fields().items() if name not in shared}


TABLES = {
    "general": YamlOnly.fields() | keys(""),
    **{
        section: keys(section)
        for section in ("data", "model", "model.rope_scaling", "model.mhc", "lora", "train", "optim")
    },
    "hardware": flags(Hardware),
    "sampling": flags(Sampling),
    "sample": flags(SampleOptions, Hardware, Sampling),
    "chat": flags(ChatOptions, Hardware, Sampling),
    "eval": flags(EvalOptions, Hardware),
}
PAGES = [ROOT / "docs" / "config.md", ROOT / "docs" / "commands.md"]


def regenerated(page):
    def table(marker):
        if marker[2] == "presets":
            rows = ["| preset | what it is |", "| --- | --- |"]
            rows += [f"| `{name}` | {summary(name)} |" for name in presets()]
        else:
            rows = ["| name | default | meaning |", "| --- | --- | --- |"]
            rows += [row(name, field) for name, field in TABLES[marker[2]].items()]
        return "\n".join([marker[1], *rows, ""])

    return re.sub(r"(<!-- generated: (\S+) -->)\n(\|.*\n)*", table, page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_tables_are_up_to_date(page):
    assert page.read_text(encoding="utf-8") == regenerated(page), __doc__


def test_every_key_and_preset_is_listed():
    text = PAGES[0].read_text(encoding="utf-8")
    assert [name for name in [*Config.fields(), *presets()] if f"| `{name}` |" not in text] == []


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page), encoding="utf-8")

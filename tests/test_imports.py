"""Imports run one way and never in a circle, and only a back end knows its device."""

import ast
import graphlib

import pytest

from tests.cli import ROOT

LAYERS = ["configs", "data", "ops", "model", "formats", "training", "api", "scripts", "train"]
HOMES = {
    "plait.ops.cpu": ("numba", "llvmlite"),
    "plait.ops.metal": ("mlx",),
    "plait.ops.cuda": ("torch", "triton"),
}
EXPORTED = "modeling_plait.py"  # runs under transformers, never under plait
SOURCES = {
    ".".join(("plait", *path.relative_to(ROOT).with_suffix("").parts)).replace(
        "plait.plait.", "plait."
    ): path.read_text(encoding="utf-8")
    for path in [
        ROOT / "train.py",
        ROOT / "plait" / "api.py",
        *(path for layer in LAYERS for path in sorted((ROOT / layer).rglob("*.py"))),
    ]
    if path.name != EXPORTED
}


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ("." * node.level + f"{node.module}.{alias.name}" for alias in node.names)


def within(name, package):
    return f"{name}.".startswith(f"{package}.")


def allowed(module, name):
    homes = [home for home, libraries in HOMES.items() if any(within(name, own) for own in (home, *libraries))]
    top, *below = name.split(".")
    if top in ("", "benchmarks", "tests", *LAYERS) or (homes and not within(module, homes[0])):
        return False
    if top != "plait" or below == ["__version__"]:
        return True
    layer = module.split(".")[1]
    return (layer, below[0]) != ("ops", "data") and below[0] in LAYERS[: LAYERS.index(layer) + 1]


def test_imports_run_one_way():
    found = [(module, name) for module, source in SOURCES.items() for name in imports(source)]
    assert [pair for pair in found if not allowed(*pair)] == []


def test_there_is_no_cycle_even_among_late_imports():
    graph = {
        module: {name if name in SOURCES else name.rpartition(".")[0] for name in imports(source)}
        for module, source in SOURCES.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(SOURCES)


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("plait.data.batches", "from plait.ops import philox"),
        ("plait.configs.schema", "import plait.model.parameters"),
        ("plait.ops.cpu.backend", "def late():\n    from plait.model import transformer"),
        ("plait.model.generation", "from plait.training.update.step import Step"),
        ("plait.model.generation", "from plait.ops import cpu"),
        ("plait.model.generation", "from ops import philox"),
        ("plait.training.update.step", "import mlx.core as mx"),
        ("plait.ops.metal.backend", "import numba"),
        ("plait.data.batches", "from ..ops import philox"),
    ],
)
def test_the_check_notices(module, source):
    assert not any(allowed(module, name) for name in imports(source))

"""Imports run one way, and only a back end imports its device's library."""

import ast

import pytest

from tests.cli import ROOT

LAYERS = ["configs", "data", "ops", "model", "training", "scripts", "train", "plait", "benchmarks", "tests"]
SOURCES = [ROOT / "train.py", *(path for layer in LAYERS[:-2] for path in sorted((ROOT / layer).rglob("*.py")))]
HOMES = {
    "ops/cpu/": ("numba", "llvmlite", "ops.cpu"),
    "ops/metal/": ("mlx", "ops.metal"),
    "ops/cuda/": ("torch", "triton", "ops.cuda"),
}
EXPORTED = "model/files/modeling_plait.py"  # runs under transformers, never under plait


def imports(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ("." * node.level + f"{node.module}.{alias.name}" for alias in node.names)


def allowed(path, name):
    layer, target = path.split("/")[0].removesuffix(".py"), name.split(".")[0]
    homes = [home for home, names in HOMES.items() if any(f"{name}.".startswith(f"{own}.") for own in names)]
    if not target or (homes and not path.startswith(homes[0])):
        return False
    if (layer, target) == ("ops", "data"):
        return False
    if name == "plait.__version__":
        return True
    return target not in LAYERS or LAYERS.index(target) <= LAYERS.index(layer)


def test_imports_run_one_way():
    sources = {path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8") for path in SOURCES}
    del sources[EXPORTED]
    assert [
        (path, name) for path, source in sources.items() for name in imports(source) if not allowed(path, name)
    ] == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("data/batches.py", "from ops import philox"),
        ("configs/schema.py", "import model.parameters"),
        ("ops/cpu/backend.py", "def late():\n    from model import transformer"),
        ("model/generation.py", "from training.step import Step"),
        ("model/generation.py", "from ops import cpu"),
        ("training/step.py", "import mlx.core as mx"),
        ("ops/metal/backend.py", "import numba"),
        ("data/batches.py", "from ..ops import philox"),
    ],
)
def test_the_check_notices(path, source):
    assert not any(allowed(path, name) for name in imports(source))

from functools import partial

import pytest
from hypothesis import settings

from tests.cli import ROOT, run_plait

PEERS = ROOT / "tests" / "peers"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--peers", action="store_true", help="run the tests that need heavy packages, and only those")


def pytest_ignore_collect(collection_path, config):
    return True if collection_path == PEERS and not config.getoption("--peers") else None


def pytest_collection_modifyitems(config, items):
    def needs_peers(item):
        return PEERS in item.path.parents or item.get_closest_marker("peers") is not None

    others = [item for item in items if needs_peers(item) != config.getoption("--peers")]
    items[:] = [item for item in items if needs_peers(item) == config.getoption("--peers")]
    config.hook.pytest_deselected(items=others)


@pytest.fixture
def plait(tmp_path):
    """`plait("train", "--data", ...)` runs the command in the test's own folder."""
    return partial(run_plait, cwd=tmp_path)

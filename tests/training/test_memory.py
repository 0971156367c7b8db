"""The memory estimate against a measured peak, and what a run does when it would not fit."""

import re
import subprocess
import sys

import pytest

from plait.configs.errors import UserError
from plait.configs.schema import Config
from plait.ops.devices import open_device
from plait.training.hardware.ranks import Ranks
from plait.training.planning import memory
from tests.cli import environment
from tests.training.runs import prose

MEASURED = """
import atexit, sys
from plait.__main__ import main
from plait.ops.cores import peak_memory
atexit.register(lambda: print("peak", peak_memory(), file=sys.stderr))
main()
"""
RUNS = {
    "deep streams": "--model.dim 32 --model.layers 64 --model.mhc.streams 4 --train.batch_size 32",
    "wide": "--model.dim 512 --model.layers 4 --train.batch_size 1 --optim.name muon",
    "recomputed": "--model.dim 64 --model.layers 8 --train.batch_size 256 --train.recompute",
}


@pytest.mark.parametrize("name", RUNS)
def test_the_estimate_is_within_15_percent_of_the_whole_process(name, tmp_path):
    flags = f"--data.tokenizer char --model.heads 2 --model.seq_len 64 --train.steps 1 --device cpu {RUNS[name]}"
    command = [sys.executable, "-c", MEASURED, "train", "--data", prose(tmp_path), *flags.split()]
    for _ in range(2):  # the first may have to compile
        said = subprocess.run(
            command, cwd=tmp_path, env=environment(), capture_output=True, text=True, check=True
        ).stderr
    estimated, peak = int(re.search(r"about (\d+) MiB", said)[1]) << 20, int(re.search(r"peak (\d+)", said)[1])
    assert estimated == pytest.approx(peak, rel=0.15)


def test_more_passes_come_first_then_recomputation_and_never_against_a_given_key(monkeypatch):
    ops, config = open_device("cpu", "fp32"), Config.of({"model.layers": 12, "train.batch_size": 6})
    monkeypatch.setattr(ops, "held_memory", lambda: 0)

    def fitted(like, given=()):
        need = memory.estimate(ops, config.changed(like), 100, Ranks()).total
        monkeypatch.setattr(ops, "free_memory", lambda: int(need * memory.MARGIN) + 1)
        return memory.fitted(ops, config, 100, Ranks(), dict.fromkeys(given))

    assert fitted({}) == {}
    assert fitted({"train.batch_size": 2}) == {"train.batch_size": 2, "train.accumulate": 3}
    least = {"train.recompute": True, "train.batch_size": 1, "train.accumulate": 6}
    assert fitted(least) == least
    assert fitted({"train.recompute": True}, given=["train.accumulate"]) == {"train.recompute": True}
    with pytest.raises(UserError, match=r"Reduce model\.seq_len"):
        fitted(least, given=["train.recompute"])

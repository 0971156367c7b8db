"""Short runs give the losses that were stored, so that a change to the initial values or to a default is noticed.

`python -m tests.training.test_curves` stores them anew, for a change that is meant.
"""

import json
import tempfile
from pathlib import Path

import pytest

from tests.cli import run_plait
from tests.training.runs import MACHINE, series

STORED = Path(__file__).with_name("curves.json")
RECIPE = """
austen --data.tokenizer byte --model.dim 48 --model.layers 2 --model.seq_len 32 --train.batch_size 8 --train.steps 60
--optim.warmup 5 --train.eval_every 30 --train.eval_tokens 2048 --out run
"""
RUNS = {
    "plain": "--model.mhc.streams 1",
    "mHC": "--model.mhc.streams 2 --model.dropout 0.1",
    "Muon": "--model.mhc.streams 1 --optim.name muon --optim.lr 8e-3",
}


def curve(name, folder):
    run_plait("train", *RECIPE.split(), *RUNS[name].split(), *MACHINE, cwd=folder)
    return [round(loss, 5) for metric in ("loss", "val_loss") for loss in series(Path(folder, "run"), metric)]


@pytest.mark.parametrize("name", RUNS)
def test_the_losses_are_the_stored_ones(name, tmp_path):
    assert curve(name, tmp_path) == pytest.approx(json.loads(STORED.read_text())[name], abs=2e-4)


if __name__ == "__main__":
    STORED.write_text(json.dumps({name: curve(name, tempfile.mkdtemp()) for name in RUNS}) + "\n")

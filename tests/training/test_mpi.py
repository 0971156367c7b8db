import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.cli import environment, run_plait
from tests.training.runs import MACHINE, WORDS, metrics, prose, series, spawn, tiny, wait_for_lines

MPIEXEC = Path(sys.executable).with_name("mpiexec")
STEPS = 12


def launch(ranks, *arguments):
    return spawn(*arguments, launcher=[MPIEXEC, "-n", ranks])


def finish(process, status=0):
    try:
        said = process.communicate(timeout=300)[1]
    finally:
        process.terminate()
    assert process.returncode == status and "Traceback" not in said, said
    return said


def assert_learned_the_same(run, expected):
    assert series(run, "step") == series(expected, "step")
    for name in ("loss", "grad_norm", "val_loss"):
        np.testing.assert_allclose(series(run, name), series(expected, name), rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """One process on masked records, with dropout, Muon, and batches of 7 that no rank count here divides.

    Returns its arguments and its folder. A rank's share of the weights fills more than one bucket.
    """
    folder, draws = tmp_path_factory.mktemp("alone"), random.Random(0)
    records = [
        {"prompt": " ".join(draws.choices(WORDS, k=draws.randint(1, 2))), "completion": " " + draws.choice(WORDS)}
        for _ in range(400)
    ]
    (folder / "records.jsonl").write_text("\n".join(map(json.dumps, records)))
    keys = ["--train.batch_size", 7, "--train.accumulate", 2, "--train.steps", STEPS, "--train.eval_every", 4]
    keys += ["--model.dropout", 0.1, "--optim.name", "muon", "--optim.schedule", "constant", "--optim.warmup", 2]
    arguments = [*tiny(folder / "records.jsonl"), *keys, "--model.dim", 128, "--model.mhc.streams", 2]
    run_plait(*arguments, "--out", "run", cwd=folder)
    return arguments, folder / "run"


@pytest.mark.parametrize(("first", "then"), [(2, 3), (3, 1)])
def test_any_number_of_ranks_learns_what_one_does_and_resumes_on_any_other(alone, tmp_path, first, then):
    arguments, expected = alone
    said = finish(launch(first, *arguments, "--train.steps", 8, "--out", tmp_path))
    assert said.count("Held-out loss") == 1 and f"{first} ranks" in said
    finish(launch(then, "train", "--resume", tmp_path, "--train.steps", STEPS))
    assert_learned_the_same(tmp_path, expected)


def test_ranks_tune_adapters_and_routers_as_one_does(alone, tmp_path):
    keys = ["train", "--init", alone[1], "--data", alone[1].parent / "records.jsonl", "--lora.rank", 4, *MACHINE]
    keys += ["--train.batch_size", 5, "--train.log_every", 1, "--train.eval_every", 2, "--optim.schedule", "constant"]
    keys += ["--optim.warmup", 1, "--train.steps"]
    run_plait(*keys, 4, "--out", "one", cwd=tmp_path)
    finish(launch(2, *keys, 2, "--out", tmp_path / "two"))
    finish(launch(2, "train", "--resume", tmp_path / "two", "--train.steps", 4))
    assert_learned_the_same(tmp_path / "two", tmp_path / "one")


def test_ranks_keep_one_pace_although_only_one_has_held_out_data_to_score(tmp_path):
    keys = ["--minutes", 0.02, "--train.eval_tokens", 16, "--train.log_every", 10, "--optim.schedule", "wsd"]
    finish(launch(2, *tiny(prose(tmp_path)), *keys, "--out", tmp_path / "run"))
    assert series(tmp_path / "run", "lr")[-1] == 0


def test_a_killed_rank_ends_them_all_and_the_run_resumes(tmp_path):
    run, keys = tmp_path / "run", ["--train.save_every", 5, "--train.steps", 10**8]
    process = launch(2, *tiny(prose(tmp_path)), *keys, "--out", run)
    wait_for_lines(run, 12, process)
    ranks = [child for child in psutil.Process(process.pid).children(recursive=True) if "plait" in child.cmdline()]
    ranks[1].kill()
    process.communicate(timeout=60)
    assert process.returncode != 0 and not psutil.wait_procs(ranks, timeout=30)[1]

    process = launch(2, "train", "--resume", run)
    wait_for_lines(run, len(metrics(run)) + 10, process)
    process.terminate()
    assert "mpiexec -n 2 plait train --resume" in process.communicate(timeout=60)[1]
    assert series(run, "step") == list(range(1, len(metrics(run)) + 1))


def test_an_error_on_one_rank_ends_them_all_with_its_message(tmp_path):
    arguments = [*tiny(prose(tmp_path)), "--out", tmp_path / "run"]
    other = [":", "-n", 1, sys.executable, "-m", "plait", *arguments, "--data.val_path", tmp_path / "absent.txt"]
    said = finish(launch(1, *arguments, *other), status=2)
    assert "Rank 1" in said and "absent.txt" in said


def test_without_mpi4py_it_says_so_and_starts_no_run(tmp_path):
    script = "import sys; sys.modules['mpi4py'] = None; from plait.__main__ import main; main()"
    command = [MPIEXEC, "-n", 2, sys.executable, "-c", script, *tiny(prose(tmp_path))]
    done = subprocess.run(list(map(str, command)), cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 2 and "extra `mpi`" in done.stderr
    assert not (tmp_path / "runs").exists()


def test_one_process_never_imports_mpi(plait, tmp_path):
    said = plait(*tiny(prose(tmp_path)), "--train.steps", 1, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "hardware.ranks" in said and "mpi4py" not in said

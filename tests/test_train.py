import itertools
import json
import math
from pathlib import Path

import pytest
import yaml
from PIL import Image
from safetensors.numpy import load_file

from plait.scripts.plot import Logged, compares_per_byte
from plait.training.recording.summary import outcome
from tests.cli import run_plait
from tests.training.runs import MACHINE, assert_same_run, metrics, prose, series, tiny, untimed


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A finished run in a folder of plait's choosing, and its process."""
    folder = tmp_path_factory.mktemp("trained")
    keys = ["--train.steps", 45, "--train.log_every", 10, "--train.eval_every", 15, "--optim.lr", 0.01]
    keys += ["--train.save_every", 10, "--train.keep", 2, "--train.tensorboard"]
    return folder / "runs" / "prose-1", run_plait(*tiny(prose(folder)), *keys, cwd=folder)


def test_the_metrics(trained):
    lines = metrics(trained[0])
    assert [(line["step"], "val_loss" in line) for line in lines] == [
        (10, False), (15, True), (20, False), (30, True), (40, False), (45, True)
    ]  # fmt: skip
    assert lines[0].keys() == {"step", "loss", "lr", "grad_norm", "tokens", "seconds"}
    assert [line["tokens"] for line in lines] == [64 * line["step"] for line in lines]
    assert all(0 < before["seconds"] < after["seconds"] for before, after in itertools.pairwise(lines))
    assert lines[-1]["val_loss"] < min(lines[1]["val_loss"], lines[0]["loss"])
    assert lines[-1]["val_bits_per_byte"] == pytest.approx(lines[-1]["val_loss"] / math.log(2))


def test_the_folder(trained):
    run = trained[0]
    checkpoints = sorted(path.stem for path in run.glob("*.safetensors"))
    assert checkpoints == ["best", "last", "step-00000040", "step-00000045"]
    assert [Path(file["path"]).name for file in json.loads((run / "data-files.json").read_text())] == ["prose.txt"]
    assert len(Image.open(run / "loss.png").getcolors(1 << 16)) > 10
    (events,) = (run / "tensorboard").iterdir()
    assert events.read_bytes().count(b"val_loss") == 3


def test_the_first_and_last_words(trained):
    done = trained[1]
    for words in ("cpu", "fp32", "parameters", "MiB", "Exports", "Held-out loss", "plait sample runs/prose-1"):
        assert words in done.stderr
    assert "\r" not in done.stderr
    assert done.stdout.strip()


def test_the_saved_config_repeats_the_run(trained, plait, tmp_path):
    plait("train", trained[0] / "config.yaml", "--out", "again")
    assert_same_run(tmp_path / "again", trained[0])


def test_a_run_is_never_overwritten(trained, plait):
    before = untimed(trained[0])
    assert "already holds a run" in plait("train", trained[0] / "config.yaml", "--out", trained[0], status=2).stderr
    assert untimed(trained[0]) == before


def test_fine_tuning_starts_from_the_same_loss_with_streams_added(trained, plait, tmp_path):
    data = trained[0].parent.parent / "prose.txt"
    plait("train", "--init", trained[0], "--data", data, "--model.mhc.streams", 2, *MACHINE, "--out", "tuned")
    first, config = metrics(tmp_path / "tuned")[0], yaml.safe_load((tmp_path / "tuned" / "config.yaml").read_text())
    assert (first["step"], first["val_loss"]) == (0, pytest.approx(min(series(trained[0], "val_loss")), rel=1e-5))
    assert (config["model"]["dim"], config["model"]["seq_len"], config["optim"]["lr"]) == (32, 16, 4e-4)
    assert series(tmp_path / "tuned", "router_weight_drift")[-1] > 0


def test_fine_tuning_refuses_another_architecture(trained, plait, tmp_path):
    done = plait("train", "--init", trained[0], "--data", prose(tmp_path), "--model.dim", 64, status=2)
    assert "model.dim is 32 there, not 64" in done.stderr


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        (["--model.dim", 65536, "--model.layers", 10**6], "Reduce model.dim"),
        (["--train.batch_size", 10**7, "--train.accumulate", 1], "train.accumulate"),
        (["--lora.rank", 4], "--init"),
        (["--model.seq_len", 20000], "20,001"),
    ],
)
def test_a_run_that_cannot_work_is_refused_and_leaves_nothing(plait, tmp_path, keys, advice):
    assert advice in plait(*tiny(prose(tmp_path)), *keys, "--out", "run", status=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_timed_run_decays_to_its_end_and_its_config_repeats_it(plait, tmp_path):
    done = plait("train", "--data", prose(tmp_path), "--minutes", 0.02, "--model.dim", 32, *MACHINE, "--out", "timed")
    (chosen,) = [line for line in done.stderr.splitlines() if line.startswith("Chosen")]
    assert "model.layers" in chosen and "model.dim" not in chosen
    assert series(tmp_path / "timed", "lr")[-1] == 0
    plait("train", "timed/config.yaml", "--out", "again")
    assert_same_run(tmp_path / "again", tmp_path / "timed")


def test_a_timed_run_on_little_text_ends_early_and_says_why(plait, tmp_path):
    done = plait(*tiny(prose(tmp_path, words=50)), "--minutes", 600, "--train.eval_every", 10**6, "--out", "run")
    assert "More time cannot help: the run has read its data 60 times" in done.stderr
    assert 100 <= len(series(tmp_path / "run", "lr")) < 300


def test_a_timed_run_anneals_and_ends_once_its_held_out_loss_rises(plait, tmp_path):
    (tmp_path / "other.txt").write_text("zyx wvu " * 50)
    keys = ["--data.val_path", "other.txt", "--train.eval_every", 10, "--optim.lr", 0.01, "--optim.min_lr", 0]
    done = plait(*tiny(prose(tmp_path)), *keys, "--minutes", 600, "--out", "run")
    rates = series(tmp_path / "run", "lr")
    assert "the held-out loss was rising" in done.stderr and len(rates) < 200 and rates[-1] == 0
    plait("train", "run/config.yaml", "--out", "again")
    assert_same_run(tmp_path / "again", tmp_path / "run")


def test_a_compact_model_starts_with_the_rows_of_the_full_one(plait, tmp_path):
    for compact in ("true", "false"):
        keys = ["--data.tokenizer", "byte", "--data.compact", compact, "--train.steps", 0]
        plait(*tiny(prose(tmp_path)), *keys, "--out", compact)
    compact, full = (load_file(tmp_path / name / "last.safetensors") for name in ("true", "false"))
    assert len(compact["kept_ids"]) < 30
    assert (compact["embedding"][:-1] == full["embedding"][compact["kept_ids"]]).all()


def test_overfitting_is_remarked_on():
    def lines(*losses):
        return [{"step": step, "val_loss": loss, "val_bits_per_byte": 1} for step, loss in enumerate(losses, 1)]

    assert "overfit: that loss was lowest at step 2" in outcome(lines(3.0, 2.0, 2.1))
    assert "overfit" not in outcome(lines(3.0, 2.0, 2.001))


def test_plot_compares_runs_with_other_tokenizers_per_byte():
    def runs(*tokenizers, best=None):
        return [Logged("", {"data.tokenizer": each}, [], best or {"val_bits_per_byte": 2.0}) for each in tokenizers]

    assert compares_per_byte(runs("bpe", "char"))
    assert not compares_per_byte(runs("bpe", "bpe"))
    assert not compares_per_byte(runs("bpe", "char", best={"loss": 1.0})), "nothing was held out"


def test_plot_compares_thirty_runs_and_averages_their_seeds(trained, plait, tmp_path):
    config = (trained[0] / "config.yaml").read_text()
    for rate, seed in itertools.product(range(10), range(3)):
        (run := tmp_path / f"r{rate}{seed}").mkdir()
        (run / "config.yaml").write_text(
            config.replace("seed: 0", f"seed: {seed}").replace(" lr: 0.01", f" lr: {rate}")
        )
        lines = [{"step": step, "seconds": step + 1, "val_loss": loss + seed} for step, loss in enumerate([0, 3, 2, 4])]
        (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)) + '\n{"step": 4, "se')
    header, *rows = plait("plot", *sorted(path.name for path in tmp_path.iterdir())).stdout.splitlines()
    assert header.split()[:4] == ["run", "seed", "optim.lr", "steps"] and len(rows) == 40
    assert rows[1].split()[2:] == ["1", "0.0", "3", "4.0", "-", "2", "3.0000", "-"]
    assert "3 seeds" in rows[3] and "3.0000 ± 1.0000" in rows[3] and max(map(len, rows)) < 140
    assert Image.open(tmp_path / "plot.png").size == (3000, 800)
    assert "not a run's folder" in plait("plot", tmp_path, status=2).stderr


def test_a_run_with_no_length_fits_the_heads_to_the_width(plait, tmp_path):
    plait("train", "--data", prose(tmp_path), "--model.dim", 36, "--out", "run", *MACHINE)  # 4 heads would be odd
    model = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["model"]
    assert (model["dim"], model["heads"]) == (36, 1)


@pytest.mark.parametrize("flag", ["--threads", "--data.vocab_size"])
def test_a_size_that_would_crash_the_process_is_refused(plait, tmp_path, flag):
    assert flag in plait("train", "--data", prose(tmp_path), flag, 10**9, status=2).stderr

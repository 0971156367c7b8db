"""The wheel and the entry point."""

import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from tests.cli import ROOT, environment


def test_the_wheel_is_one_package_that_nothing_can_shadow(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    site, work = tmp_path / "site", tmp_path / "work"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["plait"]
    for folder in (site, work):
        for name in ("configs", "data", "formats", "model", "ops", "scripts", "training"):
            (folder / name).mkdir(parents=True)
            (folder / name / "__init__.py").write_text("raise SystemExit('shadowed')")
        (folder / "train.py").write_text("raise SystemExit('shadowed')")
    flags = ["train", "austen", "--data.tokenizer", "byte", "--preview"]
    done = subprocess.run(
        [sys.executable, "-m", "plait", *flags],
        cwd=work,
        env=environment({"PYTHONPATH": str(site)}),
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    assert " the " in done.stdout


def test_an_unknown_command_is_named_with_the_nearest(plait):
    assert "'trian'. Did you mean train?" in plait("trian", status=2).stderr


def test_help_lists_every_command(plait):
    listed = {line.split()[0] for line in plait("--help").stdout.splitlines() if line.startswith("  ")}
    assert listed == {"train", "sample", "chat", "eval", "export", "bench", "plot", "info"}

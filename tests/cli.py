"""Runs the command line as a user would."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "plait"]


def environment(extra=None):
    return os.environ | {"PYTHONPATH": str(ROOT)} | (extra or {})


def run_plait(*arguments, cwd, status=0, stdin=None, env=None):
    """The finished process, which must have ended with `status` and no traceback."""
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=cwd,
        env=environment(env),
        input=stdin or "",
        capture_output=True,
        encoding="utf-8",
        timeout=900,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done

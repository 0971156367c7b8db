"""What a user does with plait, in the working folder. It is one process, since emulators are slow to start one."""

import json
import signal
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest

from plait.__main__ import dispatch
from plait.configs.errors import run_command
from plait.training.recording.folder import RunFolder

WORDS = ["the", "a", "of", "and", "to", "she", "was", "had", "her", "not", "café", "for", "with", "but", "you", "very"]
HARDWARE = "--device cpu --precision fp32 --threads 2"
STEPS = f"--train.steps 6 --train.log_every 1 --train.batch_size 4 --optim.lr 0.01 --optim.warmup 0 {HARDWARE}"
MODEL = "--model.dim 32 --model.layers 1 --model.heads 2 --model.seq_len 16 --model.mhc.streams 2 --model.dropout 0.1"


def plait(command):
    run_command(dispatch, command.split())


def log_then_interrupt(folder, line, log=RunFolder.log):
    log(folder, line)
    if line["step"] == 3:
        signal.raise_signal(signal.SIGINT)


def main():
    for name, stride in (("book.txt", 7), ("letters.txt", 11)):
        Path(name).write_bytes(" ".join(WORDS[n * n // stride % len(WORDS)] for n in range(1500)).encode())
    with patch.object(RunFolder, "log", log_then_interrupt), pytest.raises(SystemExit, match="130"):
        plait(f"train plain --data book.txt --data.vocab_size 280 --out run {MODEL} {STEPS}")
    assert json.loads(Path("run/metrics.jsonl").read_bytes().splitlines()[-1])["step"] == 3
    plait("train --resume run")
    plait(f"train --init run --data letters.txt --lora.rank 4 --out tuned {STEPS}")
    with open("sample.txt", "w", encoding="utf-8") as file, redirect_stdout(file):
        plait(f"sample tuned --prompt the --tokens 12 --temperature 0 {HARDWARE}")
    plait("export tuned exported")


if __name__ == "__main__":
    main()

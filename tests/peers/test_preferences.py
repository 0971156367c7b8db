"""DPO beside trl, each from the same file of pairs."""

import numpy as np
import pytest
import trl
from datasets import Dataset
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait
from plait.formats.export import export
from tests.data.helpers import save
from tests.formats.models import adapter_run, random_model
from tests.training.runs import QUICK, series

PAIRS = [
    {"prompt": "It was", "chosen": " a fine day", "rejected": " not to be thought of, said she"},
    {"prompt": "She had never been so", "chosen": " happy in her life.", "rejected": " cold"},
    {"prompt": "Who", "chosen": " is there?", "rejected": " was there?"},
]
STEPS, RATE = 5, 1e-3


@pytest.mark.parametrize("rank", [0, 3])
def test_five_steps_give_trls_losses_and_gradient_norms(rank, tmp_path):
    export(random_model(), start := tmp_path / "base")
    if rank:
        export(adapter_run(start, tmp_path / "adapted", rank), start := tmp_path / "adapter", adapter=True)
    keys = {"train.batch_size": 1, "model.seq_len": 96, "train.steps": STEPS, "data.val_fraction": 0, "lora.rank": rank}
    keys |= {"optim.lr": RATE, "optim.schedule": "constant", "optim.warmup": 0, "optim.betas": (0.9, 0.999)}
    run = plait.train(**QUICK | keys, init=start, data=save(tmp_path / "pairs.jsonl", PAIRS), out=tmp_path / "run")

    settings = {"max_steps": STEPS, "learning_rate": RATE, "lr_scheduler_type": "constant", "logging_steps": 1}
    settings |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "per_device_train_batch_size": len(PAIRS)}
    trainer = trl.DPOTrainer(
        AutoPeftModelForCausalLM.from_pretrained(start, is_trainable=True)
        if rank
        else AutoModelForCausalLM.from_pretrained(start),
        args=trl.DPOConfig(tmp_path / "trl", **settings),
        train_dataset=Dataset.from_list(PAIRS),
        processing_class=AutoTokenizer.from_pretrained(tmp_path / "base"),
    )
    trainer.train()
    for name in ("loss", "grad_norm"):
        theirs = [line[name] for line in trainer.state.log_history[:STEPS]]
        np.testing.assert_allclose(series(run, name), theirs, rtol=1e-4)

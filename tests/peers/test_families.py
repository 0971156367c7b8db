"""Models and adapters that transformers and PEFT build, at small odd sizes, in plait and back."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

from plait.configs.errors import UserError
from plait.formats.export import export
from plait.formats.hf_export import write_tokenizer
from plait.formats.loading import inherit, open_model
from plait.model.parameters import Parameters
from plait.training.update.step import Step
from tests.formats.models import TEXT, adapter_run, cpu, logits, tokenizer_of
from tests.peers.test_transformers import batch_of, their_logits

SIZES = {
    **{"vocab_size": 611, "hidden_size": 36, "intermediate_size": 50, "num_hidden_layers": 3},
    **{"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 96, "pad_token_id": None},
}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": {"head_dim": 10, "rope_scaling": LLAMA_3 | {"original_max_position_embeddings": 32}},
    "llama linear": {"rope_scaling": {"rope_type": "linear", "factor": 3.0}, "tie_word_embeddings": True},
    "qwen2": {"rope_theta": 1e6},
    "qwen2 windows": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {"head_dim": 14, "tie_word_embeddings": True},
    "gemma3_text": {
        **{"head_dim": 10, "query_pre_attn_scalar": 7, "sliding_window": 7, "sliding_window_pattern": 2},
        **{"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0},
    },
}
FAMILIES = ["llama", "qwen2", "qwen3", "gemma3_text"]
IDS = np.random.default_rng(0).integers(0, 500, 80).tolist()


def randomise(weights):
    torch.manual_seed(0)
    for weight in weights:
        weight.data += torch.randn_like(weight) * (0.3 if weight.ndim == 1 else 0.12)


def built(name, folder, dtype=torch.float32):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(name.split()[0], **json.loads(json.dumps(SIZES | MODELS[name])))
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomise(model.parameters())
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(tokenizer_of("gemma" if "gemma" in name else "qwen"), folder, 96)
    return loaded(folder)


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)


def assert_same_logits(theirs, ours):
    np.testing.assert_allclose(logits(ours, IDS), their_logits(theirs, IDS), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_logits_at_every_position_there_and_back(name, tmp_path):
    theirs, ours = built(name, tmp_path / "theirs"), open_model(str(tmp_path / "theirs"))
    assert_same_logits(theirs, ours)
    export(ours, tmp_path / "ours")
    again = loaded(tmp_path / "ours")
    assert (again.config.model_type, again.config.max_position_embeddings) == (theirs.config.model_type, 96)
    assert_same_logits(again, ours)
    assert_same_logits(theirs, open_model(str(tmp_path / "ours")))


@pytest.mark.parametrize("name", ["qwen2", "gemma3_text"])
def test_bf16_is_never_widened_on_its_way_in(name, tmp_path):
    theirs, ours = built(name, tmp_path, torch.bfloat16), open_model(str(tmp_path))
    assert (ours.storage, ours.read("layers.0.attention.qkv", "value").dtype.name) == ("bf16", "bfloat16")
    assert_same_logits(theirs, ours)


def test_a_head_that_differs_is_kept_though_the_config_ties_it(tmp_path):
    built("llama", tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"tie_word_embeddings": True}))
    assert_same_logits(loaded(tmp_path), open_model(str(tmp_path)))


@pytest.mark.parametrize("name", FAMILIES)
def test_an_adapter_runs_in_peft_and_takes_its_ten_steps(name, tmp_path):
    built(name, tmp_path / "base")
    ours = adapter_run(tmp_path / "base", tmp_path / "run", rank=3)
    export(ours, tmp_path / "merged")
    assert_same_logits(loaded(tmp_path / "merged"), ours)
    export(ours, tmp_path / "adapter", adapter=True)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", is_trainable=True)
    assert_same_logits(theirs, ours)

    config = ours.config.changed({"model.seq_len": 24, "train.batch_size": 3, "optim.name": "adamw", "optim.clip": 1.0})
    optim, lr = config.optim, 1e-3
    weights = Parameters(cpu(), config.model, ours.vocabulary.rows, trainable=True, lora=config.lora)
    inherit(weights, ours, ours.vocabulary)
    step, trained = Step(weights, config, ours.vocabulary), [each for each in theirs.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr, optim.betas, optim.eps, optim.weight_decay)
    for number, ids in enumerate(np.reshape(ours.tokenizer.encode(TEXT)[:750], (10, 3, 25)), start=1):
        optimizer.zero_grad()
        loss = theirs(torch.tensor(ids), labels=torch.tensor(ids), use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, optim.clip)
        optimizer.step()
        assert tuple(step(batch_of(ids), number, lr)) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def saved_by_peft(folder, **settings):
    model = peft.get_peft_model(built("qwen3", folder / "base"), peft.LoraConfig(r=5, lora_alpha=7, **settings))
    randomise(weight for weight in model.parameters() if weight.requires_grad)
    model.save_pretrained(folder / "adapter")
    return model.eval()


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "lora_dropout": 0.1, "task_type": "CAUSAL_LM"},
        {"target_modules": ["k_proj", "up_proj"], "use_rslora": True, "layers_to_transform": [1]},
    ],
)
def test_pefts_adapters_open(settings, tmp_path):
    theirs, ours = saved_by_peft(tmp_path, **settings), open_model(str(tmp_path / "adapter"))
    assert_same_logits(theirs, ours)
    assert ours.read("layers.0.attention.qkv.lora_a", "value").all()  # or the new pairs could never learn


@pytest.mark.parametrize(
    "setting", [{"use_dora": True}, {"modules_to_save": ["norm"]}, {"rank_pattern": {"q_proj": 2}}, {"bias": "all"}]
)
def test_other_kinds_of_adapter_are_refused_by_name(setting, tmp_path):
    saved_by_peft(tmp_path, target_modules=["q_proj"], **setting)
    with pytest.raises(UserError, match=next(iter(setting))):
        open_model(str(tmp_path / "adapter"))

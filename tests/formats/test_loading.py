import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from plait.configs.errors import UserError
from plait.data.chat import for_chat
from plait.formats.export import export
from plait.formats.loading import inherit, open_model
from plait.model.parameters import Parameters
from tests.formats.models import (
    AWKWARD,
    VARIANTS,
    assert_same_weights,
    cpu,
    forward,
    logits,
    random_model,
    tokenizer_of,
)


@pytest.fixture
def folder(tmp_path):
    export(random_model(), tmp_path / "hf", "hf")
    return tmp_path / "hf"


def change_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | keys))


def test_a_run_gives_its_best_checkpoint_else_its_last(tmp_path):
    for name, step in [("last.safetensors", 2000), ("best.safetensors", 1000)]:
        replace(random_model(), progress={"step": step}).save(tmp_path / name)
        assert f"{name}, step {step:,}" in open_model(str(tmp_path)).describe()
    assert open_model(str(tmp_path / "last.safetensors")).progress == {"step": 2000}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("runs", "holds no model"),
        ("runs/typo", "no file or folder runs/typo"),
        ("./gone", "no file or folder ./gone"),
        ("gone.safetensors", "no file or folder gone.safetensors"),
        ("a.gguf", "does not read it"),
    ],
)
def test_what_is_no_model_is_named_without_asking_the_hub(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "a.gguf").write_bytes(b"GGUF" * 10)
    with pytest.raises(UserError, match=message):
        open_model(name)


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_export_comes_back(variant, tmp_path):
    model = random_model(**VARIANTS[variant])
    export(model, tmp_path / "hf", "hf")
    assert_same_weights(open_model(str(tmp_path / "hf")), model)


@pytest.mark.parametrize("kind", ["bpe", "byte", "char", "sentencepiece"])
def test_a_tokenizer_comes_back_with_its_template_and_stops(kind, tmp_path):
    ours = for_chat(tokenizer_of(kind))
    export(random_model(ours), tmp_path / "hf", "hf")
    back = open_model(str(tmp_path / "hf")).tokenizer
    assert replace(back, kind=ours.kind, definition=ours.definition) == ours
    assert [back.encode_prompt(text) for text in AWKWARD] == [ours.encode_prompt(text) for text in AWKWARD]


@pytest.mark.parametrize(("dtype", "bits"), [("bf16", 8), ("f16", 11)])
def test_half_precision_shards(dtype, bits, tmp_path):
    model = random_model()
    export(model, tmp_path, "hf", dtype)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")  # a tied pair under its other name
    shard_of = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    (tmp_path / "model.safetensors").unlink()
    loaded = open_model(str(tmp_path))
    for name in model.shapes:
        np.testing.assert_allclose(loaded.full(name), model.full(name), rtol=2.0**-bits, atol=2.0**-25)


@pytest.mark.parametrize(
    "setting",
    [
        {"model_type": "gpt2"},
        {"rope_scaling": {"type": "dynamic", "factor": 2}},
        {"rope_parameters": {"rope_type": "yarn", "rope_theta": 5e5}},
        {"partial_rotary_factor": 0.5},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"sliding_window": 16},
        {"hidden_act": "relu"},
        {"hidden_size": "96"},
        {"final_logit_softcapping": 30.0},
        {"quantization_config": {"bits": 4}},
    ],
)
def test_a_setting_that_is_not_implemented_is_named(folder, setting):
    change_config(folder, **setting)
    with pytest.raises(UserError, match=f"config.json: .*{next(iter(setting))}"):
        open_model(str(folder))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"num_hidden_layers": 1}, "has the tensor model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 10**9}, "too few tensors"),
        ({"intermediate_size": 32}, "gate_proj.weight has the shape"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head"),
    ],
)
def test_tensors_that_do_not_fit_the_config_are_named(folder, setting, message):
    change_config(folder, **setting)
    with pytest.raises(UserError, match=message):
        open_model(str(folder))


def test_a_pickle_is_never_opened(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="never opens pickles"):
        open_model(str(folder))


def test_adding_streams_and_widening_the_vocabulary_change_no_output():
    model = random_model(compact=True)
    ids = model.tokenizer.encode(AWKWARD[2])
    wider = model.vocabulary.widen(np.array(ids[::2]))
    assert wider.rows > model.vocabulary.rows
    weights = Parameters(cpu(), random_model(**{"mhc.streams": 4}).config.model, wider.rows, trainable=False)
    inherit(weights, model, wider)
    np.testing.assert_allclose(wider.expand(forward(weights, wider.to_rows(ids))[0]), logits(model, ids), atol=2e-5)


def test_a_tuned_run_never_opens_as_its_source(tmp_path):
    def save(name, step, steps=100):
        model = random_model()
        config = model.config.changed({"init": "elsewhere", "train.steps": steps})
        replace(model, config=config, progress={"step": step}).save(tmp_path / name)

    save("best.safetensors", 0)
    with pytest.raises(UserError, match="no trained step"):
        open_model(str(tmp_path))
    save("last.safetensors", 50)
    assert open_model(str(tmp_path)).progress == {"step": 50}
    save("best.safetensors", 0, steps=0)
    assert open_model(str(tmp_path)).progress == {"step": 0}

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from plait.configs.errors import UserError
from plait.configs.schema import ModelConfig
from plait.formats.export import export, exportable, obstacles
from plait.formats.loading import open_model
from plait.model import table
from plait.ops.activations import ACTIVATIONS
from tests.formats.models import FAMILIES, GEMMA, assert_same_weights, random_model, tokenizer_of

FORMATS = ["hf", "gguf", "llama2c"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_written_as_itself_and_comes_back(family, tmp_path):
    model = random_model(**FAMILIES[family])
    export(model, tmp_path / "hf")
    assert json.loads((tmp_path / "hf" / "config.json").read_bytes())["model_type"] == family
    assert_same_weights(open_model(str(tmp_path / "hf")), model, atol=1e-7 * (family == "gemma3_text"))
    export(model, tmp_path / "delphi-3.gguf")
    fields = gguf.GGUFReader(tmp_path / "delphi-3.gguf").fields
    assert fields["general.architecture"].contents() == family.removesuffix("_text")
    assert fields["general.name"].contents() == "plait"


def test_every_export_has_the_context_and_not_the_training_window(tmp_path):
    model = random_model("sentencepiece", seq_len=16, context=777)
    for out in ("hf", "m.gguf", "m.bin"):
        export(model, tmp_path / out)
    assert open_model(str(tmp_path / "hf")).config.model.context == 777
    for name in ("hf/tokenizer_config.json", "hf/README.md", "Modelfile"):
        assert " 777" in (tmp_path / name).read_text()
    assert gguf.GGUFReader(tmp_path / "m.gguf").fields["llama.context_length"].contents() == 777
    assert np.fromfile(tmp_path / "m.bin", "<i4", 7)[6] == 777


def test_a_geglu_is_not_called_a_llama_but_an_earlier_export_of_one_opens(tmp_path):
    model = random_model(activation="geglu")
    export(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_bytes())
    assert config["model_type"] == "plait"
    for model_type in ("llama", "plait"):
        earlier = {key: config[key] for key in config.keys() - {"switches", "head_dim", "rope_scaling"}}
        (tmp_path / "config.json").write_text(json.dumps(earlier | {"model_type": model_type}))
        assert_same_weights(open_model(str(tmp_path)), model)


@pytest.mark.parametrize(
    ("format", "keys", "setting"),
    [
        ("gguf", {"window": 4}, "window"),
        ("gguf", {"window": 4, "qk_norm": True}, "window"),
        ("gguf", GEMMA | {"window": 4, "layers": 3, "full_layers": [0]}, "full_layers"),
        ("gguf", {"qk_norm": True, "rope_scaling.factor": 2.0, "rope_scaling.original_context": 8}, "rope_scaling"),
        ("gguf", {"qkv_bias": True, "head_size": 8}, "head_size"),
        ("gguf", {"post_norm": True}, "post_norm"),
        ("gguf", {"score_scale": 0.5}, "score_scale"),
        ("gguf", {"embedding_scale": 2.0}, "embedding_scale"),
        ("llama2c", {"qkv_bias": True}, "qkv_bias"),
        ("llama2c", {"head_size": 8}, "head_size"),
        ("llama2c", {"rope_scaling.factor": 2.0}, "rope_scaling"),
        ("hf", {"heads": 5, "head_size": 8}, "heads"),
    ],
)
def test_a_switch_that_a_format_lacks_is_named(format, keys, setting, tmp_path):
    with pytest.raises(UserError, match=f"model.{setting}"):
        export(random_model("sentencepiece", **keys), tmp_path / "out", format)


@pytest.mark.parametrize("format", FORMATS)
def test_whatever_is_added_to_the_block_is_refused(format, monkeypatch):
    class Capped(ModelConfig):
        cap: float = 0.0

    def reasons(model):
        return " ".join(obstacles(format, model, tokenizer_of("sentencepiece")))

    monkeypatch.setattr("plait.formats.hf_config.ModelConfig", Capped)
    assert not reasons(Capped())
    assert "model.cap is 30" in reasons(Capped(cap=30))
    monkeypatch.setitem(ACTIVATIONS, "reglu", ACTIVATIONS["swiglu"])
    assert "model.activation is reglu" in reasons(Capped().model_copy(update={"activation": "reglu"}))
    block, extra = table.block, {"extra": table.gain("model.layers.0.post_feedforward_layernorm", 8)}
    monkeypatch.setattr(table, "block", lambda config, layer: block(config, layer) | extra)
    assert "post_feedforward_layernorm" in reasons(Capped())


@pytest.mark.parametrize("kind", ["marks", "llama 3", "qwen", "gemma"])
def test_each_familys_tokenizer_goes_to_llama_cpp(kind):
    assert exportable(random_model().config.model, tokenizer_of(kind)) == ["hf", "gguf"]


def test_a_story_model_under_llamas_class_keeps_its_first_space(tmp_path):
    export(random_model("sentencepiece"), tmp_path / "hf")
    settings = tmp_path / "hf" / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_bytes()) | {"tokenizer_class": "LlamaTokenizer"}))
    model = open_model(str(tmp_path / "hf"))
    assert exportable(model.config.model, model.tokenizer) == FORMATS
    export(model, tmp_path / "m.gguf")
    assert gguf.GGUFReader(tmp_path / "m.gguf").fields["tokenizer.ggml.add_space_prefix"].contents()


def test_an_added_token_with_no_row_is_left_out(tmp_path):
    model = random_model("gemma", **GEMMA)
    export(model, tmp_path)
    settings = tmp_path / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_bytes()) | {"extra_special_tokens": {"image": "<image>"}}))
    back = open_model(str(tmp_path)).tokenizer
    assert (back.size, back.stops, back.end_of_text, back.bos) == (model.vocabulary.size, (1, 5), 1, 2)


@pytest.mark.parametrize("differs", [True, False])
def test_a_second_table_unties_the_head_if_it_differs(differs, tmp_path):
    export(random_model(), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    head = tensors["model.embed_tokens.weight"] + differs
    save_file(tensors | {"lm_head.weight": head}, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(open_model(str(tmp_path)).full("head" if differs else "embedding"), head)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_that_is_not_finite_is_refused(format, value, tmp_path):
    model = random_model("sentencepiece")
    model.read("layers.1.attention.out", "value")[3, 4] = value
    with pytest.raises(UserError, match=r"layers\.1\.attention\.out holds NaN"):
        export(model, tmp_path / "out", format)
    assert not list(tmp_path.iterdir())


def test_no_export_replaces_a_run_or_its_own_source(tmp_path):
    export(model := random_model(), tmp_path / "hf")
    tuned = replace(model, config=model.config.changed({"init": str(tmp_path / "hf")}))
    for own in (open_model(str(tmp_path / "hf")), tuned):
        with pytest.raises(UserError, match="where this model comes from"):
            export(own, tmp_path / "hf" / ".." / "hf", force=True)
    model.save(tmp_path / "best.safetensors")
    with pytest.raises(UserError, match=r"holds best\.safetensors"):
        export(model, tmp_path, force=True)

import errno
import json
import os
from dataclasses import replace

import gguf
import numpy as np
import pytest

from plait.configs.errors import UserError
from plait.data.chat import for_chat
from plait.formats.export import export, exportable
from plait.formats.loading import open_model
from plait.formats.modelfile import modelfile
from tests.formats.models import assert_same_weights, random_model, tokenizer_of


def redefined(kind, **parts):
    tokenizer = tokenizer_of(kind)
    return replace(tokenizer, kind="imported", definition=json.dumps(json.loads(tokenizer.definition) | parts))


@pytest.mark.parametrize(
    ("kind", "formats"),
    [("bpe", "hf gguf"), ("byte", "hf gguf"), ("char", "hf gguf"), ("sentencepiece", "hf gguf llama2c"), ("ids", "hf")],
)
def test_where_each_tokenizer_goes(kind, formats):
    assert exportable(random_model(kind).config.model, tokenizer_of(kind)) == formats.split()


@pytest.mark.parametrize(
    ("kind", "parts"),
    [
        ("bpe", {"normalizer": {"type": "Lowercase"}}),
        ("bpe", {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}}),
        ("sentencepiece", {"normalizer": None, "pre_tokenizer": {"type": "Metaspace", "replacement": "▁"}}),
    ],
)
def test_a_tokenizer_that_others_would_run_differently_goes_only_to_transformers(kind, parts):
    assert exportable(random_model().config.model, redefined(kind, **parts)) == ["hf"]


@pytest.mark.parametrize(
    ("format", "dtype", "keys", "setting"),
    [
        ("gguf", "f32", {"mhc.streams": 2}, "model.mhc.streams"),
        ("gguf", "f32", {"mhc.loops": 2}, "model.mhc.loops"),
        ("gguf", "f32", {"activation": "geglu"}, "model.activation"),
        ("gguf", "q8_0", {"hidden": 50}, "model.hidden"),
        ("gguf", "q8_0", {"dim": 48}, "model.dim"),
        ("gguf", "f32", {"tokenizer": "ids"}, "data.tokenizer"),
        ("hf", "q8_0", {}, "--dtype"),
        ("llama2c", "f16", {}, "--dtype"),
        ("llama2c", "f32", {"activation": "gelu"}, "model.activation"),
        ("llama2c", "f32", {"rope_theta": 500}, "model.rope_theta"),
        ("llama2c", "f32", {"norm_eps": 1e-6}, "model.norm_eps"),
        ("llama2c", "f32", {"tokenizer": "bpe"}, "data.tokenizer"),
    ],
)
def test_a_refusal_names_the_setting_and_leaves_nothing(format, dtype, keys, setting, tmp_path):
    with pytest.raises(UserError, match=setting):
        export(random_model(**{"tokenizer": "sentencepiece"} | keys), tmp_path / "new" / "out", format, dtype)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(("format", "out"), [("hf", "a/b"), ("gguf", "m.gguf"), ("llama2c", "a/m.bin")])
def test_a_failure_part_way_leaves_nothing(format, out, tmp_path):
    model = random_model("sentencepiece")

    def read(name, slot):
        if name == "norm":
            raise OSError(errno.ENOSPC, "No space left on device")
        return model.read(name, slot)

    with pytest.raises(UserError, match="No space left"):
        export(replace(model, read=read), tmp_path / out, format)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_a_weight_too_large_for_f16_is_refused(format, tmp_path):
    model = random_model()
    model.read("embedding", "value")[0, 0] = 1e5
    with pytest.raises(UserError, match="too large for f16"):
        export(model, tmp_path / "out", format, "f16")


def test_a_folder_is_replaced_only_when_asked_and_only_if_it_is_an_export(tmp_path):
    first, second = random_model(activation="gelu"), random_model(dim=48)
    export(first, tmp_path, "hf")
    with pytest.raises(UserError, match="--force"):
        export(second, tmp_path, "hf")
    export(second, tmp_path, "hf", force=True)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"notes\.txt"):
        export(first, tmp_path, "hf", force=True)
    assert_same_weights(open_model(str(tmp_path)), second)


def test_exports_share_a_folder_without_harming_each_other(tmp_path):
    for name in ("a", "b"):
        export(random_model(), tmp_path / f"{name}.gguf", "gguf")
    with pytest.raises(UserError, match=r"a\.gguf already exists"):
        export(random_model(), tmp_path / "a.gguf", "gguf")
    for name in ("a", "b"):
        export(random_model(seq_len=77), tmp_path / f"{name}.gguf", "gguf", force=True)
    assert sorted(os.listdir(tmp_path)) == ["Modelfile", "a.gguf", "b.Modelfile", "b.gguf"]
    for name, companion in [("a", "Modelfile"), ("b", "b.Modelfile")]:
        lines = (tmp_path / companion).read_text().splitlines()
        assert lines[:2] == [f'FROM "./{name}.gguf"', 'TEMPLATE """{{ .Prompt }}"""']
        assert {"PARAMETER num_ctx 77", 'PARAMETER stop "<|endoftext|>"'} < set(lines)


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16", "q8_0"])
def test_gguf_holds_what_its_library_would_store(dtype, tmp_path):
    model = random_model(compact=True, kv_heads=2)
    model.read("embedding", "value")[1] = 0
    export(model, tmp_path / "m.gguf", "gguf", dtype)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    kind = gguf.GGMLQuantizationType[dtype.upper()]
    for name, ours in [("token_embd", "embedding"), ("blk.1.ffn_down", "layers.1.feed_forward.down")]:
        assert tensors[f"{name}.weight"].tensor_type == kind
        np.testing.assert_array_equal(tensors[f"{name}.weight"].data, gguf.quantize(model.full(ours), kind))
    np.testing.assert_array_equal(tensors["output_norm.weight"].data, model.full("norm"))


def test_a_chat_models_modelfile_has_its_template_and_stops():
    lines = modelfile("m.gguf", for_chat(tokenizer_of("bpe")), 64).splitlines()
    assert r'{{ .Content }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}' in lines[1]
    assert r'{{ if .System }}{{ "<|im_start|>system\n" }}{{ .System }}' in lines[1]
    assert 'PARAMETER stop "<|im_end|>"' in lines


def test_no_text_can_add_to_a_modelfile():
    template = '{% for m in messages %}"""\nSYSTEM {{ m.content }}{% endfor %}"""\nSYSTEM '
    text = modelfile("m.gguf", replace(tokenizer_of("bpe"), chat_template=template), 64)
    assert text.count('"""') == 2
    assert [line.split()[0] for line in text.splitlines()] == ["FROM", "TEMPLATE", *["PARAMETER"] * 3]
    with pytest.raises(UserError, match="cannot name"):
        modelfile("m\nSYSTEM x.gguf", tokenizer_of("bpe"), 64)


def test_the_command_says_what_it_read_and_wrote(plait, tmp_path):
    replace(random_model(), progress={"step": 12}).save(tmp_path / "last.safetensors")
    done = plait("export", ".", "naïve model.gguf", "--dtype", "q8_0")
    assert not done.stdout
    assert "last.safetensors, step 12" in done.stderr
    assert (tmp_path / "naïve model.gguf").read_bytes().startswith(b"GGUF")
    assert "data.tokenizer" in plait("export", ".", "out", "--format", "llama2c", status=2).stderr
    assert "ollama create other -f other.Modelfile" in plait("export", ".", "other.gguf").stderr
    assert "no lone .onnx file" in plait("export", ".", "model.onnx", status=2).stderr

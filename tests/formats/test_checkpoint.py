import errno
import json
import os
import shutil
import tracemalloc
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from plait.configs.errors import UserError
from plait.formats.checkpoint import RESUMABLE, VERSION, WEIGHTS, Checkpoint
from plait.formats.export import export
from plait.formats.loading import open_model
from tests.formats.models import VARIANTS, assert_same_weights, logits, random_model

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture
def saved(tmp_path):
    random_model().save(tmp_path / "last.safetensors")
    return tmp_path / "last.safetensors"


def rewrite(path, tensors=None, **header):
    with safe_open(path, "numpy") as file:
        header = file.metadata() | header
    save_file(tensors or load_file(path), path, header)


@pytest.mark.parametrize("variant", ["compacted", "gelu", "looped mhc"])
def test_everything_comes_back(variant, tmp_path):
    model = random_model(**VARIANTS[variant])
    progress = {"step": 7, "best": 0.1 + 0.2, "note": 'naïve "quoted"\n'}

    def read(name, slot):  # not contiguous, as a back end's view may be
        return np.asfortranarray(model.read(name, slot) + RESUMABLE.index(slot))

    replace(model, read=read, slots=RESUMABLE, progress=progress).save(tmp_path / "file")
    loaded = Checkpoint.load(tmp_path / "file")
    assert (loaded.config, loaded.tokenizer, loaded.progress) == (model.config, model.tokenizer, progress)
    assert loaded.slots == RESUMABLE
    assert_same_weights(loaded, model)
    for name in model.shapes:
        np.testing.assert_array_equal(loaded.read(name, "variance"), read(name, "variance"))


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_each_version_still_opens_and_means_the_same(version):
    loaded = Checkpoint.load(FIXTURES / f"version-{version}.safetensors")
    expected = json.loads((FIXTURES / "expected.json").read_bytes())
    assert (loaded.slots, loaded.progress["step"]) == (RESUMABLE, expected["step"])
    assert loaded.tokenizer.encode_prompt(expected["text"]) == expected["ids"]
    np.testing.assert_allclose(logits(loaded, expected["ids"])[-1], expected["logits"], atol=1e-5)


def test_a_newer_version_says_so(saved):
    rewrite(saved, plait_version=str(VERSION + 1), config="anything")
    with pytest.raises(UserError, match=f"version {VERSION + 1}, from a newer plait"):
        Checkpoint.load(saved)


@pytest.mark.parametrize("length", [0, 5, 1000, -100_000, -1])
def test_a_truncated_file_says_so(saved, length):
    saved.write_bytes(saved.read_bytes()[:length])
    with pytest.raises(UserError, match=r"last\.safetensors is truncated"):
        Checkpoint.load(saved)


@pytest.mark.parametrize(
    "header",
    [
        {"config": "{"},
        {"config": '{"model.dim": 0}'},
        {"config": "[" * 100_000},
        {"config": '{"model.layers": 1000000000}'},
        {"tokenizer": "[]"},
        {"progress": "3"},
        {"vocabulary_size": "3"},
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_a_damaged_header_says_so(saved, header, version):
    shutil.copy(FIXTURES / f"version-{version}.safetensors", saved)
    rewrite(saved, **header)
    with pytest.raises(UserError, match="damaged"):
        Checkpoint.load(saved)


@settings(max_examples=300)
@given(st.floats(0, 1), st.sampled_from(b'019-."{}[]x\\\0\xff'))
def test_a_changed_byte_in_the_header_is_an_error_or_leaves_a_whole_model(tmp_path_factory, place, byte):
    content, path = bytearray((FIXTURES / "version-1.safetensors").read_bytes()), tmp_path_factory.mktemp("f") / "file"
    content[int(place * int.from_bytes(content[:8], "little"))] = byte
    path.write_bytes(content)
    with suppress(UserError):
        loaded = Checkpoint.load(path)
        assert {name: loaded.read(name, "value").shape for name in loaded.shapes} == loaded.shapes
        assert len(loaded.full("embedding")) >= loaded.tokenizer.size


def test_a_tensor_that_does_not_fit_is_named(saved):
    rewrite(saved, load_file(saved) | {"norm": np.ones(3, np.float32)})
    with pytest.raises(UserError, match=r"norm has the shape \(3,\)"):
        Checkpoint.load(saved)


def test_another_programs_file_is_no_checkpoint(tmp_path):
    save_file({"x": np.ones(2)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="not a plait checkpoint"):
        Checkpoint.load(tmp_path / "model.safetensors")


@pytest.mark.parametrize("moment", ["writing", "flushing"])
def test_a_full_disk_leaves_the_old_file(saved, monkeypatch, moment):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, model = saved.read_bytes(), random_model(dim=48)
    if moment == "writing":
        model = replace(model, read=full)
    else:
        monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match=r"last\.safetensors: No space left on device"):
        model.save(saved)
    assert saved.read_bytes() == before
    assert os.listdir(saved.parent) == [saved.name]


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot replace an open file")
def test_a_reader_keeps_its_weights_while_the_run_saves_again(saved):
    reader = Checkpoint.load(saved)
    random_model(dim=48).save(saved)
    assert reader.slots == WEIGHTS
    assert_same_weights(reader, random_model())


def test_saving_and_exporting_hold_no_copy_of_the_model(tmp_path):
    random_model("sentencepiece", dim=192, hidden=512, layers=12).save(tmp_path / "first")
    loaded = Checkpoint.load(tmp_path / "first")
    peaks = []
    for folder in (tmp_path / "a", tmp_path / "b"):  # one may count an import, or the growth of Python's own tables
        tracemalloc.start()
        loaded.save(tmp_path / "second")
        for format, dtype in [("hf", "bf16"), ("gguf", "q8_0"), ("llama2c", "f32")]:
            export(loaded, folder / format, format, dtype)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks) < (tmp_path / "first").stat().st_size / 5


@settings(max_examples=200)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7))
def test_a_flipped_bit_anywhere_is_noticed(tmp_path_factory, place, bit):
    content, path = bytearray((FIXTURES / "version-2.safetensors").read_bytes()), tmp_path_factory.mktemp("f") / "file"
    content[int(place * len(content))] ^= 1 << bit
    path.write_bytes(content)
    with pytest.raises(UserError):
        Checkpoint.load(path).save(path.with_name("copy"))


def test_a_damaged_tensor_is_named(saved):
    rewrite(saved, load_file(saved) | {"norm": np.ones(96, np.float32)})
    with pytest.raises(UserError, match="is damaged: the tensor norm"):
        export(Checkpoint.load(saved), saved.with_name("out"))


def test_version_1_is_saved_again_as_the_current_one(tmp_path):
    old = Checkpoint.load(FIXTURES / "version-1.safetensors")
    old.save(tmp_path / "new")
    new = Checkpoint.load(tmp_path / "new")
    assert (old.version, new.version, new.config.model.context) == (1, VERSION, old.config.model.seq_len)
    assert (new.config, new.tokenizer, new.progress) == (old.config, old.tokenizer, old.progress)
    for name, slot in old.stored().values():
        np.testing.assert_array_equal(new.read(name, slot), old.read(name, slot))


@pytest.mark.parametrize("source", ["hf", "run", "unrelated", "gone", "last.safetensors"])
def test_version_1_gets_back_the_context_of_a_source_that_is_still_there(source, tmp_path):
    path = Path(shutil.copy(FIXTURES / "version-1.safetensors", tmp_path / "last.safetensors"))
    old = Checkpoint.load(FIXTURES / "version-1.safetensors")
    longer = replace(old, config=old.config.changed({"model.context": 999}))
    export(longer, tmp_path / "hf")
    longer.save(tmp_path / "run")
    random_model(context=999).save(tmp_path / "unrelated")
    keys = {key: value for key, value in old.config.flat().items() if key != "model.context"}
    rewrite(path, config=json.dumps(keys | {"init": str(tmp_path / source)}))
    expected = 999 if source in ("hf", "run") else old.config.model.seq_len
    assert open_model(str(tmp_path)).config.model.context == expected

import errno
import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file

from plait.configs.errors import UserError
from plait.formats.bases import keep_base
from plait.formats.checkpoint import RESUMABLE
from plait.formats.export import export
from plait.formats.loading import inherit, open_model
from plait.model.parameters import Parameters
from tests.formats.models import AWKWARD, adapter_run, cpu, forward, logits, random_model

IDS = list(range(40, 60))


def own_export(path):
    export(random_model(), path)
    return path


def foreign(path):
    (own_export(path) / "README.md").unlink()
    return path


def run(path, **keys):
    path.mkdir(exist_ok=True)
    random_model(**keys).save(path / "best.safetensors")
    return path


def assert_same_logits(found, expected):
    np.testing.assert_allclose(logits(found, IDS), expected, rtol=0, atol=2e-5)


def test_the_file_holds_what_trains_and_a_foreign_base_is_not_copied(tmp_path):
    tuned = adapter_run(foreign(tmp_path / "base"), tmp_path / "run", **{"model.mhc.streams": 2})
    assert os.listdir(tmp_path / "run") == ["last.safetensors"]
    replace(tuned, slots=RESUMABLE, read=lambda name, slot: tuned.read(name, "value")).save(tmp_path / "resumable")
    names = set(load_file(tmp_path / "resumable")) - {"kept_ids", "tokenizer_json"}
    assert all("lora" in name or "router" in name for name in names)
    assert len(names) == 3 * 2 * (8 + 4)
    assert open_model(str(tmp_path / "resumable")).slots == RESUMABLE


def test_merging_changes_no_logit_and_the_adapter_changes_them(tmp_path):
    tuned = adapter_run(run(tmp_path / "base", kv_heads=2, hidden=50), tmp_path / "run")
    assert_same_logits(tuned.merged(), logits(tuned, IDS))
    assert np.abs(logits(tuned, IDS) - logits(open_model(str(tmp_path / "base")), IDS)).max() > 0.1


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("make", [run, own_export])
def test_it_outlives_a_base_that_plait_replaces_and_can_be_moved(make, links, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    expected = logits(adapter_run(make(tmp_path / "base"), tmp_path / "run"), IDS)
    export(open_model(str(tmp_path / "run")), tmp_path / "peft", adapter=True)
    if make is run:
        run(tmp_path / "base", dim=48)
    else:
        export(random_model(dim=48), tmp_path / "base", force=True)
        with pytest.raises(UserError, match="is the base of the adapter"):
            export(random_model(), tmp_path / "run" / "base", force=True)
    assert_same_logits(open_model(str(tmp_path / "peft")), expected)
    assert_same_logits(open_model(str((tmp_path / "run").rename(tmp_path / "moved"))), expected)


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot replace an open file")
def test_a_base_that_is_replaced_while_the_run_starts_is_kept_as_it_was(tmp_path):
    source = open_model(str(run(tmp_path / "base")))
    run(tmp_path / "base", dim=48)
    assert_same_logits(open_model(keep_base(source, tmp_path).source), logits(source, IDS))


def test_keeping_a_base_replaces_only_what_an_earlier_start_left(tmp_path):
    source = open_model(str(own_export(tmp_path / "source")))
    (tmp_path / "run").mkdir()
    assert keep_base(source, tmp_path / "run") == keep_base(source, tmp_path / "run")
    own_export(tmp_path / "base")
    with pytest.raises(UserError, match="already exists"):
        keep_base(source, tmp_path)


def test_a_missing_or_changed_base_is_refused_with_a_way_out_that_works(tmp_path):
    expected = logits(adapter_run(foreign(tmp_path / "base"), tmp_path / "run"), IDS)
    with pytest.raises(UserError, match="only a folder that plait exported"):
        export(random_model(), tmp_path / "base", force=True)
    (tmp_path / "base").rename(tmp_path / "original")
    with pytest.raises(UserError, match=r"(?s)no file or folder.*copy or link it to .*run.base"):
        open_model(str(tmp_path / "run"))
    weights = shutil.copytree(tmp_path / "original", tmp_path / "base") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\0")
    with pytest.raises(UserError, match="fingerprint differs"):
        open_model(str(tmp_path / "run"))
    (tmp_path / "original").rename(tmp_path / "run" / "base")
    assert_same_logits(open_model(str(tmp_path / "run")), expected)


@pytest.mark.parametrize("rank", [4, 2, 0])
def test_tuning_from_an_adapter_starts_where_that_ended(rank, tmp_path):
    first = adapter_run(run(tmp_path / "base", compact=True), tmp_path / "first")
    source, wider = first.for_rank(rank), first.vocabulary.widen(first.tokenizer.encode(AWKWARD[2]))
    config = first.config.changed({"lora.rank": rank, "lora.alpha": 1.0})
    weights = Parameters(cpu(), config.model, wider.rows, trainable=True, lora=config.lora)
    inherit(weights, source, wider, seed=3)
    (tmp_path / "second").mkdir()
    base = keep_base(source, tmp_path / "second") if rank else None
    second = replace(first, config=config, vocabulary=wider, read=weights.read, base=base)
    second.save(tmp_path / "second" / "last.safetensors")
    expected = logits(first, IDS)
    np.testing.assert_allclose(wider.expand(forward(weights, wider.to_rows(IDS))[0]), expected, rtol=0, atol=2e-5)
    for name in ("base", "first"):
        shutil.rmtree(tmp_path / name, ignore_errors=True)
    assert_same_logits(open_model(str(tmp_path / "second")), expected)


def test_new_adapters_follow_the_seed():
    model, drawn = random_model(), []
    lora = model.config.changed({"lora.rank": 2}).lora
    for seed in (1, 1, 2):
        weights = Parameters(cpu(), model.config.model, model.vocabulary.rows, trainable=True, lora=lora)
        inherit(weights, model, model.vocabulary, seed)
        drawn.append(weights.read("layers.0.attention.out.lora_a").tolist())
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize(
    ("keys", "out", "message"),
    [
        ({"model.mhc.streams": 2}, "out", "model.mhc.streams"),
        ({"model.rope_theta": 50.0}, "out.gguf", "model.rope_theta"),
        ({}, "out.bin", "no adapters"),
    ],
)
def test_an_adapter_that_would_run_wrongly_alone_is_refused(keys, out, message, tmp_path):
    tuned = adapter_run(run(tmp_path / "base"), tmp_path / "run", **keys)
    with pytest.raises(UserError, match=message):
        export(tuned, tmp_path / out, adapter=True)
    with pytest.raises(UserError, match="has no adapter"):
        export(random_model(), tmp_path / out, adapter=True)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"r": 5}, "has the shape"),
        ({"r": "many"}, "adapter_config.json"),
        ({"lora_alpha": -1}, "alpha"),
    ],
)
def test_a_peft_setting_that_does_not_fit_is_named(setting, message, tmp_path):
    export(adapter_run(foreign(tmp_path / "base"), tmp_path / "run"), tmp_path / "peft", adapter=True)
    path = tmp_path / "peft" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | setting))
    with pytest.raises(UserError, match=message):
        open_model(str(tmp_path / "peft"))

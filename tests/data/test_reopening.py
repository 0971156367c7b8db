"""A run goes on unless the user's files have changed, and then it names them."""

import math
from dataclasses import replace

import pytest

from plait.data import chat, corpus, trained
from tests.data.helpers import config, counted, prepare, save, text, turn

RULES = "The rules for reading the data"


def reopen(path, begun, **changes):
    known = {name: getattr(begun, name) for name in ("tokenizer", "vocabulary", "fingerprint", "files")}
    return corpus.reopen(config(path), **known | {"saved_at": math.inf} | changes)


def test_a_changed_a_new_and_a_missing_file_are_named(tmp_path):
    folder = tmp_path / "data"
    for name in "abc":
        save(folder / f"{name}.txt", name * 2)
    begun = prepare(folder)
    save(folder / "train.log", "no matter")
    folder = folder.rename(tmp_path / "moved")
    assert reopen(folder, begun).fingerprint == begun.fingerprint
    folder = folder.rename(tmp_path / "data")
    save(folder / "a.txt", "edited")
    save(folder / "d.txt", "new")
    (folder / "c.txt").unlink()
    with pytest.raises(corpus.DataChanged, match=r"changed: \S*a\.txt; new: \S*d\.txt; missing: \S*c\.txt\)"):
        reopen(folder, begun)


@pytest.mark.parametrize("listed", [True, False])
def test_under_other_rules_a_run_goes_on_with_its_own_rows(tmp_path, listed):
    begun = prepare(save(tmp_path / "a.jsonl", [{"text": "ab"}]))
    fewer = replace(begun.vocabulary, kept=begun.vocabulary.kept[:1])
    again = reopen(tmp_path, begun, fingerprint="other", vocabulary=fewer, files=begun.files if listed else None)
    assert again.vocabulary is fewer
    assert again.notes[-1].startswith(RULES)


def test_with_no_list_of_files_their_dates_tell(tmp_path):
    begun = prepare(path := save(tmp_path / "a.jsonl", [{"text": "ab"}]))
    with pytest.raises(corpus.DataChanged, match=r"changed: \S*a\.jsonl"):
        reopen(path, begun, fingerprint="other", files=None, saved_at=path.stat().st_mtime - 1)
    with pytest.raises(corpus.DataChanged, match=r"changed: \S*a\.txt"):
        reopen(save(tmp_path / "a.txt", "one document"), begun, files=None)


def test_a_chat_model_that_was_tuned_on_bare_prompts_goes_on_so(tmp_path):
    begun = prepare(path := save(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}]))
    again = reopen(path, begun, tokenizer=chat.for_chat(trained.plain_bytes()), files=None)
    assert (again.fingerprint, text(again)) == (begun.fingerprint, text(begun))
    assert reopen(path, again).fingerprint == begun.fingerprint


def test_what_a_new_run_would_refuse_does_not_stop_an_old_one(tmp_path):
    begun = prepare(path := save(tmp_path / "a.jsonl", [[turn("user", "a"), turn("assistant", "b")]]))
    save(path, [[turn("narrator", "a"), turn("assistant", "b")]])
    assert counted(reopen(path, begun, files=None)) == "b<|im_end|>"

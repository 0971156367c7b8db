"""The held-out part is near the share asked for, and the model has not seen it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.data import holdout
from plait.data.survey import DOCUMENT
from tests.data.helpers import prepare, prose, save, text

EOT = "<|endoftext|>"


def share(prepared):
    return len(prepared.held_out) / (len(prepared.train) + len(prepared.held_out))


@pytest.mark.parametrize(
    ("files", "unit"),
    [
        ({"a.txt": prose(9000), "b.json": [{"text": "small"}]}, "file"),
        ({"a.jsonl": [{"text": prose(9000)}, {"text": "small"}]}, "file"),
        ({"a.jsonl": [{"text": "small"}, {"text": prose(9000)}]}, "file"),
        ({"a.txt": "Title\n\n" + prose(9000).replace("\n", " ")}, "paragraph"),
        ({"a.jsonl": [{"prompt": f"{n}", "completion": "a" * (9 if n % 20 else 400)} for n in range(200)]}, "file"),
    ],
    ids=range(5),
)
def test_unequal_documents(tmp_path, files, unit):
    for name, content in files.items():
        save(tmp_path / name, content)
    assert 0.07 < share(prepare(tmp_path, documents=unit, val_fraction=0.1)) < 0.14


def test_of_two_unequal_examples_the_smaller_is_held_out(tmp_path):
    rows = [{"prompt": "a", "completion": "b" * 500}, {"prompt": "c", "completion": "d"}]
    for order in (rows, rows[::-1]):
        assert text(prepare(save(tmp_path / "a.jsonl", order), val_fraction=0.1), "held_out") == "cd" + EOT


@given(st.lists(st.integers(0, 30), min_size=1, max_size=80), st.sampled_from([0.05, 0.1, 0.5]), st.booleans())
def test_copies_are_cut_alike_and_the_share_is_near(keys, fraction, examples):
    documents = np.array([(key, key, 300 + key**3) for key in keys], DOCUMENT)
    cuts, _ = holdout.choose(documents, fraction, examples, units=True)
    assert len(set(zip(keys, cuts, strict=True))) == len(set(keys))
    sizes = documents["size"].astype(int)
    held = np.maximum(sizes - cuts, 0).sum() / sizes.sum()
    if examples:
        assert set(cuts) == ({0, holdout.WHOLE} if len(set(keys)) > 1 else {holdout.WHOLE})
    else:
        assert fraction / 1.4 < held < fraction * 1.4


def test_copies_and_near_copies_fall_on_one_side(tmp_path):
    forms = ["Où est {}?", "OÙ EST {}", " où  est {} ?\n", "Ou\u0300 est “{}”."]
    rows = [
        {"prompt": form.format(n), "completion": f"={place}"}
        for place, form in enumerate(forms)
        for n in range(100, 140)
    ]
    prepared = prepare(save(tmp_path / "a.jsonl", rows), val_fraction=0.1)
    train, held = ({n for n in range(100, 140) if str(n) in text(prepared, side)} for side in ("train", "held_out"))
    assert (len(train), len(held)) == (36, 4)


def test_a_copy_of_a_book_loses_the_same_end(tmp_path):
    prepared = prepare([save(tmp_path / name, prose(1000)) for name in "ab"], val_fraction=0.1)
    assert text(prepared, "held_out") == EOT.join([prose(1000)[900:]] * 2)


def test_one_prompt_for_all_still_leaves_something_to_hold_out(tmp_path):
    rows = [{"prompt": "A word: ", "completion": f"w{n}"} for n in range(10, 30)]
    assert len(prepare(save(tmp_path / "a.jsonl", rows * 2), val_fraction=0.1).held_out.lengths) == 4
    copies = prepare(save(tmp_path / "a.jsonl", rows[:1] * 20), val_fraction=0.1)
    assert copies.held_out is None
    assert any(note.startswith("Nothing is held out") for note in copies.notes)


def test_a_pair_falls_on_one_side(tmp_path):
    rows = [{"prompt": f"{n}", "chosen": "a", "rejected": "b"} for n in range(10, 30)]
    assert prepare(save(tmp_path / "a.jsonl", rows), val_fraction=0.1).held_out.rejected.tolist() == [False, True] * 2


def overlap(prepared):
    return " ".join(note for note in prepared.notes if note.startswith("Overlap"))


def test_the_overlap_of_given_files_is_reported(tmp_path):
    train = save(tmp_path / "a.jsonl", [{"prompt": p, "completion": c} for p, c in ("ab", "cd")])
    held = save(tmp_path / "b.jsonl", [{"prompt": p, "completion": c} for p, c in ("Ab", "ce", "fg")])
    assert "1 of the 3 held-out documents are also in the training data, and 1 more" in overlap(
        prepare(train, val_path=str(held))
    )
    book = save(tmp_path / "a.txt", prose(3000))
    assert "100% of the held-out lines" in overlap(
        prepare(book, val_path=str(save(tmp_path / "b.txt", prose(3000).partition("\n")[2])))
    )
    assert not overlap(prepare(book, val_path=str(save(tmp_path / "b.txt", prose(6000)[3000:]))))
    assert overlap(prepare(save(book, prose(3000) * 2), val_fraction=0.1))

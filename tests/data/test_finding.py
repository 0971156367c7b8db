"""Which files are read, and that the user hears of all the others."""

import gzip
import hashlib
import importlib
import os
import sys
import zipfile

import pytest

from plait.configs.errors import UserError
from plait.data import corpus
from plait.data.files import contents
from tests.data.helpers import config, prepare, save, text

EOT = "<|endoftext|>"


def fill(folder, *names):
    """Each file's text is its name."""
    for name in names:
        save(folder / name, [{"text": name}] if ".json" in name else name)
    return folder


def left_out(prepared, folder):
    entries = [entry for entry in prepared.files if entry["part"] == "left_out"]
    return {os.path.relpath(entry["path"], folder).replace(os.sep, "/") for entry in entries}


@pytest.mark.parametrize(
    ("train", "valid", "others"),
    [
        ("train.jsonl", "valid.jsonl", ["test.jsonl", "all.jsonl", "README.md"]),
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl", ["data/test_sft-0.jsonl"]),
        ("wiki.train.raw", "wiki.valid.raw", ["wiki.test.raw"]),
        ("Train/the test.txt", "dev/a.txt", ["test/a.txt"]),
        ("birds.jsonl", "birds_val.jsonl", ["birds_test.jsonl"]),
    ],
)
def test_parts_are_known_by_their_names(tmp_path, train, valid, others):
    prepared = prepare(fill(tmp_path, train, valid, *others), val_fraction=0.1)
    assert (text(prepared), text(prepared, "held_out"), left_out(prepared, tmp_path)) == (train, valid, {*others})
    assert text(prepare(tmp_path)) == train
    assert (
        prepared.tokenizer.decode(corpus.read(config([]), [str(tmp_path / valid)], prepared.tokenizer)[0].shards[0])
        == valid
    )


def test_titles_and_files_given_by_name_are_no_parts(tmp_path):
    books = ["a night train.txt", "contest.txt", "the acid test.txt"]
    assert text(prepare(fill(tmp_path / "books", *books))) == EOT.join(books)
    assert text(prepare(fill(tmp_path, "test.txt") / "test.txt")) == "test.txt"


def test_one_folders_parts_do_not_hide_another_folder(tmp_path):
    fill(tmp_path, "a/train.txt", "a/test.txt", "b/license_plates.jsonl")
    assert text(prepare([tmp_path / "a", tmp_path / "b"])) == f"a/train.txt{EOT}b/license_plates.jsonl"


def test_what_is_plainly_not_the_data_is_left_out_and_named(tmp_path):
    junk = ["LICENSE", "README.md", "Modelfile", "b.Modelfile", "out.log", "page.html", "metadata.json", "get.py"]
    fill(tmp_path, "book.txt", *junk, "run/config.yaml", "run/metrics.jsonl", "hf/config.json", "hf/model.safetensors")
    save(tmp_path / "about.json", '{"author": "A"}')
    prepared = prepare(tmp_path)
    assert (text(prepared), left_out(prepared, tmp_path)) == ("book.txt", {*junk, "about.json", "run", "hf"})
    assert prepared.files[0] == {
        "path": str(tmp_path / "book.txt"),
        "part": "train",
        "bytes": 8,
        "sha256": hashlib.sha256(b"book.txt").hexdigest(),
    }
    assert text(prepare(tmp_path / "**" / "*")) == "book.txt"
    assert text(prepare(tmp_path / "*.log")) == "out.log"
    assert text(prepare(tmp_path / "README.md")) == "README.md"
    with pytest.raises(UserError, match=r"only .*README\.md \(not data\)"):
        prepare(fill(tmp_path / "card", "README.md"))


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_a_link_is_followed_once(tmp_path):
    fill(tmp_path, "data/a.txt", "elsewhere/b.txt")
    for name, target in {"linked": "../elsewhere", "loop": ".", "same.txt": "a.txt", "broken": "gone"}.items():
        (tmp_path / "data" / name).symlink_to(target)
    prepared = prepare(tmp_path / "data")
    assert text(prepared) == f"data/a.txt{EOT}elsewhere/b.txt"
    assert left_out(prepared, tmp_path / "data") == {"loop", "same.txt", "broken"}


def test_an_unreadable_folder_is_named(tmp_path, monkeypatch):
    def listdir(path, real=os.listdir):
        return real(path if "locked" not in str(path) else os.devnull)

    monkeypatch.setattr(os, "listdir", listdir)
    assert f"Left out (unreadable): {tmp_path / 'locked'}" in prepare(fill(tmp_path, "a.txt", "locked/b.txt")).notes


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_a_name_that_is_not_utf_8(tmp_path):
    save(tmp_path / os.fsdecode(b"caf\xe9.jsonl"), [{"text": "ab"}, {"text": None}])
    assert text(prepare(tmp_path)) == "ab"


def test_the_encoding_flag_cannot_garble_other_files(tmp_path):
    save(tmp_path / "new.txt", "Café")
    save(tmp_path / "old.txt", "Café!".encode("cp1252"))
    with pytest.raises(UserError, match=r"(?s)old\.txt is not utf-8.*iconv") as refusal:
        prepare(tmp_path)
    assert "--data.encoding" not in str(refusal.value)
    with pytest.raises(UserError, match=r"new\.txt is UTF-8"):
        prepare(tmp_path, encoding="cp1252")


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_an_archive_is_a_folder_and_its_names_lead_nowhere(tmp_path):
    members = {"set/train.jsonl": '"ab"', "set/valid.jsonl": '"cd"', "__MACOSX/._a": "x", "README": "x"}
    escapes = {"../../out.txt": "x", str(tmp_path / "absolute.txt"): "x"}
    prepared = prepare(zipped(tmp_path / "a.zip", members | escapes), val_fraction=0.1)
    assert (text(prepared), text(prepared, "held_out")) == ("ab", "cd")
    assert prepared.notes[0].endswith("a.zip/set/train.jsonl")
    assert os.listdir(tmp_path) == ["a.zip"]
    with pytest.raises(UserError, match=r"Cannot read .*b\.zip"):
        prepare(save(tmp_path / "b.zip", "no archive"))


def test_zstandard(tmp_path):
    compress = importlib.import_module(contents.ZSTD).compress
    assert text(prepare(save(tmp_path / "a.jsonl.zst", compress(b'"ab"\n') + compress(b'"cd"\n')))) == f"ab{EOT}cd"
    with pytest.raises(UserError, match=r"Cannot read .*b\.zst"):
        prepare(save(tmp_path / "b.zst", "not compressed"))


def test_what_expands_too_far_is_refused(tmp_path, monkeypatch):
    bomb = b"a\n" * 2_000_000
    monkeypatch.setattr(contents, "SMALL", 1 << 20)
    for path in (zipped(tmp_path / "a.zip", {"a.txt": bomb}), save(tmp_path / "a.gz", gzip.compress(bomb))):
        with pytest.raises(UserError, match="expands to more than 1 MiB"):
            prepare(path)
    assert corpus.size(config(save(tmp_path / "b.gz", gzip.compress(bomb[:500_000])))) == 500_000

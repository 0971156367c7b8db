import bz2
import codecs
import gzip
import lzma
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.configs.errors import UserError
from plait.data import corpus
from plait.data.files import contents
from tests.data.helpers import config, pieces, prepare, prose, save, text

CLEAN = "Café ☕ one\nsecond line\n\nthird 𝄞\n"
EOT = "<|endoftext|>"
PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


@pytest.mark.parametrize("unit", ["file", "paragraph", "line"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mark.txt", codecs.BOM_UTF8 + CLEAN.encode()),
        ("little.txt", codecs.BOM_UTF16_LE + CLEAN.replace("\n", "\r\n").encode("utf-16-le")),
        ("big.txt", codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be")),
        ("windows.txt", CLEAN.replace("\n", "\r\n")),
        ("mac.txt", CLEAN.replace("\n", "\r")),
        ("my [1] naïve {book}", CLEAN),
        ("a.txt.GZ", gzip.compress(CLEAN.encode(), mtime=0)),
        ("a.xz", lzma.compress(CLEAN.encode())),
        ("a.md.bz2", bz2.compress(CLEAN.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) and "\r" not in value else "",
)
def test_a_file_as_people_save_it_gives_the_clean_tokens(tmp_path, name, content, unit):
    clean, other = save(tmp_path / "clean.txt", CLEAN), save(tmp_path / name, content)
    assert prepare(other, documents=unit).fingerprint == prepare(clean, documents=unit).fingerprint
    assert corpus.size(config(other, documents=unit)) == corpus.size(config(clean, documents=unit))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_another_encoding_is_named_and_then_read(tmp_path, encoding):
    path = save(tmp_path / "old.txt", "Café au lait".encode(encoding))
    with pytest.raises(UserError, match=r"old\.txt.*--data\.encoding"):
        prepare(path)
    assert text(prepare(path, encoding=encoding)) == "Café au lait"


@pytest.mark.parametrize(
    ("name", "content", "keys", "message"),
    [
        ("a.txt", "", {}, r"a\.txt is empty"),
        ("a.txt", " \n\n", {}, r"no text in .*a\.txt"),
        ("a.png", PNG, {}, r"a\.png is not utf-8 text"),
        ("a.gz", gzip.compress(bytes(range(32, 127)))[:-12], {}, r"Cannot read .*a\.gz"),
        ("a.xz", "not compressed", {}, r"Cannot read .*a\.xz"),
        ("a.txt", "text", {"encoding": "rot13"}, "data.encoding: 'rot13'"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(tmp_path, name, content, keys, message):
    with pytest.raises(UserError, match=message):
        prepare(save(tmp_path / name, content), **keys)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"no file or folder .*gone\.txt"):
        prepare(tmp_path / "gone.txt")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_pipe_is_refused_unread(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="is a pipe"):
        prepare(tmp_path / "pipe")


def test_folders_globs_and_lists(tmp_path):
    texts = [save(tmp_path / name, name) for name in ("B.txt", "a.txt", "deep/c.txt")]
    others = {"cover.png": PNG, "paper.pdf": "%PDF-1.4", "blob.bin": b"\1\0", "empty.txt": "", ".DS_Store": "x"}
    for name, content in (others | {".git/HEAD": "x", "run/config.yaml": "x", "run/metrics.jsonl": "{}"}).items():
        save(tmp_path / name, content)
    folder = prepare(tmp_path)
    assert text(folder) == f"B.txt{EOT}a.txt{EOT}deep/c.txt"
    assert all(name in "".join(folder.notes) for name in others)
    assert prepare(tmp_path / "**" / "*.txt").fingerprint == prepare(texts).fingerprint == folder.fingerprint


@pytest.mark.parametrize(
    ("content", "unit", "expected"),
    [
        ("a\n\nb\n", "file", "a\n\nb\n"),
        (f"a\n{EOT}\nb{EOT}\n", "file", f"a\n{EOT}\nb{EOT}"),
        ("\na\nb\n \n\n\nc\n", "paragraph", f"a\nb{EOT}c"),
        (f"a \n\n b{EOT}\n{EOT}\nc", "line", f"a{EOT} b{EOT}c"),
    ],
)
def test_one_end_of_text_goes_between_documents(tmp_path, content, unit, expected):
    prepared = prepare(save(tmp_path / "a.txt", content), documents=unit)
    assert text(prepared) == expected
    assert len(prepared.train) == len(expected.replace(EOT, "."))


def test_a_file_that_ends_in_end_of_text_gets_no_second(tmp_path):
    assert text(prepare([save(tmp_path / "a", f"a{EOT}\n"), save(tmp_path / "b", "b")])) == f"a{EOT}b"


@given(
    st.lists(st.sampled_from(["word ", "é", "𝄞", "\n", "\n\n", " ", EOT, "x" * 40]), max_size=60).map("".join),
    st.integers(1, 9),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["file", "paragraph", "line"]),
)
def test_documents_do_not_depend_on_where_blocks_end(tmp_path_factory, content, block, encoding, unit):
    folder = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("plait.data.pieces.PIECE", 8)
        patch.setattr("plait.data.pieces.REACH", 16)
        whole = pieces(save(folder / "whole.txt", content), documents=unit)
        patch.setattr(contents, "BLOCK", block)
        path = save(folder / "blocks.txt", content.replace("\n", "\r\n").encode(encoding))
        assert pieces(path, documents=unit) == whole
    if unit == "file":
        assert "".join(piece.text + EOT * piece.closed for piece in whole).rstrip() == content.rstrip()


@pytest.mark.parametrize(("unit", "content"), [("line", "a\n" + "b" * 101), ("paragraph", "\n" + "bb\n" * 40)])
def test_an_endless_document_is_refused(tmp_path, monkeypatch, unit, content):
    monkeypatch.setattr(contents, "LONGEST", 100)
    monkeypatch.setattr(contents, "BLOCK", 16)
    with pytest.raises(UserError, match=r"line 2: .* at most 100 characters"):
        prepare(save(tmp_path / "a.txt", content), documents=unit)


def test_the_bundled_novels():
    assert prose().startswith("SENSE AND SENSIBILITY")
    assert corpus.size(config("bundled:austen")) == 4_025_038

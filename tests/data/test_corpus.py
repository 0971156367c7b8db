import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from plait.configs.errors import UserError
from plait.data import cache, corpus, sources, tokenizing
from plait.data.batches import Batches
from plait.data.files.finding import select
from plait.data.preview import preview
from plait.data.vocabulary import Vocabulary
from tests.data.helpers import config, ids, prepare, prose, save, text

EOT = "<|endoftext|>"


def test_the_end_of_one_stream_is_held_out(tmp_path):
    prepared = prepare(save(tmp_path / "a.txt", prose()), tokenizer="char", val_fraction=0.1)
    assert (text(prepared), text(prepared, "held_out")) == (prose()[:54_000], prose()[54_000:])
    assert prepared.tokenizer.decode(prepared.tokenizer.encode_prompt("")) == "\n"


def test_the_documents_of_a_sorted_file_are_held_out_whole_and_throughout(tmp_path):
    path = save(tmp_path / "a.txt", "\n".join(map(str, range(1000))))
    prepared = prepare(path, documents="line", val_fraction=0.1)
    train, held = ([int(line) for line in text(prepared, split).split(EOT)] for split in ("train", "held_out"))
    assert sorted(train + held) == list(range(1000))
    assert np.bincount(np.array(held) // 100).tolist() == [10] * 10
    assert len({number % 10 for number in held}) == 10
    assert prepared.tokenizer.encode_prompt("") == [prepared.tokenizer.end_of_text]


@pytest.mark.parametrize(("long", "held"), [(10, 2 * 10 + 1), (810, 100)])
def test_a_file_that_is_most_of_a_folder_is_never_held_out_whole(tmp_path, long, held):
    for number in range(20):
        save(tmp_path / f"{number:02}.txt", chr(97 + number) * (long if number == 19 else 10))
    assert len(prepare(tmp_path, val_fraction=0.1).held_out) == held


def test_records_are_held_out_whole(tmp_path):
    path = save(tmp_path / "a.jsonl", [{"prompt": f"{i}=", "completion": str(i)} for i in range(4)])
    prepared = prepare(path, val_fraction=0.1)
    assert (prepared.train.lengths.tolist(), prepared.held_out.lengths.tolist()) == ([4, 4, 4], [4])
    assert prepared.natural_seq_len(2048) == 32
    assert prepared.natural_seq_len(8) == 8


def test_a_held_out_file_inside_the_folder_is_not_trained_on(tmp_path):
    save(tmp_path / "a.txt", "train")
    prepared = prepare(tmp_path, val_path=str(save(tmp_path / "b.txt", "held")), val_fraction=0.5)
    assert (text(prepared), text(prepared, "held_out")) == ("train", "held")


def test_an_empty_held_out_part_gives_the_tokens_found_and_needed(tmp_path):
    with pytest.raises(UserError, match="has 1 of the 5 tokens, and needs at least 2"):
        prepare(save(tmp_path / "a.txt", "short"), val_fraction=0.1)


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
def test_merges_are_learned_from_the_training_part_only(tmp_path, kind):
    path = save(tmp_path / "a.txt", prose(9000) + " zqzq" * 200)
    assert not any(b"zq" in piece for piece in prepare(path, tokenizer=kind, val_fraction=0.1).tokenizer.pieces)
    assert any(b"zq" in piece for piece in prepare(path, tokenizer=kind).tokenizer.pieces)


def test_the_sample_for_merges_is_bounded_and_spread(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "SAMPLE", 500)
    path = save(tmp_path / "a.txt", "\n".join(map(str, range(10_000, 20_000))))
    sample = list(sources.TextSource(config(path, documents="line"), select(config(path))).sample())
    assert abs(len(sample) - 100) <= 1
    assert int(sample[-1]) > 19_800


def test_the_char_alphabet_covers_the_held_out_text_but_the_map_does_not(tmp_path):
    prepared = prepare(save(tmp_path / "a.txt", "ab" * 9 + "aЖ"), tokenizer="char", val_fraction=0.1)
    assert text(prepared, "held_out") == "aЖ"
    assert prepared.tokenizer.decode(prepared.vocabulary.kept) == "ab"
    with pytest.raises(UserError, match=r"(?s)b\.txt.*'Я'"):
        corpus.read(config([]), [str(save(tmp_path / "b.txt", "aЯ"))], prepared.tokenizer)


def test_continuing_widens_the_map_and_keeps_the_tokenizer(tmp_path):
    first = prepare(save(tmp_path / "a.txt", "abab"))
    new = config(save(tmp_path / "b.txt", "bcbc"), tokenizer="bpe")
    second = corpus.prepare(new, first.tokenizer, first.vocabulary)
    assert second.tokenizer == first.tokenizer
    assert bytes(second.vocabulary.kept.tolist()) == b"abc"
    assert corpus.prepare(new, first.tokenizer, Vocabulary.full(300)).vocabulary.rows == 300
    assert prepare(tmp_path / "a.txt", compact=False).vocabulary.rows == 259


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_batching_the_work_changes_no_token(tmp_path, monkeypatch, name):
    lines = prose(3000).split("\n")
    content = [{"instruction": line, "output": line[::-1]} for line in lines] if name == "a.jsonl" else prose(3000)
    path = save(tmp_path / name, content)
    whole = prepare(path, documents="line")
    monkeypatch.setattr(cache, "root", lambda: tmp_path / "cache")
    monkeypatch.setattr(tokenizing, "BATCH_PARTS", 3)
    assert prepare(path, documents="line").fingerprint == whole.fingerprint


@pytest.fixture
def tokenizings(monkeypatch):
    calls, write = [], tokenizing.write_splits
    monkeypatch.setattr(tokenizing, "write_splits", lambda *given: calls.append(given) or write(*given))
    return calls


def test_the_cache_goes_by_content(tmp_path, tokenizings):
    path = save(tmp_path / "a.txt", "cached text")
    first, status = prepare(path, tokenizer="bpe"), path.stat()
    moved = corpus.prepare(config(save(tmp_path / "b.txt", "cached text")), first.tokenizer, first.vocabulary)
    assert (moved.fingerprint, len(tokenizings)) == (first.fingerprint, 1)
    os.utime(save(path, "edited text"), ns=(status.st_atime_ns, status.st_mtime_ns))
    changed = prepare(path, tokenizer="bpe")
    assert text(changed) == "edited text"
    assert changed.fingerprint != first.fingerprint


def test_a_large_file_is_hashed_again_once_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "LARGE", 1)
    path = save(tmp_path / "a.txt", "large")
    os.utime(path, (0, 0))
    assert cache.file_digest(path) == cache.file_digest(path) != cache.file_digest(save(path, "LARGE"))


def test_callers_at_once_share_the_work(tmp_path, tokenizings):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(prepare, [save(tmp_path / "a.txt", prose()[::-1])] * 4))
    assert len(tokenizings) == 1
    assert all(text(result) == prose()[::-1] for result in results)


def test_an_unfinished_entry_is_rebuilt_and_an_old_one_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "root", lambda: tmp_path)
    _, folder = cache.cached("key", lambda folder: (folder / "ids").write_text("whole"))
    (folder / "ids").write_text("cut")
    assert cache.cached("key", lambda _: 1)[0] == 1
    (folder / cache.INDEX).write_text("")
    assert cache.cached("key", lambda _: 2)[0] == cache.cached("key", lambda _: 3)[0] == 2
    os.utime(folder, (0, time.time() - cache.KEPT_FOR - 60))
    cache.cached("other", lambda _: 4)
    assert not folder.exists()


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    path = save(tmp_path / "a.txt", "text")
    monkeypatch.setattr(cache, "root", lambda: path / "cache")
    with pytest.raises(UserError, match="Cannot use the data cache"):
        prepare(path)


def llm_c(magic, version, values, dtype, count=None):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, count or len(values)
    return header.tobytes() + np.array(values, dtype).tobytes()


def test_token_files_are_mapped_and_joined(tmp_path):
    save(tmp_path / "a.bin", np.array([1, 65535], "<u2").tobytes())
    save(tmp_path / "b.bin", llm_c(20240520, 1, [2, 3], "<u2"))
    save(tmp_path / "c.bin", llm_c(20240801, 7, [65536, 4], "<u4"))
    np.save(tmp_path / "d.npy", np.array([5, 6, 7, 8], ">u8"))
    prepared = prepare(tmp_path, tokenizer="bpe", vocab_size=65537, val_fraction=0.25)
    assert text(prepared) == "1 65535 2 3 65536 4 5"
    assert ids(prepared.held_out) == [6, 7, 8]
    assert prepared.vocabulary.kept.tolist() == [1, 2, 3, 4, 5, 65535, 65536]
    assert not any(shard.flags.owndata or shard.flags.writeable for shard in prepared.train.shards)


def test_a_nanogpt_folder(tmp_path):
    save(tmp_path / "train.bin", "train".encode("utf-16-le"))
    save(tmp_path / "val.bin", "held".encode("utf-16-le"))
    save(tmp_path / "input.txt", "the source")
    save(tmp_path / "meta.pkl", b"\x80\x04\0")
    prepared = prepare(tmp_path, val_fraction=0.1)
    assert (text(prepared), text(prepared, "held_out")) == ("train", "held")


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        (np.array([1, 259], "<u2").tobytes(), {}, "ids from 1 to 259.*0 to 258"),
        (np.array([1, 50], "<u2").tobytes(), {"tokenizer": "bpe", "vocab_size": 50}, "0 to 49"),
        (np.array([1, 2], "<u2").tobytes(), {"tokenizer": "bpe"}, r"--data\.vocab_size"),
        (b"\1\0\1", {}, "odd"),
        (np.arange(200, dtype="<u4").tobytes(), {}, "wider than 16 bits"),
        (llm_c(20240520, 1, [1, 2], "<u2", count=3), {}, "promises 3 tokens"),
        (llm_c(20240520, 2, [1, 2], "<u2"), {}, "version 2"),
        (np.array([-1, 2]), {}, "ids from -1"),
        (np.ones((2, 2), int), {}, "one-dimensional"),
        (np.ones(2), {}, "float64"),
        (np.array([{}], object), {}, "Python objects"),
    ],
    ids=range(11),
)
def test_a_wrong_token_file_is_refused(tmp_path, content, keys, message):
    path = tmp_path / ("a.bin" if isinstance(content, bytes) else "a.npy")
    (save if isinstance(content, bytes) else np.save)(path, content)
    with pytest.raises(UserError, match=f"{path.name}.*{message}"):
        prepare(path, **keys)


def test_long_records_set_the_window_and_those_left_out_are_told(tmp_path):
    rows = [{"prompt": f"{n:03}", "completion": "a" * (1500 if n == 0 else 2)} for n in range(200)]
    held = save(tmp_path / "b.jsonl", [{"prompt": "b", "completion": "b" * size} for size in (3, 3000)])
    prepared = prepare(save(tmp_path / "a.jsonl", rows), val_path=str(held))
    assert [prepared.natural_seq_len(limit) for limit in (8192, 2048, 1024)] == [3008, 1504, 32]
    assert "1 of 200 records are too long" in preview(prepared, 32)
    assert "1 of 2 held-out records are too long" in preview(prepared, 32)
    for seq_len, scored in ((2, 0), (32, 4), (3008, 3005)):
        batches = Batches(prepared.held_out, prepared.vocabulary, seq_len, held_out=True)
        assert batches.counted == sum(np.count_nonzero(batch.weights) for batch, _ in batches.evaluation(1)) == scored


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("0.ids", lambda old: bytes(len(old))),
        (cache.INDEX, lambda _: b"{}"),
        (cache.INDEX, lambda old: old.replace(b"<u2", b"<u4")),
    ],
)
def test_a_damaged_entry_is_prepared_again(tmp_path, monkeypatch, name, damage):
    monkeypatch.setattr(cache, "root", lambda: tmp_path / "cache")
    prepare(path := save(tmp_path / "a.txt", "some text."))
    for file in tmp_path.glob(f"cache/*/{name}"):
        file.write_bytes(damage(file.read_bytes()))
    assert text(prepare(path)) == "some text."


def test_a_file_that_changes_while_it_is_prepared_leaves_no_wrong_entry(tmp_path, monkeypatch):
    path, write = save(tmp_path / "a.txt", "as it was"), tokenizing.write_splits

    def interrupted(*given):
        monkeypatch.setattr(tokenizing, "write_splits", write)
        save(path, "meanwhile")
        written = write(*given)
        os.utime(save(path, "as it was"), (1, 1))
        return written

    monkeypatch.setattr(tokenizing, "write_splits", interrupted)
    assert text(prepare(path)) == text(prepare(path)) == "as it was"

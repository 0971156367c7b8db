import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.configs.errors import UserError
from plait.data.batches import Batches
from plait.data.splits import Records, Stream
from plait.data.vocabulary import Vocabulary

FULL = Vocabulary.full(10_000)


def stream(tokens, seq_len, cuts=()):
    """Each id is its own position."""
    return Batches(Stream(np.split(np.arange(tokens, dtype=np.uint16), cuts)), FULL, seq_len)


def records(lengths, seq_len, divisible=False, rejected=()):
    """Each id is its own position, and its weight too."""
    ids = np.arange(sum(lengths))
    return Batches(
        Records(
            ids,
            ids.astype("f4"),
            np.array(lengths),
            np.full(len(lengths), divisible),
            np.isin(range(len(lengths)), rejected),
        ),
        FULL,
        seq_len,
    )


def firsts(batches, seed, steps, size):
    return [first for step in steps for first in batches.training(seed, step, size).tokens[:, 0].tolist()]


def test_an_epoch_visits_each_window_once_in_an_order_set_by_the_seed():
    batches = stream(1005, 10)
    order = firsts(batches, 0, range(1, 41), 5)
    assert sorted(order[:100]) == list(range(0, 1000, 10)) != order[:100]
    assert sorted(first // 10 for first in order[100:]) == list(range(100))
    assert [first // 10 for first in order[100:]] != [first // 10 for first in order[:100]]
    assert firsts(stream(1005, 10), 0, [15], 7) == order[98:105]
    assert firsts(batches, 1, [1], 5) != order[:5] != firsts(batches, 2**32, [1], 5)


@given(st.integers(1, 9), st.integers(1, 60), st.integers(1, 30), st.lists(st.integers(0, 9), max_size=3))
def test_targets_follow_tokens_across_shards_and_epochs(seq_len, spare, step, cuts):
    batch = stream(seq_len + spare, seq_len, sorted(cuts)).training(3, step, 4)
    assert (batch.tokens == batch.tokens[:, :1] + np.arange(seq_len)).all()
    assert (batch.targets == batch.tokens + 1).all()
    assert (batch.weights == 1).all()
    assert batch.starts is None
    assert [(array.dtype, array.flags.c_contiguous) for array in batch[:3]] == [("i4", True)] * 2 + [("f4", True)]


def test_one_more_token_than_seq_len_is_enough():
    assert firsts(stream(9, 8), 0, [1, 2], 2) == [0] * 4
    with pytest.raises(UserError, match="has 8 tokens, and one sequence needs 9"):
        stream(8, 8).training(0, 1, 2)


@given(st.integers(2, 70), st.integers(1, 9), st.integers(1, 5), st.lists(st.integers(0, 70), max_size=3))
def test_evaluation_scores_every_token_but_the_first_once(tokens, seq_len, size, cuts):
    found = list(stream(tokens, seq_len, sorted(cuts)).evaluation(size))
    assert np.concatenate([ids[batch.weights > 0] for batch, ids in found]).tolist() == list(range(1, tokens))
    assert {batch.tokens.shape for batch, _ in found} == {(size, seq_len)}


def test_a_bounded_evaluation_is_spread_and_keeps_the_ids():
    batches = Batches(Stream([np.arange(101)]), Vocabulary(101, np.array([0, 50], np.int32)), 10)
    ((batch, ids),) = batches.evaluation(size=2, limit=2)
    assert batch.tokens[:, :2].tolist() == [[0, 2], [1, 2]]
    assert ids[:, 0].tolist() == [1, 51]


@given(st.lists(st.integers(2, 13), min_size=1, max_size=30))
def test_packed_records_are_whole_and_see_only_themselves(lengths):
    batches = records(lengths, 12)
    batch = batches.training(0, 1, batches.count)
    real, record_starts = batch.weights != 0, np.cumsum(lengths) - lengths
    assert sorted(batch.targets[real]) == sorted(set(range(sum(lengths))) - set(record_starts))
    assert (batch.weights[real] == batch.tokens[real] + 1).all()
    earliest = np.take_along_axis(batch.tokens, batch.starts, axis=1)
    assert (earliest[real] == record_starts.repeat(lengths)[batch.tokens[real]]).all()
    assert (np.diff(batch.starts) >= 0).all()
    assert batch.starts.dtype == np.int32


def test_packing_wastes_little():
    lengths = np.random.default_rng(0).integers(10, 60, 250).tolist()
    assert records(lengths, 128).count * 128 < 1.07 * sum(lengths)


def test_a_long_record_is_reported_rather_than_cut_from_its_prompt():
    batches = records([5, 30, 9], 8)
    assert batches.notes == [
        "1 of 3 records are too long for seq_len 8 and are left out; --model.seq_len 29 would hold them all."
    ]
    assert sum(np.count_nonzero(batch.weights) for batch, _ in batches.evaluation(3)) == 4 + 8
    with pytest.raises(UserError, match="1 of 1 records are too long"):
        records([30], 8)


def test_a_long_record_with_no_prompt_is_cut():
    batch = records([30], 8, divisible=True).training(0, 1, 4)
    assert sorted(batch.targets[batch.weights != 0]) == list(range(1, 30))


@given(st.lists(st.integers(2, 9), min_size=4, max_size=30))
def test_a_pair_shares_a_window_or_is_left_out_whole(lengths):
    lengths, rejected = [2, 2, *lengths], range(1, len(lengths) + 2, 3)
    batches, owner = records(lengths, 12, rejected=rejected), np.arange(len(lengths)).repeat(lengths)
    batch = batches.training(0, 1, batches.count)
    assert (batch.records == np.where(batch.weights != 0, owner[batch.tokens], -1)).all()
    for second in rejected:
        rows = [set(np.nonzero(batch.records == record)[0]) for record in (second - 1, second)]
        assert rows[0] == rows[1]
        assert len(rows[0]) == (lengths[second - 1] + lengths[second] - 2 <= 12)

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from plait.data.vocabulary import Vocabulary

SIZE = 7
IDS = st.lists(st.integers(0, SIZE - 1), min_size=1, max_size=20)


def keeping(ids):
    return Vocabulary(SIZE, np.unique(ids).astype(np.int32))


@given(IDS)
def test_a_compact_model_is_a_full_one(ids):
    vocabulary, random = keeping(ids), np.random.default_rng(0)
    head, x = random.normal(size=(vocabulary.rows, 3)), random.normal(size=3)
    full_logits = vocabulary.expand_table(head) @ x
    np.testing.assert_allclose(vocabulary.expand(head @ x), full_logits)
    logits, rows = head @ x, vocabulary.to_rows(np.arange(SIZE))
    logits[-1] += vocabulary.shared
    np.testing.assert_allclose(vocabulary.token_log_probs(log_softmax(logits)[rows], rows), log_softmax(full_logits))


@given(IDS, IDS)
def test_widening_changes_no_tokens_row_values(old, new):
    narrow = keeping(old)
    wide = narrow.widen(new)
    full = narrow.expand_table(np.random.default_rng(0).standard_normal((narrow.rows, 2), np.float32))
    assert wide.kept.tolist() == sorted({*old, *new})
    assert len(wide.gather(full)) == wide.rows
    assert (wide.expand_table(wide.gather(full)) == full).all()


def test_the_shared_row_is_the_mean_of_the_dropped_ones():
    assert keeping([1, 2, 3, 6]).gather(np.arange(7.0)[:, None]).ravel().tolist() == [1, 2, 3, 6, 3]


def test_with_nothing_dropped_there_is_no_shared_row():
    assert (keeping(range(SIZE)).rows, keeping(range(SIZE)).shared) == (SIZE, 0)
    assert keeping([0, 1, 4]).first_ids.tolist() == [0, 1, 4, 2]

import numpy as np
import pytest
from scipy import stats

from plait.ops import philox
from tests.ops.harness import SEED

KNOWN_ANSWERS = [  # from Random123
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@pytest.mark.parametrize("word", [int, lambda value: np.array([value], np.uint64)], ids=["int", "array"])
@pytest.mark.parametrize("counter, key, output", KNOWN_ANSWERS)
def test_known_answers(counter, key, output, word):
    assert philox.philox(tuple(map(word, counter)), key) == output


def test_uniform_draws():
    draws = [philox.uniform(SEED, philox.SAMPLING, step, lane, -2, 3) for step in range(500) for lane in range(10)]
    assert min(draws) >= -2 and max(draws) < 3 and len(set(draws)) == len(draws)
    assert stats.kstest(draws, stats.uniform(-2, 5).cdf).pvalue > 1e-3


def test_normal_draws():
    draws = philox.normal(SEED, 1, 200_001, mean=3, std=0.5)
    assert draws.dtype == np.float32 and draws.shape == (200_001,)
    assert stats.kstest(draws, stats.norm(3, 0.5).cdf).pvalue > 1e-3
    for lag in (1, 2, 4, philox.CHUNK):
        assert abs(np.corrcoef(draws[lag:], draws[:-lag])[0, 1]) < 0.012  # over four standard errors
    assert (philox.normal(SEED, 1, 5, mean=3, std=0) == 3).all()


def test_a_normal_draw_depends_on_its_name_alone():
    draws = philox.normal(SEED, 1, 100_000)
    np.testing.assert_array_equal(philox.normal(SEED, 1, 70_001), draws[:70_001])
    for seed, lane in [(SEED, 2), (SEED + 1, 1), (SEED + 2**32, 1)]:
        assert abs(np.corrcoef(philox.normal(seed, lane, 100_000), draws)[0, 1]) < 0.013


def keeps(p=0.5, site=1, seed=SEED, step=5, first_token=0, channels=202, tokens=500):
    return philox.dropout_keeps(p, site, philox.dropout_counter(seed, step, first_token), channels, tokens)


def test_dropout_takes_sixteen_bits_for_each_channel():
    mask = keeps(p=0.3, first_token=9, channels=18, tokens=5)
    for channel, token in np.ndindex(mask.shape):
        words = philox.philox((channel // 8, 9 + token, 5, philox.DROPOUT + 1), (SEED % 2**32, SEED // 2**32))
        assert mask[channel, token] == (np.array(words, "<u4").view("<u2")[channel % 8] >= round(0.3 * 2**16))


@pytest.mark.parametrize("p", [0, 0.01, 0.1, 0.9])
def test_dropout_drops_its_share(p):
    mask = keeps(p)
    assert stats.binomtest(int((~mask).sum()), mask.size, p).pvalue > 1e-3


@pytest.mark.parametrize("other", [{"site": 2}, {"step": 6}, {"seed": SEED + 1}, {"first_token": 1}], ids=str)
def test_masks_of_other_sites_steps_and_seeds_are_unrelated(other):
    agree = keeps() == keeps(**other)
    assert stats.binomtest(int(agree.sum()), agree.size).pvalue > 1e-3


def test_a_mask_does_not_depend_on_how_the_step_is_cut_into_passes():
    np.testing.assert_array_equal(keeps(first_token=123, tokens=377), keeps()[:, 123:])

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from plait.configs.errors import UserError
from plait.configs.options import Sampling
from plait.model.sampling import draw, nucleus, sample


def probabilities(logits, temperature, top_k=0, top_p=1.0):
    """By the definition, with a full sort in float64."""
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    p = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    order = order[: np.searchsorted(np.cumsum(p / p.sum()), top_p) + 1]
    found = np.zeros(len(logits))
    found[order] = p[: len(order)] / p[: len(order)].sum()
    return found


@pytest.mark.parametrize(
    ("size", "spread", "settings"),
    [
        (7, 1, {"temperature": 1.0}),
        (700, 2, {"temperature": 0.7}),
        (700, 2, {"temperature": 1.5, "top_k": 12}),
        (700, 2, {"temperature": 1.0, "top_k": 40, "top_p": 0.6}),
        (50_000, 3, {"temperature": 0.8, "top_p": 0.9}),
        (50_000, 0.5, {"temperature": 1.0, "top_p": 0.9}),  # most of the vocabulary is in this nucleus
    ],
)
def test_frequencies_pass_a_chi_square_test(size, spread, settings):
    logits = np.random.default_rng(0).normal(0, spread, size).astype(np.float32)
    expected, options, draws = probabilities(logits, **settings), Sampling(seed=3, **settings), 3000
    drawn = np.array([sample(logits, options, step // 4, lane=step % 4) for step in range(draws)])
    assert expected[drawn].all()
    for order in (np.arange(size), np.argsort(expected)):  # bins of about 5%, by id and by rank
        bins = np.empty(size, int)
        bins[order] = np.minimum(20 * (np.cumsum(expected[order]) - expected[order] / 2), 19)
        shares, counts = np.bincount(bins, expected, 20), np.bincount(bins[drawn], minlength=20)
        assert chisquare(counts[shares > 0], draws * shares[shares > 0]).pvalue > 0.001


@given(st.lists(st.integers(0, 8), min_size=1, max_size=600).filter(any), st.integers(1, 63))
def test_the_nucleus_is_the_smallest_set_that_reaches_p(counts, sixty_fourths):
    """Small whole numbers make every sum exact, and many ties."""
    weights, p = np.float32(counts), sixty_fourths / 64
    order = np.argsort(-weights, kind="stable")
    expected = order[: np.searchsorted(np.cumsum(weights[order]), p * weights.sum()) + 1]
    assert nucleus(weights, p).tolist() == sorted(expected)


@pytest.mark.parametrize("unit", [0.0, 0.25, 0.5, 1 - 2.0**-53])
def test_a_weight_of_zero_is_never_drawn(unit):
    weights = np.zeros(1000, np.float32)
    weights[[300, 700]] = 0.1
    assert draw(weights, unit) == (300 if unit < 0.5 else 700)


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": -1}, {"top_k": 1}, {"top_p": 1e-30}])
def test_greedy_takes_the_first_maximum(settings):
    logits = np.float32([0, 2, -np.inf, 2, 2])
    assert {sample(logits, Sampling(seed=0, **settings), step, 0) for step in range(30)} == {1}


def test_extreme_temperatures():
    logits = np.float32([0, 2, -np.inf, 1])
    for temperature, expected in ((1e-300, {1}), (1e30, {0, 1, 3})):
        assert {sample(logits, Sampling(seed=0, temperature=temperature), step, 0) for step in range(50)} == expected


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_numbers_are_an_error(temperature, bad):
    logits = np.arange(1000, dtype=np.float32)
    logits[500] = bad
    with pytest.raises(UserError, match="diverged"):
        sample(logits, Sampling(temperature=temperature), 0, 0)

from random import Random

import numpy as np
import pytest

from jobs.engine.sampling import BrokenLogitsError, choose
from jobs.engine.survey import largest
from jobs.request import Sampling


def by_sorting(logits, sampling):
    order = np.argsort(-logits)[: sampling.top_k or None]
    odds = np.exp((logits[order].astype(np.float64) - logits.max()) / sampling.temperature)
    odds /= odds.sum()
    odds *= (odds.cumsum() - odds < sampling.top_p) & (odds >= sampling.min_p * odds[0])
    expected = np.zeros(len(logits))
    expected[order] = odds / odds.sum()
    return expected


@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"top_p": 0.9},
        {"top_p": 0.3},
        {"top_k": 5},
        {"min_p": 0.2},
        {"top_k": 300, "top_p": 0.8, "min_p": 0.01},
    ],
)
@pytest.mark.parametrize("temperature", [0.6, 1.0])
def test_draws_follow_the_filtered_distribution(filters, temperature):
    logits = np.random.default_rng(0).normal(0, 2.5, 9001).astype(np.float32)
    logits[-1] = logits.max() - 0.1
    sampling, random, draws = Sampling(temperature=temperature, **filters), Random(0), 2500
    seen = np.bincount([choose(logits.copy(), sampling, random) for _ in range(draws)], minlength=len(logits))
    expected = by_sorting(logits, sampling)
    assert not seen[expected == 0].any()
    order = np.argsort(-logits)
    # The Kolmogorov-Smirnov bound at one in ten thousand.
    assert np.abs(seen[order].cumsum() / draws - expected[order].cumsum()).max() < 2.23 / draws**0.5


@pytest.mark.parametrize("temperature", [0.001, 1.0, 50.0])
def test_draws_are_exact_where_the_bounds_are_loosest(temperature):
    """Half a doubling below the best token, a bound is 6% too high: 1.4 points of the share."""
    logits = np.array([20, 20 - temperature * np.log(2) / 2, -np.inf], np.float32)
    sampling, random = Sampling(temperature=temperature), Random(0)
    draws = [choose(logits.copy(), sampling, random) for _ in range(40_000)]
    assert np.bincount(draws, minlength=3) / len(draws) == pytest.approx(
        by_sorting(logits, sampling), abs=0.007
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("margin", [-1e-4, 1e-4])
def test_top_p_cuts_at_the_exact_token(seed, margin):
    numbers = np.random.default_rng(seed)
    logits = numbers.permutation([*numbers.uniform(7, 8, 8), *numbers.normal(size=3000)]).astype(np.float32)
    shares = np.sort(by_sorting(logits, Sampling(temperature=1)))[::-1].cumsum()
    sampling, random = Sampling(temperature=1, top_p=shares[seed % 6] + margin), Random(seed)
    drawn = {choose(logits.copy(), sampling, random) for _ in range(150)}
    assert drawn == set(np.flatnonzero(by_sorting(logits, sampling)).tolist())


@pytest.mark.parametrize("count", [1, 20, 312, 313, 30_000])
def test_the_largest_values_come_in_order(count):
    values = np.random.default_rng(count).normal(size=(3, 20_001)).astype(np.float32)
    values[1, -1] = 9
    assert largest(values, count).tolist() == np.argsort(-values, kind="stable")[:, :count].tolist()


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=1), Sampling(temperature=1, top_k=3)])
def test_nan_is_never_taken_for_a_token(sampling):
    with pytest.raises(BrokenLogitsError):
        choose(np.full(2000, np.nan, np.float32), sampling, Random(0))

"""The statistical assertions have their stated false-failure rate, and detect real errors."""

import math

import pytest

from support.stats import FALSE_FAILURE_RATE, assert_fraction_near, assert_total_near


@pytest.mark.parametrize(("sample_count", "probability"), [(400, 0.5), (1000, 0.3)])
def test_false_failure_rate_matches_the_exact_binomial(sample_count, probability):
    failure_rate = 0
    for hits in range(sample_count + 1):
        try:
            assert_fraction_near(hits / sample_count, probability, sample_count, limit=1)
        except AssertionError:
            misses = sample_count - hits
            mass = probability**hits * (1 - probability) ** misses
            failure_rate += math.comb(sample_count, hits) * mass
    assert FALSE_FAILURE_RATE / 2 < failure_rate < FALSE_FAILURE_RATE * 1.25


def test_tolerance_shrinks_with_the_sample_count():
    assert_total_near(105, 100, 1_000, limit=0.2)
    with pytest.raises(AssertionError, match="got 105"):
        assert_total_near(105, 100, 10_000, limit=0.2)


def test_bias_never_extends_the_tolerance_past_the_limit():
    assert_total_near(109, 100, 10_000, limit=0.1, bias=0.5)
    with pytest.raises(AssertionError, match="got 111"):
        assert_total_near(111, 100, 10_000, limit=0.1, bias=0.5)


def test_too_few_samples_are_rejected():
    with pytest.raises(AssertionError, match="too few"):
        assert_fraction_near(0.5, 0.5, 100, limit=0.03)

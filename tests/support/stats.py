"""Assertions on sampled estimates, with a tolerance that is derived from the sample count.

The tolerance is the estimate's confidence interval (normal approximation) plus `bias`, the
systematic error that the test accepts, such as a workload's start-up time. It never exceeds
`limit`. A correct profiler fails an assertion with a probability of about FALSE_FAILURE_RATE if
its samples are independent; a periodic timer on a steady load has less variance than that.

If the confidence interval alone exceeds `limit`, the assertion fails: record more samples.
"""

import math
from statistics import NormalDist

FALSE_FAILURE_RATE = 1e-4


def assert_fraction_near(actual, expected, sample_count, *, limit, bias=0, comparisons=1):
    """For a fraction of `sample_count` samples (binomial). `limit` and `bias` are absolute.

    A loop of assertions that passes its length as `comparisons` keeps the rate as a whole.
    """
    standard_error = math.sqrt(expected * (1 - expected) / sample_count)
    _assert_near(actual, expected, standard_error, limit, bias, sample_count, comparisons)


def assert_total_near(actual, expected, sample_count, *, limit, bias=0):
    """For a sum over `sample_count` samples (Poisson). `limit` and `bias` are relative."""
    standard_error = expected / math.sqrt(sample_count)
    _assert_near(actual, expected, standard_error, limit * expected, bias * expected, sample_count)


def _assert_near(actual, expected, standard_error, limit, bias, sample_count, comparisons=1):
    noise = standard_error * NormalDist().inv_cdf(1 - FALSE_FAILURE_RATE / comparisons / 2)
    assert noise <= limit, (
        f"{sample_count} samples are too few: the interval ±{noise:.4g} exceeds limit={limit:.4g}"
    )
    tolerance = min(noise + bias, limit)
    assert abs(actual - expected) <= tolerance, (
        f"expected {expected:.6g} ± {tolerance:.4g} from {sample_count} samples, got {actual:.6g}"
    )

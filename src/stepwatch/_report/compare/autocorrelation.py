"""How alike consecutive requests' times are, which decides how much a source can prove.

Requests that follow each other share a queue, so they are not independent. A log shows that in its
order. A scrape has no order, so it is inferred from how much requests wait.
"""

from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from ..model.times import MIN_SECONDS, Floats, weighted_variance

_MAX_BATCHES = 256
_MIN_EFFECTIVE_REQUESTS = 8  # What a scrape is worth at least, however long its queue.
# A scrape cannot show that speed swings, or that stalls come in bursts, so both are assumed. With
# a shorter autocorrelation time, benchmarks/compare_errors.py finds over 1% false failures.
_MIN_TIME_IN_SCRAPE = 12.0


class Autocorrelation(NamedTuple):
    time: float
    """The integrated autocorrelation time: how many consecutive times are worth one independent."""
    degrees_of_freedom: float
    """Those of the estimated variance of the mean."""


INDEPENDENT = Autocorrelation(1.0, inf)


def measured(values: Floats, weights: Floats) -> tuple[Autocorrelation, Autocorrelation]:
    """Return the autocorrelation of a log's times: that for their mean, and that for quantiles.

    Outliers dominate the first but hardly move a quantile, so the second also tries logarithms.
    """
    for_mean = of_values(values, weights)
    logarithms = np.log(np.maximum(values, MIN_SECONDS) / MIN_SECONDS)
    return for_mean, max(for_mean, of_values(logarithms, weights))


def of_values(values: Floats, weights: Floats) -> Autocorrelation:
    """Estimate by Geyer's initial positive sequence, on the means of batches of consecutive values.

    Their autocovariances are added up, two lags at a time, for as long as they are positive.
    """
    requests, batch_size = weights.sum(), 1
    while requests > batch_size * _MAX_BATCHES:
        batch_size *= 2
    batches = int(requests // batch_size)
    mean, variance = np.average(values, weights=weights), weighted_variance(values, weights)
    if variance <= 1e-12 * mean**2:  # Only rounding errors vary.
        return Autocorrelation(1.0, batches - 1.0)
    ends = np.arange(1, batches + 1) * batch_size
    running_sums = np.interp(
        ends, np.r_[0, weights.cumsum()], np.r_[0, (values * weights).cumsum()]
    )
    means = np.diff(running_sums, prepend=0.0) / batch_size
    deviations = means - means.mean()
    autocovariances = np.correlate(deviations, deviations, "full")[batches - 1 :] / batches

    long_run_variance, window = autocovariances[0], 1
    for lag in range(1, batches // 4, 2):
        if (pair := autocovariances[lag] + autocovariances[lag + 1]) <= 0:
            break
        long_run_variance, window = long_run_variance + 2 * pair, window + 4
    # Deviations from the sample mean bias each autocovariance low, by the variance of that mean.
    long_run_variance /= max(1 - window / batches, 0.5)
    time = float(long_run_variance * batch_size / variance)
    return Autocorrelation(max(time, 1.0), batches / window)


def time_in_queue(waiting_share: float, coefficient_of_variation: float) -> float:
    """Return the autocorrelation time of requests that wait for such a share of their time."""
    waiting_share = min(waiting_share, 0.99)
    # A closed loop of N clients on one worker waits for 1 - 1/N of the time, and its delays are
    # shared by N requests in a row.
    closed_loop = 1 / (1 - waiting_share)
    # With random arrivals, as in an M/M/1 queue, the share of waiting is the utilization, and the
    # queue rises and falls for much longer. Times then vary as widely, which rules out the rest.
    utilization = min(waiting_share, coefficient_of_variation)
    return max(closed_loop, ((1 + utilization) / (1 - utilization)) ** 2)


def assumed(count: float, queue_time: float, *, has_buckets: bool) -> Autocorrelation:
    """Return the autocorrelation of a scrape's times, given the result of `time_in_queue`."""
    time = queue_time
    if has_buckets:  # With none, the variance that is assumed is large enough to cover this.
        # `time_in_queue` underestimates a queue with several workers, so the floor grows with it.
        time = max(queue_time, _MIN_TIME_IN_SCRAPE * sqrt(queue_time))
    return Autocorrelation(max(min(time, count / _MIN_EFFECTIVE_REQUESTS), 1.0), count - 1)

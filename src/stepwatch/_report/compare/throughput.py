"""Requests a second, and when they say something about speed.

Under open-loop traffic the rate is the load that was offered, and no measure of the server. With a
fixed number of clients, Little's law ties it to the mean: clients = rate * mean time. The rate is
then the steadier of the two, because requests in one queue share their delays and count each delay
many times.
"""

from dataclasses import dataclass, replace
from math import log

import numpy as np

from ..model.idle import pauses
from ..model.table import RequestTable
from ..model.times import Floats, weighted_variance
from . import autocorrelation
from .uncertainty import MIN_REQUESTS, SampleStatistics

_MIN_CYCLES = 5  # Requests for each client. With fewer, a burst looks like a fixed number.
# The variance of the number of open requests, over its mean. Random arrivals give 1 or more.
_MAX_DISPERSION = 0.5
# By how much the logarithm of the number of open requests may differ between the sides: a third of
# the rate's difference, within these bounds. A client's own work keeps the number from being exact.
_CLIENT_TOLERANCE = 0.05, 0.25


@dataclass(frozen=True)
class Throughput:
    """What the times of a log's requests tell of their flow.

    Attributes:
        gaps: The times between one request's end and the next's.
        open_requests: How many were open, on average.
        is_steady: Whether that number hardly varied.
    """

    gaps: SampleStatistics
    open_requests: float
    is_steady: bool

    @property
    def requests_per_second(self) -> float:
        return 1 / self.gaps.mean


def throughput_of(table: RequestTable | None) -> Throughput | None:
    """Return None for a scrape, for lines with no time, and for too few requests."""
    if table is None or len(table.rows) < MIN_REQUESTS or np.isnan(table.rows["arrived_at"]).any():
        return None
    rows = table.rows[table.rows["arrived_at"].argsort()]
    if rows["arrived_at"][0] == rows["arrived_at"][-1]:
        return None
    starts, weights = rows["arrived_at"] - rows["arrived_at"][0], rows["weight"]
    starts[1:] -= pauses(starts, rows["total"], weights).cumsum()
    ends, requests = starts + rows["total"], float(weights.sum())
    open_requests = float(np.sum(rows["total"] * weights) / ends.max())
    if not open_requests:
        return None
    is_steady = requests >= _MIN_CYCLES * open_requests and _is_steady(starts, ends, weights)
    return Throughput(_gaps(ends, weights, open_requests), open_requests, is_steady)


def _is_steady(starts: Floats, ends: Floats, weights: Floats) -> bool:
    """Tell whether the number of open requests hardly varies, once all clients have started."""
    times = np.r_[starts, ends]
    order = times.argsort()
    counts = np.r_[weights, -weights][order].cumsum()[:-1]
    durations = np.diff(np.minimum(np.maximum(times[order], ends.min()), starts.max()))
    if not durations.any():
        return False
    mean = float(np.average(counts, weights=durations))
    return weighted_variance(counts, durations) < _MAX_DISPERSION * mean


def _gaps(ends: Floats, weights: Floats, open_requests: float) -> SampleStatistics:
    """Describe the gaps by batch means, with one request of each client in a batch.

    Clients that move in step give many gaps of nearly 0 and then a long one, which is no noise.
    """
    order, requests = ends.argsort(), float(weights.sum())
    batches = max(min(int(requests // max(round(open_requests), 1)), len(ends)), 2)
    size = requests / batches
    edges = np.interp(
        np.arange(batches + 1) * size, np.r_[0, weights[order].cumsum()], np.r_[0, ends[order]]
    )
    means = np.diff(edges) / size
    correlation = autocorrelation.of_values(means, np.ones(batches))
    return SampleStatistics(requests, float(means.mean()), float(means.var()) * size, correlation)


def have_same_clients(before: Throughput, after: Throughput) -> bool:
    """Tell whether both sides show one fixed number of clients."""
    rate_difference = abs(log(after.gaps.mean / before.gaps.mean))
    tolerance = min(max(rate_difference / 3, _CLIENT_TOLERANCE[0]), _CLIENT_TOLERANCE[1])
    return before.is_steady and after.is_steady and _mismatch(before, after) <= tolerance


def mean_by_rate(mean: float, side: Throughput, other: Throughput) -> SampleStatistics:
    """Return a side's mean time, as uncertain as its rate is. The sides have the same clients.

    What difference there is in their numbers of open requests counts as noise. So a change in the
    mean is never clear unless the rate has changed with it.
    """
    gaps = side.gaps
    relative_variance = gaps.variance / gaps.mean**2
    relative_variance += (_mismatch(side, other) / 2) ** 2 * gaps.effective_count
    return replace(gaps, mean=mean, variance=relative_variance * mean**2)


def _mismatch(first: Throughput, second: Throughput) -> float:
    return abs(log(first.open_requests / second.open_requests))

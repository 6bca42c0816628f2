"""The times in a log at which no request was open. Requests are sorted by their arrival."""

import numpy as np

from .times import Floats

_MIN_PAUSE_SECONDS = 1.0  # A shorter time with no request in flight is part of the traffic.


def idle_seconds(arrivals: Floats, totals: Floats) -> Floats:
    """Return how long nothing had been open before each request but the first."""
    return np.maximum(arrivals[1:] - np.maximum.accumulate(arrivals + totals)[:-1], 0.0)


def pauses(arrivals: Floats, totals: Floats, weights: Floats) -> Floats:
    """Return the idle times that are no part of the traffic, as between two runs. Others are 0."""
    idle = idle_seconds(arrivals, totals)
    usual_gap = np.quantile(np.diff(arrivals), 0.9) if len(idle) else 0.0
    # Where a row stands for several requests, the others came in the gaps between the rows.
    span = (arrivals + totals).max() - arrivals[0]
    unlisted_seconds = (np.average(weights, weights=weights) - 1) * span / weights.sum()
    return np.where(idle > max(_MIN_PAUSE_SECONDS, 5 * usual_gap, 8 * unlisted_seconds), idle, 0.0)

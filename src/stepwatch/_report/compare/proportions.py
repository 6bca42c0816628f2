"""Confidence intervals for the share of requests that ended in some way, such as with an error."""

from collections.abc import Sequence
from math import hypot, sqrt
from statistics import NormalDist
from typing import NamedTuple

from ..model.table import has_outcome
from ..model.traffic import Traffic
from . import autocorrelation


class Proportion(NamedTuple):
    """A share, and the number of independent requests that would tell as much of it."""

    share: float
    effective_count: float

    def bounds(self, alpha: float) -> tuple[float, float]:
        """Return Wilson's score interval, which also holds for a share of 0 or 1."""
        spread = NormalDist().inv_cdf(1 - alpha) ** 2 / self.effective_count
        middle = self.share + spread / 2
        margin = sqrt(spread * self.share * (1 - self.share) + spread**2 / 4)
        # Rounding must not put a bound on the wrong side of the share itself.
        low, high = ((middle + sign * margin) / (1 + spread) for sign in (-1, 1))
        return min(low, self.share), max(high, self.share)


def proportion(traffic: Traffic, outcomes: Sequence[str]) -> Proportion | None:
    """Return the share of requests with any of some outcomes, if the source tells outcomes."""
    if not traffic.outcomes or not (requests := sum(traffic.outcomes.values())):
        return None
    share, time = sum(traffic.outcomes.get(each, 0) for each in outcomes) / requests, 1.0
    if (table := traffic.table) and 0 < share < 1:  # Failures come in bursts.
        indicators = has_outcome(table.rows, outcomes).astype(float)
        time = autocorrelation.of_values(indicators, table.weight).time
    return Proportion(share, requests / time)


def difference_bounds(before: Proportion, after: Proportion, alpha: float) -> tuple[float, float]:
    """Return Newcombe's interval for the rise of a share."""
    (before_low, before_high), (after_low, after_high) = before.bounds(alpha), after.bounds(alpha)
    difference = after.share - before.share
    return (
        difference - hypot(after.share - after_low, before_high - before.share),
        difference + hypot(after_high - after.share, before.share - before_low),
    )

"""Finds the periods of a log in which requests were slower, or failed more often, than usual.

Each request gets a score for how far it is above the usual, and a period is a stretch whose scores
add up to much. Steady traffic has such stretches too, above all behind a queue, so a period must
also stand out from the other stretches. docs/internals/compare.md has the thresholds.
"""

from collections.abc import Iterator
from math import log, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..model.table import FAILURES, Mask, RequestTable, has_outcome
from ..model.times import MIN_SECONDS, Floats, weighted_variance

_MIN_REQUESTS = 100
_BLOCKS = 20  # The usual level is the lower quartile of the means of so many blocks of requests.
_FAILURE_WEIGHT = 5.0  # A failure counts as much as a request whose logarithm is higher by this.
_MIN_EXCESS = log(1.2)  # Of a period's mean value over the rest's.
# A request scores what it has above the usual level, less the larger of these two allowances.
_MIN_ALLOWANCE, _ALLOWANCE_IN_DEVIATIONS = log(1.1), 0.25
_MIN_SCORE = 25.0
# A stretch ends after so many usual requests: this share of the log, within these bounds.
_GAP_SHARE, _MIN_GAP, _MAX_GAP = 0.02, 60, 300
_MIN_SECONDS = 1.0
_MAX_PERIODS = 20  # What happens more often than this is usual.
_MIN_SCORE_RATIO = 5.0  # Of a period's score to that of the first stretch past `_MAX_PERIODS`.
# A period is the best of very many stretches, so its z-score must be far above the usual levels.
# Against the swings of the rest it must be higher still: a queue's have a long tail.
_MIN_Z_SCORE, _MIN_Z_SCORE_IN_SWINGS = 6.5, 9.0
_MIN_WINDOWS = 8  # From fewer, the swings of the rest cannot be estimated.
_FEW_EFFECTIVE_REQUESTS = 40  # With only so many independent ones, the swings count double.
_MAX_TIME_IN_PERIOD = 20.0  # With more autocorrelation, a steady climb in latency would be hidden.
_MIN_SHARE_OF_REST = 0.25


class Period(NamedTuple):
    """The requests that arrived from `start` to `last_arrival`, in Unix time."""

    start: float
    last_arrival: float
    end: float
    """When the last of them ended."""

    def mask(self, table: RequestTable) -> Mask:
        arrivals = table.rows["arrived_at"]
        mask: Mask = (self.start <= arrivals) & (arrivals <= self.last_arrival)
        return mask


class _Stretch(NamedTuple):
    score: float
    rows: slice


def find_periods(table: RequestTable) -> list[Period]:
    """Return the periods in order of time. None of them overlap."""
    rows = table.rows[~np.isnan(table.rows["arrived_at"])]
    rows = rows[rows["arrived_at"].argsort(kind="stable")]
    has_failed = has_outcome(rows, FAILURES)
    served = rows[~has_failed]  # A request that fails fast says nothing of speed.
    found = [
        *_unusual(served, np.log(np.maximum(served["total"], MIN_SECONDS))),
        *_unusual(rows, np.where(has_failed, _FAILURE_WEIGHT, 0.0)),
    ]
    periods: list[Period] = []
    for period in sorted(found):
        if periods and period.start <= periods[-1].end:
            earlier = periods.pop()
            periods.append(Period(earlier.start, *map(max, earlier[1:], period[1:])))
        else:
            periods.append(period)
    return periods


def _unusual(rows: NDArray[np.void], values: Floats) -> Iterator[Period]:
    """Yield the periods in which some value of the requests stands out."""
    if len(rows) < _MIN_REQUESTS:
        return
    weights = rows["weight"]
    usual, allowance = _usual_and_allowance(values, weights)
    gap = np.clip(_GAP_SHARE * len(rows), _MIN_GAP, _MAX_GAP) * weights.mean()
    stretches = _stretches((values - usual - allowance) * weights, float(gap * allowance))
    stretches.sort(key=lambda each: -each.score)
    ordinary_score = stretches[_MAX_PERIODS].score if len(stretches) > _MAX_PERIODS else 0.0
    least_score = max(_MIN_SCORE, _MIN_SCORE_RATIO * ordinary_score)
    candidates = [each.rows for each in stretches[:_MAX_PERIODS] if each.score >= least_score]
    for stretch in _significant(candidates, values, weights):
        arrivals = rows["arrived_at"][stretch]
        end = float(np.max(arrivals + rows["total"][stretch]))
        if end - arrivals[0] >= _MIN_SECONDS:
            yield Period(float(arrivals[0]), float(arrivals[-1]), end)


def _usual_and_allowance(values: Floats, weights: Floats) -> tuple[float, float]:
    blocks = list(zip(*(np.array_split(each, _BLOCKS) for each in (values, weights)), strict=True))
    usual = np.quantile([np.average(each, weights=weight) for each, weight in blocks], 0.25)
    deviation = sqrt(np.median([weighted_variance(*block) for block in blocks]))
    return float(usual), max(_MIN_ALLOWANCE, _ALLOWANCE_IN_DEVIATIONS * deviation)


def _stretches(scores: Floats, largest_fall: float) -> list[_Stretch]:
    """Return the runs with a positive sum, each up to its peak. This is a CUSUM with an X-drop."""
    stretches = []
    start = stop = 0
    total = peak = 0.0
    for index, score in enumerate([*scores.tolist(), -np.inf], 1):
        total += score
        if total > peak:
            peak, stop = total, index
        elif total <= 0 or total < peak - largest_fall:
            if peak:
                stretches.append(_Stretch(peak, slice(start, stop)))
            start, total, peak = index, 0.0, 0.0
    return stretches


def _significant(candidates: list[slice], values: Floats, weights: Floats) -> list[slice]:
    """Return those that chance does not explain, given how the rest of the log swings.

    The candidates are sorted by score. The weakest goes back into the rest until one passes, so
    that two true periods do not hide each other.
    """
    deviation = sqrt(weighted_variance(values, weights))
    for count in range(len(candidates), 0, -1):
        is_rest = np.ones(len(values), bool)
        for stretch in candidates[:count]:
            is_rest[stretch] = False
        rest = values[is_rest], weights[is_rest]
        if (rest_count := rest[1].sum()) < _MIN_SHARE_OF_REST * weights.sum():
            continue
        usual, passed = np.average(rest[0], weights=rest[1]), []
        for stretch in candidates[:count]:
            requests = weights[stretch].sum()
            excess = np.average(values[stretch], weights=weights[stretch]) - usual
            # The whole log's deviation is a floor, since the rest may have no failure at all.
            by_chance = sqrt(1 / requests + 1 / rest_count) * max(
                _MIN_Z_SCORE * deviation,
                _MIN_Z_SCORE_IN_SWINGS * _swing(*rest, values[stretch]),
            )
            if excess >= max(_MIN_EXCESS, by_chance):
                passed.append(stretch)
        if candidates[count - 1] in passed:
            return passed
    return []


def _swing(values: Floats, weights: Floats, in_period: Floats) -> float:
    """Return the deviation of independent values whose means over a window would vary as much.

    This is the method of overlapping batch means. A window of the period's own length keeps a slow
    drift, as from night to day, from hiding a short period.
    """
    window = max(min(len(in_period), len(values) // _MIN_WINDOWS), 1)
    sums, counts = (np.r_[0, each.cumsum()] for each in (values * weights, weights))
    sums, counts = (each[window:] - each[:-window] for each in (sums, counts))
    if not (variance := weighted_variance(values, weights)):
        return 0.0
    long_run_variance = float(np.var(sums / counts) * counts.mean())
    # A short log of a busy queue has met few of its swings, and underestimates them. Its only
    # long queue may even be the period, so the period's own values count as evidence of them too.
    autocorrelation_time = max(long_run_variance / variance, _autocorrelation_time(in_period))
    allowance = _FEW_EFFECTIVE_REQUESTS * autocorrelation_time / float(weights.sum())
    return sqrt(long_run_variance) * (1 + allowance)


def _autocorrelation_time(values: Floats) -> float:
    """Estimate it from how much more distant values differ than neighbours do, as for AR(1).

    Medians keep a step at either end of the values from counting.
    """
    lag = max(len(values) // _MIN_WINDOWS, 2)
    if len(values) <= lag:
        return 1.0
    near, far = (float(np.median(np.abs(values[each:] - values[:-each]))) for each in (1, lag))
    return min(2 * (far / near) ** 2 - 1, _MAX_TIME_IN_PERIOD) if near else 1.0

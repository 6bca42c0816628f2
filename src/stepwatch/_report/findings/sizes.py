"""Finds the value that explains a tail, such as `words`. See docs/internals/report.md."""

from dataclasses import dataclass

import numpy as np

from ..model.table import Mask, Quantity, RequestTable
from ..model.times import Floats, Ranks
from ..model.traffic import SLOWEST, Traffic

_AUTOMATIC_VALUES = ("tokens", "request_bytes", "reply_bytes")
_FALSE_ALARM_RATE = 0.002  # For each test, and shared among a model's values.
_LARGEST = (0.98, 0.995, 0.999)  # "Large" starts halfway from the median to one of these quantiles.
_MIN_RATIO = 1.3  # Of the large values to the median.
_SLOW = 0.2  # A request is slow once it is this far along from the median to the tail.
_MIN_SLOWDOWN = 1.5  # Of small requests that meet a large one, to those that do not.


@dataclass(frozen=True)
class SizeEffect:
    """How one value makes the tail. Requests are *large* if it is at least `threshold`."""

    name: str
    threshold: float
    median: float
    slowest: float
    """Its mean in the slowest 1%."""
    large_share: float
    """How much of the time that the slowest 1% add is that of large requests."""
    waiting_share: float
    """And how much is that of small ones that waited behind them."""
    small_seconds: tuple[float, float] | None
    """If small requests wait: their mean time when they meet a large one, and when not."""
    waited: Mask
    """Those small requests, in the traffic's table."""

    @property
    def slowest_are_large(self) -> bool:
        return self.large_share >= 0.25 and self.slowest > self.median


def find_size_effect(traffic: Traffic) -> SizeEffect | None:
    """Return the value that explains most of the tail, if any does."""
    table, neighbors = traffic.table, traffic.all_values
    if table is None or neighbors is None or not (names := table.names(Quantity.VALUE)):
        return None
    search = _SizeSearch(table, neighbors, _FALSE_ALARM_RATE / len(names))
    effects = [effect for name in names for effect in search.effects_of(name)]

    def score(effect: SizeEffect) -> float:
        # Bytes often follow the app's own value, which says more to its author.
        is_own = effect.name not in _AUTOMATIC_VALUES
        return effect.large_share + effect.waiting_share + 0.2 * is_own

    explaining = (each for each in effects if each.large_share + each.waiting_share >= 0.5)
    return max(explaining, key=score, default=None)


class _SizeSearch:
    """One model's requests, of which some are slow. `neighbors` has those of every model."""

    def __init__(self, table: RequestTable, neighbors: RequestTable, significance: float) -> None:
        self._table, self._neighbors, self._significance = table, neighbors, significance
        everyone = np.ones(len(table.rows), bool)
        self._tail = table.between(table.total, SLOWEST, everyone)
        self._median = self._median_seconds(everyone)
        self._slow_from = self._median + _SLOW * (
            self._median_seconds(self._tail > 0) - self._median
        )
        self._slow = table.total >= self._slow_from

    def effects_of(self, name: str) -> list[SizeEffect]:
        """Return an effect for each threshold from which requests are significantly slower."""
        values = self._table.column(Quantity.VALUE, name)
        times = self._table.times(Quantity.VALUE, name)
        typical, effects = times.quantile(0.5), []
        for largest in sorted({times.quantile(each) for each in _LARGEST}):
            if largest <= max(typical, _MIN_RATIO * typical):
                continue
            threshold = (typical + largest) / 2
            large = values >= threshold
            are_mostly_slow = self._median_seconds(large) >= self._slow_from
            if are_mostly_slow and _fisher_p_value(self._slow, large) < self._significance:
                effects.append(self._effect(name, values, typical, threshold))
        return effects

    def _effect(self, name: str, values: Floats, typical: float, threshold: float) -> SizeEffect:
        table, large = self._table, values >= threshold
        behind = ~large & self._met_large(name, threshold)
        # Means, because many that meet a large request are ahead of it, as the median one is.
        times = self._mean(table.total, behind), self._mean(table.total, ~large & ~behind)
        small_ones_wait = (
            times[0] > _MIN_SLOWDOWN * times[1]
            and _fisher_p_value(self._slow[~large], behind[~large]) < _FALSE_ALARM_RATE
        )
        waited = behind & small_ones_wait
        added = self._tail * table.weight * (table.total - self._median)
        return SizeEffect(
            name,
            threshold,
            typical,
            self._mean(np.nan_to_num(values), self._tail * ~np.isnan(values)),
            large_share=float(added[large].sum() / (added.sum() or 1.0)),
            waiting_share=float(added[waited].sum() / (added.sum() or 1.0)),
            small_seconds=times if small_ones_wait else None,
            waited=waited,
        )

    def _met_large(self, name: str, threshold: float) -> Mask:
        """Return the requests whose worker had a large one open when they arrived.

        One that came within a median request's time counts too. That time is the same for all, so
        a request does not meet more others merely by being slow.
        """
        rows, met = self._table.rows, np.zeros(len(self._table.rows), bool)
        large = self._neighbors.rows[self._neighbors.column(Quantity.VALUE, name) >= threshold]
        for worker in np.unique(large["worker"]):
            theirs, is_own = large[large["worker"] == worker], rows["worker"] == worker
            starts = np.sort(theirs["arrived_at"] - self._median)
            ends = np.sort(theirs["arrived_at"] + theirs["total"])
            arrivals = rows["arrived_at"][is_own]
            met[is_own] = starts.searchsorted(arrivals) > ends.searchsorted(arrivals)
        return met

    def _median_seconds(self, mask: Mask) -> float:
        if not mask.any():
            return 0.0
        return Ranks.of_values(self._table.total[mask], self._table.weight[mask]).quantile(0.5)

    def _mean(self, numbers: Floats, mask: Mask) -> float:
        return float(np.sum(numbers * self._table.weight * mask)) / (
            self._table.requests(mask) or 1
        )


def _fisher_p_value(slow: Mask, group: Mask) -> float:
    """Return the chance that a random group of that size would have as many slow requests.

    This is Fisher's exact test, one-sided. It needs no weights: if time has nothing to do with the
    group, halving the table by time keeps the group's requests as often as any others.
    """
    rows, slow_count, size = len(slow), int(slow.sum()), int(group.sum())
    log_factorials = np.concatenate([[0.0], np.log(np.arange(1, rows + 1)).cumsum()])

    def log_choose(n: int, k: "int | Mask") -> Floats:
        return np.asarray(log_factorials[n] - log_factorials[k] - log_factorials[n - k])

    hits = np.arange((slow & group).sum(), min(size, slow_count) + 1)
    ways = log_choose(slow_count, hits) + log_choose(rows - slow_count, size - hits)
    return float(np.exp(ways - log_choose(rows, size)).sum())

"""Finds the value that explains a tail, such as `words`. docs/report.md states the rules."""

from dataclasses import dataclass
from math import exp, isnan, lgamma

from ..formatting import duration, number
from ..model.buckets import SLOWEST
from ..model.sample import Point

AUTOMATIC_VALUES = ("tokens", "request_bytes", "reply_bytes")

_FALSE_ALARM_RATE = 0.002  # For each test, and shared among a model's values.
_LARGEST = (0.98, 0.995, 0.999)  # "Large" starts halfway from the median to one of these quantiles.
_MIN_RATIO = 1.3  # Of the large values to the median.
_SLOW = 0.2  # A request is slow once it is this far along from the median to the tail.


@dataclass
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
    points: list[tuple[float, float, bool]]
    """For the plot: a value, a time, and whether it is a small request that met a large one."""

    @property
    def slowest_are_large(self) -> bool:
        return self.large_share >= 0.25 and self.slowest > self.median

    def comparison(self) -> str:
        """Return text such as "12 times the `words` (1,200 against 100)"."""
        figures = f"`{self.name}` ({number(self.slowest)} against {number(self.median)})"
        if self.median <= 0:
            return f"more {figures}"
        ratio = self.slowest / self.median
        return f"{f'{ratio:,.0f}' if ratio >= 9.95 else f'{ratio:.2g}'} times the {figures}"

    def waiting_sentence(self) -> str:
        if self.small_seconds is None:
            return ""
        behind, alone = map(duration, self.small_seconds)
        return (
            f"Small requests wait behind large ones, whose `{self.name}` is "
            f"{number(self.threshold)} or more: on average they take {behind} when they meet one, "
            f"and {alone} otherwise. Give large requests a queue or workers of their own, or split "
            "them."
        )


def find_size_effect(names: list[str], points: list[Point]) -> SizeEffect | None:
    """Return the value that explains most of the tail, if any does. `points` is fastest first."""
    tail = _slowest(points)
    median = _median_seconds(points)
    slow = median + _SLOW * (_median_seconds([point for point, _ in tail]) - median)
    effects = []
    for index, name in enumerate(names):
        values = sorted((p.value(index), p.weight) for p in points if not isnan(p.value(index)))
        if not values:
            continue
        typical = _quantile(values, 0.5)
        for largest in sorted({_quantile(values, each) for each in _LARGEST}):
            threshold = (typical + largest) / 2
            large = [point for point in points if point.value(index) >= threshold]
            if largest <= max(typical, _MIN_RATIO * typical) or _median_seconds(large) < slow:
                continue
            if _chance(large, points, slow) < _FALSE_ALARM_RATE / len(names):
                effects.append(_effect(name, index, threshold, typical, points, median, slow))

    def score(effect: SizeEffect) -> float:
        # Bytes often follow the app's own value, which says more to its author.
        is_own = effect.name not in AUTOMATIC_VALUES
        return effect.large_share + effect.waiting_share + 0.2 * is_own

    explaining = (each for each in effects if each.large_share + each.waiting_share >= 0.5)
    return max(explaining, key=score, default=None)


def _effect(
    name: str,
    index: int,
    threshold: float,
    typical: float,
    points: list[Point],
    median: float,
    slow: float,
) -> SizeEffect:
    def is_large(point: Point) -> bool:
        return point.value(index) >= threshold

    def met_large(point: Point) -> bool:
        return not is_large(point) and point.largest_met(index) >= threshold

    small = [point for point in points if not is_large(point)]
    behind = list(filter(met_large, small))
    # Means, because many that meet a large request are ahead of it, and the median is one of those.
    times = _mean_seconds(behind), _mean_seconds([p for p in small if not met_large(p)])
    waits = times[0] > 1.5 * times[1] and _chance(behind, small, slow) < _FALSE_ALARM_RATE

    tail = _slowest(points)
    added = [(point, weight * (point.seconds - median)) for point, weight in tail]
    all_added = sum(seconds for _, seconds in added) or 1.0
    known = [(p.value(index), weight) for p, weight in tail if not isnan(p.value(index))]
    return SizeEffect(
        name,
        threshold,
        typical,
        sum(value * weight for value, weight in known) / (sum(w for _, w in known) or 1.0),
        sum(seconds for point, seconds in added if is_large(point)) / all_added,
        sum(seconds for point, seconds in added if waits and met_large(point)) / all_added,
        times if waits else None,
        [
            (point.value(index), point.seconds, waits and met_large(point))
            for point in points
            if not isnan(point.value(index))
        ],
    )


def _slowest(points: list[Point]) -> list[tuple[Point, float]]:
    """Return the points of the slowest 1%, each with as much of its weight as lies in it."""
    left = (1 - SLOWEST[0]) * sum(point.weight for point in points)
    tail = []
    for point in reversed(points):
        tail.append((point, min(point.weight, left)))
        if (left := left - point.weight) < 1e-6:
            break
    return tail[::-1]


def _mean_seconds(points: list[Point]) -> float:
    return sum(p.seconds * p.weight for p in points) / (sum(p.weight for p in points) or 1.0)


def _median_seconds(points: list[Point]) -> float:
    return _quantile([(point.seconds, point.weight) for point in points], 0.5)


def _quantile(weighted: list[tuple[float, float]], quantile: float) -> float:
    """Take sorted numbers with their weights. If there are none, return 0."""
    rank = quantile * sum(weight for _, weight in weighted)
    for value, weight in weighted:
        if (rank := rank - weight) <= 1e-6:
            return value
    return 0.0


def _chance(group: list[Point], points: list[Point], slow: float) -> float:
    """Return the chance that as many of so many points picked at random would be slow.

    This is Fisher's exact test. It needs no weights: if time has nothing to do with the group,
    sampling by time picks the group's requests as often as any others.
    """
    slow_count, hits = (sum(p.seconds >= slow for p in each) for each in (points, group))
    size, fast_count = len(group), len(points) - slow_count

    def log_ways(n: int, k: int) -> float:
        return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)

    all_ways = log_ways(len(points), size)
    return sum(
        exp(log_ways(slow_count, k) + log_ways(fast_count, size - k) - all_ways)
        for k in range(hits, min(size, slow_count) + 1)
    )

"""A sample of logged requests with their values, such as `words`, in bounded memory."""

import random
from array import array
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from math import nan
from operator import itemgetter

from .request import LoggedRequest

_POINTS_PER_BAR, _POINTS_PER_BAR_PAST_BUDGET = 100, 3
_MAX_NAMES = 32  # Of values, in one model.
_WINDOW = 512  # A request's neighbors are looked for among this many lines to each side, or more.
_MAX_NEIGHBORS = 128


@dataclass
class SampleBudget:
    """How many more requests may be sampled, by all models together."""

    points: int = 50_000


@dataclass(slots=True)
class Point:
    """One sampled request. The arrays follow `RequestSample.names`, and may end early.

    Attributes:
        values: NaN where it lacks one.
        met: The largest values of the other requests that its worker had around its arrival.
        weight: How many requests it stands for.
    """

    seconds: float
    values: "array[float]"
    met: "array[float] | None" = None
    weight: float = 1.0

    def value(self, index: int) -> float:
        return self.values[index] if index < len(self.values) else nan

    def largest_met(self, index: int) -> float:
        return self.met[index] if self.met and index < len(self.met) else nan


class RequestSample:
    """Keeps a random sample from each bar of the total time, so that the tail is well covered."""

    def __init__(self, budget: SampleBudget) -> None:
        self.names: list[str] = []
        self._budget = budget
        self._counts: defaultdict[int, int] = defaultdict(int)
        self._bars: defaultdict[int, list[Point]] = defaultdict(list)
        self._random = random.Random(0).random  # The same log always gives the same report.

    def add(self, bar: int, seconds: float, values: dict[str, float]) -> Point | None:
        """Count a request, and return its point if it is sampled."""
        points = self._bars[bar]
        self._counts[bar] = count = self._counts[bar] + 1
        limit = _POINTS_PER_BAR if self._budget.points > 0 else _POINTS_PER_BAR_PAST_BUDGET
        if count <= limit:
            self._budget.points -= 1
            points.append(point := self._point(seconds, values))
            return point
        if (index := int(self._random() * count)) < len(points):
            points[index] = self._point(seconds, values)
            return points[index]
        return None

    def _point(self, seconds: float, values: dict[str, float]) -> Point:
        names = self.names
        names += [name for name in values if name not in names][: _MAX_NAMES - len(names)]
        return Point(seconds, array("d", [values.get(name, nan) for name in names]))

    def points(self) -> list[Point]:
        """Return the points with their weights, fastest first."""
        for bar, points in self._bars.items():
            for point in points:
                point.weight = self._counts[bar] / len(points)
        every = [point for points in self._bars.values() for point in points]
        return sorted(every, key=lambda point: point.seconds)


_Served = tuple[float, float, str | None, dict[str, float]]  # End, arrival, worker and values.


class Neighbors:
    """Fills in `Point.met` from the lines around a request's own, whatever their model.

    A request meets those that were open when it arrived, or came within a median request's time.
    That time is the same for all, so a request does not meet more others merely by being slow.
    """

    def __init__(self) -> None:
        self._older: list[_Served] = []
        self._newest: list[_Served] = []
        self._older_points: list[tuple[Point, list[str], _Served]] = []
        self._newest_points: list[tuple[Point, list[str], _Served]] = []

    def add(self, request: LoggedRequest, point: Point | None, names: list[str]) -> None:
        arrival = request.arrived_at or 0.0
        served = arrival + request.total, arrival, request.worker, request.values or {}
        self._newest.append(served)
        if point:
            self._newest_points.append((point, names, served))
        if len(self._newest) == _WINDOW:
            self._fill_in(self._older_points)
            self._older, self._newest = self._older[-_WINDOW:] + self._newest, []
            self._older_points, self._newest_points = self._newest_points, []

    def flush(self) -> None:
        self._fill_in(self._older_points + self._newest_points)
        self._older_points, self._newest_points = [], []

    def _fill_in(self, points: list[tuple[Point, list[str], _Served]]) -> None:
        if not points:
            return
        window = sorted(self._older + self._newest, key=itemgetter(0))
        times = sorted(end - arrival for end, arrival, _, _ in window[:: 1 + len(window) // 64])
        by_worker: defaultdict[str | None, list[_Served]] = defaultdict(list)
        for served in window:
            by_worker[served[2]].append(served)
        for point, names, own in points:
            _, arrival, worker, _ = own
            first = bisect_left(by_worker[worker], arrival, key=itemgetter(0))
            latest = arrival + times[len(times) // 2]
            later_ends = by_worker[worker][first : first + _MAX_NEIGHBORS]
            if met := [each[3] for each in later_ends if each[1] < latest and each is not own]:
                largest = [max([values.get(name, 0.0) for values in met]) for name in names]
                point.met = array("d", largest)

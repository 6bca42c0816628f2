"""Adds up any number of one model's requests in bounded memory."""

import heapq
from bisect import bisect_left
from collections import Counter
from itertools import accumulate, compress
from math import ceil, exp, log
from mmap import ACCESS_COPY, mmap

from .request import LONGEST, Request, position
from .summary import QUANTILES, Row, Summary, Tail

OTHER = "_other"
MAX_STEPS = 200  # in one model
MAX_ROWS = 3000  # of steps, in all models
MAX_NAME = 200
SLOWEST = 10

# A bucket is under 1% wide, so the mean of its values is within 1% of each. Times up to _SHORTEST
# share bucket 0.
_SCALE, _SHORTEST = 101.0, 1e-7
_SHIFT = 1 - log(_SHORTEST) * _SCALE
_BUCKETS = int(log(LONGEST) * _SCALE + _SHIFT) + 1
_BAR = 20  # buckets in one bar of a chart


class _Series:
    """One part's durations by bucket, and its own time by the bucket of the request's total."""

    __slots__ = ("counts", "sums", "own")

    def __init__(self) -> None:
        # Only the pages that are written to take memory, and most series write to few.
        cells = memoryview(mmap(-1, 3 * 8 * _BUCKETS, access=ACCESS_COPY)).cast("d")
        self.counts, self.sums, self.own = (cells[at::3] for at in range(3))

    def row(self, name: str) -> Row:
        used = list(compress(range(_BUCKETS), self.counts))
        ranks = list(accumulate(self.counts[at] for at in used))
        found = [used[bisect_left(ranks, ceil(each * ranks[-1] - 1e-9))] for each in QUANTILES]
        bars: Counter[int] = Counter()
        for at in used:
            bars[at // _BAR * _BAR] += int(self.counts[at])
        return Row(
            name,
            int(ranks[-1]),
            sum(self.sums) / ranks[-1],
            tuple(self.sums[at] / self.counts[at] for at in found),
            histogram=[(_bound(at), _bound(at + _BAR), count) for at, count in bars.items()],
        )


def _bound(bucket: int) -> float:
    return exp((bucket - _SHIFT) / _SCALE)


class Tally:
    def __init__(self, model: tuple[str, str], used: Counter[str]) -> None:
        """`used` is shared by all tallies, and counts what the limits count."""
        self.model = model
        self.count = 0
        self._used = used
        self._outcomes: dict[str | None, int] = {}
        self._total = _Series()
        self._parts: dict[str, _Series] = {}
        self._steps = 0
        self._slowest: list[tuple[float, int, Request]] = []
        self._excess = self._hidden_queue = 0.0

    def add(self, request: Request) -> None:
        total, parts, own = request.total, self._parts, request.own
        self.count += 1
        self._outcomes[request.outcome] = self._outcomes.get(request.outcome, 0) + 1
        self._excess += request.excess
        self._hidden_queue += request.hidden_queue
        rank = int(log(total) * _SCALE + _SHIFT) if total > _SHORTEST else 0
        self._total.counts[rank] += 1.0
        self._total.sums[rank] += total
        for name, seconds in request.times.items():
            series = parts.get(name) or self._admit(name)
            at = int(log(seconds) * _SCALE + _SHIFT) if seconds > _SHORTEST else 0
            series.counts[at] += 1.0
            series.sums[at] += seconds
            series.own[rank] += own.get(name, 0.0)
        if len(self._slowest) < SLOWEST:
            heapq.heappush(self._slowest, (total, -self.count, request))
        elif total > self._slowest[0][0]:
            heapq.heapreplace(self._slowest, (total, -self.count, request))

    def _admit(self, name: str) -> _Series:
        name = name[:MAX_NAME]
        if name not in self._parts and not position(name):
            if self._steps >= MAX_STEPS or self._used["rows"] >= MAX_ROWS:
                name = OTHER
            else:
                self._steps += 1
                self._used["rows"] += 1
        if name not in self._parts:
            self._parts[name] = _Series()
        return self._parts[name]

    def summary(self, source: str, whole: str = "total") -> Summary:
        total = self._total.row(whole)
        rows = [series.row(name) for name, series in self._parts.items()]
        for row in rows:
            row.own = max(sum(self._parts[row.name].own), 0.0) / self.count
        outcomes = {name: count for name, count in self._outcomes.items() if name}
        summary = Summary(self.model, source, self.count, outcomes or None, total, rows)
        summary.share_out(total.mean or 0.0, self._excess / self.count)
        if self._hidden_queue > 0.01 * sum(self._total.sums):
            summary.notes.append(
                "Some queue time lies inside steps, and the log does not tell which. "
                "It counts towards their shares."
            )
        if OTHER in self._parts:
            summary.notes.append(f"Steps past the limit on names are counted as {OTHER}.")
        summary.slowest = [request for *_, request in sorted(self._slowest, reverse=True)]
        if self.count >= 100:
            bands = self._band(0.45, 0.55), self._band(0.99, 1.0)

            def means(sums: "memoryview[float]") -> tuple[float, float]:
                usual, slow = (sum(sums[at] * w for at, w in band.items()) for band in bands)
                return max(usual, 0.0), max(slow, 0.0)

            parts = {row.name: means(self._parts[row.name].own) for row in summary.rows}
            summary.tail = Tail(*means(self._total.sums), parts)
        return summary

    def _band(self, low: float, high: float) -> dict[int, float]:
        """Return weights that turn sums by bucket into the mean between two quantiles."""
        weights = {}
        first, last, seen = low * self.count, high * self.count, 0.0
        for at, count in enumerate(self._total.counts):
            if (inside := min(seen + count, last) - max(seen, first)) > 0:
                weights[at] = inside / count / (last - first)
            seen += count
        return weights

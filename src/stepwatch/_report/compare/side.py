"""One side of a comparison: a model's summary, as samples whose change can be bounded."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from functools import cached_property
from math import inf, sqrt

from ..model.causes import OWN_CAUSES, UNKNOWN
from ..model.history import Times
from ..model.parts import BEFORE_STEPS, PROXY_QUEUE, QUEUE, SERVER_QUEUE, Part, is_step
from ..model.traffic import Summary
from .uncertainty import Bucket, Sample, sample_of

WAITS_BEFORE_APP = (PROXY_QUEUE, SERVER_QUEUE)

_MIN_INDEPENDENT_REQUESTS = 8  # What a scrape is worth at least, however long its queue.
# A scrape cannot show that speed swings, or that stalls come in bursts, so both are assumed. With
# less, benchmarks/compare_errors.py finds over 1% false failures.
_MIN_SCRAPE_DEPENDENCE = 12.0
_SECONDS_PER_SAMPLE = 0.05  # Of diagnosis, on a busy server.


class Extent(Enum):
    """How much of a request is compared. Both sides must cover the same."""

    TOTAL = "total"
    IN_APP = "in the app"
    IN_STEPS = "all steps"


class Side:
    """The samples of one summary."""

    def __init__(self, summary: Summary) -> None:
        self.summary = summary
        self.rows = {row.part: row for row in summary.rows}
        self.causes = {row.blame.cause: row for row in summary.causes()}
        self._waits = [self.rows[part] for part in WAITS_BEFORE_APP if part in self.rows]
        self.is_scrape = summary.history is None
        total = summary.total
        self.requests = (total and total.count) or summary.requests or 0
        self.has_shares = any(row.share is not None for row in summary.rows)
        # KServe times only its steps, and TorchServe's worker only its handler.
        self.total_name = total.name if total else Extent.IN_STEPS.value
        self.has_steps = any(is_step(row.part) and row.self_time for row in summary.rows)

    def seconds(self, *parts: Part) -> float:
        """Return what some parts add to the mean request."""
        return sum(self.rows[part].self_time or 0.0 for part in parts if part in self.rows)

    def whole(self, extent: Extent) -> Sample:
        """Return the times of whole requests."""
        total, history = self.summary.total, self.summary.history
        if extent is Extent.IN_STEPS or total is None:
            if history and history.in_steps.squares:
                return sample_of(history.in_steps)
            return self._sum_of_steps()
        if extent is Extent.TOTAL:
            return self._total
        if history:
            return sample_of(history.in_app)
        return self._from_buckets(self.requests, self._app_seconds, total.buckets)

    @property
    def _app_seconds(self) -> float:
        total = self.summary.total
        return ((total and total.mean) or 0.0) - self.seconds(*WAITS_BEFORE_APP)

    @cached_property
    def _total(self) -> Sample:
        total = self.summary.total
        if total is None:
            return Sample(self.requests, 0.0, 0.0)
        if self.summary.history:
            return replace(sample_of(self.summary.history.total), mean=total.mean or 0.0)
        sample = replace(
            self.whole(Extent.IN_APP), mean=total.mean or 0.0, variance=self._scrape_deviation**2
        )
        if self._waits and total.buckets and not total.histogram:  # Too long to leave out.
            longest = max(self._waits, key=lambda row: row.self_time or 0.0)
            rest = self.seconds(*WAITS_BEFORE_APP) - (longest.self_time or 0.0)
            buckets = self.durations(longest.part).buckets
            return replace(sample, waits=[(low, high + rest, n) for low, high, n in buckets])
        return sample

    @cached_property
    def _scrape_deviation(self) -> float:
        """The most that the total's standard deviation can be: a scrape has its waits apart."""
        total = self.summary.total
        in_app = _variance(self.requests, self._app_seconds, total.buckets if total else ())
        waits = (_variance(row.count or 0, row.mean or 0.0, row.buckets) for row in self._waits)
        return sum(map(sqrt, (in_app, *waits)))

    def _sum_of_steps(self) -> Sample:
        steps = [self.added_time(p) for p, row in self.rows.items() if is_step(p) and row.count]
        deviation = sum(each.variance**0.5 for each in steps)
        dependence = max((each.dependence for each in steps), default=1.0)
        return Sample(self.requests, sum(each.mean for each in steps), deviation**2, dependence)

    def durations(self, part: Part) -> Sample:
        """Return a part's durations, as the report shows them."""
        row = self.rows[part]
        if row.times:
            return sample_of(row.times)
        if row.buckets or row.histogram:
            return self._from_buckets(row.count or 0, row.mean or 0.0, row.buckets or row.histogram)
        return self._without_spread(row.mean or 0.0, (row.mean or 0.0) ** 2)

    def added_time(self, part: Part, *, nested: bool = False) -> Sample:
        """Return what a part adds to each request. With `nested`, the steps inside it count too."""
        row = self.rows.get(part)
        if row is None:
            return Sample(self.requests, 0.0, 0.0)
        sample = self.durations(part)
        if part is not SERVER_QUEUE:  # Where that was not measured, it is unknown and not zero.
            sample = self._per_request(sample)
        return sample if nested and is_step(part) else replace(sample, mean=row.self_time or 0.0)

    def cause(self, name: str) -> Sample:
        """Return what a cause adds to each request."""
        history = self.summary.history
        if name not in self.causes:
            return Sample(self.requests, 0.0, 0.0)
        seconds = self.causes[name].seconds
        times: Times | None = history.causes.get(name) if history else None
        if times is None:
            noise = _SECONDS_PER_SAMPLE * min(seconds, _SECONDS_PER_SAMPLE / 4)
            return self._without_spread(seconds, noise)
        sample = self._per_request(sample_of(times))
        scale = seconds / sample.mean if sample.mean else 1.0  # As the report scales its samples.
        return replace(sample, mean=seconds, variance=sample.variance * scale**2)

    def _per_request(self, sample: Sample) -> Sample:
        """Spread times over all requests, of which some had none, or several."""
        runs = sample.count / (self.requests or 1)
        variance = runs * sample.variance + runs * max(1 - runs, 0.0) * sample.mean**2
        dependence = sample.dependence
        if runs < 0.9:  # The requests that had any may have come in bursts.
            dependence = max(dependence, self._total.dependence)
        return Sample(self.requests, sample.mean * runs, variance, dependence, sample.degrees)

    def _without_spread(self, mean: float, noise: float) -> Sample:
        """Describe a mean with no distribution. It varies with the total, and by `noise` more."""
        total = self._total
        share = min(mean / total.mean, 1.0) if total.mean else 0.0
        variance = max(share * total.variance, noise)
        return Sample(self.requests, mean, variance, total.dependence, total.degrees)

    def _from_buckets(self, count: float, mean: float, buckets: Sequence[Bucket]) -> Sample:
        """Describe times whose order is unknown."""
        dependence = self._queue_dependence
        if buckets:  # With none, the spread that is assumed leaves as much room.
            # The least grows with the queue, whose estimate is too low if it has several workers.
            dependence = max(dependence, _MIN_SCRAPE_DEPENDENCE * sqrt(dependence))
        dependence = max(min(dependence, count / _MIN_INDEPENDENT_REQUESTS), 1.0)
        variance = _variance(count, mean, buckets)
        if buckets and (overflow := count - sum(each for *_, each in buckets)) >= 1:
            buckets = [*buckets, (buckets[-1][1], inf, overflow)]
        return Sample(count, mean, variance, dependence, count - 1, buckets)

    @cached_property
    def _queue_dependence(self) -> float:
        """Estimate how alike neighbours are, from the share of the time that requests wait."""
        total = self.summary.total
        if not (total and total.mean):
            return 1.0
        in_queues = self.seconds(*WAITS_BEFORE_APP, BEFORE_STEPS, QUEUE) / total.mean
        others = (*OWN_CAUSES, UNKNOWN)
        by_cause = sum(row.share for name, row in self.causes.items() if name not in others)
        waiting = min(max(in_queues, by_cause), 0.99)
        # A fixed number of clients share their delays. Random arrivals make a queue rise and fall
        # for much longer, as in the formula for M/M/1, but then its times also vary widely.
        at_random = min(waiting, self._scrape_deviation / total.mean)
        return max(1 / (1 - waiting), ((1 + at_random) / (1 - at_random)) ** 2)


def _variance(count: float, mean: float, buckets: Sequence[Bucket]) -> float:
    """Estimate a variance from buckets. With none, times are taken to vary by their mean."""
    if not (buckets and count):
        return mean**2
    squares = sum(
        each * (((low + high) / 2 - mean) ** 2 + (high - low) ** 2 / 12)
        for low, high, each in buckets
    )
    if (overflow := count - sum(each for *_, each in buckets)) >= 1:
        left_over = mean * count - sum(each * high for _, high, each in buckets)
        squares += overflow * (max(left_over / overflow, buckets[-1][1]) - mean) ** 2
    return squares / count

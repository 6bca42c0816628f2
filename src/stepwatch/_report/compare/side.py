"""One side of a comparison: a model's traffic, as statistics whose change can be bounded."""

from collections.abc import Container
from dataclasses import replace
from functools import cached_property
from math import sqrt

import numpy as np

from ..findings.capacity import Capacity, capacity_of
from ..model.causes import BEFORE_APP, WAITS, CauseSite
from ..model.parts import BEFORE_STEPS, QUEUE, SERVER_QUEUE, WAITS_BEFORE_APP, Part, is_step
from ..model.request import APP_SECONDS
from ..model.table import WITH_CAUSES, Quantity
from ..model.times import ExactTimes, Floats, Times
from ..model.traffic import Extent, Traffic
from . import autocorrelation
from .autocorrelation import INDEPENDENT
from .throughput import Throughput, throughput_of
from .uncertainty import SampleStatistics

_SECONDS_PER_SAMPLE = 0.05  # Of diagnosis, on a busy server.


def shows_loop_wait(traffic: Traffic) -> bool:
    """Tell whether diagnosis saw the wait at the server, where a blocked loop keeps requests."""
    return bool(traffic.causes) and any(each.part is SERVER_QUEUE for each in traffic.parts)


class Side:
    """The statistics of one model's traffic."""

    def __init__(self, traffic: Traffic) -> None:
        self.traffic, self.source = traffic, traffic.source
        self.parts = {each.part: each for each in traffic.parts}
        shares = traffic.causes.mean.shares() if traffic.causes else []
        self.causes = {each.site.cause: each for each in shares}
        self.requests = (traffic.total and traffic.total.count) or traffic.requests or 0
        self.has_shares = any(each.share is not None for each in traffic.parts)
        self.has_steps = any(is_step(each.part) and each.self_time for each in traffic.parts)
        self.names_functions = bool(
            traffic.causes and traffic.table and not traffic.causes.too_few_samples
        )
        self._waits = [self.parts[part] for part in WAITS_BEFORE_APP if part in self.parts]

    @cached_property
    def throughput(self) -> Throughput | None:
        return throughput_of(self.traffic.table)

    @property
    def requests_per_second(self) -> float | None:
        if self.throughput:
            return self.throughput.requests_per_second
        return self.capacity.requests_per_second if self.capacity else None

    @cached_property
    def capacity(self) -> Capacity | None:
        return capacity_of(self.traffic)

    @property
    def max_requests_per_second(self) -> float | None:
        return self.capacity.max_requests_per_second if self.capacity else None

    def seconds(self, *parts: Part) -> float:
        """Return what some parts add to the mean request."""
        return sum(self.parts[part].self_time or 0.0 for part in parts if part in self.parts)

    def whole(self, extent: Extent) -> SampleStatistics:
        """Return the times of whole requests."""
        traffic = self.traffic
        if extent is Extent.IN_STEPS or traffic.in_app is None:
            return self._statistics(traffic.in_steps) if traffic.in_steps else self._sum_of_steps()
        return self._total if extent is Extent.TOTAL else self._statistics(traffic.in_app)

    def durations(self, part: Part) -> SampleStatistics:
        """Return a part's durations, as the report shows them."""
        times = self.parts[part].times
        if times and times.ranks:
            return self._statistics(times)
        return self._from_mean(times.mean, times.variance) if times else self._from_mean(0.0, 0.0)

    def added_time(self, part: Part, *, nested: bool = False) -> SampleStatistics:
        """Return what a part adds to each request. With `nested`, the steps inside it count too."""
        if part not in self.parts:
            return SampleStatistics(self.requests, 0.0, 0.0)
        times = self.durations(part)
        if part is not SERVER_QUEUE:  # Where that was not measured, it is unknown and not zero.
            times = self._per_request(times)
        return times if nested and is_step(part) else replace(times, mean=self.seconds(part))

    def cause(self, name: str) -> SampleStatistics:
        """Return what a cause adds to each request."""
        if not (self.traffic.causes and name in self.causes):
            return SampleStatistics(self.requests, 0.0, 0.0)
        return self.sites({site for site in self.traffic.causes.mean.by_site if site.cause == name})

    def sites(self, sites: Container[CauseSite]) -> SampleStatistics:
        """Return what some causes and their code add to each request."""
        by_site = self.traffic.causes.mean.by_site if self.traffic.causes else {}
        if not (seconds := sum(each for site, each in by_site.items() if site in sites)):
            return SampleStatistics(self.requests, 0.0, 0.0)
        if (times := self._times_at(sites)) is None:
            # A request has a sample more or less by chance: a Bernoulli variance, of at most 1/4.
            sampling_variance = _SECONDS_PER_SAMPLE * min(seconds, _SECONDS_PER_SAMPLE / 4)
            return self._from_mean(seconds, sampling_variance)
        # The report scales the samples to fit the exact times.
        sampled = self._statistics(times)
        variance = sampled.variance * (seconds / sampled.mean) ** 2
        return SampleStatistics(sampled.count, seconds, variance, sampled.autocorrelation)

    def _times_at(self, sites: Container[CauseSite]) -> ExactTimes | None:
        """Return a time for each logged request, whose mean varies as the sites' estimate does.

        That estimate is the exact time in the app, times the sites' share of the samples. This is
        the usual linearization of such a ratio estimator. Without it, the chance of which requests
        were sampled would count as noise in a function that has all of the time.
        """
        if (table := self.traffic.table) is None:
            return None
        is_diagnosed = table.rows["detail"] == WITH_CAUSES
        weights, names = table.weight[is_diagnosed], table.names(Quantity.CAUSE)

        def column(quantity: Quantity, *names: object) -> Floats:
            return np.nan_to_num(table.column(quantity, *names)).compress(is_diagnosed)

        measured = [name for name in names if name[0] in BEFORE_APP]
        sampled = [name for name in names if name[0] not in BEFORE_APP]
        values = column(Quantity.CAUSE, *(name for name in measured if name[1] in sites))
        here = column(Quantity.CAUSE, *(name for name in sampled if name[1] in sites))
        if here.any():
            anywhere = column(Quantity.CAUSE, *sampled)
            in_app = column(Quantity.MEASURE, APP_SECONDS)
            share, scale = (
                np.sum(each * weights) / np.sum(anywhere * weights) for each in (here, in_app)
            )
            values = values + share * in_app + scale * (here - share * anywhere)
        seconds = float(np.sum(values * weights))
        return ExactTimes(values, weights, seconds) if seconds > 0 else None

    def _statistics(self, times: Times) -> SampleStatistics:
        count = times.count or self.requests
        if times.in_order:
            for_mean, for_ranks = autocorrelation.measured(*times.in_order)
        else:
            for_mean = for_ranks = autocorrelation.assumed(
                count, self._queue_time, has_buckets=bool(times.ranks)
            )
        return SampleStatistics(
            count, times.mean, times.variance, for_mean, times.ranks, rank_autocorrelation=for_ranks
        )

    @cached_property
    def _total(self) -> SampleStatistics:
        total, in_app = self.traffic.total, self.traffic.in_app
        if total is None or in_app is None:
            return SampleStatistics(self.requests, 0.0, 0.0)
        if self.source.lists_requests:
            return self._statistics(total)
        # A scrape has the waits before the app in histograms of their own.
        whole = replace(self._statistics(in_app), mean=total.mean, variance=self._deviation**2)
        if total.ranks or not self._waits:  # The waits are too short to change a percentile.
            return whole
        longest = max(self._waits, key=lambda each: each.self_time or 0.0)
        if not (ranks := self.durations(longest.part).ranks):
            return whole
        other_wait = self.seconds(*WAITS_BEFORE_APP) - self.seconds(longest.part)
        return replace(whole, wait_ranks=replace(ranks, highs=ranks.highs + other_wait))

    @cached_property
    def _deviation(self) -> float:
        """The most that a scrape's total can deviate: as if its terms were fully correlated."""
        terms = self.traffic.in_app, *(each.times for each in self._waits)
        return sum(sqrt(times.variance) for times in terms if times)

    @cached_property
    def _queue_time(self) -> float:
        if not (mean := self.traffic.mean):
            return 1.0
        by_part = self.seconds(*WAITS_BEFORE_APP, BEFORE_STEPS, QUEUE) / mean
        by_cause = sum(each.share for name, each in self.causes.items() if name in WAITS)
        return autocorrelation.time_in_queue(max(by_part, by_cause), self._deviation / mean)

    def _sum_of_steps(self) -> SampleStatistics:
        """Add the steps up, as if they were fully correlated, which gives the largest variance."""
        steps = [self.added_time(p) for p, each in self.parts.items() if is_step(p) and each.runs]
        deviation = sum(sqrt(each.variance) for each in steps)
        time = max((each.autocorrelation.time for each in steps), default=1.0)
        mean = sum(each.mean for each in steps)
        return SampleStatistics(self.requests, mean, deviation**2, INDEPENDENT._replace(time=time))

    def _per_request(self, times: SampleStatistics) -> SampleStatistics:
        """Spread times over all requests, of which some had none, or several."""
        runs = times.count / (self.requests or 1)
        # The law of total variance: that within runs, and that of whether a request has one.
        variance = runs * times.variance + runs * max(1 - runs, 0.0) * times.mean**2
        time = times.autocorrelation.time
        if runs < 0.9:  # The requests that had any may have come in bursts.
            time = max(time, self._total.autocorrelation.time)
        return SampleStatistics(
            self.requests, times.mean * runs, variance, times.autocorrelation._replace(time=time)
        )

    def _from_mean(self, mean: float, least_variance: float) -> SampleStatistics:
        """Describe a mean with no distribution, as having its share of the total's variance."""
        total = self._total
        share = min(mean / total.mean, 1.0) if total.mean else 0.0
        variance = max(share * total.variance, least_variance)
        return SampleStatistics(self.requests, mean, variance, total.autocorrelation)

"""What differed in each unusual period of a log, against the requests outside all such periods."""

from dataclasses import dataclass
from math import sqrt
from typing import NamedTuple

import numpy as np

from ..model.causes import UNKNOWN, CauseSite
from ..model.parts import OUTSIDE_STEPS, Part
from ..model.table import FAILURES, Mask, Quantity, RequestTable
from ..model.times import Ranks
from ..model.traffic import Traffic
from ..read.log_traffic import aggregate
from .comparison import ALPHA, RISE
from .functions import FunctionMatcher
from .periods import Period, find_periods
from .proportions import difference_bounds, proportion
from .throughput import throughput_of

_SLOWER_RATIO = 1.1
_MIN_EXPLAINED_SHARE = 0.3  # Of the mean's rise. A part or a cause with less is not named.
_NOTABLE_RATIO = 1.5  # For the rate, and for a value's median.
_MIN_REQUESTS_FOR_VALUE = 20
_RATE_Z_SCORE = 3


class Contrast(NamedTuple):
    """One figure in a period, and outside all periods."""

    during: float
    usual: float

    @property
    def rise(self) -> float:
        return self.during - self.usual

    @property
    def is_notable(self) -> bool:
        return max(self) >= _NOTABLE_RATIO * min(self) and min(self) >= 0 and self.rise != 0


@dataclass(frozen=True)
class Incident:
    """An unusual period. A finding is None if it did not differ, or the log does not tell.

    Attributes:
        mean: The requests' time, in seconds.
        failures: The share of requests that did not end well.
        rate: Requests a second.
        part, cause: That which grew most, and its seconds in the mean request.
        value: The name of the value whose median differs most, and that median.
    """

    period: Period
    requests: int
    mean: Contrast
    failures: Contrast | None
    rate: Contrast | None
    part: tuple[Part, Contrast] | None
    cause: tuple[CauseSite, Contrast] | None
    value: tuple[str, Contrast] | None


def find_incidents(traffic: Traffic) -> list[Incident]:
    """Return them in order of time. Only a log with times can have any."""
    if (table := traffic.table) is None or not (periods := find_periods(table)):
        return []
    is_usual = ~np.any([period.mask(table) for period in periods], axis=0)
    if not is_usual.any():
        return []

    def traffic_of(mask: Mask) -> Traffic:
        return aggregate(table.where(mask), traffic.source, traffic.model)

    usual, usual_rate = traffic_of(is_usual), _usual_rate(table.where(is_usual), periods)
    return [_incident(each, traffic_of(each.mask(table)), usual, usual_rate) for each in periods]


def _incident(period: Period, during: Traffic, usual: Traffic, usual_rate: float) -> Incident:
    mean, requests = Contrast(during.mean, usual.mean), during.requests or 0
    is_slower = mean.during > _SLOWER_RATIO * mean.usual
    least_rise = _MIN_EXPLAINED_SHARE * mean.rise
    return Incident(
        period,
        requests,
        mean,
        _failures(during, usual),
        _rate(period, requests, usual_rate),
        _grown_part(during, usual, least_rise) if is_slower else None,
        _grown_cause(during, usual, least_rise) if is_slower else None,
        _changed_value(during.table, usual.table) if during.table and usual.table else None,
    )


def _failures(during: Traffic, usual: Traffic) -> Contrast | None:
    inside, outside = proportion(during, FAILURES), proportion(usual, FAILURES)
    if inside and outside and difference_bounds(outside, inside, ALPHA)[0] > 0:
        return Contrast(inside.share, outside.share)
    return None


def _usual_rate(usual: RequestTable, periods: list[Period]) -> float:
    """Return the rate outside the periods, by closing up the time that they take."""
    rows = usual.rows.copy()
    for period in reversed(periods):
        is_later = rows["arrived_at"] > period.last_arrival
        rows["arrived_at"][is_later] -= period.last_arrival - period.start
    flow = throughput_of(RequestTable(rows, usual.cells, usual.columns))
    return flow.requests_per_second if flow else 0.0


def _rate(period: Period, requests: int, usual_rate: float) -> Contrast | None:
    seconds = period.end - period.start
    rate, expected = Contrast(requests / seconds, usual_rate), usual_rate * seconds
    is_chance = abs(requests - expected) < _RATE_Z_SCORE * sqrt(expected)  # As a Poisson count.
    return rate if usual_rate and rate.is_notable and not is_chance else None


def _grown_part(during: Traffic, usual: Traffic, least: float) -> tuple[Part, Contrast] | None:
    usually = {each.part: each.self_time or 0.0 for each in usual.parts}
    parts = [
        (each.part, Contrast(each.self_time or 0.0, usually.get(each.part, 0.0)))
        for each in during.parts
    ]
    grown = max(parts, key=lambda each: each[1].rise, default=None)
    if grown is None or grown[1].rise < least:
        return None
    return None if grown[0] is OUTSIDE_STEPS and not during.in_steps else grown


def _grown_cause(
    during: Traffic, usual: Traffic, least: float
) -> tuple[CauseSite, Contrast] | None:
    if not (during.causes and usual.causes) or usual.causes.too_few_samples:
        return None
    inside, outside = during.causes.mean, usual.causes.mean
    causes = {name: Contrast(each, outside.seconds(name)) for name, each in inside.by_cause.items()}
    cause = max(causes, key=lambda name: causes[name].rise, default=UNKNOWN)
    if cause == UNKNOWN or causes[cause].rise < least:
        return None
    return FunctionMatcher(outside, inside).changed_site(cause, RISE), causes[cause]


def _changed_value(during: RequestTable, usual: RequestTable) -> tuple[str, Contrast] | None:
    changed = []
    for name in during.names(Quantity.VALUE):
        inside, outside = (table.times(Quantity.VALUE, name) for table in (during, usual))
        if min(inside.count, outside.count) < _MIN_REQUESTS_FOR_VALUE:
            continue
        median = Contrast(inside.quantile(0.5), outside.quantile(0.5))
        if median.is_notable and _is_outside_quartiles(median.during, outside.ranks):
            changed.append((name, median))
    return min(changed, key=lambda each: min(each[1]) / max(each[1]), default=None)


def _is_outside_quartiles(value: float, ranks: Ranks) -> bool:
    return not ranks.quantile(0.25) <= value <= ranks.quantile(0.75)

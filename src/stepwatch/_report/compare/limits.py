"""Judges whether the data show that a limit of `--fail-if` is passed."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from enum import Enum, auto
from math import sqrt
from statistics import NormalDist
from typing import NamedTuple

from ..errors import CommandError
from ..model.causes import CAUSES
from ..model.limit import FailLimit
from ..model.parts import Part, Phase
from ..model.table import FAILURES
from ..model.traffic import Extent, Traffic
from .comparison import ALPHA, FALL, RISE, Comparison, SamplePair
from .proportions import difference_bounds, proportion
from .side import Side
from .uncertainty import MIN_REQUESTS, SampleStatistics, constant, requests_needed

_LIMIT_ALPHA = 0.05  # The chance that a figure which is just at its limit is taken to be past it.
_OUTCOMES = {"error": ("error",), "failure": FAILURES}
_CAPACITY_MARGIN = 0.05  # Capacity is inferred, so a part of its error never averages out.


class Obstacle(Enum):
    """What keeps a check from giving a result, or from being the whole truth."""

    NO_PERCENTILES = auto()
    TOO_FEW_REQUESTS = auto()
    NO_OUTCOMES = auto()
    NO_CAPACITY = auto()
    ON_ONE_SIDE = auto()
    WAIT_MOVED_IN = auto()
    WAIT_MOVED_OUT = auto()
    LOOP_WAS_HELD = auto()


class LimitCheck(NamedTuple):
    """What one limit found for one model. The figures are in the unit of the limit's amount."""

    limit: FailLimit
    traffic: Traffic
    result: str
    """One of "failed", "within", "unclear" and "no_data"."""
    estimate: float | None = None
    bound: float | None = None
    """The end of the figure's interval that is nearest to the limit, unless that is unclear."""
    obstacle: Obstacle | None = None


def check_comparisons(limits: list[FailLimit], comparisons: list[Comparison]) -> list[LimitCheck]:
    """Hold each comparison to each limit that applies to it."""
    applying = list(_applying(limits, [each.after for each in comparisons]))
    # Bonferroni's correction: each check is another chance of a false failure.
    alpha = ALPHA / (sum(limit.is_change for limit, _ in applying) or 1)
    return [
        _check_change(limit, comparisons[index], alpha)
        if limit.is_change
        else _check_side(limit, comparisons[index].after)
        for limit, index in applying
    ]


def check_new_models(limits: list[FailLimit], models: list[Traffic]) -> list[LimitCheck]:
    """Hold the models that only the later side has to the limits on errors and failures.

    Requests that fail before their first step can be logged under no model's name.
    """
    on_outcomes = [each for each in limits if each.figure in _OUTCOMES and not each.is_change]
    return check_traffic(on_outcomes, models) if models else []


def check_traffic(limits: list[FailLimit], models: list[Traffic]) -> list[LimitCheck]:
    """Hold each model of a report to each limit that applies to it."""
    for limit in limits:
        if limit.is_change:
            raise CommandError(
                f"{limit.text} limits a change, which takes stepwatch compare. The report takes "
                "limits such as 'p95>200ms'."
            )
    sides = [Side(traffic) for traffic in models if traffic.requests]
    return [_check_side(limit, sides[index]) for limit, index in _applying(limits, sides)]


def _applying(limits: list[FailLimit], sides: list[Side]) -> Iterator[tuple[FailLimit, int]]:
    """Yield each limit with the index of each side that has its target."""
    for limit in dict.fromkeys(limits):
        indexes = [index for index, side in enumerate(sides) if _has_target(side, limit)]
        if not indexes:
            names = sorted({name for side in sides for name in (*_parts(side), *side.causes)})
            names = [name for name in names if not name.startswith("(")]  # These have two names.
            near = get_close_matches(limit.target or "", names) or names[:10]
            raise CommandError(
                f"cannot check {limit.text}: no model has a step or cause of that name."
                + f" Try: {', '.join(near)}." * bool(near)
            )
        yield from ((limit, index) for index in indexes)


def _parts(side: Side) -> dict[str, Part]:
    """Return a side's parts by the names that limits have for them. A step wins a clash."""
    phases: dict[str, Part] = {part.kind: part for part in side.parts if isinstance(part, Phase)}
    return phases | {str(part): part for part in side.parts}


def _has_target(side: Side, limit: FailLimit) -> bool:
    if limit.target in (None, "total") or limit.target in _parts(side):
        return True
    return bool(side.causes) and limit.target in CAUSES  # A cause with no time counts too.


def _target_times(side: Side, limit: FailLimit) -> SampleStatistics:
    if part := _parts(side).get(limit.target or ""):
        return side.durations(part)
    return side.cause(limit.target) if limit.target in CAUSES else side.whole(Extent.TOTAL)


def _target_pair(comparison: Comparison, limit: FailLimit) -> SamplePair | None:
    if part := _parts(comparison.after).get(limit.target or ""):
        is_new = part not in comparison.before.parts and part in comparison.parts
        if is_new and limit.quantile is None:
            return comparison.added_time(part)
        return comparison.durations(part)
    if limit.target in CAUSES:
        return comparison.cause(limit.target) if comparison.causes else None
    return comparison.whole


def _check_side(limit: FailLimit, side: Side) -> LimitCheck:
    if limit.figure == "time":
        return _check_time(limit, side)
    if limit.figure == "capacity":
        return _check_capacity(limit, [side])
    return _check_share(limit, [side])


def _check_change(limit: FailLimit, comparison: Comparison, alpha: float) -> LimitCheck:
    """`alpha` is the risk at which a figure must have changed at all, for the limit to fail."""
    if limit.figure == "time":
        return _check_time_change(limit, comparison, alpha)
    if limit.figure == "capacity":
        return _check_capacity(limit, comparison.sides)
    return _check_share(limit, comparison.sides, alpha)


def _check_share(limit: FailLimit, sides: Sequence[Side], alpha: float = ALPHA) -> LimitCheck:
    """Check the share of errors or failures of one side, or its rise between two."""
    traffic = sides[-1].traffic
    shares = [
        share for side in sides if (share := proportion(side.traffic, _OUTCOMES[limit.figure]))
    ]
    if len(shares) < len(sides):
        return LimitCheck(limit, traffic, "no_data", obstacle=Obstacle.NO_OUTCOMES)
    if limit.is_change:
        before, after = shares
        estimate = after.share - before.share
        low, high = difference_bounds(before, after, _LIMIT_ALPHA)
        is_clear = difference_bounds(before, after, alpha)[0] > 0
    else:
        estimate, (low, high), is_clear = shares[0].share, shares[0].bounds(_LIMIT_ALPHA), True
    if low > limit.amount and is_clear:
        return LimitCheck(limit, traffic, "failed", estimate, low)
    if high <= limit.amount:
        return LimitCheck(limit, traffic, "within", estimate, high)
    if min(side.requests for side in sides) < MIN_REQUESTS:
        return LimitCheck(limit, traffic, "no_data", obstacle=Obstacle.TOO_FEW_REQUESTS)
    return LimitCheck(limit, traffic, "unclear", estimate)


def _check_capacity(limit: FailLimit, sides: Sequence[Side]) -> LimitCheck:
    """Check the capacity of one side, or its change between two."""
    traffic = sides[-1].traffic
    rates = [rate for side in sides if (rate := side.max_requests_per_second)]
    if len(rates) < len(sides):
        return LimitCheck(limit, traffic, "no_data", obstacle=Obstacle.NO_CAPACITY)
    if min(side.requests for side in sides) < MIN_REQUESTS:
        return LimitCheck(limit, traffic, "no_data", obstacle=Obstacle.TOO_FEW_REQUESTS)
    # Capacity follows from the mean of a need, whose deviation is taken to be as large as it is.
    relative_error = sqrt(sum(1 / side.requests for side in sides))
    factor = 1 + _CAPACITY_MARGIN + NormalDist().inv_cdf(1 - _LIMIT_ALPHA) * relative_error
    origin = rates[0] if limit.is_change else 0.0
    estimate, low, high = (
        (rates[-1] * each - origin) / (origin if limit.is_relative else 1)
        for each in (1, 1 / factor, factor)
    )
    if high < limit.amount:
        return LimitCheck(limit, traffic, "failed", estimate, high)
    if low >= limit.amount:
        return LimitCheck(limit, traffic, "within", estimate, low)
    return LimitCheck(limit, traffic, "unclear", estimate)


def _check_time(limit: FailLimit, side: Side) -> LimitCheck:
    traffic, pair = side.traffic, SamplePair(constant(limit.amount), _target_times(side, limit))
    if obstacle := _missing_data(pair, limit):
        return LimitCheck(limit, traffic, "no_data", obstacle=obstacle)
    change = pair.change(limit.quantile, _LIMIT_ALPHA)
    low, high = (limit.amount + each for each in change.interval[:2])
    if low > limit.amount:
        return LimitCheck(limit, traffic, "failed", change.after, low)
    if traffic.loop and traffic.loop.was_held and not side.causes:
        obstacle = Obstacle.LOOP_WAS_HELD
    if high <= limit.amount:
        return LimitCheck(limit, traffic, "within", change.after, max(high, 0.0), obstacle)
    return LimitCheck(limit, traffic, "unclear", change.after, obstacle=obstacle)


def _check_time_change(limit: FailLimit, comparison: Comparison, alpha: float) -> LimitCheck:
    traffic, pair = comparison.after.traffic, _target_pair(comparison, limit)
    if pair is None:
        return LimitCheck(limit, traffic, "no_data", obstacle=Obstacle.ON_ONE_SIDE)
    if obstacle := _missing_data(pair, limit):
        return LimitCheck(limit, traffic, "no_data", obstacle=obstacle)
    change = pair.change(limit.quantile, _LIMIT_ALPHA)
    low, high = change.interval[2:] if limit.is_relative else change.interval[:2]
    if pair.moved_wait == RISE and high > limit.amount:
        return LimitCheck(limit, traffic, "unclear", obstacle=Obstacle.WAIT_MOVED_IN)
    if pair.moved_wait == FALL and low <= limit.amount:
        return LimitCheck(limit, traffic, "unclear", obstacle=Obstacle.WAIT_MOVED_OUT)
    estimate = change.relative if limit.is_relative else change.seconds
    if high <= limit.amount:
        return LimitCheck(limit, traffic, "within", estimate, high)
    if low > limit.amount and pair.change(limit.quantile, alpha).direction == RISE:
        return LimitCheck(limit, traffic, "failed", estimate, low)
    return LimitCheck(limit, traffic, "unclear", estimate)


def _missing_data(pair: SamplePair, limit: FailLimit) -> Obstacle | None:
    if limit.quantile is not None and not pair.has_quantiles:
        return Obstacle.NO_PERCENTILES
    if min(pair.before.count, pair.after.count) < requests_needed(limit.quantile):
        return Obstacle.TOO_FEW_REQUESTS
    return None

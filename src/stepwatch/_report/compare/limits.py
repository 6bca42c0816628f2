"""Judges whether the data show that a limit of `--fail-if` is passed."""

from collections.abc import Iterator
from difflib import get_close_matches
from enum import Enum, auto
from typing import NamedTuple

from ..errors import CommandError
from ..model.causes import CAUSES
from ..model.limit import TimeLimit
from ..model.parts import Part, Phase
from ..model.traffic import Extent, Traffic
from .comparison import ALPHA, FALL, RISE, Comparison, SamplePair
from .side import Side
from .uncertainty import SampleStatistics, constant, requests_needed

_LIMIT_ALPHA = 0.05  # The chance that a figure which is just at its limit is taken to be past it.


class Obstacle(Enum):
    """What keeps a check from giving a result, or from being the whole truth."""

    NO_PERCENTILES = auto()
    TOO_FEW_REQUESTS = auto()
    ON_ONE_SIDE = auto()
    WAIT_MOVED_IN = auto()
    WAIT_MOVED_OUT = auto()
    LOOP_WAS_HELD = auto()


class LimitCheck(NamedTuple):
    """What one limit found for one model. The figures are in the unit of the limit's amount."""

    limit: TimeLimit
    traffic: Traffic
    result: str
    """One of "failed", "within", "unclear" and "no_data"."""
    estimate: float | None = None
    bound: float | None = None
    """The least that the figure can be if it failed, and the most if it is within the limit."""
    obstacle: Obstacle | None = None


def check_comparisons(limits: list[TimeLimit], comparisons: list[Comparison]) -> list[LimitCheck]:
    """Hold each comparison to each limit that applies to it."""
    applying = list(_applying(limits, [each.after for each in comparisons]))
    # Bonferroni's correction: each check is another chance of a false failure.
    alpha = ALPHA / (sum(limit.is_change for limit, _ in applying) or 1)
    return [
        _check_change(limit, comparisons[index], alpha)
        if limit.is_change
        else _check_time(limit, comparisons[index].after)
        for limit, index in applying
    ]


def check_traffic(limits: list[TimeLimit], models: list[Traffic]) -> list[LimitCheck]:
    """Hold each model of a report to each limit that applies to it."""
    for limit in limits:
        if limit.is_change:
            raise CommandError(
                f"{limit.text} limits a change, which takes stepwatch compare. The report takes "
                "limits such as 'p95>200ms'."
            )
    sides = [Side(traffic) for traffic in models if traffic.requests]
    return [_check_time(limit, sides[index]) for limit, index in _applying(limits, sides)]


def _applying(limits: list[TimeLimit], sides: list[Side]) -> Iterator[tuple[TimeLimit, int]]:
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


def _has_target(side: Side, limit: TimeLimit) -> bool:
    if limit.target in (None, "total") or limit.target in _parts(side):
        return True
    return bool(side.causes) and limit.target in CAUSES  # A cause with no time counts too.


def _target_times(side: Side, limit: TimeLimit) -> SampleStatistics:
    if part := _parts(side).get(limit.target or ""):
        return side.durations(part)
    return side.cause(limit.target) if limit.target in CAUSES else side.whole(Extent.TOTAL)


def _target_pair(comparison: Comparison, limit: TimeLimit) -> SamplePair | None:
    if part := _parts(comparison.after).get(limit.target or ""):
        is_new = part not in comparison.before.parts and part in comparison.parts
        if is_new and limit.quantile is None:
            return comparison.added_time(part)
        return comparison.durations(part)
    if limit.target in CAUSES:
        return comparison.cause(limit.target) if comparison.causes else None
    return comparison.whole


def _check_time(limit: TimeLimit, side: Side) -> LimitCheck:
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


def _check_change(limit: TimeLimit, comparison: Comparison, alpha: float) -> LimitCheck:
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


def _missing_data(pair: SamplePair, limit: TimeLimit) -> Obstacle | None:
    if limit.quantile is not None and not pair.has_quantiles:
        return Obstacle.NO_PERCENTILES
    if min(pair.before.count, pair.after.count) < requests_needed(limit.quantile):
        return Obstacle.TOO_FEW_REQUESTS
    return None

"""The limits of `--fail-if`: reading them, and judging whether the data show that one is passed."""

import re
from argparse import ArgumentTypeError
from collections.abc import Iterator
from difflib import get_close_matches
from typing import NamedTuple

from ..errors import CommandError
from ..formatting import duration
from ..model.causes import ACTIVITIES
from ..model.parts import Part, Phase
from ..model.traffic import Summary
from ..wording.compare import signed_duration, signed_percent
from .comparison import FALL, RISE, RISK, Comparison, Pair
from .side import Extent, Side
from .uncertainty import Sample, constant, requests_needed

FAILED_STATUS = 3

_LIMIT_RISK = 0.05  # That a figure which is just at its limit is taken to be past it.
_SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6}
_LIMIT = re.compile(
    r"(?:(?P<target>.+?)\s*[.:\s]\s*)??(?P<statistic>mean|median|p\d{1,2}(?:\.\d{1,4})?)\s*>=?\s*"
    r"(?P<plus>\+?)\s*(?P<number>\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})\s*(?P<unit>%|[muµμ]?s)",
    re.IGNORECASE,
)
_SEVERAL = r">\s*\+?[\d.]+\s*(%|[mu]?s).*(mean|median|p\d).*>"
# For a limit that is not understood, the first pattern that is found gives the hint.
_HINTS = {
    r"^[\w.: -]*$": "Put it in quotes, or the shell takes the > away.",
    r"^['\"“]": "The quotes have become part of it. Leave them out, or on Windows use double ones.",
    _SEVERAL: "Give each limit its own --fail-if.",
    r"<|>\s*-": "A limit says when to fail, so it has > and the most that is allowed.",
    r"^(?!(.*[.:\s])?(mean|median|p\d\d?(\.\d+)?)\s*>).*>": (
        "Just before the > comes mean, median, or a percentile such as p95 or p99.9."
    ),
    r">=?\s*\+?\s*[\d.]+\s*[a-z]*$": "The number needs a unit: %, s, ms or us.",
}


class Limit(NamedTuple):
    """One `--fail-if`.

    Attributes:
        target: A step, another part or a cause. None is the whole request.
        quantile: None is the mean.
        amount: A fraction if `is_relative`, and else seconds.
        is_change: Whether it limits the rise from before to after, and not the time itself.
    """

    text: str
    target: str | None
    quantile: float | None
    amount: float
    is_change: bool
    is_relative: bool


class Check(NamedTuple):
    """What one limit found for one model."""

    limit: Limit
    summary: Summary
    result: str
    """One of "failed", "within", "unclear" and "no_data"."""
    reason: str

    def sentence(self) -> str:
        opening = {"failed": "FAILED", "within": "Within", "unclear": "Unclear"}
        label = opening.get(self.result, "Not checked")
        return f"{label}: {self.limit.text} for {self.summary.title()}. {self.reason}"


def parse_limit(text: str) -> Limit:
    """Read a limit such as p95>+5%, predict.mean>+2ms or p99>1s, for argparse."""
    text = text.strip()
    found = _LIMIT.fullmatch(text) if len(text) < 500 else None
    if not found or re.search(_SEVERAL, text, re.IGNORECASE):
        end = text[-100:].lower()
        hint = next((f" {each}" for key, each in _HINTS.items() if re.search(key, end)), "")
        raise ArgumentTypeError(
            f"{text[:100]!r} is no limit such as 'p95>+5%', 'predict.mean>+2ms' or 'p99>1s'.{hint}"
        )
    statistic, unit = found["statistic"].lower().replace("median", "p50"), found["unit"].lower()
    quantile = None if statistic == "mean" else float(statistic[1:]) / 100
    if quantile == 0:
        raise ArgumentTypeError("a percentile must be above 0.")
    is_relative = unit == "%"
    amount = float(found["number"]) * _SECONDS_PER_UNIT.get(unit, 0.01)
    is_change = is_relative or bool(found["plus"])
    return Limit(text, found["target"], quantile, amount, is_change, is_relative)


def check_comparisons(limits: list[Limit], comparisons: list[Comparison]) -> list[Check]:
    """Hold each comparison to each limit that applies to it."""
    applying = list(_applying(limits, [each.after for each in comparisons]))
    # Each check is another chance of a false failure, so they share one risk.
    risk = RISK / (sum(limit.is_change for limit, _ in applying) or 1)
    return [
        _check_change(limit, comparisons[index], risk)
        if limit.is_change
        else _check_time(limit, comparisons[index].after)
        for limit, index in applying
    ]


def check_summaries(limits: list[Limit], summaries: list[Summary]) -> list[Check]:
    """Hold each model of a report to each limit that applies to it."""
    for limit in limits:
        if limit.is_change:
            raise CommandError(
                f"{limit.text} limits a change, which takes stepwatch compare. The report takes "
                "limits such as 'p95>200ms'."
            )
    sides = [Side(summary) for summary in summaries if summary.requests]
    return [_check_time(limit, sides[index]) for limit, index in _applying(limits, sides)]


def exit_status(checks: list[Check]) -> int:
    """Return 3 if a limit is passed. Raises CommandError for one that could never have failed."""
    if any(check.result == "failed" for check in checks):
        return FAILED_STATUS
    judged = {check.limit for check in checks if check.result != "no_data"}
    for check in checks:
        if check.limit not in judged:
            raise CommandError(f"cannot check {check.limit.text}. {check.reason}")
    return 0


def _applying(limits: list[Limit], sides: list[Side]) -> Iterator[tuple[Limit, int]]:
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
    phases: dict[str, Part] = {part.kind: part for part in side.rows if isinstance(part, Phase)}
    return phases | {str(part): part for part in side.rows}


def _has_target(side: Side, limit: Limit) -> bool:
    if limit.target in (None, "total") or limit.target in _parts(side):
        return True
    return bool(side.causes) and limit.target in ACTIVITIES  # A cause with no time counts too.


def _sample(side: Side, limit: Limit) -> Sample:
    if part := _parts(side).get(limit.target or ""):
        return side.durations(part)
    return side.cause(limit.target) if limit.target in ACTIVITIES else side.whole(Extent.TOTAL)


def _pair(comparison: Comparison, limit: Limit) -> Pair | None:
    if part := _parts(comparison.after).get(limit.target or ""):
        is_new = part not in comparison.before.rows and part in comparison.parts
        if is_new and limit.quantile is None:
            return comparison.added_time(part)
        return comparison.durations(part)
    if limit.target in ACTIVITIES:
        return comparison.cause(limit.target) if comparison.causes else None
    return comparison.whole


def _check_time(limit: Limit, side: Side) -> Check:
    pair = Pair(constant(limit.amount), _sample(side, limit))
    if reason := _why_no_data(pair, limit):
        return Check(limit, side.summary, "no_data", reason)
    change = pair.change(limit.quantile, _LIMIT_RISK)
    low, high = (limit.amount + each for each in change.interval[:2])
    result = "failed" if low > limit.amount else "within" if high <= limit.amount else "unclear"
    value = "" if change.after is None else duration(change.after)
    bound = "" if result == "unclear" else duration(low if result == "failed" else max(high, 0.0))
    reason = _reason("It is", value, result, bound)
    evidence = side.summary.evidence
    if result != "failed" and evidence and evidence.loop_was_held and not side.causes:
        reason += " But the event loop was held, so clients may have waited longer."
    return Check(limit, side.summary, result, reason)


def _check_change(limit: Limit, comparison: Comparison, risk: float) -> Check:
    summary, pair = comparison.after.summary, _pair(comparison, limit)
    if pair is None:
        return Check(limit, summary, "no_data", "The two sides do not both have these times.")
    if reason := _why_no_data(pair, limit):
        return Check(limit, summary, "no_data", reason)
    change = pair.change(limit.quantile, _LIMIT_RISK)
    low, high = change.interval[2:] if limit.is_relative else change.interval[:2]
    if pair.moved_wait == RISE and high > limit.amount:
        reason = "A wait that a blocked event loop kept outside the app has moved into this time."
        return Check(limit, summary, "unclear", reason)
    if pair.moved_wait == FALL and low <= limit.amount:
        reason = "A blocked event loop now keeps requests waiting outside this time."
        return Check(limit, summary, "unclear", reason)
    is_clear = pair.change(limit.quantile, risk).direction == RISE
    result = "failed" if is_clear and low > limit.amount else "unclear"
    result = "within" if high <= limit.amount else result
    show = signed_percent if limit.is_relative else signed_duration
    value = change.relative if limit.is_relative else change.seconds
    bound = "" if result == "unclear" else show(low if result == "failed" else high)
    reason = _reason("The change is", "" if value is None else show(value), result, bound)
    return Check(limit, summary, result, reason)


def _why_no_data(pair: Pair, limit: Limit) -> str:
    if limit.quantile is not None and not (pair.before.buckets and pair.after.buckets):
        return "The source has no percentiles for this. Limit the mean."
    if min(pair.before.count, pair.after.count) < (needed := requests_needed(limit.quantile)):
        return f"It takes at least {needed:,} requests."
    return ""


def _reason(opening: str, value: str, result: str, bound: str) -> str:
    if result == "unclear":
        estimate = f"{opening} {value}, but the" if value else "The"
        return f"{estimate} data do not show on which side of the limit the truth lies."
    bound = f"at {'least' if result == 'failed' else 'most'} {bound}"
    return f"{opening} {value}, and {bound}." if value else f"{opening} {bound}."

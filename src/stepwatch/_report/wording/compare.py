"""The sentences for comparisons and limits."""

from math import inf

from ..compare.comparison import RISE, Change, Comparison, FunctionChange, RateChange
from ..compare.limits import LimitCheck, Obstacle
from ..compare.pairing import Pairing
from ..compare.uncertainty import MIN_REQUESTS, requests_needed
from ..compare.verdict import ChangeVerdict, Explanation
from ..formatting import duration, number, percent, pluralize
from ..model.parts import OUTSIDE_STEPS
from ..model.traffic import MIN_REQUESTS_TO_EXPLAIN_TAIL, Extent
from . import notes, terms
from .terms import CAUSE_WORDS, HOW_TO_DIAGNOSE

_MANY_TIMES = 9.995  # A rise of 1,000% or more is not given in percent.
_NOTABLE_LOAD_CHANGE = 0.1  # A rate that differs by less is only in the table.
_EXTENTS = {Extent.IN_APP: " in the app", Extent.IN_STEPS: " of all steps"}
_RESULTS = {"failed": "FAILED", "within": "Within", "unclear": "Unclear", "no_data": "Not checked"}
_OBSTACLES = {
    Obstacle.NO_PERCENTILES: "The source has no percentiles for this. Limit the mean.",
    Obstacle.NO_OUTCOMES: "A source does not tell how its requests ended.",
    Obstacle.NO_CAPACITY: (
        "A source does not tell the capacity. That takes diagnosis, and a known size for whatever "
        "requests wait for."
    ),
    Obstacle.ON_ONE_SIDE: "The two sides do not both have these times.",
    Obstacle.WAIT_MOVED_IN: (
        "A wait that a blocked event loop kept outside the app has moved into this time."
    ),
    Obstacle.WAIT_MOVED_OUT: "A blocked event loop now keeps requests waiting outside this time.",
}


def signed_percent(fraction: float | None) -> str:
    if fraction is None or fraction == inf:
        return ""
    if fraction >= _MANY_TIMES:
        return f"{1 + fraction:,.0f}x"
    return f"{fraction:+.0%}" if abs(fraction) >= 0.0995 else f"{fraction:+.1%}"


def signed_duration(seconds: float) -> str:
    return ("-" if seconds < 0 else "+") + duration(abs(seconds))


def interval(change: Change) -> str:
    """Return a change's interval: in percent, or in time if the earlier figure is about zero."""
    low, high, relative_low, relative_high = change.interval
    if -inf < low and high < inf:
        if change.before == 0 or change.after == 0 or relative_high >= _MANY_TIMES:
            return f"{signed_duration(low)} to {signed_duration(high)}"
        return f"{signed_percent(relative_low)} to {signed_percent(relative_high)}"
    if -inf < low:
        return f"at least {signed_duration(low)}"
    return f"at most {signed_duration(high)}" if high < inf else "unbounded"


def rate_interval(rate: RateChange) -> str:
    low, high = rate.interval
    return f"{signed_percent(low)} to {signed_percent(high)}" if high < inf else "unbounded"


def function_label(function: FunctionChange) -> str:
    """Return a function's name in a table, as in "forward (model.py:41), new"."""
    name = terms.function(function.site, quote="")
    return ", ".join(filter(None, [name, function.key.wait or function.status]))


def title(comparison: Comparison) -> str:
    before, after = (terms.title(side.traffic) for side in comparison.sides)
    return before if before == after else f"{before} → {after}"


def unpaired(pairing: Pairing) -> list[str]:
    return [
        f"Not compared, because only the {name} side has it: {terms.title(traffic)}."
        for name, models in (("before", pairing.only_before), ("after", pairing.only_after))
        for traffic in models
    ]


def general_notes(comparisons: list[Comparison]) -> list[str]:
    has_order = all(side.source.lists_requests for each in comparisons for side in each.sides)
    return [notes.DRIFT] if has_order else [notes.NO_ORDER_IN_SCRAPE, notes.DRIFT]


def verdict(comparison: Comparison, found: ChangeVerdict) -> str:
    sentences = [_result(comparison, found), _explanation(comparison, found)]
    if found.site and comparison.causes[found.site.cause].direction:
        sentences.append(_changed_cause(found.site.cause, comparison.causes[found.site.cause]))
    sentences += map(_changed_function, found.functions)
    if comparison.rate:
        sentences.append(_changed_rate(comparison.rate))
    if shares := comparison.failure_shares():
        before, after = map(percent, shares)
        sentences.append(f"The share of requests that failed went from {before} to {after}.")
    return " ".join(filter(None, sentences))


def _result(comparison: Comparison, found: ChangeVerdict) -> str:
    if found.explanation is Explanation.TOO_FEW_REQUESTS:
        fewest = min(side.requests for side in comparison.sides)
        return f"Cannot tell: one side has {fewest} of the {MIN_REQUESTS} requests it takes."
    if found.explanation is Explanation.HIDDEN_WAIT:
        before = duration(comparison.whole.before.mean)
        after = duration(comparison.whole.after.mean)
        return (
            f"Cannot tell: the mean in the app went from {before} to {after}, but "
            f"{comparison.blocked_side}, a blocked event loop seems to have kept requests waiting "
            "outside the app, where they were not timed. To compare what clients saw, "
            f"{HOW_TO_DIAGNOSE}, on both sides."
        )
    changes = ", but ".join(_went(comparison, each) for each in found.statistics or ["mean"])
    return f"{found.result.replace('_', ' ').capitalize()}: {changes}."


def _went(comparison: Comparison, statistic: str) -> str:
    change = comparison.totals[statistic]
    name = ("the mean" if statistic == "mean" else statistic) + _EXTENTS.get(comparison.extent, "")
    if change.before is None or change.after is None:
        return f"{name} changed by {interval(change)}"
    return (
        f"{name} went from {duration(change.before)} to {duration(change.after)} "
        f"({signed_percent(change.relative) or 'new'}; {interval(change)})"
    )


def _explanation(comparison: Comparison, found: ChangeVerdict) -> str:
    changed = [(terms.part_name(part), signed_duration(each)) for part, each in found.changed_parts]
    has_steps = any(side.has_steps for side in comparison.sides)
    match found.explanation, changed:
        case Explanation.LOOP_CHANGED, _:
            state = "no longer" if comparison.moved_wait == RISE else "now"
            return f"The event loop is {state} blocked."
        case Explanation.PARTS_CHANGED, _:
            names = " and ".join(f"{name} ({seconds})" for name, seconds in changed)
            return f"Within it, {names} did change."
        case Explanation.ONE_PART, _ if found.part is OUTSIDE_STEPS and not has_steps:
            return ""  # That part is then the whole time in the app.
        case Explanation.ONE_PART, [(name, seconds)]:
            return f"{terms.capitalized(name)} explains it, with {seconds}."
        case Explanation.STEP_AND_QUEUE, [(step, seconds), (queue, queue_seconds)]:
            return (
                f"{step} explains it, with {seconds}, which a queue magnifies: {queue} changed by "
                f"{queue_seconds}."
            )
        case Explanation.LARGEST_OF_SEVERAL, [(name, seconds)]:
            return f"No one part explains it; {name} has most, {seconds}."
        case Explanation.NO_CLEAR_PART, _:
            return "No one part clearly explains it."
        case Explanation.PART_IN_TAIL, [(name, seconds)]:
            return f"In the slowest 1%, {name} changed most: {seconds}."
        case Explanation.TAIL_UNKNOWN, _:
            return (
                f"Only logs of at least {MIN_REQUESTS_TO_EXPLAIN_TAIL} requests tell which part "
                "changed in the tail."
            )
    return ""


def _changed_cause(cause: str, change: Change) -> str:
    seconds = duration(abs(change.seconds or 0.0))
    more = "more" if change.direction == RISE else "less"
    return f"About {seconds} {more} is spent {CAUSE_WORDS[cause].activity}."


def _changed_function(function: FunctionChange) -> str:
    name, change = terms.function(function.site), function.change
    before, after = duration(change.before or 0.0), duration(change.after or 0.0)
    if function.key.wait:
        spent = f"{CAUSE_WORDS[function.key.wait].activity} {terms.where_spent(function.site)}"
        return f"The time spent {spent} went from about {before} to {after}."
    if function.status == "new":
        return f"{name} is new, and takes about {after}."
    if function.status == "gone":
        return f"{name} is gone, and took about {before}."
    return f"{name} went from about {before} to {after}."


def _changed_rate(rate: RateChange) -> str:
    went = f"went from {number(rate.before)} to {number(rate.after)}"
    if rate.speed_direction and rate.clients:
        clients = pluralize(max(round(rate.clients), 1), "request")
        return (
            f"With about {clients} open at all times on both sides, requests a second {went} "
            f"({signed_percent(rate.relative)})."
        )
    if rate.direction and not rate.clients and abs(rate.relative) >= _NOTABLE_LOAD_CHANGE:
        return (
            f"Requests a second {went}. That may be the load and not the server, since the data "
            "do not show the same fixed number of clients."
        )
    return ""


def check(found: LimitCheck) -> str:
    model = terms.title(found.traffic)
    return f"{_RESULTS[found.result]}: {found.limit.text} for {model}. {check_reason(found)}"


def check_reason(found: LimitCheck) -> str:
    limit = found.limit
    if found.obstacle in _OBSTACLES:
        return _OBSTACLES[found.obstacle]
    if found.obstacle is Obstacle.TOO_FEW_REQUESTS:
        return f"It takes at least {requests_needed(limit.quantile):,} requests."

    def figure(value: float) -> str:
        if limit.is_relative:
            return signed_percent(value)
        sign = ("-" if value < 0 else "+") * limit.is_change
        if limit.figure == "capacity":
            return f"{sign}{number(abs(value))}/s"
        if limit.figure != "time":
            return f"{sign}{number(100 * abs(value))}%" + " of all requests" * limit.is_change
        return signed_duration(value) if limit.is_change else duration(value)

    opening = "The change is" if limit.is_change else "It is"
    estimate = "" if found.estimate is None else figure(found.estimate)
    if found.bound is None:
        reason = f"{opening} {estimate}, but the" if estimate else "The"
        reason += " data do not show on which side of the limit the truth lies."
    else:
        is_lower_bound = (found.result == "failed") != (limit.figure == "capacity")
        bound = f"at {'least' if is_lower_bound else 'most'} {figure(found.bound)}"
        reason = f"{opening} {estimate}, and {bound}." if estimate else f"{opening} {bound}."
    if found.obstacle is Obstacle.LOOP_WAS_HELD:
        reason += " But the event loop was held, so clients may have waited longer."
    return reason

"""Puts changes into words, and decides the verdict of a comparison."""

from math import inf
from typing import NamedTuple

from ..compare.comparison import CONFIDENCE, FALL, RISE, Change, Comparison
from ..compare.side import WAITS_BEFORE_APP, Extent
from ..compare.uncertainty import MIN_REQUESTS
from ..formatting import duration, milliseconds, percent
from ..model.causes import ACTIVITIES, HOW_TO_DIAGNOSE, Blame
from ..model.parts import BEFORE_STEPS, QUEUE, Part, is_step, subject

COLUMNS = ("before", "after", "change", "%", f"{CONFIDENCE:.0%} interval", "")
DRIFT_NOTE = (
    "Intervals cover chance within these two runs. They cannot know of drift between runs: another "
    "machine, load, input or temperature. To see how large that is, compare two runs of one build."
)
ORDER_NOTE = (
    "A scrape does not keep the order of requests, so its intervals assume that neighbours are "
    "much alike. A log measures that, and can often show a smaller change."
)

_MANY_TIMES = 9.995  # A rise of 1,000% or more is not given in percent.
_QUEUES = (*WAITS_BEFORE_APP, BEFORE_STEPS, QUEUE)


class Verdict(NamedTuple):
    """The answer to "has it changed?", and the part and the cause that explain it, if any."""

    result: str
    """One of "slower", "faster", "mixed", "no_clear_change" and "cannot_tell"."""
    sentence: str
    part: Part | None = None
    blame: Blame | None = None


def signed_percent(fraction: float | None) -> str:
    if fraction is None or fraction == inf:
        return ""
    if fraction >= _MANY_TIMES:
        return f"{1 + fraction:,.0f}x"
    return f"{fraction:+.0%}" if abs(fraction) >= 0.0995 else f"{fraction:+.1%}"


def signed_milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return ("-" if seconds < 0 else "+") + milliseconds(abs(seconds))


def signed_duration(seconds: float) -> str:
    return ("-" if seconds < 0 else "+") + duration(abs(seconds))


def span(change: Change) -> str:
    """Return a change's interval: in percent, or in time if the earlier figure is about zero."""
    low, high, relative_low, relative_high = change.interval
    if -inf < low and high < inf:
        if change.before == 0 or change.after == 0 or relative_high >= _MANY_TIMES:
            return f"{signed_duration(low)} to {signed_duration(high)}"
        return f"{signed_percent(relative_low)} to {signed_percent(relative_high)}"
    if -inf < low:
        return f"at least {signed_duration(low)}"
    return f"at most {signed_duration(high)}" if high < inf else "unbounded"


def cells(change: Change) -> list[str]:
    """Return the text for each of `COLUMNS`."""
    word = {RISE: "slower", FALL: "faster", 0: "wait moved?" * change.may_be_moved_wait}
    return [
        milliseconds(change.before),
        milliseconds(change.after),
        signed_milliseconds(change.seconds),
        signed_percent(change.relative),
        span(change),
        word[change.direction],
    ]


def sections(comparison: Comparison) -> list[tuple[str, list[tuple[str, Change]]]]:
    """Return the table's sections: each a heading, and a name and a change for each row."""
    least = 0.005 * max(comparison.whole.before.mean, comparison.whole.after.mean)
    causes = [
        (name, change)
        for name, change in comparison.causes.items()
        if max(change.before or 0.0, change.after or 0.0) >= least
    ]
    every = [
        (comparison.extent.value, list(comparison.totals.items())),
        ("mean, by step", [(str(part), change) for part, change in comparison.parts.items()]),
        ("mean, by cause", causes),
    ]
    return [(heading, rows) for heading, rows in every if rows]


def general_notes(comparisons: list[Comparison]) -> list[str]:
    has_scrape = any(side.is_scrape for each in comparisons for side in each.sides)
    return [ORDER_NOTE] * has_scrape + [DRIFT_NOTE]


def culprit(comparison: Comparison, cause: str) -> Blame:
    """Return the code behind a cause, on the side that has more of it."""
    rows = [side.causes[cause] for side in comparison.sides if cause in side.causes]
    return max(rows, key=lambda row: row.seconds).blame


def verdict(comparison: Comparison) -> Verdict:
    """Say whether the requests have become slower or faster, and what explains it."""
    found = _timing_verdict(comparison)
    if shares := comparison.failure_shares():
        before, after = map(percent, shares)
        warning = f" The share of requests that failed went from {before} to {after}."
        return found._replace(sentence=found.sentence + warning)
    return found


def _timing_verdict(comparison: Comparison) -> Verdict:
    totals = comparison.totals
    if (fewest := min(side.requests for side in comparison.sides)) < MIN_REQUESTS:
        sentence = f"Cannot tell: one side has {fewest} of the {MIN_REQUESTS} requests it takes."
        return Verdict("cannot_tell", sentence)
    if any(change.may_be_moved_wait for change in totals.values()):
        return Verdict("cannot_tell", _hidden_wait(comparison))
    rises = [name for name, change in totals.items() if change.direction == RISE]
    falls = [name for name, change in totals.items() if change.direction == FALL]
    if not (rises or falls):
        if comparison.moved_wait and not comparison.sees_moved_wait:
            return Verdict("cannot_tell", _hidden_wait(comparison))
        return Verdict("no_clear_change", _no_clear_change(comparison))

    if rises and falls:
        result = "mixed"
        sentence = f"Mixed: {_went(comparison, falls[0])}, but {_went(comparison, rises[-1])}."
    else:
        result = "slower" if rises else "faster"
        sentence = f"{result.capitalize()}: {_went(comparison, (rises or falls)[0])}."
    if not totals["mean"].direction and (rises or falls)[-1] != "p50":
        part, explanation = _explain_tail(comparison, RISE if rises else FALL)
        return Verdict(result, sentence + explanation, part)
    direction = totals["mean"].direction or totals["p50"].direction
    part, by_part = _explain_by_part(comparison, direction)
    blame, by_cause = _explain_by_cause(comparison, direction)
    return Verdict(result, sentence + by_part + by_cause, part, blame)


def _went(comparison: Comparison, statistic: str) -> str:
    change = comparison.totals[statistic]
    name = "the mean" if statistic == "mean" else statistic
    name += {Extent.IN_APP: " in the app", Extent.IN_STEPS: " of all steps"}.get(
        comparison.extent, ""
    )
    if change.before is None or change.after is None:
        return f"{name} changed by {span(change)}"
    return (
        f"{name} went from {duration(change.before)} to {duration(change.after)} "
        f"({signed_percent(change.relative) or 'new'}; {span(change)})"
    )


def _hidden_wait(comparison: Comparison) -> str:
    mean = comparison.totals["mean"]
    return (
        f"Cannot tell: the mean in the app went from {duration(mean.before or 0.0)} to "
        f"{duration(mean.after or 0.0)}, but {comparison.blocked_side}, a blocked event loop seems "
        "to have kept requests waiting outside the app, where they were not timed. To compare what "
        f"clients saw, {HOW_TO_DIAGNOSE}, on both sides."
    )


def _no_clear_change(comparison: Comparison) -> str:
    mean = comparison.totals["mean"]
    sentence = f"No clear change: {_went(comparison, 'mean')}."
    if comparison.moved_wait:
        state = "no longer" if comparison.moved_wait == RISE else "now"
        return f"{sentence} The event loop is {state} blocked."
    material = 0.02 * (mean.before or 0.0)
    changed = [
        (abs(change.seconds or 0.0), f"{_name(part)} ({signed_duration(change.seconds or 0.0)})")
        for part, change in comparison.parts.items()
        if change.direction and abs(change.seconds or 0.0) > material
    ]
    if changed:
        names = " and ".join(text for _, text in sorted(changed, reverse=True)[:2])
        return f"{sentence} Within it, {names} did change."
    return sentence


def _explain_by_part(comparison: Comparison, direction: int) -> tuple[Part | None, str]:
    parts = comparison.parts
    moved = {part: direction * (change.seconds or 0.0) for part, change in parts.items()}
    clear = [p for p, c in parts.items() if moved[p] > 0 and (c.direction or c.may_be_moved_wait)]
    largest = max(moved, key=moved.__getitem__, default=None)
    if largest is None:
        return None, ""
    seconds = signed_duration(direction * moved[largest])

    step = max(filter(is_step, clear), key=moved.__getitem__, default=None)
    work = sum(change.before or 0.0 for part, change in parts.items() if is_step(part))
    is_magnified = largest in _QUEUES and not comparison.moved_wait
    if step is not None and is_magnified and moved[step] >= 0.05 * work:
        return step, (
            f" {_name(step)} explains it, with {signed_duration(direction * moved[step])}, which a "
            f"queue magnifies: {_name(largest)} changed by {seconds}."
        )
    if largest not in clear:
        return None, " No one part clearly explains it."
    if moved[largest] < abs(comparison.totals["mean"].seconds or 0.0) / 2:
        return largest, f" No one part explains it; {_name(largest)} has most, {seconds}."
    return largest, f" {_opening(_name(largest))} explains it, with {seconds}."


def _explain_by_cause(comparison: Comparison, direction: int) -> tuple[Blame | None, str]:
    causes = comparison.causes
    cause = max(causes, key=lambda each: direction * (causes[each].seconds or 0.0), default=None)
    if cause is None or causes[cause].direction != direction:
        return None, ""
    blame = culprit(comparison, cause)
    code = f": `{blame.function}` ({blame.place()})" if blame.function and blame.file else ""
    more = "more" if direction == RISE else "less"
    seconds = duration(abs(causes[cause].seconds or 0.0))
    return blame, f" About {seconds} {more} is spent {ACTIVITIES[cause]}{code}."


def _explain_tail(comparison: Comparison, direction: int) -> tuple[Part | None, str]:
    before, after = (side.summary.tail for side in comparison.sides)
    if not (before and after):
        return None, " Only logs of at least 100 requests tell which part changed in the tail."
    changes = {
        part: after.parts.get(part, (0.0, 0.0))[1] - before.parts.get(part, (0.0, 0.0))[1]
        for part in comparison.parts
    }
    part = max(changes, key=lambda each: direction * changes[each], default=None)
    if part is None or direction * changes[part] <= 0:
        return None, ""
    return (
        part,
        f" In the slowest 1%, {_name(part)} changed most: {signed_duration(changes[part])}.",
    )


def _name(part: Part) -> str:
    return f"`{part}`" if is_step(part) else subject(part)


def _opening(text: str) -> str:
    return text[0].upper() + text[1:]

"""The sentences for the unusual periods of a log."""

from datetime import datetime
from math import ceil

from ..compare.incidents import Incident
from ..formatting import clock_time, duration, number, percent, pluralize
from . import terms


def incident(found: Incident) -> str:
    start, end = found.period.start, ceil(found.period.end)
    opening = (
        f"From {_moment(start)} to {clock_time(end) if _is_one_day(start, end) else _moment(end)}"
    )
    requests, (mean, usual_mean) = pluralize(found.requests, "request"), map(duration, found.mean)
    sentences = [f"{opening}, {requests} took {mean} on average, against {usual_mean} otherwise."]
    if found.failures:
        share, usual = map(percent, found.failures)
        sentences.append(f"{share} of them failed, against {usual}.")
    if found.part:
        part, seconds = found.part
        name = terms.capitalized(terms.part_name(part))
        sentences.append(f"{name} grew most, by {duration(seconds.rise)}.")
    if found.cause:
        site, seconds = found.cause
        activity = terms.CAUSE_WORDS[site.cause].activity
        code = f", {terms.where_spent(site)}" if site.function else ""
        sentences.append(f"About {duration(seconds.rise)} more was spent {activity}{code}.")
    if found.rate:
        rate, usual = map(number, found.rate)
        sentences.append(f"There were {rate} requests a second, against {usual}.")
    if found.value:
        name, (median, usual) = found.value[0], map(number, found.value[1])
        sentences.append(f"The median of `{name}` was {median}, against {usual}.")
    return " ".join(sentences)


def how_to_see_more(left_out: int) -> str:
    more = f"--json lists {pluralize(left_out, 'smaller period')} too. " if left_out else ""
    return f"{more}Times are local. For a whole report on a period, use --since and --until."


def _moment(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S}"


def _is_one_day(start: float, end: float) -> bool:
    return datetime.fromtimestamp(start).date() == datetime.fromtimestamp(end).date()

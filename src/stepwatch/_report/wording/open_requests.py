"""The sentences on what a live server is doing now."""

from collections.abc import Mapping

from ..findings.open_requests import OpenFindings
from ..formatting import duration, percent, pluralize
from ..model.causes import HELD_BY_OTHERS, UNKNOWN, CauseSite
from ..model.needs import Resource
from ..model.open_requests import OpenPlace, Withheld, WorkerStatus
from .terms import CAUSE_WORDS, HOW_TO_DIAGNOSE, POOL_NOUNS, function

_MAX_SENTENCES = 3  # On stuck requests. The table has the others.
_MORE = "To see where open requests are, and recent ones' lines of code"
HOW_TO_SEE_MORE = {
    Withheld.NEEDS_TOKEN: (
        f"{_MORE}, run this on the server's own machine with localhost in the URL, or give the "
        "server a metrics_token and pass it as --token."
    ),
    Withheld.NEEDS_DIAGNOSIS: f"{_MORE}, {HOW_TO_DIAGNOSE}.",
    Withheld.NOT_OFFERED: f"{_MORE}, serve the app with this release's `stepwatch run`.",
}
_RESOURCE_NOUNS = {"event_loop": "event loop", "gil": "GIL", "cpu": "CPU", **POOL_NOUNS}
_ACTIVITIES = {"awaiting": "awaiting", UNKNOWN: "at a place that no sample has shown"}


def alarms(found: OpenFindings) -> list[str]:
    sentences = list(map(_silent, found.silent_workers))
    sentences += map(_stuck, found.stuck[:_MAX_SENTENCES])
    if found.unplaced_is_stuck:
        sentences.append(
            f"Of {pluralize(found.unplaced, 'open request')}, at least one has made no progress "
            f"for {age(found.unplaced_oldest)}."
        )
    return sentences


def summary(found: OpenFindings) -> str:
    if not found.count:
        return "No request is open" + (" in the other workers." if found.silent_workers else ".")
    oldest = f", the oldest for {age(found.oldest)}" if found.oldest else ""
    return f"{_requests(found.count, 'is', 'are')} open{oldest}."


def age(seconds: float) -> str:
    if seconds < 3:
        return duration(seconds)
    return f"{seconds:.0f} s" if seconds < 180 else f"{seconds / 60:,.0f} min"


def utilization(shares: Mapping[Resource, float]) -> str:
    def name(resource: Resource) -> str:
        is_named = resource.kind == "thread_pool"  # A lock's name is a hash in a scrape.
        return _RESOURCE_NOUNS[resource.kind] + (f" {resource.name}" if is_named else "")

    return f"Utilization: {', '.join(f'{name(r)} {percent(s)}' for r, s in shares.items())}."


def _stuck(place: OpenPlace) -> str:
    requests = _requests(place.count_of_requests, "has", "have")
    verb = "made no progress" if place.usual is None else "been stuck"
    opening = f"{requests} {verb} for {age(place.quiet)}, {_where(place.site)}."
    if place.usual is None:
        return (
            f"{opening} No such request has succeeded in that worker yet, so it is not known "
            "whether this is stuck or only long."
        )
    to_route = f" to `{place.site.route}`" if place.site.route else ""
    return f"{opening} Requests{to_route} usually take at most {duration(place.usual)}."


def _silent(worker: WorkerStatus) -> str:
    text = (
        f"Worker {worker.name} has not answered for {age(worker.age)}: it is stopped, or native "
        "code or many busy threads hold its GIL."
    )
    if not worker.places:
        return text
    count = pluralize(sum(each.count_of_requests for each in worker.places), "open request")
    oldest = max(worker.places, key=lambda each: each.oldest)
    return f"{text} Just before, it had {count}, the oldest {_where(oldest.site)}."


def _where(site: CauseSite) -> str:
    """Return text such as "awaiting in `fetch` (app.py:12)"."""
    activity = _ACTIVITIES.get(site.cause) or CAUSE_WORDS[site.cause].activity
    if site.resource:
        activity = f"waiting for a {POOL_NOUNS[site.resource.kind]} in {function(site.resource)}"
    if not site.function:
        return activity
    if site.cause in HELD_BY_OTHERS:
        return f"{activity}, which {function(site)} holds"
    return f"{activity} in {function(site)}"


def _requests(count: int, singular_verb: str, plural_verb: str) -> str:
    return f"{pluralize(count, 'request')} {singular_verb if count == 1 else plural_verb}"

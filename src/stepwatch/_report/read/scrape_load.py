"""Works out a server's load from its scrape, which has no times of day and no lines of code."""

from collections.abc import Sequence

from ..model.causes import CauseBreakdown, CauseSite
from ..model.needs import KINDS, POOLS, Demand, NeedSite, Resource, ServerLoad, ServerSetup
from ..model.traffic import Traffic
from .scrape import LOOP_HELD, RESOURCE_BUSY, RESOURCE_SLOTS, Scrape

_MIN_REQUESTS = 20


def scrape_load(scrape: Scrape, traffic: Sequence[Traffic]) -> ServerLoad | None:
    """Take all of the scrape's traffic. Several servers' scrapes count as one large replica."""
    busy, slots = _sums(scrape, RESOURCE_BUSY), _sums(scrape, RESOURCE_SLOTS)
    requests = sum(each.requests or 0 for each in traffic if each.causes)
    workers, cores = round(slots.get(("event_loop", ""), 0)), slots.get(("cpu", ""), 0.0)
    if requests < _MIN_REQUESTS or not (busy and 0 < workers < 10**4 and 0 < cores < 10**4):
        return None
    by_site = {}
    for (kind, pool), seconds in busy.items():
        if kind in KINDS:
            size = max(round(slots.get((kind, pool), 0) / workers), 1) if kind in POOLS else None
            by_site[NeedSite(Resource(kind, pool or None, size))] = seconds / requests
    # A step is the app's own code, so where one holds the loop it can be named and moved.
    for (step, _), seconds in _sums(scrape, LOOP_HELD).items():
        if step and seconds > busy.get(("event_loop", ""), 0.0) / 2:
            by_site = {
                site
                if site.resource.kind in POOLS
                else site._replace(function=step, in_app=True): each
                for site, each in by_site.items()
            }
    causes: dict[CauseSite, float] = {}
    for each in traffic:
        for site, seconds in each.causes.mean.by_site.items() if each.causes else ():
            causes[site] = causes.get(site, 0.0) + seconds * (each.requests or 0) / requests
    return ServerLoad(Demand(ServerSetup(workers, cores), by_site), CauseBreakdown(causes))


def utilization(increase: Scrape, seconds: float) -> dict[Resource, float]:
    """Take what a scrape has gained in some seconds, and return how busy each resource was."""
    busy, slots = _sums(increase, RESOURCE_BUSY), _sums(increase, RESOURCE_SLOTS)
    known = sorted((key for key in slots if key[0] in KINDS), key=lambda key: KINDS.index(key[0]))
    return {
        Resource(kind, pool or None): min(busy.get((kind, pool), 0.0) / seconds / count, 1.0)
        for kind, pool in known
        if (count := slots[kind, pool])
    }


def _sums(scrape: Scrape, family: str) -> dict[tuple[str, str], float]:
    found = ((key, each) for key, each in scrape.series.items() if key.family == family)
    return {(key.label, key.second_label): each.sum or 0.0 for key, each in found}

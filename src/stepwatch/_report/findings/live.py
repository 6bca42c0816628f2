"""Judges a live server by its recent requests, and keeps the exact totals of its scrape."""

from collections.abc import Sequence
from dataclasses import replace

from ..model.limit import LatencyTarget
from ..model.notes import Caveat
from ..model.traffic import Traffic
from . import Findings, examine
from .bottleneck import find_bottleneck

_MIN_ROUTE_SHARE = 0.05  # Of the time of all recent requests.
# The fields of `Traffic` that a scrape has exactly.
_TOTALS = (
    *("source", "requests", "outcomes", "routes"),
    *("total", "in_app", "in_steps", "parts", "outputs"),
)
_NOTES_ON_EVIDENCE = Caveat.WARM_UP, Caveat.TOO_FEW_FOR_TAIL


def examine_live(
    scraped: Sequence[Traffic],
    sampled: Sequence[Traffic],
    workers: int,
    target: LatencyTarget | None,
) -> list[Findings]:
    """Return the findings for each of a scrape's sections. Each server has at least `workers`."""
    recent = {_key(each): _with_workers(each, workers) for each in sampled}
    models = [_examine(each, recent.pop(_key(each), None), target) for each in scraped]
    if all(each.inference for each in scraped):
        return models
    # A scrape has one section for all routes that have no model, and a sample has one for each.
    least = _MIN_ROUTE_SHARE * sum(each.seconds for each in sampled)
    routes = [each for each in recent.values() if not each.inference and each.seconds >= least]
    return models + examine_sample(routes, target)


def examine_sample(sampled: Sequence[Traffic], target: LatencyTarget | None) -> list[Findings]:
    return [examine(_as_sample(each), target) for each in sampled]


def _key(traffic: Traffic) -> object:
    return traffic.model if traffic.inference else traffic.route


def _examine(scraped: Traffic, recent: Traffic | None, target: LatencyTarget | None) -> Findings:
    if not (recent and recent.requests and recent.causes and scraped.requests):
        return examine(scraped, target)
    if recent.causes.too_few_samples and recent.requests < scraped.requests:
        return examine(scraped, target)
    notes = [note for note in scraped.notes if note.caveat is not Caveat.NO_TAIL_IN_SCRAPE]
    notes += [note for note in recent.notes if note.caveat in _NOTES_ON_EVIDENCE]
    both = replace(
        recent,
        **{name: getattr(scraped, name) for name in _TOTALS},
        notes=[Caveat.JUDGED_BY_RECENT(**_extent(recent)), *notes],
        recent_total=recent.total,
    )
    findings = examine(recent, target)
    return findings._replace(traffic=both, bottleneck=find_bottleneck(both, findings.verdict))


def _with_workers(recent: Traffic, workers: int) -> Traffic:
    """Add the workers that have started since the recent requests, so that none is advised."""
    if not (load := recent.load) or workers <= (setup := load.demand.setup).workers:
        return recent
    demand = replace(load.demand, setup=setup._replace(workers=workers))
    busy_share = load.busy_share * setup.workers / workers
    return replace(recent, load=replace(load, demand=demand, busy_share=busy_share))


def _as_sample(traffic: Traffic) -> Traffic:
    notes = [note for note in traffic.notes if note.caveat is not Caveat.HALVED]
    return replace(
        traffic,
        source=replace(traffic.source, name="recent requests"),
        notes=[Caveat.ONLY_RECENT(**_extent(traffic)), *notes],
    )


def _extent(sample: Traffic) -> dict[str, object]:
    """Return the facts for a note on what a sample covers."""
    assert sample.table
    since = float(sample.table.rows["arrived_at"].min())
    return {"requests": sample.requests, "since": since, "total": sample.total}

"""Aggregates the table's sections into `Traffic`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..model.causes import BEFORE_APP, UNKNOWN, CauseBreakdown, CauseSite
from ..model.notes import Caveat, Note
from ..model.parts import WAITS_BEFORE_APP, is_step
from ..model.request import (
    APP_SECONDS,
    BATCH_FRACTION,
    LOOP_LAG,
    NEEDS_BASIS,
    OUTPUT_TIMES,
    OVERLAP,
    PROXY_WAIT,
    QUEUE_IN_STEPS,
    SAMPLES,
    SERVER_WAIT,
    TOKENS,
    TOTAL,
    Model,
)
from ..model.table import (
    OUTCOMES,
    WITH_CAUSES,
    WITH_LOOP_LAG,
    Mask,
    Quantity,
    RequestTable,
)
from ..model.times import ExactTimes, Floats
from ..model.traffic import (
    MIN_REQUESTS_FOR_TAIL,
    MIN_REQUESTS_TO_EXPLAIN_TAIL,
    SLOWEST,
    TYPICAL,
    CauseEvidence,
    LoopEvidence,
    Outputs,
    PartTimes,
    Source,
    Tail,
    Traffic,
    in_request_order,
    largest_routes,
)
from .request_log import IN_APP, OTHER, LogSection, RequestLog
from .server_load import ServerLoads
from .waits import WaitCoverage

_MIN_SAMPLES, _MIN_SAMPLED_REQUESTS = 20, 3  # With fewer, the time in the app has no known cause.
_MEASURE = Quantity.MEASURE


class LogTraffic:
    """The traffic of each section of a log, once all of it has been read.

    Args:
        grouped_by: The key that --by names.
    """

    def __init__(self, log: RequestLog, grouped_by: str | None = None) -> None:
        self._table, self._grouped_by = log.table(), grouped_by
        self._warm_up = log.warm_up
        self._workers = {code: name for name, code in log.workers.items()}
        self._all_values = self._table.only(Quantity.VALUE)
        self._sections: defaultdict[tuple[Source, str | None], list[LogSection]] = defaultdict(list)
        for key, section in log.sections.items():
            self._sections[key.source, key.model[0] if key.route is None else None].append(section)

    def model_names(self) -> set[str]:
        return {name for _, name in self._sections if name is not None}

    def sections(self, source: Source, model_name: str | None) -> list[LogSection]:
        """Return a model's versions and groups in one format, or for None, the other routes."""
        return self._sections.get((source, model_name), [])

    def requests(self, sections: Sequence[LogSection]) -> int:
        return round(sum(self._requests_by_section.get(each.code, 0) for each in sections))

    def requests_in(self, source: Source) -> int:
        return sum(self.requests(self.sections(source, name)) for name in self.model_names())

    def of_section(self, section: LogSection) -> Traffic:
        source, model, route, group = section.key
        table = self._table.where(self._table.rows["section"] == section.code)
        warm_up = self._warm_up.mask(table, model if route is None else route, self._workers)
        traffic = aggregate(table, source, model, warm_up, self._hold_by_route)
        notes = [Caveat.FOLDED_GROUPS()] * (group == OTHER)
        notes += [Caveat.SHORTENED_REQUESTS()] * section.has_shortened_requests
        return replace(
            self._with_load(traffic, [section]).with_notes(*notes),
            inference=route is None,
            routes=traffic.routes if route is None else [PartTimes(route, traffic.total)],
            group=(self._grouped_by, group) if self._grouped_by and group is not None else None,
            slowest=[request for *_, request in sorted(section.slowest, reverse=True)],
            stacks=section.stacks,
            all_values=self._all_values,
        )

    def of_all(self, sections: Sequence[LogSection], model: Model) -> Traffic:
        """Return the traffic of several sections of one format together."""
        table = self._table.where(np.isin(self._table.rows["section"], [s.code for s in sections]))
        return self._with_load(aggregate(table, sections[0].key.source, model), sections)

    def _with_load(self, traffic: Traffic, sections: Sequence[LogSection]) -> Traffic:
        if not (traffic.causes and self._loads):
            return traffic
        load, share = self._loads.of([section.code for section in sections])
        return replace(traffic, load=load, load_share=share)

    @cached_property
    def _loads(self) -> ServerLoads | None:
        table = self._table.where(self._table.rows["detail"] == WITH_CAUSES)
        if not table.count(_MEASURE, NEEDS_BASIS):
            return None
        hosts = {code: (name or "").partition(" on ")[2] for code, name in self._workers.items()}
        return ServerLoads(table, hosts, lambda part: _breakdown(part, np.ones(len(part.rows))))

    @cached_property
    def _requests_by_section(self) -> dict[int, float]:
        return dict(enumerate(np.bincount(self._table.rows["section"], self._table.weight)))

    @cached_property
    def _hold_by_route(self) -> dict[str, float]:
        holds = self._table.only(Quantity.LOOP_HOLD)
        routes = filter(None, holds.names(Quantity.LOOP_HOLD))
        return {route: holds.times(Quantity.LOOP_HOLD, route).mean for route in routes}


def aggregate(
    table: RequestTable,
    source: Source,
    model: Model,
    warm_up: Mask | None = None,
    hold_by_route: Mapping[str, float] = {},
) -> Traffic:
    """Return the traffic of any table of requests. The evidence leaves out `warm_up`."""
    if not (requests := round(table.requests())):
        return Traffic(source, model, requests=0)
    detail = table.rows["detail"]
    warm_up = np.zeros(len(detail), bool) if warm_up is None else warm_up
    total, self_times = table.times(_MEASURE, TOTAL), table.means(Quantity.SELF_TIME)
    parts = in_request_order(
        PartTimes(part, table.times(Quantity.DURATION, part), max(self_times.get(part, 0.0), 0.0))
        for part in table.names(Quantity.DURATION)
    )
    routes = table.names(Quantity.ROUTE_TOTAL)
    outcomes = np.bincount(table.rows["outcome"], table.weight, len(OUTCOMES))
    has_lag = bool(detail.any())  # The JSON lines of release 0.1.0 have none.
    traffic = Traffic(
        source if has_lag == source.shows_loop_lag else replace(source, shows_loop_lag=has_lag),
        model,
        requests,
        {name: round(n) for name, n in zip(OUTCOMES, outcomes, strict=True) if name and n} or None,
        routes=largest_routes({each: table.times(Quantity.ROUTE_TOTAL, each) for each in routes}),
        total=total,
        in_app=_in_app(table),
        in_steps=_in_steps(table),
        parts=parts,
        outputs=_outputs(table),
        loop=_loop_evidence(table, (detail >= WITH_LOOP_LAG) & ~warm_up) if has_lag else None,
        causes=_cause_evidence(table, (detail == WITH_CAUSES) & ~warm_up, hold_by_route),
        warm_up_requests=round(table.requests(warm_up)),
        table=table,
    ).with_shares(total.mean, overlap=table.sum(_MEASURE, OVERLAP) / requests)
    traffic = replace(traffic, tail=_tail(table, traffic))
    return traffic.with_notes(*_notes(table, traffic))


def _typical_and_slowest(table: RequestTable, seconds: Floats, among: Mask) -> list[Mask]:
    """Return the two groups that a tail compares, or nothing if there are too few requests."""
    if table.requests(among) < MIN_REQUESTS_FOR_TAIL:
        return []
    return [table.between(seconds, quantiles, among) for quantiles in (TYPICAL, SLOWEST)]


def _tail(table: RequestTable, traffic: Traffic) -> Tail | None:
    if not (groups := _typical_and_slowest(table, table.total, np.ones(len(table.rows)))):
        return None
    typical, slowest = (table.sum(_MEASURE, TOTAL, each) / table.requests(each) for each in groups)
    in_typical, in_slowest = (table.means(Quantity.SELF_TIME, each) for each in groups)
    parts = {
        part: (max(in_typical.get(part, 0.0), 0.0), max(in_slowest.get(part, 0.0), 0.0))
        for part, *_ in traffic.parts
    }
    return Tail(typical, slowest, parts, round(table.requests()))


def _in_app(table: RequestTable) -> ExactTimes:
    app_seconds = table.column(_MEASURE, APP_SECONDS)
    waits = sum(table.sum(Quantity.DURATION, phase) for phase in WAITS_BEFORE_APP)
    values = np.where(np.isnan(app_seconds), table.total, app_seconds)
    return ExactTimes(values, table.weight, table.sum(_MEASURE, TOTAL) - waits)


def _in_steps(table: RequestTable) -> ExactTimes | None:
    steps = filter(is_step, table.names(Quantity.SELF_TIME))
    values = np.minimum(np.nan_to_num(table.column(Quantity.SELF_TIME, *steps)), table.total)
    seconds = float(np.sum(values * table.weight))
    return ExactTimes(values, table.weight, seconds) if values.any() else None


def _outputs(table: RequestTable) -> Outputs:
    names = table.names(_MEASURE)
    return Outputs(
        {name: table.times(_MEASURE, name) for name in OUTPUT_TIMES if name in names},
        tokens=table.sum(_MEASURE, TOKENS),
        batches=table.sum(_MEASURE, BATCH_FRACTION),
        batched_requests=table.count(_MEASURE, BATCH_FRACTION),
    )


def _loop_evidence(table: RequestTable, mask: Mask) -> LoopEvidence:
    def lag_and_app_seconds(group: Mask) -> list[float]:
        requests = table.requests(group) or 1.0
        return [table.sum(_MEASURE, each, group) / requests for each in (LOOP_LAG, APP_SECONDS)]

    lag, app_seconds = lag_and_app_seconds(mask)
    evidence = LoopEvidence(round(table.requests(mask)), lag, app_seconds)
    in_app = np.nan_to_num(table.column(_MEASURE, APP_SECONDS))
    if not (groups := _typical_and_slowest(table, in_app, mask)):
        return evidence
    (typical_lag, typical), (slowest_lag, slowest) = map(lag_and_app_seconds, groups)
    return replace(evidence, tail_growth=slowest - typical, tail_lag=slowest_lag - typical_lag)


def _cause_evidence(
    table: RequestTable, mask: Mask, hold_by_route: Mapping[str, float]
) -> CauseEvidence | None:
    if not mask.any():
        return None
    too_few_samples = (
        table.sum(_MEASURE, SAMPLES, mask) < _MIN_SAMPLES
        or table.count(_MEASURE, SAMPLES, mask) < _MIN_SAMPLED_REQUESTS
    )
    tail = []
    if table.requests(mask) >= MIN_REQUESTS_TO_EXPLAIN_TAIL:
        tail = [_breakdown(table, each) for each in _typical_and_slowest(table, table.total, mask)]
    return CauseEvidence(
        round(table.requests(mask)),
        _breakdown(table, mask, use_samples=not too_few_samples),
        too_few_samples,
        own_loop_hold=sum(table.means(Quantity.LOOP_HOLD, mask).values()),
        typical_and_slowest=(tail[0], tail[1]) if tail else None,
        hold_by_route=hold_by_route,
    )


def _breakdown(table: RequestTable, mask: Mask, *, use_samples: bool = True) -> CauseBreakdown:
    """Return the causes of a group's mean request.

    The length of each of a request's three stages is exact, and its causes are scaled to fit it.
    """
    requests = table.requests(mask)
    lengths = {
        stage: table.sum(Quantity.DURATION, phase, mask) / requests
        for stage, phase in zip(BEFORE_APP, WAITS_BEFORE_APP, strict=True)
    }
    lengths[IN_APP] = table.sum(_MEASURE, APP_SECONDS, mask) / requests
    means = table.means(Quantity.CAUSE, mask)
    by_site: defaultdict[CauseSite, float] = defaultdict(float)
    for stage, length in lengths.items():
        sites = {site: seconds for (each, site), seconds in means.items() if each == stage}
        if not any(sites.values()) or (stage == IN_APP and not use_samples):
            sites = {CauseSite(UNKNOWN if stage == IN_APP else stage): 1.0}
        found = sum(sites.values())
        for site, seconds in sites.items():
            by_site[site] += seconds / found * length
    return CauseBreakdown(by_site)


def _notes(table: RequestTable, traffic: Traffic) -> list[Note]:
    notes = []
    if traffic.warm_up_requests:
        notes.append(Caveat.WARM_UP(requests=traffic.warm_up_requests))
    if traffic.causes and traffic.loop and traffic.causes.requests < traffic.loop.requests:
        notes.append(Caveat.PARTLY_DIAGNOSED(requests=traffic.causes.requests))
    proxy_count, server_count = (table.count(_MEASURE, each) for each in (PROXY_WAIT, SERVER_WAIT))
    coverage = WaitCoverage(table.requests(), proxy_count, server_count)
    notes += coverage.notes(diagnosed=traffic.causes is not None)
    if table.sum(_MEASURE, QUEUE_IN_STEPS) > 0.01 * traffic.seconds:
        notes.append(Caveat.QUEUE_IN_STEPS())
    if OTHER in table.names(Quantity.DURATION):
        notes.append(Caveat.FOLDED_STEPS(name=OTHER))
    if len(table.rows) < table.requests():
        notes.append(Caveat.HALVED(requests=len(table.rows)))
    if not traffic.tail:
        notes.append(Caveat.TOO_FEW_FOR_TAIL(requests=MIN_REQUESTS_FOR_TAIL))
    return notes

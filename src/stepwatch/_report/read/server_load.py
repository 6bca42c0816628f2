"""Works out a server's load from the table of all its requests."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from math import inf

import numpy as np
from numpy.typing import NDArray

from ..model.causes import STALL_SECONDS, CauseBreakdown
from ..model.idle import idle_seconds, pauses
from ..model.needs import CPU, EVENT_LOOP, GIL, Demand, ServerLoad, ServerSetup
from ..model.request import (
    APP_SECONDS,
    CPU_RATE,
    LOOP_CPU_RATE,
    NATIVE_CPU_RATE,
    NEEDS_BASIS,
    THROTTLED_SHARE,
    WORKER_RATE,
)
from ..model.table import Mask, Quantity, RequestTable
from ..model.times import Floats, even_sample

_MEASURE = Quantity.MEASURE
_MIN_REQUESTS, _MIN_SINCE_RESTART = 5, 20
_RECENT_SECONDS = 60.0
_MIN_OVERLOAD_SECONDS = 2.0  # Latency also rises through a burst of requests that came at once.
_MIN_BACKLOG_GROWTH = 0.03  # Latency rises by this much a second if arrivals exceed ends by 3%.
_MAX_WAIT_SHARE_IN_OWN_TIMES = 0.3
_OWN_TIMES = 2000
_MIN_NATIVE_CPU_RATE = 0.05
# An idle worker's timers and its sampler take about this much of a core. A CPU clock is used only
# where the resource is five times as busy, and the samples elsewhere.
_IDLE_LOOP_RATE, _IDLE_CPU_RATE = 0.01, 0.03


class ServerLoads:
    """The loads of the servers in a log, which may have several hosts and restarts.

    Args:
        table: The diagnosed requests.
        hosts: The host of each worker's code.
        causes_of: Gives the causes of a table's mean request.
    """

    def __init__(
        self,
        table: RequestTable,
        hosts: Mapping[int, str],
        causes_of: Callable[[RequestTable], CauseBreakdown],
    ) -> None:
        self._table, self._hosts, self._causes_of = table, hosts, causes_of
        self._is_steady = ~_is_warm_up(table)
        self._lifetimes = _lifetimes(table.rows)
        self._loads: dict[frozenset[int], ServerLoad | None] = {}

    def of(self, sections: Sequence[int]) -> tuple[ServerLoad | None, float]:
        """Return the load of the server that last served these sections, and their share of it."""
        rows = self._table.rows
        is_theirs = np.isin(rows["section"], sections) & self._is_steady
        workers = self._latest_workers(rows[is_theirs])
        mask = np.isin(rows["worker"], list(workers)) & self._is_steady
        if workers not in self._loads:
            table = self._table.where(mask)
            has_needs = table.requests() >= _MIN_REQUESTS and table.sum(_MEASURE, NEEDS_BASIS)
            load = _load(table, self._causes_of(table), self._hosts) if has_needs else None
            self._loads[workers] = load
        share = self._table.requests(mask & is_theirs) / (self._table.requests(mask) or 1.0)
        return self._loads[workers] if share else None, share

    def _latest_workers(self, rows: NDArray[np.void]) -> frozenset[int]:
        """Return the workers on these rows' hosts, from the restart before the latest of the rows.

        A restart is a moment that no worker's requests span. It may have brought other code.
        """
        hosts = {self._hosts.get(int(code), "") for code in np.unique(rows["worker"])}
        generations: list[set[int]] = []
        until = -inf
        for first, last, code in self._lifetimes:
            if self._hosts.get(code, "") in hosts:
                if first > until:
                    generations.append(set())
                generations[-1].add(code)
                until = max(until, last)
        for workers in reversed(generations):
            if rows["weight"][np.isin(rows["worker"], list(workers))].sum() >= _MIN_SINCE_RESTART:
                return frozenset(workers)
        return frozenset().union(*generations)


def _lifetimes(rows: NDArray[np.void]) -> list[tuple[float, float, int]]:
    """Return each worker's first and last arrival and its code, in order."""
    by_worker = (
        (code, rows["arrived_at"][rows["worker"] == code]) for code in np.unique(rows["worker"])
    )
    return sorted((float(times.min()), float(times.max()), int(code)) for code, times in by_worker)


def _is_warm_up(table: RequestTable) -> Mask:
    """Mark what arrived before a worker's first reply, if that was slow, as when a model loads."""
    rows, is_warm_up = table.rows, np.zeros(len(table.rows), bool)
    ends, usual = rows["arrived_at"] + table.total, np.median(table.total)
    for code in np.unique(rows["worker"]):
        is_its = rows["worker"] == code
        first_end = ends[is_its].min()
        if first_end - rows["arrived_at"][is_its].min() > max(STALL_SECONDS, 5 * usual):
            is_warm_up |= is_its & (rows["arrived_at"] < first_end)
    return is_warm_up


def _load(table: RequestTable, causes: CauseBreakdown, hosts: Mapping[int, str]) -> ServerLoad:
    basis, requests = table.sum(_MEASURE, NEEDS_BASIS), table.requests()
    # The requests that have needs stand for the others, in proportion to their time.
    app_seconds = table.sum(_MEASURE, APP_SECONDS) / requests
    by_site = {
        site: table.sum(Quantity.NEED, site) / basis * app_seconds
        for site in table.names(Quantity.NEED)
    }
    arrivals = table.rows["arrived_at"]
    order = arrivals.argsort()
    arrivals, totals, weights = arrivals[order], table.total[order], table.weight[order]
    active_seconds, _ = _active_and_busy_seconds(arrivals, totals, weights)
    codes = table.rows["worker"][order]
    busy_seconds = sum(
        _active_and_busy_seconds(arrivals[is_its], totals[is_its], weights[is_its])[1]
        for is_its in (codes == code for code in np.unique(codes))
    )
    workers_by_host = _concurrent_workers(table, hosts)
    setup = _setup(table, max(workers_by_host.values()))
    rate = requests / active_seconds
    return ServerLoad(
        _with_cpu_clocks(Demand(setup, by_site), table),
        causes,
        replicas=len(workers_by_host),
        rate=rate,
        peak_rate=max(rate, _peak_rate(arrivals, weights, active_seconds)),
        busy_share=min(busy_seconds / active_seconds / setup.workers / len(workers_by_host), 1.0),
        is_backlog_growing=_is_backlog_growing(arrivals, totals),
        own_times=_own_times(table, causes),
        cores_used=(used := _median(table.column(_MEASURE, CPU_RATE))) and used * setup.workers,
        throttled_share=_mean_with_needs(table, THROTTLED_SHARE),
    )


def _own_times(table: RequestTable, causes: CauseBreakdown) -> Floats | None:
    """Return a sample of the times in the app, unless much of them is waiting for others."""
    in_app = table.times(_MEASURE, APP_SECONDS)
    if in_app.mean - causes.own_seconds > _MAX_WAIT_SHARE_IN_OWN_TIMES * in_app.mean:
        return None
    return even_sample(in_app, _OWN_TIMES)


def _active_and_busy_seconds(
    arrivals: Floats, totals: Floats, weights: Floats
) -> tuple[float, float]:
    """Return the log's length without long pauses, and the time with any request in flight."""
    span = max(float((arrivals + totals).max() - arrivals[0]), 1e-6)
    active = max(span - float(pauses(arrivals, totals, weights).sum()), 1e-6)
    return active, min(span - float(idle_seconds(arrivals, totals * weights).sum()), active)


def _peak_rate(arrivals: Floats, weights: Floats, active_seconds: float) -> float:
    """Return the rate of the busiest minute, or of the busiest half of a shorter log."""
    width = min(_RECENT_SECONDS, active_seconds / 2)
    totals = np.concatenate([[0.0], weights.cumsum()])
    return float((totals[arrivals.searchsorted(arrivals + width)] - totals[:-1]).max() / width)


def _is_backlog_growing(arrivals: Floats, totals: Floats) -> bool:
    """Tell whether latency rose from each third of the latest arrivals to the next."""
    is_recent = arrivals > arrivals[-1] - _RECENT_SECONDS
    if is_recent.sum() < 30 or np.ptp(arrivals[is_recent]) < _MIN_OVERLOAD_SECONDS:
        return False
    times, latencies = (
        [np.median(third) for third in np.array_split(values[is_recent], 3)]
        for values in (arrivals, totals)
    )
    rises = np.diff(latencies) > _MIN_BACKLOG_GROWTH * np.diff(times)
    return bool(rises.all() and latencies[2] > 1.5 * latencies[0])


def _concurrent_workers(table: RequestTable, hosts: Mapping[int, str]) -> Counter[str]:
    """Count, by host, the workers that were serving at the middle request. Others replaced them."""
    arrivals, codes = table.rows["arrived_at"], table.rows["worker"]
    middle = np.median(arrivals)
    serving = np.intersect1d(codes[arrivals <= middle], codes[arrivals >= middle])
    return Counter(hosts.get(int(code), "") for code in serving) or Counter([""])


def _setup(table: RequestTable, workers_seen: int) -> ServerSetup:
    """Return the set-up that most lines give. A worker that had no request is in no line."""
    setups = table.names(Quantity.SETUP)
    setup: ServerSetup = max(setups, key=lambda each: table.count(Quantity.SETUP, each))
    if _mean_with_needs(table, NATIVE_CPU_RATE) < _MIN_NATIVE_CPU_RATE:
        setup = setup._replace(native_threads=1)  # Many apps load OpenBLAS and never call it.
    lacks_nodelay = any(each.lacks_nodelay for each in setups)
    return setup._replace(workers=setup.workers or workers_seen, lacks_nodelay=lacks_nodelay)


def _with_cpu_clocks(demand: Demand, table: RequestTable) -> Demand:
    """Correct the samples, which miss very short work and the server's own, by the CPU clocks."""
    sampled = demand.by_resource()
    on_loop, on_cores = sampled.get(EVENT_LOOP, 0.0), sampled.get(CPU, 0.0)
    if seconds := _clock_seconds(table, LOOP_CPU_RATE, _IDLE_LOOP_RATE, on_loop):
        # A blocking call holds the loop without using its CPU time.
        functions = demand.by_function(EVENT_LOOP).items()
        blocked = sum(max(each - demand.of_function(CPU, code), 0.0) for code, each in functions)
        demand = demand.with_total(EVENT_LOOP, max(seconds + blocked, on_loop))
    if seconds := _clock_seconds(table, CPU_RATE, _IDLE_CPU_RATE, on_cores):
        demand = demand.with_total(CPU, seconds)
        if on_cores:  # Threads that fight over the GIL use much CPU time that no sample sees.
            demand = demand.with_total(GIL, seconds * min(sampled.get(GIL, 0.0) / on_cores, 1.0))
    return demand


def _clock_seconds(table: RequestTable, clock: str, idle: float, sampled: float) -> float | None:
    """Return a clock's CPU time for each request, or None if the samples are more precise."""
    rates, cpu_rates = table.column(_MEASURE, WORKER_RATE), table.column(_MEASURE, clock)
    busy_share = max(_median(cpu_rates) or 0.0, sampled * (_median(rates) or 0.0))
    if sampled and busy_share <= 5 * idle:
        return None
    return _median(np.maximum(cpu_rates - idle, idle / 10) / rates)


def _mean_with_needs(table: RequestTable, measure: str) -> float:
    """Return a measure's mean over the requests that have needs. One that lacks it counts as 0."""
    return table.sum(_MEASURE, measure) / table.count(_MEASURE, NEEDS_BASIS)


def _median(values: Floats) -> float | None:
    known = values[~np.isnan(values)]
    return float(np.median(known)) if len(known) else None

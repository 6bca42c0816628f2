"""What will help, best first. A fix moves a need or adds slots, so the same sum gives its gain."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from math import ceil, inf

import numpy as np

from ..model.causes import CauseSite, Culprit
from ..model.needs import CPU, EVENT_LOOP, GIL, POOLS, Demand, NeedSite, Resource, ServerLoad
from ..model.table import Quantity
from ..model.traffic import Traffic
from .capacity import Capacity, waited_for

_MIN_GAIN = 1.3
_BUSY_UTILIZATION = 0.5
_MAIN_SHARE = 0.3  # Code with less of a need or of a request's time is not worth changing alone.
_MOSTLY_GIL = 0.6
_LIMIT_FACTOR = 4
_THREAD_HOP_SECONDS = 0.0001
_LONG_TO_SHORT = 5.0
_FULL_CORES = 0.7  # A server that uses less of its cores, and yet waits for them, has rivals.
_THROTTLED_SHARE = 0.2


class FixKind(Enum):
    """Each has its action in the JSON, and its own sentence."""

    THREAD = "use_thread", 1
    THREAD_FOR_SHORT_REQUESTS = "use_thread", 2
    THREAD_FOR_BACKGROUND_CODE = "use_thread", 3
    WORKERS = "add_workers", 1
    RAISE_LIMIT = "raise_limit", 1
    OWN_POOL = "raise_limit", 2
    FEWER_THREADS = "fewer_threads", 1
    MORE_CORES = "add_cores", 1
    RAISE_QUOTA = "add_cores", 2
    AWAY_FROM_RIVALS = "add_cores", 3
    LESS_COMPUTING = "do_less", 1
    HOLD_LESS = "do_less", 2
    LESS_OVERHEAD = "do_less", 3
    LARGER_BATCHES = "do_less", 4

    @property
    def action(self) -> str:
        return self.value[0]


@dataclass(frozen=True)
class Fix:
    """One change. What a kind has no use for is None.

    Attributes:
        gain: The capacity afterwards over the capacity now. None if the data cannot give it.
        code, seconds: The code that it is about, and what the mean request needs there.
        gil_share: The share of those seconds in which that code holds the GIL.
        count: The workers, slots or threads to have.
    """

    kind: FixKind
    gain: float | None = None
    code: NeedSite | CauseSite | None = None
    seconds: float | None = None
    gil_share: float | None = None
    resource: Resource | None = None
    count: int | None = None
    activity: str | None = None


def find_fixes(
    traffic: Traffic, capacity: Capacity | None, problem: Culprit | None, overhead: str | None
) -> list[Fix]:
    """Return fixes for one resource only, so that no two of them conflict.

    Args:
        problem: The wait that raised an alarm, if one did.
        overhead: The activity that takes much of the time, such as `compression`.
    """
    first = [Fix(FixKind.LESS_OVERHEAD, activity=overhead)] if overhead else []
    if capacity is None:
        return first
    load, site = capacity.load, problem.site if problem else None
    resource = waited_for(site, load) if site else None
    if site and site.route == "" and problem and problem.dominates and site.activity is None:
        if site.cause == "event_loop":  # Its time is in no request's needs, so there is no sum.
            return [Fix(FixKind.THREAD_FOR_BACKGROUND_CODE, code=site)]
        if site.cause == "gil":
            return first
    if resource is None and (site or not _is_worth_raising(capacity)):
        return first
    resource = resource or (capacity.bound.resource if capacity.bound else None)
    if resource is None or overhead == "setup":
        return first

    fixes = [*_for_cores(load)] if site and resource == CPU else []
    if not fixes or fixes[0].kind is FixKind.FEWER_THREADS:
        gains = [
            *_use_thread(load, resource),
            *_raise_limit(load, resource),
            *_add_workers(load, resource),
        ]
        gains = [] if fixes else [each for each in gains if (each.gain or _MIN_GAIN) >= _MIN_GAIN]
        fixes += sorted(gains, key=lambda each: -(each.gain or inf))
        fixes += _do_less(load, resource, has_other_fix=bool(gains))
    if site and resource == EVENT_LOOP and all(each.kind is not FixKind.THREAD for each in fixes):
        fixes += _thread_for_short_requests(load, has_victims=_has_victims(traffic, site))
    if site and site.cause == "thread_pool" and _has_victims(traffic, site):
        fixes.insert(0, Fix(FixKind.OWN_POOL, code=site))
    if load.demand.setup.uses_gpu:  # How much more the device can take is not measured.
        fixes = [replace(each, gain=None) for each in fixes]
    return first + fixes


def _has_victims(traffic: Traffic, holder: CauseSite) -> bool:
    """Tell whether much of a wait is that of other routes than the one whose code causes it."""
    if (table := traffic.table) is None or not holder.route:
        return False
    names = [name for name in table.names(Quantity.CAUSE) if name[1].cause == holder.cause]
    waits = np.nan_to_num(table.column(Quantity.CAUSE, *names)) * table.weight
    is_other_route = np.isnan(table.column(Quantity.LOOP_HOLD, holder.route))
    return bool(waits[is_other_route].sum() > _MAIN_SHARE * waits.sum())


def _is_worth_raising(capacity: Capacity) -> bool:
    """Tell whether a limit matters although no request waits for it yet."""
    if capacity.bound is None:
        return False
    resource, load = capacity.bound.resource, capacity.load
    need = load.demand.by_resource().get(resource, 0.0)
    is_main_work = resource.kind not in POOLS and need >= max(_MAIN_SHARE * load.own_seconds, 0.005)
    return is_main_work or (capacity.utilization or 0.0) >= _BUSY_UTILIZATION


def _gain(load: ServerLoad, after: Demand) -> float | None:
    before, rate = load.demand.max_rate(), after.max_rate()
    return rate / before if rate and before else None


def _main_code(demand: Demand, resource: Resource) -> tuple[NeedSite, float, float] | None:
    """Return the function with most of a resource, its seconds, and their share with the GIL."""
    for code, seconds in demand.by_function(resource).items():
        if seconds >= _MAIN_SHARE * demand.by_resource().get(resource, 0.0) > 0:
            wall = max(demand.of_function(each, code) for each in (EVENT_LOOP, GIL, resource))
            return code, seconds, demand.of_function(GIL, code) / wall
    return None


def _use_thread(load: ServerLoad, resource: Resource) -> Iterator[Fix]:
    """Only the app's own code can be moved to a thread."""
    demand = load.demand
    if resource != EVENT_LOOP or not (main := _main_code(demand, EVENT_LOOP)):
        return
    code, seconds, gil_share = main
    if not code.in_app or code.activity or gil_share > _MOSTLY_GIL:
        return
    # This is the size of the executor behind `asyncio.to_thread`.
    pool = Resource("thread_pool", "to_thread", min(32, ceil(demand.setup.cores) + 4))
    moved = {
        site._replace(resource=pool) if _moves_with(site, code) else site: each
        for site, each in demand.by_site.items()
    }
    moved[NeedSite(EVENT_LOOP, "the hop")] = _THREAD_HOP_SECONDS
    yield Fix(FixKind.THREAD, _gain(load, replace(demand, by_site=moved)), code, seconds, gil_share)


def _moves_with(site: NeedSite, code: NeedSite) -> bool:
    return (site.resource, site.function, site.file) == (EVENT_LOOP, code.function, code.file)


def _thread_for_short_requests(load: ServerLoad, *, has_victims: bool) -> Iterator[Fix]:
    main, times = _main_code(load.demand, EVENT_LOOP), load.own_times
    short, long = (0.0, 0.0) if times is None else np.quantile(times, [0.25, 0.99])
    if (
        main
        and main[0].in_app
        and not main[0].activity
        and (has_victims or long > _LONG_TO_SHORT * short)
    ):
        yield Fix(FixKind.THREAD_FOR_SHORT_REQUESTS, None, *main)


def _raise_limit(load: ServerLoad, resource: Resource) -> Iterator[Fix]:
    if resource.kind not in POOLS or resource.kind == "lock":
        return
    demand = load.demand
    if not resource.size or resource not in demand.by_resource():
        yield Fix(FixKind.RAISE_LIMIT, resource=resource)
        return
    larger = resource._replace(size=_LIMIT_FACTOR * resource.size)
    by_site = {
        site._replace(resource=larger) if site.resource == resource else site: seconds
        for site, seconds in demand.by_site.items()
    }
    gain = _gain(load, replace(demand, by_site=by_site))
    yield Fix(FixKind.RAISE_LIMIT, gain, resource=resource, count=larger.size)


def _add_workers(load: ServerLoad, resource: Resource) -> Iterator[Fix]:
    """Advise the fewest workers that give nearly all there is to gain from the cores."""
    demand, setup = load.demand, load.demand.setup
    # Each worker loads the model, so this goes no further than the cores ask for, or than 4 times.
    is_computing = demand.by_resource().get(CPU, 0.0) > demand.by_resource().get(resource, 0.0) / 2
    most = max(2 * setup.workers, min(int(setup.cores), 4 * setup.workers) * is_computing)
    counts = range(setup.workers + 1, most + 1)
    gains = {
        count: _gain(load, replace(demand, setup=setup._replace(workers=count))) or 0.0
        for count in counts
    }
    count = next(count for count in counts if gains[count] >= 0.95 * max(gains.values()))
    if resource in demand.max_rates():  # Otherwise the sum leaves out the very limit.
        code, seconds, gil_share = _main_code(demand, resource) or (None, None, None)
        is_gil_bound = resource in (EVENT_LOOP, GIL) and (gil_share or 0.0) > _MOSTLY_GIL
        gil_share = gil_share if is_gil_bound else None
        yield Fix(FixKind.WORKERS, gains[count], code, seconds, gil_share, resource, count)


def _for_cores(load: ServerLoad) -> Iterator[Fix]:
    """Tell throttling from other processes, and both from too many threads of the server's own."""
    setup = load.demand.setup
    if setup.native_threads > ceil(setup.cores):
        yield Fix(FixKind.FEWER_THREADS, count=setup.native_threads)
    elif load.throttled_share >= _THROTTLED_SHARE:
        yield Fix(FixKind.RAISE_QUOTA)
    elif load.cores_used is not None and load.cores_used < _FULL_CORES * setup.cores:
        yield Fix(FixKind.AWAY_FROM_RIVALS)
    elif setup.native_threads > 1:
        yield Fix(FixKind.FEWER_THREADS, count=setup.native_threads)


def _do_less(load: ServerLoad, resource: Resource, *, has_other_fix: bool) -> Iterator[Fix]:
    code, seconds, _ = _main_code(load.demand, resource) or (None, None, None)
    rates = load.demand.max_rates()
    are_cores_next = resource == CPU or rates.get(CPU, inf) < _MIN_GAIN * rates.get(resource, 0.0)
    if resource.name == "batcher":
        yield Fix(FixKind.LARGER_BATCHES, None, code, seconds)
    elif resource.kind == "lock" or not (has_other_fix or are_cores_next):
        yield Fix(FixKind.HOLD_LESS, None, code, seconds, resource=resource)
    elif not has_other_fix:
        yield Fix(FixKind.LESS_COMPUTING, None, *(_main_code(load.demand, CPU) or ()))
        yield Fix(FixKind.MORE_CORES, 2.0)

"""What will help, best first. A fix moves a need or adds slots, so the same sum gives its gain."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from math import ceil, inf
from typing import NamedTuple

import numpy as np

from ..model.causes import CauseSite, Culprit, is_material
from ..model.needs import CPU, EVENT_LOOP, GIL, POOLS, Demand, NeedSite, Resource, ServerLoad
from ..model.table import Quantity
from ..model.traffic import Traffic
from .capacity import Capacity, waited_for

_MIN_GAIN = 1.3
_BUSY_UTILIZATION = 0.5
_MAIN_SHARE = 0.3  # Code with less of a need is not worth changing alone.
_MOSTLY_GIL = 0.6
_LIMIT_FACTOR = 4
_THREAD_HOP_SECONDS = 0.0001
_LONG_TO_SHORT = 5.0
_FULL_CORES = 0.7  # A server that uses less of its cores, and yet waits for them, has rivals.
_THROTTLED_SHARE = 0.2


class FixKind(Enum):
    """Each has its own sentence. Its value is its action in the JSON, made unique by a number."""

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
    FEWER_REQUESTS = "do_less", 5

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
    less_overhead = [Fix(FixKind.LESS_OVERHEAD, activity=overhead)] if overhead else []
    if capacity is None:
        return less_overhead
    # The time of code outside any request is in no request's needs, so the sum says nothing of it.
    if problem and problem.dominates and problem.site.route == "" and not problem.site.activity:
        if problem.site.cause == "event_loop":
            return [Fix(FixKind.THREAD_FOR_BACKGROUND_CODE, code=problem.site)]
        if problem.site.cause == "gil":
            return less_overhead
    load = capacity.load
    resource = waited_for(problem.site, load) if problem else _limit_worth_raising(capacity)
    are_cores_full = (load.cores_used or 0.0) >= _FULL_CORES * load.demand.setup.cores
    if resource == GIL and are_cores_full and capacity.bound and capacity.bound.resource == CPU:
        resource = CPU  # A holder of the GIL that has no core keeps the others waiting.
    if resource is None or overhead == "setup":
        return less_overhead
    if problem:
        fixes = _for_wait(traffic, load, resource, problem.site)
    else:
        fixes = _for_capacity(load, resource)
    if load.demand.setup.uses_gpu:  # How much more the device can take is not measured.
        fixes = [replace(each, gain=None) for each in fixes]
    return less_overhead + fixes


def _for_capacity(load: ServerLoad, resource: Resource) -> list[Fix]:
    """Return what gives more of a resource, by gain, and then what needs less of it."""
    candidates = (
        *_use_thread(load, resource),
        *_raise_limit(load, resource),
        *_add_workers(load, resource),
    )
    fixes = [each for each in candidates if (each.gain or inf) >= _MIN_GAIN]
    fixes.sort(key=lambda each: -(each.gain or inf))
    if resource.kind in POOLS:
        # A worker whose pool is full still accepts connections, so others may stand idle.
        fixes = [replace(f, gain=None) if f.kind is FixKind.WORKERS else f for f in fixes]
    return [*fixes, *_do_less(load, resource, has_other_fix=bool(fixes))]


def _for_wait(traffic: Traffic, load: ServerLoad, resource: Resource, site: CauseSite) -> list[Fix]:
    """A wait can also have a cure that adds no capacity, such as sparing other routes from it."""
    if resource == CPU and (fix := _for_cores(load)):
        if fix.kind is FixKind.FEWER_THREADS:
            return [fix, *_do_less(load, CPU, has_other_fix=False)]
        return [fix]
    fixes = _for_capacity(load, resource)
    if resource == EVENT_LOOP and all(each.kind is not FixKind.THREAD for each in fixes):
        fixes += _thread_for_short_requests(load, has_victims=_has_victims(traffic, site))
    if site.cause == "thread_pool" and _has_victims(traffic, site):
        fixes.insert(0, Fix(FixKind.OWN_POOL, code=site))
    return fixes


def _has_victims(traffic: Traffic, holder: CauseSite) -> bool:
    """Tell whether much of a wait is that of other routes than the one whose code causes it."""
    if (table := traffic.table) is None or not holder.route:
        return False
    names = [name for name in table.names(Quantity.CAUSE) if name[1].cause == holder.cause]
    waits = np.nan_to_num(table.column(Quantity.CAUSE, *names)) * table.weight
    is_other_route = np.isnan(table.column(Quantity.LOOP_HOLD, holder.route))
    return bool(waits[is_other_route].sum() > _MAIN_SHARE * waits.sum())


def _limit_worth_raising(capacity: Capacity) -> Resource | None:
    """Return the resource that sets the limit, if that matters although nothing waits for it."""
    if capacity.bound is None:
        return None
    resource, load = capacity.bound.resource, capacity.load
    need = load.demand.by_resource().get(resource, 0.0)
    is_main_work = resource.kind not in POOLS and is_material(need, load.causes.own_seconds)
    is_busy = (capacity.utilization or 0.0) >= _BUSY_UTILIZATION
    return resource if is_main_work or is_busy else None


class _MainCode(NamedTuple):
    """The function with most of a resource. The fields are those of `Fix`."""

    code: NeedSite
    seconds: float
    gil_share: float

    @property
    def can_go_to_thread(self) -> bool:
        """Only the app's own work can, and not the framework's or a middleware's."""
        return self.code.in_app and not self.code.activity


def _gain(load: ServerLoad, after: Demand) -> float | None:
    before, rate = load.demand.max_rate(), after.max_rate()
    return rate / before if rate and before else None


def _main_code(demand: Demand, resource: Resource) -> _MainCode | None:
    for code, seconds in demand.by_function(resource).items():
        if seconds >= _MAIN_SHARE * demand.by_resource().get(resource, 0.0) > 0:
            wall = max(demand.of_function(each, code) for each in (EVENT_LOOP, GIL, resource))
            return _MainCode(code, seconds, demand.of_function(GIL, code) / wall)
    return None


def _use_thread(load: ServerLoad, resource: Resource) -> Iterator[Fix]:
    demand = load.demand
    main = _main_code(demand, resource) if resource == EVENT_LOOP else None
    if not (main and main.can_go_to_thread) or main.gil_share > _MOSTLY_GIL:
        return
    # This is the size of the executor behind `asyncio.to_thread`.
    pool = Resource("thread_pool", "to_thread", min(32, ceil(demand.setup.cores) + 4))
    moved = {
        site._replace(resource=pool) if site.is_need_of(main.code, EVENT_LOOP) else site: seconds
        for site, seconds in demand.by_site.items()
    }
    moved[NeedSite(EVENT_LOOP, "the hop")] = _THREAD_HOP_SECONDS
    yield Fix(FixKind.THREAD, _gain(load, replace(demand, by_site=moved)), *main)


def _thread_for_short_requests(load: ServerLoad, *, has_victims: bool) -> Iterator[Fix]:
    main, times = _main_code(load.demand, EVENT_LOOP), load.own_times
    short, long = (0.0, 0.0) if times is None else np.quantile(times, [0.25, 0.99])
    if main and main.can_go_to_thread and (has_victims or long > _LONG_TO_SHORT * short):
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
    demand, setup, needs = load.demand, load.demand.setup, load.demand.by_resource()
    if resource not in demand.max_rates():  # The sum would leave out the very limit.
        return
    # Each worker loads the model, so only work that needs the cores gets more than twice as many.
    most = 2 * setup.workers
    if needs.get(CPU, 0.0) > needs[resource] / 2:
        most = max(most, min(int(setup.cores), 4 * setup.workers))
    gains = {
        count: _gain(load, replace(demand, setup=setup._replace(workers=count))) or 0.0
        for count in range(setup.workers + 1, most + 1)
    }
    enough = 0.95 * max(gains.values())
    count = next(count for count, gain in gains.items() if gain >= enough)
    code, seconds, gil_share = _main_code(demand, resource) or (None, None, 0.0)
    is_gil_bound = resource in (EVENT_LOOP, GIL) and gil_share > _MOSTLY_GIL
    shown_share = gil_share if is_gil_bound else None
    yield Fix(FixKind.WORKERS, gains[count], code, seconds, shown_share, resource, count)


def _for_cores(load: ServerLoad) -> Fix | None:
    """Tell throttling from other processes, and both from too many threads of the server's own."""
    setup = load.demand.setup
    fewer_threads = Fix(FixKind.FEWER_THREADS, count=setup.native_threads)
    if setup.native_threads > ceil(setup.cores):
        return fewer_threads
    if load.throttled_share >= _THROTTLED_SHARE:
        return Fix(FixKind.RAISE_QUOTA)
    if load.cores_used is not None and load.cores_used < _FULL_CORES * setup.cores:
        return Fix(FixKind.AWAY_FROM_RIVALS)
    return fewer_threads if setup.native_threads > 1 else None


def _do_less(load: ServerLoad, resource: Resource, *, has_other_fix: bool) -> Iterator[Fix]:
    code, seconds, _ = _main_code(load.demand, resource) or (None, None, None)
    rates = load.demand.max_rates()
    are_cores_next = resource == CPU or rates.get(CPU, inf) < _MIN_GAIN * rates.get(resource, 0.0)
    if resource.name == "batcher":
        yield Fix(FixKind.LARGER_BATCHES, None, code, seconds)
    elif resource.kind == "lock" or not (has_other_fix or are_cores_next):
        yield Fix(FixKind.HOLD_LESS, None, code, seconds, resource=resource)
    elif not has_other_fix:
        if _is_mostly_framework(load.demand):
            yield Fix(FixKind.FEWER_REQUESTS)
        else:
            yield Fix(FixKind.LESS_COMPUTING, None, *(_main_code(load.demand, CPU) or ()))
        yield Fix(FixKind.MORE_CORES, 2.0)


def _is_mostly_framework(demand: Demand) -> bool:
    """Tell whether the app's own code and its model have too little CPU time to matter."""
    sampled = {site: seconds for site, seconds in demand.by_function(CPU).items() if site.function}
    framework = sum(seconds for site, seconds in sampled.items() if site.activity == "framework")
    return framework > (1 - _MAIN_SHARE) * sum(sampled.values())

"""Replays requests' needs, at random arrivals, through the queue at the limiting resource."""

import heapq
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..model.limit import LatencyTarget
from ..model.needs import CPU, GIL, Resource, ServerLoad
from ..model.times import Floats

_REQUESTS = 20_000
_BISECTIONS = 9
_MAX_UTILIZATION = 0.85  # The capacity may be 15% too high, and beyond it a queue has no end.
_CURVE_POINTS = 12


class QueueModel(NamedTuple):
    """One replica, as a queue at one resource that allows `max_rate` requests a second."""

    load: ServerLoad
    resource: Resource
    max_rate: float


def highest_rate(
    model: QueueModel, target: LatencyTarget, own_times: Floats | None
) -> float | None:
    """Return the highest rate that meets a target, or None if even the lowest does not.

    With `own_times`, the target is for requests that take those, and meet the queue of all.
    """

    def is_met(utilization: float) -> bool:
        waits, own = _simulate(model, utilization * model.max_rate, _REQUESTS)
        times = waits + (own if own_times is None else np.resize(own_times, len(waits)))
        seconds = times.mean() if target.quantile is None else np.quantile(times, target.quantile)
        return bool(seconds <= target.seconds)

    low, high = 0.0, _MAX_UTILIZATION
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if is_met(middle) else (low, middle)
    return low * model.max_rate or None


@lru_cache(maxsize=4)
def latency_curve(model: QueueModel, quantile: float) -> list[tuple[float, float, float]]:
    """Return rates up to near the capacity, each with the median and the quantile of latency."""
    rates = np.linspace(0.05, 0.95, _CURVE_POINTS) * model.max_rate
    times = (
        np.quantile(np.add(*_simulate(model, r, _REQUESTS // 4)), [0.5, quantile]) for r in rates
    )
    return [(float(rate), float(a), float(b)) for rate, (a, b) in zip(rates, times, strict=True)]


@lru_cache(maxsize=64)  # The models of one server try many of the same rates.
def _simulate(model: QueueModel, rate: float, requests: int) -> tuple[Floats, Floats]:
    """Return each request's wait for others, and its own time."""
    load, resource, max_rate = model
    own_seconds = load.causes.own_seconds
    chance = np.random.default_rng(0)  # Every rate gets the same draws, so latency rises with it.
    arrivals = chance.exponential(1 / rate, requests).cumsum()
    sizes = np.ones(requests)
    if load.own_times is not None and load.own_times.mean():
        sizes = chance.choice(load.own_times, requests) / load.own_times.mean()
    # A request that runs on several cores at once acts as if there were fewer, faster ones.
    need = min(load.demand.by_resource().get(resource, own_seconds), own_seconds)
    slots = max(round(max_rate * need), 1)
    held = slots / max_rate
    serve = _taking_turns if resource in (CPU, GIL) else _in_order
    # Where most of a request is something else, its length says little of this need.
    needs = held * (sizes if need > own_seconds / 3 else np.ones(requests))
    ends = serve(arrivals.tolist(), needs.tolist(), slots)
    return np.array(ends) - arrivals - needs, sizes * max(own_seconds, held)


def _in_order(arrivals: list[float], needs: list[float], slots: int) -> list[float]:
    """Return when each request ends, if each takes the first free slot and keeps it."""
    free_at, ends = [0.0] * min(slots, len(arrivals)), []
    for arrival, need in zip(arrivals, needs, strict=True):
        ends.append(max(arrival, free_at[0]) + need)
        heapq.heapreplace(free_at, ends[-1])
    return ends


def _taking_turns(arrivals: list[float], needs: list[float], slots: int) -> list[float]:
    """Return when each request ends, if all share the slots equally, as threads share the GIL."""
    ends = [0.0] * len(arrivals)
    present: list[tuple[float, int]] = []  # A heap, by the `progress` at which each ends.
    now = progress = 0.0  # The service that a request would have had if it were always present.
    for index, arrival in enumerate([*arrivals, float("inf")]):
        while present:
            speed = min(slots / len(present), 1.0)
            if (end := now + (present[0][0] - progress) / speed) > arrival:
                progress += (arrival - now) * speed
                break
            progress, finished = heapq.heappop(present)
            ends[finished] = now = end
        if index < len(arrivals):
            now = arrival
            heapq.heappush(present, (progress + needs[index], index))
    return ends

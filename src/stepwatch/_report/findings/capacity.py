"""How much traffic a server can take, and which resource sets that limit.

A resource with `n` slots, of which a request needs `d` seconds, allows `n / d` requests a second.
The smallest of those is the capacity. docs/internals/capacity.md has the method and its limits.
"""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np

from ..model.causes import CauseSite
from ..model.needs import CPU, EVENT_LOOP, GIL, POOLS, NeedSite, Resource, ServerLoad
from ..model.target import LatencyTarget
from ..model.times import Floats
from ..model.traffic import Traffic
from .queue_simulation import QueueModel, highest_rate

_WAITED_FOR = {"event_loop": EVENT_LOOP, "gil": GIL, "cpu_wait": CPU}
_POOLS_WAITED_FOR = {"thread_pool": POOLS[:1], "contention": POOLS[1:]}
_UNEXPLAINED_SHARE = 0.3  # With more waiting for something that has no known slots, none is sure.
_OVERLOADED_UTILIZATION = 0.8
_NEAR_TIE = 1.05
ALONE_SHARE = 0.95  # A model with this share of a server's requests has it to itself.


class Bound(NamedTuple):
    """The resource that sets a limit, and the requests a second that one replica can take."""

    resource: Resource
    rate: float


class TargetRate(NamedTuple):
    """What it takes to meet a target. The rest is None if even a lone request misses it."""

    target: LatencyTarget
    requests_per_second: float | None
    peak_requests_per_second: float | None = None
    replicas_for_peak: int | None = None
    replicas_for_three_times_peak: int | None = None


@dataclass(frozen=True)
class Capacity:
    """Rates are of one model's requests over all replicas, with the mix of models as it is.

    Attributes:
        share: The model's share of the server's requests.
        bound: None if requests wait for something whose size is not known.
        code: What occupies most of the bound's resource.
    """

    load: ServerLoad
    share: float
    bound: Bound | None
    code: NeedSite | None
    target: TargetRate | None = None

    def for_model(self, rate_of_replica: float) -> float:
        return rate_of_replica * self.load.replicas * self.share

    @property
    def requests_per_second(self) -> float | None:
        return self.load.rate and self.load.rate * self.share

    @property
    def max_requests_per_second(self) -> float | None:
        return self.for_model(self.bound.rate) if self.bound else None

    @property
    def utilization(self) -> float | None:
        served, most = self.requests_per_second, self.max_requests_per_second
        return served / most if served and most else None

    @property
    def overloaded(self) -> bool:
        is_busy = (self.utilization or 1.0) >= _OVERLOADED_UTILIZATION
        return self.load.is_backlog_growing and is_busy

    @property
    def queue_model(self) -> QueueModel | None:
        return self.bound and QueueModel(self.load, *self.bound)


def capacity_of(traffic: Traffic, target: LatencyTarget | None = None) -> Capacity | None:
    """Return None without diagnosis, which measures what requests need."""
    if (load := traffic.load) is None or not traffic.requests:
        return None
    bound, share = _bound(load), traffic.load_share
    code = next(iter(load.demand.by_function(bound.resource)), None) if bound else None
    return Capacity(
        load,
        share,
        bound,
        code,
        target and bound and _meet(target, traffic, QueueModel(load, *bound)),
    )


def waited_for(site: CauseSite, load: ServerLoad) -> Resource | None:
    """Return the resource behind a wait, if it is known to have slots."""
    needed = load.demand.by_resource()
    if site.activity == "paused":
        return None
    if site.resource:
        name = f"{site.resource.file}:{site.resource.line}"
        sized = (each for each in needed if each.name == name and each.size)
        return next(sized, Resource(site.resource.kind, name, site.resource.slots))
    rates = load.demand.max_rates()
    if site.activity == "batcher":
        return next((each for each in rates if each.name == "batcher"), None)
    # A scrape does not say which pool it was, so it is taken to be the fullest.
    pools = [each for each in rates if each.kind in _POOLS_WAITED_FOR.get(site.cause, ())]
    return min(pools, key=rates.__getitem__, default=_WAITED_FOR.get(site.cause))


def _bound(load: ServerLoad) -> Bound | None:
    waits: dict[Resource | None, float] = {}
    for site, seconds in load.causes.by_site.items():
        resource = waited_for(site, load)
        if resource or site.cause in ("queue", "thread_pool", "contention"):
            waits[resource] = waits.get(resource, 0.0) + seconds / load.causes.total
    rates = load.demand.max_rates()
    if waits.pop(None, 0.0) > _UNEXPLAINED_SHARE or not rates:
        return None
    # Python on the loop fills both the loop and the GIL, and native threads fill the cores too.
    lowest = min(rates.values())
    resource = next(
        r for r in (CPU, EVENT_LOOP, *rates) if rates.get(r, 2 * lowest) <= _NEAR_TIE * lowest
    )
    if load.rate is None:
        return Bound(resource, lowest)

    # The needs miss a holder that cannot be seen, and cores that others take. But a resource is
    # busy whenever a request waits for it, which puts a floor under the utilisation.
    served, floor = load.rate / load.replicas, load.busy_share * sum(waits.values())
    if floor and served / floor < lowest / _NEAR_TIE:
        return Bound(max(filter(None, waits), key=waits.__getitem__), served / floor)
    return Bound(resource, max(lowest, served))


def _meet(target: LatencyTarget, traffic: Traffic, model: QueueModel) -> TargetRate:
    load, share = model.load, traffic.load_share
    rate = highest_rate(model, target, _own_times(traffic) if share < ALONE_SHARE else None)
    if rate is None or load.peak_rate is None:
        return TargetRate(target, rate and rate * load.replicas * share)
    replicas = ceil(load.peak_rate / rate), ceil(3 * load.peak_rate / rate)
    return TargetRate(target, rate * load.replicas * share, load.peak_rate * share, *replicas)


def _own_times(traffic: Traffic) -> Floats | None:
    """Return a sample of one model's times in the app, scaled to leave out its waits."""
    if not (traffic.in_app and traffic.causes and (mean := traffic.in_app.mean)):
        return None
    scale = traffic.causes.mean.own_seconds / mean
    quantiles = (traffic.in_app.quantile(each) for each in np.linspace(0.0025, 0.9975, 200))
    return np.array([(each or mean) * scale for each in quantiles])

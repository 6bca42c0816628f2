"""How much traffic a server can take, and which resource sets that limit.

A resource with `n` slots, of which a request needs `d` seconds, allows `n / d` requests a second.
The smallest of those is the capacity. docs/internals/capacity.md has the method and its limits.
"""

from collections import defaultdict
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from ..model.causes import CauseSite
from ..model.limit import LatencyTarget
from ..model.needs import CPU, EVENT_LOOP, GIL, POOLS, NeedSite, Resource, ServerLoad
from ..model.times import Floats, even_sample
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
    bound = _bound(load)
    code = next(iter(load.demand.by_function(bound.resource)), None) if bound else None
    meeting = target and bound and _meet(target, traffic, QueueModel(load, *bound))
    return Capacity(load, traffic.load_share, bound, code, meeting)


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
    """Return what the needs allow, corrected by what the server was seen to do."""
    rates, (waits, unexplained_share) = load.demand.max_rates(), _wait_shares(load)
    if not rates or unexplained_share > _UNEXPLAINED_SHARE:
        return None
    # Python on the loop fills both the loop and the GIL, and native threads fill the cores too.
    # Of resources that are about as scarce, the cores are named first, and then the loop.
    lowest = min(rates.values())
    scarcest = [each for each, rate in rates.items() if rate <= _NEAR_TIE * lowest]
    resource = next((each for each in (CPU, EVENT_LOOP) if each in scarcest), scarcest[0])
    if load.rate is None:
        return Bound(resource, lowest)

    # The needs miss a holder that cannot be seen, and cores that others take. But a resource is
    # busy whenever a request waits for it, which puts a floor under the utilisation.
    served = load.rate / load.replicas
    least_utilization = load.busy_share * sum(waits.values())
    if least_utilization > _NEAR_TIE * served / lowest:
        return Bound(max(waits, key=waits.__getitem__), served / least_utilization)
    return Bound(resource, max(lowest, served))


def _wait_shares(load: ServerLoad) -> tuple[dict[Resource, float], float]:
    """Return the share of the time spent waiting for each resource, and in other queues."""
    waits: defaultdict[Resource, float] = defaultdict(float)
    unexplained, total = 0.0, load.causes.total or 1.0
    for site, seconds in load.causes.by_site.items():
        if resource := waited_for(site, load):
            waits[resource] += seconds / total
        elif site.cause in ("queue", *_POOLS_WAITED_FOR) or site.activity == "future":
            unexplained += seconds / total
    return waits, unexplained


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
    return even_sample(traffic.in_app, 200) * (traffic.causes.mean.own_seconds / mean)

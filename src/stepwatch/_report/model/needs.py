"""What requests need of a server's resources. Capacity and the ranked fixes follow from this."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from .causes import CauseBreakdown

if TYPE_CHECKING:  # The command reads its arguments without numpy.
    from .times import Floats

PER_WORKER = ("event_loop", "gil")  # Each worker has one of each.
POOLS = ("thread_pool", "lock", "semaphore", "connection_pool")  # Each worker has its own.
KINDS = (*PER_WORKER, "cpu", *POOLS)


class Resource(NamedTuple):
    """Something with slots that requests occupy. Only pools have a name and a size of their own."""

    kind: str
    name: str | None = None
    size: int | None = None


EVENT_LOOP, GIL, CPU = Resource("event_loop"), Resource("gil"), Resource("cpu")


class NeedSite(NamedTuple):
    """A resource, and the code that occupies it. None is unknown."""

    resource: Resource
    function: str | None = None
    file: str | None = None
    line: int | None = None
    in_app: bool = False
    activity: str | None = None

    def is_need_of(self, code: "NeedSite", resource: Resource) -> bool:
        """Tell whether this is a need of that resource, at any line of another site's function."""
        return (self.resource, self.function, self.file) == (resource, code.function, code.file)


class ServerSetup(NamedTuple):
    """How one replica is set up. `native_threads` is how many of those one call uses."""

    workers: int
    cores: float
    native_threads: int = 1
    lacks_nodelay: bool = False
    uses_gpu: bool = False


@dataclass(frozen=True)
class Demand:
    """The mean request's seconds at each site, and the replica that has to provide them."""

    setup: ServerSetup
    by_site: Mapping[NeedSite, float]

    def by_resource(self) -> dict[Resource, float]:
        sums: defaultdict[Resource, float] = defaultdict(float)
        for site, seconds in self.by_site.items():
            sums[site.resource] += seconds
        return {resource: seconds for resource, seconds in sums.items() if seconds > 0}

    def slots(self, resource: Resource) -> float | None:
        """Return how many the whole replica has, if that is known."""
        if resource == CPU:
            return self.setup.cores
        size = 1 if resource.kind in PER_WORKER else resource.size
        return size and size * self.setup.workers

    def max_rates(self) -> dict[Resource, float]:
        """Return the requests a second that each resource allows. This is the utilisation law."""
        return {
            resource: slots / seconds
            for resource, seconds in self.by_resource().items()
            if (slots := self.slots(resource))
        }

    def max_rate(self) -> float | None:
        return min(self.max_rates().values(), default=None)

    def by_function(self, resource: Resource) -> dict[NeedSite, float]:
        """Return each function's seconds of a resource, largest first, at its heaviest line."""
        sites = sorted(self.by_site.items(), key=lambda each: -each[1])
        heaviest: dict[object, NeedSite] = {}
        sums: defaultdict[NeedSite, float] = defaultdict(float)
        for site, seconds in sites:
            if site.resource == resource:
                first = heaviest.setdefault((site.function, site.file, site.activity), site)
                sums[first] += seconds
        return dict(sorted(sums.items(), key=lambda each: -each[1]))

    def of_function(self, resource: Resource, code: NeedSite) -> float:
        return sum(each for site, each in self.by_site.items() if site.is_need_of(code, resource))

    def with_total(self, resource: Resource, seconds: float) -> "Demand":
        """Set a resource's need to a measured total. What the sites lack of it has no code."""
        sampled = self.by_resource().get(resource, 0.0)
        scale = min(seconds / sampled, 1.0) if sampled else 1.0
        by_site = {
            s: each * scale if s.resource == resource else each for s, each in self.by_site.items()
        }
        rest = NeedSite(resource)
        by_site[rest] = by_site.get(rest, 0.0) + max(seconds - sampled, 0.0)
        return replace(self, by_site=by_site)


@dataclass(frozen=True, eq=False)
class ServerLoad:
    """All the traffic of a server, since its models share its resources. None is unknown.

    Attributes:
        causes: Those of the mean request.
        rate, peak_rate: Requests a second, over all replicas.
        busy_share: The share of the time in which a worker had any request in flight.
        is_backlog_growing: Whether requests lately arrived faster than they ended.
        own_times: A sample of the requests' times without waits. None if waits in the app hide it.
        cores_used: The CPU seconds a second of one replica's workers.
        throttled_share: The share of the kernel's periods in which the CPU quota ran out.
    """

    demand: Demand
    causes: CauseBreakdown
    replicas: int = 1
    rate: float | None = None
    peak_rate: float | None = None
    busy_share: float = 0.0
    is_backlog_growing: bool = False
    own_times: "Floats | None" = None
    cores_used: float | None = None
    throttled_share: float = 0.0

"""Why requests took their time. docs/diagnosis.md defines the causes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

UNKNOWN = "unknown"
BEFORE_APP = ("proxy_queue", "server_queue")  # These are measured. The others are sampled.
WAITS = (*BEFORE_APP, "event_loop", "thread_pool", "contention", "queue", "gc", "cpu_wait", "gil")
OWN_WORK = ("running", "blocked", "awaiting")
CAUSES = (*WAITS, *OWN_WORK, UNKNOWN)

HELD_BY_OTHERS = ("event_loop", "thread_pool", "gil", "contention")
"""The causes whose code is not the request's own, but that which holds what it waits for."""
OVERHEADS = (
    "setup",
    "http_middleware",
    "compression",
    "encoding",
    "parsing",
    "thread_hops",
    "chunks",
)
"""The activities that are no part of a model's work, and that each have a cure of their own."""
ACTIVITIES = (*OVERHEADS, "framework", "batcher", "future", "paused")

MATERIAL_SHARE, MATERIAL_SECONDS = 0.3, 0.005  # A wait matters if it reaches both.
STALL_SECONDS = 1.0  # One hold of the loop that is this long may be a model loading.

_DOMINANT_SHARE = 0.3  # Of a cause's time. Code with less of it is not blamed alone.

StackFrame = tuple[str, str, int | None]
"""A function, its file and a line."""


class ContendedResource(NamedTuple):
    """A lock, a semaphore or a connection pool, with the line at which requests wait for it."""

    kind: str
    slots: int | None
    function: str | None
    file: str | None
    line: int | None


class CauseSite(NamedTuple):
    """A root cause and the code behind it. None is unknown, and the route "" is no request."""

    cause: str
    step: str | None = None
    route: str | None = None
    function: str | None = None
    file: str | None = None
    line: int | None = None
    generation: int | None = None
    activity: str | None = None
    resource: ContendedResource | None = None

    @property
    def names_code(self) -> bool:
        return bool(self.step or self.function) or self.route is not None

    @property
    def distinct_step(self) -> str | None:
        """The step, unless it has the function's name, as `encode` has `Model.encode`'s."""
        is_same = self.function and self.step in (self.function, self.function.rpartition(".")[2])
        return None if is_same else self.step


class LoggedCause(NamedTuple):
    """One entry of a JSON line's `causes`."""

    cause: str
    seconds: float
    site: CauseSite
    """Its cause is the root: `event_loop` for time in `server_queue` while the loop was held."""
    during: str | None = None
    stack: tuple[StackFrame, ...] = ()


class Culprit(NamedTuple):
    """The code with most of a cause's time, and whether it has enough of it to be blamed alone."""

    site: CauseSite
    dominates: bool
    share: float = 1.0
    """How much of the cause's time is in that function and step."""


class CauseShare(NamedTuple):
    """One cause's time in the mean request, and the code with most of it."""

    site: CauseSite
    seconds: float
    share: float

    @property
    def estimated(self) -> bool:
        return self.site.cause not in BEFORE_APP


@dataclass(frozen=True)
class CauseBreakdown:
    """How the mean request of some group divides among root causes and code, in seconds."""

    by_site: Mapping[CauseSite, float]

    @property
    def total(self) -> float:
        return sum(self.by_site.values())

    @cached_property
    def by_cause(self) -> dict[str, float]:
        """The causes that have any time, largest first."""
        sums: defaultdict[str, float] = defaultdict(float)
        for site, seconds in self.by_site.items():
            sums[site.cause] += seconds
        largest_first = sorted(sums.items(), key=lambda each: -each[1])
        return {cause: seconds for cause, seconds in largest_first if seconds > 0}

    def seconds(self, cause: str) -> float:
        return self.by_cause.get(cause, 0.0)

    @property
    def own_seconds(self) -> float:
        """The time without the waits for other requests."""
        return sum(map(self.seconds, (*OWN_WORK, UNKNOWN, "gc")))

    def shares(self) -> list[CauseShare]:
        """Return each cause's time and code, largest first."""
        return [
            CauseShare(self.culprit(cause).site, seconds, seconds / self.total)
            for cause, seconds in self.by_cause.items()
        ]

    def overhead(self) -> tuple[str, float] | None:
        """Return the overhead with most of the time, whatever its causes, and its share."""
        shares: defaultdict[str, float] = defaultdict(float)
        has_hops = any(site.activity == "thread_hops" for site in self.by_site)
        for site, seconds in self.by_site.items():
            if site.activity in OVERHEADS and seconds:
                # Sending chunks is the other half of fetching each of them from a thread.
                name = "thread_hops" if site.activity == "chunks" and has_hops else site.activity
                shares[name] += seconds / self.total
        return max(shares.items(), key=lambda each: each[1], default=None)

    def growth_over(self, typical: "CauseBreakdown") -> "CauseBreakdown":
        """Return what this group has more of than a typical one.

        Each cause's net growth is divided among its sites in proportion to their own growth.
        """
        grown = CauseBreakdown(
            {s: max(each - typical.by_site.get(s, 0.0), 0.0) for s, each in self.by_site.items()}
        )
        scales = {
            cause: max(self.seconds(cause) - typical.seconds(cause), 0.0) / seconds
            for cause, seconds in grown.by_cause.items()
        }
        return CauseBreakdown(
            {site: each * scales[site.cause] for site, each in grown.by_site.items() if each}
        )

    def culprit(self, cause: str) -> Culprit:
        """Return the heaviest function behind a cause that has time, at its heaviest line."""
        shares = {
            site: seconds / self.seconds(cause)
            for site, seconds in self.by_site.items()
            if site.cause == cause and seconds > 0
        }
        by_function: defaultdict[object, float] = defaultdict(float)
        for site, share in shares.items():
            by_function[site.function, site.file] += share
        best = max(shares, key=lambda site: (by_function[site.function, site.file], shares[site]))
        in_step = {site: share for site, share in shares.items() if site.step == best.step}
        here = sum(share for site, share in in_step.items() if site.function == best.function)
        if best.function:
            step_share = sum(in_step.values()) if best.step else 0.0
            largest_share = max(by_function[best.function, best.file], step_share)
            return Culprit(best, largest_share >= _DOMINANT_SHARE, here)
        if shares[best] >= _DOMINANT_SHARE:
            return Culprit(best, True, here)
        return Culprit(CauseSite(cause, resource=best.resource), False)


def is_material(wait: float, total: float) -> bool:
    """Tell whether a wait matters to a request that takes `total` seconds."""
    return wait >= max(MATERIAL_SHARE * total, MATERIAL_SECONDS)

"""One model's requests. Every source becomes this value, and every finding starts from it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

from ..._core.self_time import ROUNDING
from .causes import CauseBreakdown, CauseSite, StackFrame, is_material
from .needs import ServerLoad
from .notes import Caveat, Note
from .parts import OUTSIDE_STEPS, Part, order
from .request import PER_TOKEN, LoggedRequest, Model
from .table import RequestTable
from .times import BucketedTimes, Times

TYPICAL, SLOWEST = (0.45, 0.55), (0.99, 1.0)  # The two groups that a tail compares, by quantile.
MIN_REQUESTS_FOR_TAIL = 100
MIN_REQUESTS_TO_EXPLAIN_TAIL = 500  # The slowest 1% are then five. Fewer may be slow by chance.

_MIN_TAIL_RATIO = 1.1  # Of the slowest requests' time to typical ones'. Less is no tail.
_MAX_LISTED_ROUTES = 10
# A scrape does not say in which order steps run, but these names do.
_STEP_ORDER = {"preprocess": -1, "decode_request": -1, "postprocess": 1, "encode_response": 1}


class Extent(Enum):
    """How much of a request some times cover. The value names their row."""

    TOTAL = "total"
    IN_APP = "in the app"
    HANDLER = "handler"
    IN_STEPS = "all steps"


@dataclass(frozen=True, eq=False)
class Source:
    """A format, and what it can tell. Two of one name differ if they may hold the same requests."""

    name: str
    lists_requests: bool
    """True for a log, which has each request's own times, in order. A scrape has only sums."""
    extent: Extent = Extent.TOTAL
    """What its totals cover. KServe times only its steps, and TorchServe's worker its handler."""
    can_diagnose: bool = False
    """Whether turning diagnosis on would tell more, because the server has Stepwatch."""
    shows_loop_lag: bool = False
    has_own_frontend: bool = False
    """Whether another process times the requests, so that a blocked worker hides no wait."""


class PartTimes(NamedTuple):
    """The figures of a part, or of a route. Times are in seconds, and None is unknown."""

    part: Part
    times: Times | None
    self_time: float | None = None
    """The time that the part adds to the mean request, without the steps nested in it."""
    share: float | None = None

    @property
    def runs(self) -> int:
        """How many times it has: one for each request in a log, and each run in a scrape."""
        return (self.times and self.times.count) or 0


@dataclass(frozen=True)
class Outputs:
    """How requests were streamed and batched. `times` has those of `OUTPUT_TIMES` that apply."""

    times: Mapping[str, Times] = field(default_factory=dict)
    tokens: float = 0.0
    batches: float = 0.0
    batched_requests: float = 0.0

    @property
    def tokens_per_second(self) -> float | None:
        """The rate of one stream that has the mean time per token."""
        per_token = self.times.get(PER_TOKEN)
        return 1 / per_token.mean if per_token and per_token.mean else None

    @property
    def mean_batch_size(self) -> float | None:
        return self.batched_requests / self.batches if self.batches else None


@dataclass(frozen=True)
class Tail:
    """The mean times of the requests around the median, and of the slowest 1%."""

    typical: float
    slowest: float
    parts: Mapping[Part, tuple[float, float]]
    """Each part's self time in the two groups."""
    requests: int
    """The number of all requests, of which the two groups are a part."""
    extent: Extent = Extent.TOTAL
    leaves_out_warm_up: bool = False

    @property
    def growing_part(self) -> Part | None:
        """The part that grows the most, or None if the slowest requests are hardly slower."""
        if not is_a_tail(self.typical, self.slowest):
            return None
        return max(self.parts, key=lambda part: self.parts[part][1] - self.parts[part][0])


@dataclass(frozen=True)
class LoopEvidence:
    """What the signals that are always on tell of the event loop, without the warm-up."""

    requests: int
    lag: float
    """How long the loop was held while the mean request was in the app."""
    app_seconds: float
    # Only a log tells these.
    tail_growth: float = 0.0
    """How much longer the slowest requests were in the app than typical ones."""
    tail_lag: float = 0.0
    """How much longer the loop was held during them."""
    # Only a scrape tells these.
    hold_seconds: float = 0.0
    """The length of the mean hold of the loop."""
    collector_holds_loop: bool = False
    waiting_for_threads: bool = False
    rare_stalls: int = 0
    """The number of stalls, if a few of unknown age explain the lag."""

    @property
    def was_held(self) -> bool:
        return is_material(self.lag, self.app_seconds)


@dataclass(frozen=True)
class CauseEvidence:
    """What diagnosis tells, without the warm-up."""

    requests: int
    mean: CauseBreakdown
    too_few_samples: bool
    own_loop_hold: float
    """How long the mean request held the loop itself."""
    # Only a log tells these.
    typical_and_slowest: tuple[CauseBreakdown, CauseBreakdown] | None = None
    hold_by_route: Mapping[str, float] = field(default_factory=dict)
    """How long a request to each route held the loop. The route may be another model's."""
    # Only a scrape tells this.
    hold_by_step: Mapping[str, float] = field(default_factory=dict)
    """How long one run of each step held the loop."""


@dataclass(frozen=True)
class Traffic:
    """One section of the report. What the source does not tell is None, or empty."""

    source: Source
    model: Model
    requests: int | None = None
    outcomes: Mapping[str, int] | None = None
    inference: bool = True
    """False for requests that have no model."""
    routes: Sequence[PartTimes] = ()
    """For requests with no model, or one with no name: the routes with the most time."""
    group: tuple[str, str] | None = None
    """With --by, the key and these requests' value of it."""

    total: Times | None = None
    in_app: Times | None = None
    """The total without the waits before the app."""
    in_steps: Times | None = None
    recent_total: Times | None = None
    """Beside a scrape's total, that of the live server's sample."""
    parts: Sequence[PartTimes] = ()
    outputs: Outputs = field(default_factory=Outputs)
    loop: LoopEvidence | None = None
    causes: CauseEvidence | None = None
    load: ServerLoad | None = None
    """That of the whole server, where diagnosis has measured needs."""
    load_share: float = 1.0
    """These requests' share of that server's."""
    notes: Sequence[Note] = ()

    # Only a source that lists requests has these.
    tail: Tail | None = None
    slowest: Sequence[LoggedRequest] = ()
    stacks: Mapping[tuple[CauseSite, tuple[StackFrame, ...]], float] = field(default_factory=dict)
    """The sampled seconds of all requests, by the stack through which a site was reached."""
    warm_up_requests: int = 0
    """How many requests the evidence leaves out, because they met a stall at start-up."""
    table: RequestTable | None = None
    """The requests themselves, for findings that need more than the figures above."""
    all_values: RequestTable | None = None
    """The values of every request in the logs, since other models' requests share the workers."""

    @property
    def route(self) -> str | None:
        """The requests' route, if they go by their routes and have only one."""
        return (str(self.routes[0].part) or None) if len(self.routes) == 1 else None

    @property
    def mean(self) -> float:
        return self.total.mean if self.total else 0.0

    @property
    def seconds(self) -> float:
        """The time of all its requests together."""
        return (self.requests or 0) * self.mean

    def with_notes(self, *notes: Note) -> "Traffic":
        return replace(self, notes=[*self.notes, *notes])

    def with_shares(self, mean_total: float, overlap: float = 0.0) -> "Traffic":
        """Give each part its share of the mean request, or add a note on why there are none.

        Args:
            mean_total: The duration of the mean request.
            overlap: By how much the parts' self times exceed it.
        """
        if overlap > 0.01 * mean_total:
            parts = [each for each in self.parts if each.part is not OUTSIDE_STEPS]
            return replace(self, parts=parts).with_notes(Caveat.PARTS_OVERLAP())
        if not mean_total:
            return self
        whole = mean_total + overlap
        parts = [
            each if each.self_time is None else each._replace(share=each.self_time / whole)
            for each in self.parts
        ]
        return replace(self, parts=parts)

    def with_remainder_and_shares(self) -> "Traffic":
        """Add a part for the time that the others leave over, and then give each its share."""
        remainder = self.mean - sum(each.self_time or 0.0 for each in self.parts)
        outside = only_mean(OUTSIDE_STEPS, remainder if remainder > ROUNDING else 0.0)
        traffic = replace(self, parts=[*self.parts, outside])
        return traffic.with_shares(self.mean, overlap=max(-remainder, 0.0))


def is_a_tail(typical: float, slowest: float) -> bool:
    return slowest > _MIN_TAIL_RATIO * typical


def only_mean(part: Part, seconds: float) -> PartTimes:
    """Return a part of which the source gives no more than its mean."""
    return PartTimes(part, BucketedTimes(None, seconds), seconds)


def in_request_order(parts: Iterable[PartTimes]) -> list[PartTimes]:
    return sorted(parts, key=lambda each: (order(each.part), _STEP_ORDER.get(str(each.part), 0)))


def largest_routes(routes: Mapping[str, Times]) -> list[PartTimes]:
    """Return the routes with the most time, each with its share of all the routes' time."""
    seconds = {route: times.mean * (times.count or 0) for route, times in routes.items()}
    whole = sum(seconds.values()) or 1.0
    largest = sorted(routes, key=lambda route: -seconds[route])[:_MAX_LISTED_ROUTES]
    return [PartTimes(route, routes[route], share=seconds[route] / whole) for route in largest]

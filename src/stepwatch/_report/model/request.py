"""One request from a log, and how its time is divided so that no moment counts twice.

Shares are computed from self times, which `_core.self_time` works out.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..._core.labels import UNKNOWN_MODEL
from ..._core.schema import DEFAULT_VERSION
from ..._core.self_time import ROUNDING, TimedRun, take_out_queue
from .causes import LoggedCause
from .needs import NeedSite, ServerSetup
from .parts import (
    BEFORE_STEPS,
    BODY,
    OUTSIDE_STEPS,
    PROXY_QUEUE,
    QUEUE,
    SERVER_QUEUE,
    Part,
    Phase,
    order,
)

MAX_SECONDS = 1e6  # A line with a longer time is taken to be damaged.
MAX_NAME_LENGTH = 200  # Longer names and ids are cut. Servers cut label values at this length too.

Model = tuple[str, str]
"""A model's name and version. Either is empty if the source does not give it."""

SecondsByPart = dict[Part, float]

# The names of a request's measures: its numbers other than its parts, causes and values. Each
# becomes a column of the table. A request has only those that apply, and times are in seconds.
TOTAL = "total"
OVERLAP = "overlap"  # Time that counts twice, because the log does not say which steps overlapped.
QUEUE_IN_STEPS = "queue in steps"  # Queue time that still counts as some step's self time.
APP_SECONDS = "in the app"
LOOP_LAG = "loop lag"
PROXY_WAIT, SERVER_WAIT = "proxy wait", "server wait"  # As measured, with no estimate.
SAMPLES = "samples"  # About how many samples diagnosis took of a request that it sampled.
NEEDS_BASIS = "needs basis"  # The time in the app that its needs stand for.
# These describe its worker in the second before it.
WORKER_RATE, CPU_RATE, LOOP_CPU_RATE = "worker's rate", "CPU rate", "loop's CPU rate"
NATIVE_CPU_RATE, THROTTLED_SHARE = "native threads' CPU rate", "throttled share"
FIRST_CHUNK, FIRST_TOKEN, PER_TOKEN = OUTPUT_TIMES = "first chunk", "first token", "time per token"
TOKENS = "tokens"
BATCH_FRACTION = "batch fraction"  # One over the size of its last batch, so the sum counts batches.


def shown_model(model: Model) -> Model:
    """Return a model's name and version, each empty if the app gave none."""
    name, version = ("", "") if model == UNKNOWN_MODEL else model
    return name, "" if version == DEFAULT_VERSION else version


class WaterfallBar(NamedTuple):
    """One bar of a request's waterfall chart. `start` is None if the log does not give it."""

    part: Part
    seconds: float
    start: float | None = None
    depth: int = 0


@dataclass(slots=True)
class LoggedRequest:
    """What a log says about one request. All times are in seconds."""

    id: str
    model: Model
    outcome: str | None
    total: float
    """With the waits before the app, where they are known."""
    durations: SecondsByPart
    self_times: SecondsByPart
    """They add up to the total, plus any `OVERLAP`."""
    runs: list[TimedRun] | None = None
    """Each run of a step, in order of start. Only the JSON log has them."""
    measures: dict[str, float] = field(default_factory=dict)
    causes: list[LoggedCause] | None = None
    """None with diagnosis off."""
    sample_weight: float = 0.0
    """For how many requests its sampled causes stand."""
    loop_held: float = 0.0
    """How long it held the event loop itself."""
    needs: Sequence[tuple[NeedSite, float]] = ()
    setup: ServerSetup | None = None
    weight: int = 1
    """For how many requests it stands, in a live server's sample."""
    server_wait_estimate: float | None = None
    """In such a sample, its worker's latest wait at the server, if its own was not measured."""
    inference: bool = True
    route: str | None = None
    arrived_at: float | None = None
    """In Unix time, and before the waits that the total includes."""
    worker: str | None = None
    """The process and its host, as in "17 on node-1"."""
    group: str | None = None
    """Its value of what --by names."""
    values: dict[str, float] | None = None
    """Those of `set_values`, and the counts of bytes and tokens."""

    def add_wait(self, phase: Phase, measure: str, seconds: float) -> None:
        """Add a wait before the app to the parts and the total. Call `add_phases` first."""
        self.durations[phase] = self.self_times[phase] = self.measures[measure] = seconds
        self.total += seconds
        self.arrived_at = self.arrived_at and self.arrived_at - seconds

    def add_phases(
        self,
        body: float | None = None,
        before_steps: float | None = None,
        queue: float | None = None,
    ) -> None:
        """Add the parts that are not steps, and count the rest of the total as outside steps.

        Raises ValueError if any of the request's times is impossible.
        """
        durations, self_times = self.durations, self.self_times
        remaining = self.total - sum(self_times.values()) - (body or 0.0) - (before_steps or 0.0)
        if queue is not None:
            remaining = self._add_queue(queue, remaining)
        if body:
            durations[BODY] = self_times[BODY] = body
        if before_steps is not None:
            durations[BEFORE_STEPS] = self_times[BEFORE_STEPS] = before_steps
        if remaining >= -ROUNDING:
            outside = remaining if remaining > ROUNDING else 0.0
            durations[OUTSIDE_STEPS] = self_times[OUTSIDE_STEPS] = outside
        else:
            self.measures[OVERLAP] = -remaining
        self.validate()

    def _add_queue(self, queue: float, remaining: float) -> float:
        """Add the queue. Take the time that no part covers, and return it without the queue."""
        self_times = self.self_times
        in_steps_before = sum(self_times.values())
        if still_in_steps := take_out_queue(self_times, self.runs or [], queue, remaining):
            self.measures[QUEUE_IN_STEPS] = still_in_steps
        self.durations[QUEUE], self_times[QUEUE] = queue, queue - still_in_steps
        return remaining + in_steps_before - sum(self_times.values())

    def validate(self) -> None:
        """Raise ValueError if any time is negative, too long or not a number."""
        for seconds in (self.total, *self.durations.values()):
            if not 0.0 <= seconds < MAX_SECONDS:
                raise ValueError(seconds)

    def size(self) -> int:
        """Return the number of parts, runs, values, causes and frames: a measure of its memory."""
        causes = sum(1 + len(cause.stack) for cause in self.causes or ())
        return (
            len(self.durations)
            + len(self.runs or ())
            + len(self.values or ())
            + causes
            + len(self.needs)
        )

    def with_largest_parts(self, count: int) -> "LoggedRequest":
        """Return a small copy, with no runs or stacks, and only the largest parts and causes."""
        kept = heapq.nlargest(count, self.durations, key=lambda part: self.self_times.get(part, 0))
        causes = heapq.nlargest(count, self.causes or (), key=lambda cause: cause.seconds)
        return replace(
            self,
            durations={part: self.durations[part] for part in kept},
            self_times={part: self.self_times.get(part, 0.0) for part in kept},
            runs=None,
            values=None,
            needs=(),
            causes=[each._replace(stack=()) for each in causes],
        )

    def waterfall(self) -> list[WaterfallBar]:
        """Return the bars of the request's waterfall chart."""
        if self.runs is None:
            return [
                WaterfallBar(part, self.durations[part])
                for part in sorted(self.durations, key=order)
            ]

        not_drawn = dict(self.durations)
        bars = []
        busy_until = 0.0
        app_start = not_drawn.get(PROXY_QUEUE, 0.0) + not_drawn.get(SERVER_QUEUE, 0.0)
        for phase in (PROXY_QUEUE, SERVER_QUEUE, BODY, BEFORE_STEPS):
            if phase in not_drawn:
                bars.append(WaterfallBar(phase, not_drawn.pop(phase), busy_until))
                busy_until += bars[-1].seconds

        queue = not_drawn.pop(QUEUE, None)
        gaps_that_fit_queue = []  # For each, its index in `bars` and its start.
        depths: dict[str | None, int] = {}
        for name, parent, start_in_app, seconds, _ in self.runs:
            start = app_start + start_in_app
            if queue is not None and start - busy_until >= queue - ROUNDING:
                gaps_that_fit_queue.append((len(bars), busy_until))
            depths[name] = depths.get(parent, -1) + 1
            bars.append(WaterfallBar(name, seconds, start, depths[name]))
            not_drawn[name] -= seconds
            busy_until = max(busy_until, start + seconds)

        # The log does not say when a wait started, but often only one gap is long enough for it.
        if queue is not None and len(gaps_that_fit_queue) == 1:
            index, start = gaps_that_fit_queue[0]
            bars.insert(index, WaterfallBar(QUEUE, queue, start))
        elif queue is not None:
            bars.append(WaterfallBar(QUEUE, queue))
        return bars + [WaterfallBar(part, left) for part, left in not_drawn.items() if left > 1e-6]

"""One request from a log, and how its time is divided so that no moment counts twice.

Shares are computed from self times, which `_core.self_time` works out.
"""

import heapq
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..._core.labels import UNKNOWN_MODEL
from ..._core.schema import DEFAULT_VERSION
from ..._core.self_time import ROUNDING, TimedRun, take_out_queue
from .causes import LoggedCause
from .parts import BEFORE_STEPS, BODY, OUTSIDE_STEPS, PROXY_QUEUE, QUEUE, SERVER_QUEUE, Part, order

MAX_SECONDS = 1e6  # A line with a longer time is taken to be damaged.
MAX_NAME_LENGTH = 200  # Longer names and ids are cut. Servers cut label values at this length too.

Model = tuple[str, str]
"""A model's name and version. Either is empty if the source does not give it."""

SecondsByPart = dict[Part, float]


def shown_model(model: Model) -> Model:
    """Return a model's name and version, each empty if the app gave none."""
    name, version = ("", "") if model == UNKNOWN_MODEL else model
    return name, "" if version == DEFAULT_VERSION else version


class Span(NamedTuple):
    """One bar of a request's waterfall chart. `start` is None if the log does not give it."""

    part: Part
    seconds: float
    start: float | None = None
    depth: int = 0


class Diagnosis(NamedTuple):
    """What a JSON line says of why its request took its time. docs/logs.md has the meanings."""

    route: str
    inference: bool
    worker: int | None
    started_at: float
    """When the app was called, in Unix time."""
    app_seconds: float
    loop_lag: float
    proxy_queue: float | None
    server_queue: float | None
    causes: list[LoggedCause] | None
    sample_weight: float
    loop_held: float


class Output(NamedTuple):
    """How a request's output came. Each is None where it does not apply."""

    first_chunk: float | None
    first_token: float | None
    time_per_token: float | None
    tokens: float | None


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
    """They add up to `total + overlap`."""
    runs: list[TimedRun] | None = None
    """Each run of a step, in order of start. Only the JSON log has them."""
    overlap: float = 0.0
    """Time that counts twice, because the log does not say which steps overlapped."""
    queue_in_steps: float = 0.0
    """Queue time that still counts as steps' self time, because the log does not say whose."""
    diagnosis: Diagnosis | None = None
    arrived_at: float | None = None
    """In Unix time, and before the waits that the total includes."""
    worker: str | None = None
    """The process and its host, as in "17 on node-1"."""
    group: str | None = None
    """Its value of what --by names."""
    values: dict[str, float] | None = None
    """Those of `set_values`, and the counts of bytes and tokens."""
    output: Output | None = None
    batch_size: float | None = None
    """Of the last batch that it was in."""

    @property
    def causes(self) -> list[LoggedCause]:
        return (self.diagnosis and self.diagnosis.causes) or []

    def add_diagnosis(self, diagnosis: Diagnosis) -> None:
        """Keep a diagnosis, and put its waits before the parts. Call `add_phases` first."""
        self.diagnosis = diagnosis
        waits = (PROXY_QUEUE, diagnosis.proxy_queue), (SERVER_QUEUE, diagnosis.server_queue)
        for phase, seconds in waits:
            if seconds is not None:
                self.durations[phase] = self.self_times[phase] = seconds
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
            self.overlap = -remaining
        self.validate()

    def _add_queue(self, queue: float, remaining: float) -> float:
        """Add the queue. `remaining` is the time that no part covers yet; return what then is."""
        self_times = self.self_times
        in_steps_before = sum(self_times.values())
        self.queue_in_steps = take_out_queue(self_times, self.runs or [], queue, remaining)
        self.durations[QUEUE], self_times[QUEUE] = queue, queue - self.queue_in_steps
        return remaining + in_steps_before - sum(self_times.values())

    def validate(self) -> None:
        """Raise ValueError if any time is negative, too long or not a number."""
        for seconds in (self.total, *self.durations.values()):
            if not 0.0 <= seconds < MAX_SECONDS:
                raise ValueError(seconds)

    def size(self) -> int:
        """Return the number of parts, runs, values, causes and frames: a measure of its memory."""
        causes = sum(1 + len(cause.stack) for cause in self.causes)
        return len(self.durations) + len(self.runs or ()) + len(self.values or ()) + causes

    def with_largest_parts(self, count: int) -> "LoggedRequest":
        """Return a small copy, with no runs or stacks, and only the largest parts and causes."""
        kept = heapq.nlargest(count, self.durations, key=lambda part: self.self_times.get(part, 0))
        diagnosis = self.diagnosis
        if diagnosis and diagnosis.causes:
            largest = heapq.nlargest(count, diagnosis.causes, key=lambda cause: cause.seconds)
            diagnosis = diagnosis._replace(causes=[each._replace(stack=()) for each in largest])
        return replace(
            self,
            durations={part: self.durations[part] for part in kept},
            self_times={part: self.self_times.get(part, 0.0) for part in kept},
            runs=None,
            values=None,
            diagnosis=diagnosis,
        )

    def spans(self) -> list[Span]:
        """Return the bars of the request's waterfall chart."""
        if self.runs is None:
            return [Span(part, self.durations[part]) for part in sorted(self.durations, key=order)]

        not_drawn = dict(self.durations)
        spans = []
        busy_until = 0.0
        app_start = not_drawn.get(PROXY_QUEUE, 0.0) + not_drawn.get(SERVER_QUEUE, 0.0)
        for phase in (PROXY_QUEUE, SERVER_QUEUE, BODY, BEFORE_STEPS):
            if phase in not_drawn:
                spans.append(Span(phase, not_drawn.pop(phase), busy_until))
                busy_until += spans[-1].seconds

        queue = not_drawn.pop(QUEUE, None)
        gaps_that_fit_queue = []  # For each, its index in `spans` and its start.
        depths: dict[str | None, int] = {}
        for name, parent, start_in_app, seconds, _ in self.runs:
            start = app_start + start_in_app
            if queue is not None and start - busy_until >= queue - ROUNDING:
                gaps_that_fit_queue.append((len(spans), busy_until))
            depths[name] = depths.get(parent, -1) + 1
            spans.append(Span(name, seconds, start, depths[name]))
            not_drawn[name] -= seconds
            busy_until = max(busy_until, start + seconds)

        # The log does not say when a wait started, but often only one gap is long enough for it.
        if queue is not None and len(gaps_that_fit_queue) == 1:
            index, start = gaps_that_fit_queue[0]
            spans.insert(index, Span(QUEUE, queue, start))
        elif queue is not None:
            spans.append(Span(QUEUE, queue))
        return spans + [Span(part, left) for part, left in not_drawn.items() if left > 1e-6]

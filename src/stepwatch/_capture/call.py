"""The drafts of records: a request, and a run of a step, while they are being measured.

A request's cost is close to the number of bytecodes that it runs. So fields have their usual values
as class attributes, and whatever departs from the usual says so by setting `Call.unusual`.
"""

import copy
import sys
import time
from collections.abc import Callable, Set
from contextlib import suppress
from contextvars import ContextVar, Token
from dataclasses import dataclass, field
from typing import Any

from .._core.labels import NO_MODEL, UNKNOWN
from .._core.pipeline import Pipeline
from .._core.records import Labels, Outcome, RequestRecord, StepRecord, Unlisted
from .._core.schema import Model
from .._store import Values, in_forked_child

MAX_HELD = 256
NONE: Set[str] = frozenset()
Paused = dict["Run", tuple[float, Any]]  # since when, and the frame to go back to

current: "ContextVar[Call | Run | None]" = ContextVar("stepwatch", default=None)
"""The innermost step that is running, or else the request or batch."""

# Looked up once: on an imported name, each call of a method makes a bound method first.
get_frame, set_frame, reset_frame = current.get, current.set, current.reset


@dataclass(eq=False)
class Step:
    """What a decorator or a block was given."""

    name: str
    model: Model | None = None
    sync: Callable[[], object] | None = None
    function_name: str | None = None
    plain_name: str | None = field(init=False)  # None if it has a model

    def __post_init__(self) -> None:
        self.plain_name = None if self.model else self.name


class Run:
    """One run of a step. `runs.begin` fills it in: an `__init__` would add a call to each step."""

    step: Step
    call: "Call"
    args: tuple[Any, ...] | None  # None once it has ended
    token: Token[Any]
    began: float  # moved forward by each pause
    duration: float
    labels: Labels

    quick = NONE
    unusual = False
    paused = 0.0
    parents: tuple[str, ...] = ()
    error_type: str | None = None
    batch: "tuple[Call, ...]" = ()
    shared = False
    span: Any = None

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def start(self) -> float:
        return self.began - self.paused

    def end(self) -> None:
        call = self.call
        clock = call.clock  # Python cannot specialize a call of an attribute.
        self.duration = duration = clock() - self.began
        self.args = None
        try:
            reset_frame(self.token)
        except ValueError:  # another context: a generator's next item, or the garbage collector's
            if get_frame() is self:
                set_frame(self._outer())
        if call.room:  # `take`, without the call
            held = call.held
            held.append(self)
            if len(held) > call.room:
                call.pipeline.protect(call.spill)
        elif (
            call is call.pipeline.idle
            and (shortcut := call.pipeline.cache.get(self.step.name)) is not None
            and not self.unusual
        ):
            shortcut(duration)
        else:
            call.take(self)

    def pause(self) -> Paused:
        """Stop the clock and leave the context. Returns what `resume` needs, in any context."""
        call = self.call
        now, frame = call.clock(), get_frame()  # the run, or a block that is open inside it
        with suppress(ValueError):
            reset_frame(self.token)
        if tracer := call.pipeline.tracer:
            call.pipeline.guard(tracer.step_paused, self)
        paused = (call.rare or call.extras()).paused if call.request_id and not call.done else {}
        paused[self] = now, frame
        return paused

    def resume(self, paused: Paused) -> bool:
        """Go on, unless the run has ended with its request."""
        if (state := paused.pop(self, None)) is None:
            return False
        if tracer := self.call.pipeline.tracer:
            self.call.pipeline.guard(tracer.step_resumed, self)
        self.token = set_frame(state[1])
        away = self.call.clock() - state[0]
        for run in self.with_blocks(state[1]):
            run.skip(away)
        return True

    def skip(self, seconds: float) -> None:
        """Leave out time that was not the step's own."""
        self.began += seconds
        self.paused += seconds

    def with_blocks(self, frame: Any) -> "list[Run]":
        """Return the blocks that are open inside this run, from `frame` outward, and then it."""
        runs = []
        while frame is not self:
            if not isinstance(frame, Run) or frame.args is None:
                return [self]
            runs.append(frame)
            frame = frame._outer()
        return [*runs, self]

    def _outer(self) -> Any:
        return None if (outer := self.token.old_value) is Token.MISSING else outer

    def fail(self, error: BaseException) -> None:
        if name := error_type(error):
            self.error_type = self.call.pipeline.labeler.errors.admit(name)
            self.unusual = self.call.unusual = True
        self.end()

    def freeze(self) -> StepRecord:
        call = self.call
        return StepRecord(
            name=self.name,
            duration=self.duration,
            labels=self.labels,
            start=self.start - call.began if call.request_id else None,
            parents=self.parents,
            error_type=self.error_type,
            request_id=call.request_id,
            trace_id=call.trace_id,
            batch=tuple(member.request_id or "" for member in self.batch) if self.batch else (),
            shared=self.shared,
        )


class Call:
    """One request.

    Steps end on any thread, and append to `held` without a lock. Whoever removes runs from it holds
    the store's lock, so each run is recorded once: with the request, or alone if it has no `room`.
    """

    # The record's fields:
    labels: Labels
    outcome: Outcome
    duration: float
    steps: list[Run]
    inference = False
    method = ""
    route = ""
    status: int | None = None
    body_read = 0.0
    before_steps: float | None = None
    queue: float | None = None
    first_chunk: float | None = None
    tokens: int | None = None
    time_per_token: float | None = None
    trace_id: str | None = None

    in_flight: "memoryview[float]"  # the gauge that counts it
    model: Model | None = None  # from the app
    claimed: Model | None = None  # by the client
    step_model: Model | None = None
    extra: Values | None = None  # the per-request labels
    done = False  # recorded; a background task may still run
    closed = False  # the app has returned, so what still runs is no longer its work
    rare: "Rare | None" = None
    span: Any = None

    def __init__(self, pipeline: Pipeline, request_id: str | None) -> None:
        self.pipeline = pipeline
        self.request_id = request_id
        self.held: list[Run] = []
        self.quick = pipeline.quick  # names of steps that can begin with no further check
        self.room = MAX_HELD
        self.unusual = False
        self.clock = clock = pipeline.clock
        self.began = clock()

    def members(self) -> "tuple[Call, ...]":
        """Return the requests that work done here is for."""
        return (self,) if self.request_id and not self.closed else ()

    def extras(self) -> "Rare":
        with self.pipeline.store.lock:
            self.rare = self.rare or Rare()
        self.unusual = True
        return self.rare

    def known_model(self) -> Model:
        labeler = self.pipeline.labeler
        model = self.model or labeler.model
        if not model and self.claimed:
            model = labeler.from_client(self.claimed, accepted=200 <= (self.status or 0) < 300)
        return model or self.step_model or UNKNOWN

    def labels_now(self, model: Model | None = None) -> Labels:
        labeler = self.pipeline.labeler
        return labeler.labels(model or self.known_model(), self.extra or labeler.unset)

    def labels_of(self, run: Run) -> Labels:
        if run.batch:
            return batch_labels(run.batch, run.step.model)
        return self.labels_now(run.step.model)

    def take(self, run: Run) -> None:
        """Take a run that has ended."""
        self.held.append(run)
        if len(self.held) > self.room:
            self.pipeline.protect(self.spill)

    def spill(self) -> None:
        with self.pipeline.store.lock:
            runs = self.held[self.room :]
            del self.held[self.room : self.room + len(runs)]
            if self.room:
                self.extras().add_unlisted(runs)
        for run in runs:
            if not run.shared:
                run.labels = self.labels_of(run)
                self.pipeline.emit_step(run)

    def leave(self) -> None:
        """Count the request out, and take its steps. The caller holds the store's lock."""
        self.in_flight[0] -= 1.0
        self.done = True
        self.room = 0
        self.steps = steps = self.held.copy()
        del self.held[: len(steps)]

    def finish(self, outcome: Outcome) -> None:
        """Record the request."""
        pipeline = self.pipeline
        if self.rare and outcome in ("cancelled", "error"):
            self.rare.end_paused()
        self.outcome = outcome
        self.duration = self.clock() - self.began
        with pipeline.store.lock:
            self.leave()
        if self.rare:
            self.steps += self.rare.paused_so_far()[: max(MAX_HELD - len(self.steps), 0)]
        if self.inference:
            self.labels = labels = self.labels_now()
        else:
            self.labels = labels = pipeline.labeler.labels(NO_MODEL, pipeline.labeler.unset)
        for run in self.steps:
            run.labels = self.labels_of(run) if run.step.model or run.batch else labels
        if self.rare:
            self.rare.settle(self)
        if pipeline.tracer:
            pipeline.guard(pipeline.tracer.request_ended, self)
        pipeline.emit_request(self)
        self.steps.clear()  # They point back here, and a cycle waits for the garbage collector.

    def close(self) -> None:
        self.closed = True
        self.quick = NONE

    def freeze(self) -> RequestRecord:
        self.trace_id = self.trace_id or _current_trace_id()
        runs = sorted(self.steps, key=lambda run: (run.start, len(run.parents)))
        ends = [run.began + run.duration for run in runs]
        if self.rare and self.rare.unlisted:
            ends.append(self.rare.unlisted_end)
        return RequestRecord(
            request_id=self.request_id or "",
            time=time.time() - self.duration,
            duration=self.duration,
            labels=self.labels,
            outcome=self.outcome,
            inference=self.inference,
            method=self.method,
            route=self.route,
            status=self.status,
            steps=tuple([run.freeze() for run in runs]),
            step_totals=Labels(self.totals(runs)),  # type: ignore[arg-type]  # a read-only dict
            steps_span=max(ends) - runs[0].start if runs else None,
            body_read=self.body_read,
            before_steps=self.before_steps,
            queue=self.queue,
            first_chunk=self.first_chunk,
            tokens=self.tokens,
            time_per_token=self.time_per_token,
            trace_id=self.trace_id,
            _unlisted=self.unlisted(),
        )

    def unlisted(self) -> Unlisted:
        if not self.rare:
            return ()
        return tuple((*key, seconds) for key, seconds in list(self.rare.unlisted.items()))

    def totals(self, runs: list[Run]) -> dict[str, float]:
        """Return the time by step name of these runs, and of those that had no room."""
        totals: dict[str, float] = {}
        for run in runs:
            totals[run.name] = totals.get(run.name, 0.0) + run.duration
        for name, _, seconds in self.unlisted():
            totals[name] = totals.get(name, 0.0) + seconds
        return totals


class Rare:
    """The state that most requests never need, so that they do not pay for it."""

    def __init__(self) -> None:
        self.failed = False
        self.unlisted: dict[tuple[str, tuple[str, ...]], float] = {}  # by name and parents
        self.unlisted_end = 0.0
        self.paused: Paused = {}
        self.waits: set[Any] = set()
        self.waiting_since = 0.0
        self.batches: list[tuple[tuple[Call, ...], int]] = []  # requests, size
        # (time, count so far), at the first and the latest report
        self.first_tokens: tuple[float, int] | None = None
        self.last_tokens: tuple[float, int] | None = None
        self.last_chunk = 0.0

    def add_unlisted(self, runs: list[Run]) -> None:
        for run in runs:
            key = run.name, run.parents
            self.unlisted[key] = self.unlisted.get(key, 0.0) + run.duration
            self.unlisted_end = max(self.unlisted_end, run.began + run.duration)

    def end_paused(self) -> None:
        """Starlette abandons a stream's generator, for the garbage collector to close some day."""
        for run, (_, frame) in reversed(list(self.paused.items())):
            if run.resume(self.paused):
                for each in run.with_blocks(frame):
                    each.end()

    def paused_so_far(self) -> list[Run]:
        """Return unfinished generators' time, for the record. Each is counted when it ends."""
        parts = []
        for run, (since, frame) in list(self.paused.items()):
            for each in run.with_blocks(frame):
                parts.append(part := copy.copy(each))
                part.duration, part.shared = max(since - each.began, 0.0), True
        return parts

    def settle(self, call: Call) -> None:
        """Fill in the record's fields, as the request ends."""
        if self.failed:
            call.outcome = "error"
        for wait in list(self.waits):
            wait.end(call.began + call.duration)
        while self.batches:
            members, size = self.batches.pop()
            call.pipeline.emit_batch(batch_labels(members), size)
        if self.first_tokens and self.last_tokens:
            (start, early), (end, call.tokens) = self.first_tokens, self.last_tokens
            if early == call.tokens and call.first_chunk is not None:
                # One report gave the total, so only the chunks tell when the tokens came.
                start, early, end = call.began + call.first_chunk, 1, self.last_chunk
            if call.tokens > early and end > start:
                call.time_per_token = (end - start) / (call.tokens - early)


def batch_labels(members: tuple[Call, ...], model: Model | None = None) -> Labels:
    """Return the labels that a batch's requests have in common."""
    labeler = members[0].pipeline.labeler
    models = {model or member.known_model() for member in members} - {UNKNOWN}
    extras = [each.extra or labeler.unset for each in members if each.pipeline.labeler is labeler]
    columns = [set(column) for column in zip(*extras, strict=True)]
    return labeler.labels(
        models.pop() if len(models) == 1 else UNKNOWN,
        tuple(column.pop() if len(column) == 1 else "" for column in columns),
    )


def current_call() -> Call | None:
    frame = current.get()
    return frame.call if isinstance(frame, Run) else frame


def error_type(error: BaseException) -> str | None:
    """Return the name of what was raised, or None for a cancellation or a closed generator."""
    failures = (Exception, SystemExit, KeyboardInterrupt)
    if isinstance(error, BaseExceptionGroup) and error.subgroup(failures):
        return type(error).__name__
    return type(error).__name__ if isinstance(error, failures) else None


def _current_trace_id() -> str | None:
    # The app's own tracing, if it has any. Nothing is imported for it.
    if get_span := getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None):
        context = get_span().get_span_context()
        if context.is_valid:
            return f"{context.trace_id:032x}"
    return None


def _leave_request_to_parent() -> None:
    """A child forked in mid-request, such as a pool's worker, would hold its steps for ever."""
    if (call := current_call()) and call is not call.pipeline.idle:
        call.done = True
        call.close()
        current.set(call.pipeline.idle)


in_forked_child(_leave_request_to_parent)

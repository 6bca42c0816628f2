"""One run of a step: starting its clock, finding whom it runs for, and making its record.

cloudpickle copies a timed function's wrapper, so stored pickles call `begin`, `sync_in_thread`
and the methods of `StepRun` and `_Untimed` by these names. Keep them.
"""

import itertools
from collections.abc import Callable
from contextlib import suppress
from contextvars import Token
from dataclasses import dataclass
from typing import Any

import anyio
from anyio.lowlevel import RunVar

from .._core.labels import UNKNOWN_MODEL
from .._core.pipeline import Pipeline
from .._core.records import Labels, StepRecord, WritableStepRecord
from .._core.schema import Model
from .._core.warnings import warn
from .context import get_current, reset_current, set_current
from .errors import error_type
from .pytorch import is_capturing_a_graph

MAX_PARENTS = 32

BLOCK_ARGUMENTS = (object(),)
"""Stands for the arguments of a `with step()` block, which has none."""

PausedRuns = dict["StepRun", tuple[float, Any]]
"""For each paused run, when it paused and what was current then."""


@dataclass(eq=False)
class Step:
    """What a `timed_step` decorator or a `step` block was given."""

    name: str
    model: Model | None = None
    sync: Callable[[], object] | None = None
    function_name: str | None = None


class StepOwner:
    """Whom steps run for: a `Request`, a `Batch`, or, as this base class, no request at all.

    Attributes:
        closed: Whether its own code has returned. Steps that start later are not its work.
        first_step_at: When its first step or wait started.
        step_model: The model of its first step that had one.
        span: What the tracing observer keeps about it.
    """

    __slots__ = (
        *("pipeline", "request_id", "trace_id", "started_at", "closed"),
        *("first_step_at", "step_model", "span"),
    )

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.request_id: str | None = None
        self.trace_id: str | None = None
        self.started_at: float | None = None
        self.closed = False
        self.first_step_at: float | None = None
        self.step_model: Model | None = None
        self.span: Any = None

    def labels(self, model: Model | None = None) -> Labels:
        """Return its labels as far as they are known. `model` replaces its own model."""
        labeler = self.pipeline.labeler
        return labeler.labels(model or labeler.model or UNKNOWN_MODEL, labeler.no_values)

    def current_id(self) -> str | None:
        """Return the id for the log lines of the code that runs for it."""
        return None if self.closed else self.request_id

    def request_ids(self) -> tuple[str, ...]:
        """Return the ids of the requests that its steps run for."""
        return (self.request_id,) if self.request_id else ()

    def add_step(self, run: "StepRun") -> None:
        """Take a run that has ended. With no request to wait for, it is exported at once."""
        pipeline = self.pipeline
        if not pipeline.started:
            pipeline.start()
        pipeline.call_each(pipeline.on_step, run.record(self.labels(run.step.model)))

    def paused_runs(self) -> PausedRuns:
        """Return the dict in which to note that one of its runs is paused."""
        return {}


class Unrecorded(StepOwner):
    """Owns an `unrecorded` block. It is closed from the start, so that nothing is its work."""

    def __init__(self, outer: StepOwner | None) -> None:
        self.closed = self.block_is_running = True
        self.request_id = outer.current_id() if outer else None
        self.pipeline: Any = outer and outer.pipeline

    def current_id(self) -> str | None:
        return self.request_id if self.block_is_running else None


class StepRun:
    """One run of a step. `begin` fills it in, because an `__init__` would add a call to each step.

    Attributes:
        name: The step's name, or `_other` past the limit on names.
        arguments: What the function was called with. None once the run has ended.
        order: A number that sorts runs by their start, also where the clock has not moved.
        paused_seconds: The time that a generator's consumer took, which is not the step's own.
        batch_owner: The batch that it ran in, on the copies that the batch's requests get.
        shared: Whether the run is counted elsewhere, as in `StepRecord`.
        thrown_in: The exception with which its generator was last resumed. `resume` sets it.
        span: What the tracing observer keeps about it.
    """

    __slots__ = (
        *("step", "name", "owner", "parents", "arguments", "token", "order"),
        *("started_at", "ended_at", "paused_seconds", "error_type", "batch_owner", "shared"),
        *("span", "thrown_in", "__weakref__"),
    )

    step: Step
    name: str
    owner: StepOwner
    parents: tuple[str, ...]
    arguments: tuple[Any, ...] | None
    token: Any  # Resets `current` to what it was before this run.
    order: int
    started_at: float
    ended_at: float
    paused_seconds: float
    error_type: str | None
    batch_owner: StepOwner | None
    shared: bool
    thrown_in: BaseException | None
    span: Any

    @property
    def duration(self) -> float:
        return self.ended_at - self.started_at - self.paused_seconds

    def end(self, at: float | None = None) -> None:
        """Stop the clock, now or `at` an earlier time, and hand the run to its owner."""
        owner = self.owner
        pipeline = owner.pipeline
        clock = pipeline.clock
        self.ended_at = clock() if at is None else at
        self.arguments = None
        try:
            reset_current(self.token)
        except ValueError:  # A generator was resumed, or garbage-collected, in another context.
            if get_current() is self:
                set_current(self.outer())
        # The token refers to the outer run. If each task starts the next from inside a step, tokens
        # that were kept would chain all those runs together, and none would ever be freed.
        self.token = self.thrown_in = None
        if pipeline.observers.step_ended:
            pipeline.call_each(pipeline.observers.step_ended, self)
        try:
            owner.add_step(self)
        except Exception as error:
            pipeline.internal_error(error)

    def fail(self, error: BaseException, at: float | None = None) -> None:
        """End the run because of an exception. `error_type` says whether that is an error.

        One that its generator's consumer threw in is only passing through, and is not the step's.
        """
        if error is not getattr(self, "thrown_in", None) and (name := error_type(error)):
            self.error_type = self.owner.pipeline.labeler.error_types[name]
        self.end(at)

    def pause(self) -> PausedRuns:
        """Stop the clock and leave the context, at a `yield`. Pass the result to `resume`."""
        pipeline = self.owner.pipeline
        now, innermost = pipeline.clock(), get_current()  # This run, or a block open inside it.
        with suppress(ValueError):
            reset_current(self.token)
        pipeline.call_each(pipeline.observers.step_paused, self)
        paused_runs = self.owner.paused_runs()
        paused_runs[self] = now, innermost
        return paused_runs

    def resume(self, paused_runs: PausedRuns, thrown_in: BaseException | None = None) -> bool:
        """Go on, in any context. Returns False if the run has ended with its request meanwhile."""
        if (pause := paused_runs.pop(self, None)) is None:
            return False
        (paused_at, innermost), pipeline = pause, self.owner.pipeline
        pipeline.call_each(pipeline.observers.step_resumed, self)
        self.token = set_current(innermost)
        seconds = pipeline.clock() - paused_at
        for run in self.with_open_blocks(innermost):
            run.paused_seconds += seconds
            run.thrown_in = thrown_in
        return True

    def with_open_blocks(self, innermost: object) -> "list[StepRun]":
        """Return the blocks open inside this run, from `innermost` outward, and then the run."""
        runs = []
        while innermost is not self:
            if not isinstance(innermost, StepRun) or innermost.arguments is None:
                return [self]
            runs.append(innermost)
            innermost = innermost.outer()
        return [*runs, self]

    def outer(self) -> Any:
        """Return what was current before this run, for as long as it has not ended."""
        outer = getattr(self.token, "old_value", None)
        return None if outer is Token.MISSING else outer

    def record(self, labels: Labels) -> StepRecord:
        """Return the record of a run that has ended."""
        owner = self.owner
        record = WritableStepRecord()
        record.name = self.name
        record.duration = self.ended_at - self.started_at - self.paused_seconds
        record.labels = labels
        record.start = None if owner.started_at is None else self.started_at - owner.started_at
        record.parents = self.parents
        record.error_type = self.error_type
        record.request_id = owner.request_id
        record.trace_id = owner.trace_id
        record.batch = self.batch_owner.request_ids() if self.batch_owner else ()
        record.shared = self.shared
        record._span = self.span
        record.__class__ = StepRecord
        return record  # type: ignore[no-any-return]


class _Untimed(StepRun):
    """Stands in for a run where nothing is to be recorded."""

    def end(self, at: float | None = None) -> None:
        pass

    def fail(self, error: BaseException, at: float | None = None) -> None:
        pass

    def pause(self) -> PausedRuns:
        return {}


UNTIMED = _Untimed()
_next_order = itertools.count().__next__


def begin(step: Step, arguments: tuple[Any, ...]) -> StepRun:
    """Start a run of a step, and make it current."""
    owner: Any = get_current()
    parents: tuple[str, ...] = ()
    if type(owner) is StepRun:
        outer, owner = owner, owner.owner
        if outer.arguments is not None:
            if outer.step.name == step.name and _calls_its_base(outer, step, arguments):
                return UNTIMED
            parents = (*outer.parents, outer.name)[-MAX_PARENTS:]
    if owner is None or owner.closed:
        owner = owner_outside_requests(owner)
        if owner is None:
            return UNTIMED
    pipeline = owner.pipeline
    run = StepRun()
    run.step = step
    run.name = pipeline.labeler.step_names[step.name]
    run.owner = owner
    run.parents = parents
    run.arguments = arguments
    run.order = _next_order()
    run.paused_seconds = 0.0
    run.error_type = run.batch_owner = run.span = None
    run.shared = False
    run.token = set_current(run)
    if step.model and not owner.step_model:
        owner.step_model = step.model
    if pipeline.observers.step_started:
        pipeline.call_each(pipeline.observers.step_started, run)
    clock = pipeline.clock
    run.started_at = clock()
    if owner.first_step_at is None:
        owner.first_step_at = run.started_at
    return run


def _calls_its_base(outer: StepRun, step: Step, arguments: tuple[Any, ...]) -> bool:
    """Tell an override's call of its base method from recursion, or from another object's step."""
    return (
        step is not outer.step
        and step.function_name == outer.step.function_name
        and step.model in (None, outer.step.model)
        and arguments is not BLOCK_ARGUMENTS
        and next(iter(arguments), None) is next(iter(outer.arguments or ()), None)
    )


def current_owner() -> StepOwner | None:
    """Return the request or the batch that the running code works for."""
    innermost = get_current()
    owner: StepOwner | None = innermost.owner if isinstance(innermost, StepRun) else innermost
    return owner


def is_unrecorded(owner: StepOwner | None) -> bool:
    return isinstance(owner, Unrecorded) and owner.block_is_running


_default_owner: StepOwner | None = None
_warned_of_no_recorder = False


def set_default_pipeline(pipeline: Pipeline | None) -> Pipeline | None:
    """Send the steps that run outside any request to this pipeline. Returns the one before."""
    global _default_owner
    before, _default_owner = _default_owner, StepOwner(pipeline) if pipeline else None
    return before.pipeline if before else None


def owner_outside_requests(closed_owner: StepOwner | None = None) -> StepOwner | None:
    """Return the owner for work that belongs to no request, or None if it is not to be recorded.

    Work that outlives its request stays with that request's recorder.
    """
    global _warned_of_no_recorder
    if is_unrecorded(closed_owner):
        return None
    if closed_owner is not None and closed_owner.pipeline:
        return StepOwner(closed_owner.pipeline)
    if _default_owner is None and not _warned_of_no_recorder:
        _warned_of_no_recorder = True
        warn("Nothing is recorded in this process until it calls instrument() or configure().")
    return _default_owner


_sync_limiter: RunVar[anyio.CapacityLimiter] = RunVar("stepwatch_sync_limiter")


async def sync_in_thread(sync: Callable[[], object]) -> None:
    """Wait for a device without blocking the loop, or queueing behind the app's own threads."""
    if is_capturing_a_graph():  # Asked here, because the other thread has another stream.
        return
    if (limiter := _sync_limiter.get(None)) is None:
        _sync_limiter.set(limiter := anyio.CapacityLimiter(256))
    await anyio.to_thread.run_sync(sync, limiter=limiter)

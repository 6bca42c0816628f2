"""A request while it is being served, whatever brought it, and the one place where it ends."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

from .._core.labels import NO_MODEL
from .._core.pipeline import Pipeline
from .._core.records import (
    Labels,
    Outcome,
    ReadOnlyDict,
    RequestRecord,
    WritableRequestRecord,
)
from .._core.schema import Model
from .._core.self_time import share_corrections
from .._runtime import in_forked_child
from .._store import Values
from .carrier import Carrier
from .context import set_current
from .errors import CANCELLED
from .leftovers import UnlistedTotals, end_abandoned_generators, time_so_far
from .outcome import RequestFacts, RouteHistory
from .runs import PausedRuns, StepOwner, StepRun, Unrecorded, current_owner
from .streams import Stream
from .waits import Waits

MAX_PENDING_STEPS = 256

_start_order = attrgetter("order")
_process_id = os.getpid()
_NO_VALUES: ReadOnlyDict[float] = ReadOnlyDict()


class Request(RequestFacts):
    """One request. Making it starts it, `finish` records it, and `close` ends its context.

    Its steps wait in `pending_steps` until it finishes, because its labels may change until then.
    They end on any thread and are appended without a lock. Code that removes steps from the list
    holds the store's lock, so each step is recorded once. Usually that is with the request. A step
    is recorded alone if it ends after the request, if the list is full, or if the request is long.
    """

    __slots__ = (
        "__weakref__",  # TorchServe's context keeps a reply's status and headers by request.
        *("carrier", "method", "finished", "finished_at"),
        *("label_values", "body_read_at", "stream", "waits"),
        *("pending_steps", "max_pending_steps", "unlisted_steps", "before_export", "_paused_runs"),
        *("profile", "values", "request_bytes", "reply_bytes", "has_new_id"),
    )

    request_id: str
    started_at: float

    def __init__(
        self, pipeline: Pipeline, request_id: str, method: str = "", carrier: Carrier | None = None
    ) -> None:
        if not pipeline.serving:
            if carrier:
                pipeline.warn_of_late_start()
            pipeline.start(serving=True)
        self.pipeline = pipeline
        self.request_id = request_id
        self.method = method
        self.carrier = carrier
        self.closed = False
        self.trace_id = self.span = self.first_step_at = self.step_model = None

        # What the transport and the app say about it.
        self.status = self.model = self.client_model = None
        self.inference = self.failed = False
        self.has_new_id = False  # True if we made its id, which is then no client's text.
        self.label_values: Values = pipeline.labeler.no_values
        self.values = _NO_VALUES
        self.body_read_at: float | None = None
        self.request_bytes = self.reply_bytes = 0

        self.finished = False  # It has been recorded or discarded. A background task may still run.
        self.finished_at: float | None = None
        self.pending_steps: list[StepRun] = []
        self.max_pending_steps = MAX_PENDING_STEPS

        # Most requests need none of these, so they are made at first use.
        self.stream: Stream | None = None
        self.waits: Waits | None = None
        self.unlisted_steps: UnlistedTotals | None = None
        self._paused_runs: PausedRuns | None = None
        self.profile: Any = None  # What diagnosis keeps about it.
        self.before_export: tuple[Callable[[], None], ...] = ()

        lock = pipeline.store.lock
        lock.acquire()  # This costs half as much as a `with` statement.
        try:
            pipeline.metrics.in_flight[pipeline.labeler.host_labels.key][0] += 1.0
            pipeline.open_requests.add(self)
        finally:
            lock.release()
        clock = pipeline.clock
        self.started_at = clock()
        if pipeline.observers.request_started:
            pipeline.call_each(pipeline.observers.request_started, self)

    def labels(self, model: Model | None = None) -> Labels:
        return self.pipeline.labeler.labels(model or self.known_model(), self.label_values)

    def labels_of(self, run: StepRun) -> Labels:
        """Return a step's labels. A batch's step has those that the batch's requests share."""
        return (run.batch_owner or self).labels(run.step.model)

    def get_stream(self) -> Stream:
        if self.stream is None:
            with self.pipeline.store.lock:
                self.stream = self.stream or Stream()
        return self.stream

    def paused_runs(self) -> PausedRuns:
        if self.finished:
            return {}
        if self._paused_runs is None:
            with self.pipeline.store.lock:
                if self._paused_runs is None:
                    self._paused_runs = {}
        return self._paused_runs

    def add_step(self, run: StepRun) -> None:
        pending_steps = self.pending_steps
        pending_steps.append(run)
        if len(pending_steps) > self.max_pending_steps:
            self._export_extra_steps()

    def _export_extra_steps(self) -> None:
        """Export, each alone, the steps that will not be in the request's record."""
        pipeline = self.pipeline
        with pipeline.store.lock:
            limit = self.max_pending_steps
            runs = self.pending_steps[limit:]
            del self.pending_steps[limit : limit + len(runs)]
            if not self.finished:
                self.unlisted_steps = self.unlisted_steps or UnlistedTotals()
                self.unlisted_steps.add(runs)
        for run in runs:
            if not run.shared:
                pipeline.call_each(pipeline.on_step, run.record(self.labels_of(run)))

    def export_steps_so_far(self) -> None:
        """Export the steps that have ended. The request's record will list them as `shared`."""
        pipeline = self.pipeline
        with pipeline.store.lock:
            runs = [run for run in self.pending_steps[: self.max_pending_steps] if not run.shared]
            for run in runs:
                run.shared = True
        for run in runs:
            record = replace(run.record(self.labels_of(run)), shared=False)
            object.__setattr__(record, "_span", run.span)
            pipeline.call_each(pipeline.on_step, record)
        if runs:
            pipeline.call_each(pipeline.observers.steps_exported, self)

    def _leave(self) -> list[StepRun] | None:
        """Stop counting it as in flight, and take its steps. Returns None the second time."""
        pipeline = self.pipeline
        lock = pipeline.store.lock
        lock.acquire()
        try:
            if self.finished:
                return None
            self.finished = True
            self.max_pending_steps = 0
            runs = self.pending_steps.copy()
            del self.pending_steps[: len(runs)]
            pipeline.metrics.in_flight[pipeline.labeler.host_labels.key][0] -= 1.0
            pipeline.open_requests.discard(self)
            return runs
        finally:
            lock.release()

    def finish(
        self,
        ending: int,
        route: str = "",
        history: RouteHistory | None = None,
        at: float | None = None,
    ) -> None:
        """Record the request as ended now, or `at` an earlier time. Later calls do nothing.

        `ending` and `history` are those of `settle`.
        """
        pipeline = self.pipeline
        try:
            if self._paused_runs and ending >= CANCELLED:
                end_abandoned_generators(self._paused_runs)
            now = pipeline.clock() if at is None else at
            if (runs := self._leave()) is None:
                return
            self.finished_at = now
            record = self._record(self.settle(ending, history), route, runs, now)
            for action in self.before_export:
                action()
        except Exception as error:
            return pipeline.internal_error(error)
        for hook in pipeline.observers.request_finishing:
            try:
                hook(self, record)
            except Exception as error:
                pipeline.internal_error(error)
        record.__class__ = RequestRecord  # This freezes it.
        for hook in pipeline.observers.request_finished:
            try:
                hook(self, record)
            except Exception as error:
                pipeline.report_failure(hook, error)
        pipeline.call_each(pipeline.on_request, record)

    def discard(self) -> None:
        """Give it no record, because it is not traffic. Its steps are recorded, each alone."""
        if (runs := self._leave()) is not None:
            self.pending_steps += runs
            self._export_extra_steps()
            self.pipeline.call_each(self.pipeline.observers.request_discarded, self)

    def close(self) -> None:
        """Note that the app has returned. A task that it left running is no longer its work."""
        self.closed = True
        self.carrier = None

    def _record(self, outcome: Outcome, route: str, runs: list[StepRun], now: float) -> Any:
        """Return its record, not yet frozen, so that observers can add to it."""
        labeler, started_at = self.pipeline.labeler, self.started_at
        first_step_at, inference = self.first_step_at, self.inference
        if inference:
            labels = labeler.labels(self.known_model(), self.label_values)
        else:
            labels = labeler.labels(NO_MODEL, labeler.no_values)
        if self.trace_id is None:
            self.trace_id = _trace_id_of_the_app()

        record = WritableRequestRecord()
        is_call_tree = self._list_steps(record, runs, labels)
        record.request_id = self.request_id
        record.duration = duration = now - started_at
        record.time = time.time() - duration
        record.labels = labels
        record.outcome = outcome
        record.inference = inference
        record.method = self.method
        record.route = labeler.routes[route]
        record.status = self.status
        body_read_at = started_at if self.body_read_at is None else self.body_read_at
        record.body_read = body_read_at - started_at
        record.before_steps = None if first_step_at is None else first_step_at - body_read_at
        record.queue = self.waits and self.waits.end_all(now)
        if stream := self.stream:
            record.first_chunk = stream.time_to_first_chunk(started_at)
            record.first_token = stream.time_to_first_token(started_at)
            record.tokens = stream.tokens or None
            record.time_per_token = stream.time_per_token()
        else:
            record.first_chunk = record.first_token = record.tokens = record.time_per_token = None
        record.request_bytes = self.request_bytes
        record.reply_bytes = self.reply_bytes
        record.values = self.values
        record.trace_id = self.trace_id
        record._span = self.span
        record.worker = _process_id
        record.loop_lag = record.proxy_queue = record.server_queue = None
        record.causes = record.loop_held = record.server = record._server_queue_estimate = None
        record.needs = ()
        record.sample_weight = 0.0
        if record.queue or not is_call_tree:
            record._share_corrections = share_corrections(record)
        return record

    def _list_steps(self, record: Any, runs: list[StepRun], labels: Labels) -> bool:
        """Fill in a record's steps, and tell whether they ran as plain calls do.

        Such steps are the request's alone, and each runs inside its parent and after its siblings.
        A step's self time is then its duration less its children's.
        """
        if self._paused_runs:
            runs += time_so_far(self._paused_runs)[: max(MAX_PENDING_STEPS - len(runs), 0)]
        runs.sort(key=_start_order)
        steps, is_call_tree, last_end = [], True, self.started_at
        totals: dict[str, float] = {}
        ends_by_depth: dict[int, float] = {}
        in_children = []  # Each child's duration, to be taken off its parent's.
        for run in runs:
            if run.step.model or run.batch_owner or run.shared:
                step = run.record(self.labels_of(run))
                is_call_tree = is_call_tree and step.labels is labels and not step.shared
            else:
                step = run.record(labels)
            steps.append(step)
            totals[run.name] = totals.get(run.name, 0.0) + step.duration
            if run.parents:
                depth = len(run.parents)
                if run.started_at < ends_by_depth.get(depth, run.started_at):
                    is_call_tree = False  # A sibling was still running.
                if run.ended_at > ends_by_depth.get(depth - 1, last_end):
                    is_call_tree = False  # It outlived its parent.
                ends_by_depth[depth] = run.ended_at
                in_children.append((labels, run.parents[-1], -step.duration))
            elif run.started_at < last_end:
                is_call_tree = False  # An earlier top-level step was still running.
            if run.ended_at > last_end:
                last_end = run.ended_at

        record._unlisted = ()
        if unlisted := self.unlisted_steps:
            record._unlisted = unlisted.add_to(totals)
            last_end, is_call_tree = max(last_end, unlisted.last_end), False
        record.steps = tuple(steps)
        record.step_totals = ReadOnlyDict(totals)
        record.steps_span = last_end - runs[0].started_at if runs else None
        record._share_corrections = tuple(in_children)
        return is_call_tree


def _trace_id_of_the_app() -> str | None:
    """Return the id of the current trace, if the app does its own tracing. It imports nothing."""
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not (context := sys.modules["opentelemetry.context"].get_current()):
        return None
    span = trace.get_current_span(context).get_span_context()
    return f"{span.trace_id:032x}" if span.is_valid else None


def _reset_after_fork() -> None:
    """A child that was forked during a request, such as a pool's worker, must not record it too."""
    global _process_id
    _process_id = os.getpid()
    if (owner := current_owner()) and type(owner) not in (StepOwner, Unrecorded):
        if isinstance(owner, Request):
            owner.finished = True
        owner.closed = True
        set_current(StepOwner(owner.pipeline))


in_forked_child(_reset_after_fork)

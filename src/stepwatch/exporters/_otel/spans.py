"""Spans for steps and batches, and a request's server span where nothing else makes one."""

import threading
from collections import deque
from collections.abc import Mapping
from time import time_ns
from typing import Any

from opentelemetry import propagate
from opentelemetry.context import Context, get_current
from opentelemetry.trace import (
    INVALID_SPAN,
    Link,
    NonRecordingSpan,
    Span,
    SpanKind,
    StatusCode,
    Tracer,
    get_current_span,
    set_span_in_context,
)

from ..._capture.batches import Batch
from ..._capture.carrier import GRPC_METHOD, Carrier
from ..._capture.request import Request
from ..._capture.runs import StepOwner, StepRun
from ..._core.labels import UNMATCHED_ROUTE
from ..._core.records import RequestRecord
from ..._runtime import collector, watch_forks
from ..._store import OTHER
from . import garbage
from .context import ActiveSpan, has_ended

_EMPTY = Context()
_MAX_WAITING_SPANS = 32  # For each request. The SDK's spans take about 3 KiB each.


class _ParentSpan(NonRecordingSpan):
    """The span under which a request's or a batch's steps go. It is kept in the owner's `span`.

    It has that span's ids, so that an exemplar can point to it.

    Attributes:
        ids: The attributes that name the request, or the batch's requests.
        is_ours: Whether `span` is a server span that we made, and must end.
        stale_span: An earlier request's span, which a server left current in this request.
        waiting_spans: The spans of ended steps, which wait for the request's final labels.
        labels_are_final: Whether spans need wait no longer.
    """

    is_ours = labels_are_final = False
    stale_span: Span | None = None
    started_at: int  # Only a span of ours has this, in Unix nanoseconds.
    active: ActiveSpan  # Only a batch has this.

    def __init__(self, span: Span, context: Context, ids: dict[str, Any]) -> None:
        super().__init__(span_context := span.get_span_context())
        self.span = span
        self.context = set_span_in_context(span, context)
        self.trace_id = span_context.trace_id
        self.ids = ids
        self.waiting_spans: deque[tuple[StepRun, ActiveSpan]] = deque()

    def shares_trace_with(self, span: Span) -> bool:
        return span is not self.stale_span and span.get_span_context().trace_id == self.trace_id


class SpanObserver:
    """Makes the spans. A request gets none until its first step or wait.

    A request that finishes with no span has its record put in its `span`, in case a background task
    runs a step later.
    """

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._reset()
        watch_forks(self._reset)

    def _reset(self) -> None:
        # A request's first steps may start on several threads. The SDK is never called under it.
        self._lock = threading.RLock()

    def step_started(self, run: StepRun) -> None:
        context, parent = get_current(), run.owner.span
        if type(parent) is not _ParentSpan:
            parent = self._parent_span(run.owner)
        if parent is None or not parent.trace_id:
            if has_ended(get_current_span(context)):
                context = set_span_in_context(INVALID_SPAN, context)
        elif not context:
            context = parent.context
        elif not parent.shares_trace_with(get_current_span(context)):
            context = Context({**context, **parent.context})
        run.span = span = ActiveSpan(self._tracer.start_span(run.name, context), context)
        span.enter()

    def step_resumed(self, run: StepRun) -> None:
        if run.span:
            run.span.enter()

    def step_paused(self, run: StepRun) -> None:
        if run.span:
            run.span.leave()

    def step_ended(self, run: StepRun) -> None:
        if not (active := run.span):
            return
        active.leave()
        active.ended_at = time_ns()
        # The request keeps the run until it finishes, so the run keeps only the span's ids.
        run.span = NonRecordingSpan(active.span.get_span_context())
        if run.paused_seconds:
            active.span.set_attribute("own_seconds", run.duration)
        parent = run.owner.span
        can_wait = type(parent) is _ParentSpan and not parent.labels_are_final
        if can_wait and len(parent.waiting_spans) < _MAX_WAITING_SPANS:
            parent.waiting_spans.append((run, active))
            if parent.labels_are_final:  # Another thread has just finished the request.
                _end_waiting_spans(parent)
        else:
            _end_step(run, active)

    def wait_started(self, request: Request) -> None:
        self._parent_span(request)

    def batch_started(self, batch: Batch) -> None:
        members = [each.span for each in batch.requests if isinstance(each.span, _ParentSpan)]
        sampled = [each for each in members if each.get_span_context().trace_flags.sampled]
        # Samplers decide by the parent or by the trace's id. So as the child of a sampled request
        # the batch is kept, and as the child of another it is dropped. The current span is no
        # guide: it belongs to whoever started the batching task.
        first = (sampled or members)[:1]
        context = set_span_in_context(first[0].span, _EMPTY) if first else _EMPTY
        ids = {"request_ids": batch.request_ids()}
        links = [Link(each.get_span_context(), each.ids) for each in sampled]
        span = self._tracer.start_span("batch", context, attributes=ids, links=links)
        parent = _ParentSpan(span, _EMPTY, ids)
        parent.labels_are_final, parent.active = True, ActiveSpan(span, _EMPTY)
        _attach(batch, parent)
        parent.active.enter()
        for each in sampled:
            if each.span.is_recording():
                each.span.add_link(span.get_span_context())

    def batch_ended(self, batch: Batch) -> None:
        if parent := batch.span:
            parent.active.leave()
            parent.active.ended_at = time_ns()
            batch.span = None  # Its requests keep the batch, and need not keep its span.
            _end(parent.span, batch.labels(), batch.error_type, parent.active.ended_at)

    def request_finished(self, request: Request, record: RequestRecord) -> None:
        with self._lock:
            parent, request.span = request.span, request.span or record
        if parent:
            try:
                _end_waiting_spans(parent, record)
            finally:
                if parent.is_ours:
                    _end_request(parent.span, record, request.carrier, time_ns())

    def steps_exported(self, request: Request) -> None:
        if isinstance(parent := request.span, _ParentSpan):
            _end_waiting_spans(parent)

    def request_discarded(self, request: Request) -> None:
        with self._lock:
            parent = request.span
        if isinstance(parent, _ParentSpan) and not parent.labels_are_final:
            _end_waiting_spans(parent)
            if parent.is_ours:
                parent.span.end()

    def _parent_span(self, owner: StepOwner) -> _ParentSpan | None:
        """Return the owner's parent span, and choose one if need be. None outside a request."""
        if not isinstance(owner, Request):
            return None
        while not isinstance(found := owner.span, _ParentSpan):
            finished = owner.finished
            parent = self._choose_parent_span(owner)
            with self._lock:
                if owner.span is not found or owner.finished != finished:
                    continue  # Another thread came first. A span that never ends is never sent.
                _attach(owner, parent)
            if parent.is_ours and found:  # It is a background task's first step, after the record.
                ended_at = parent.started_at + int(found.duration * 1e9)
                _end_request(parent.span, found, owner.carrier, ended_at)
        return found

    def _choose_parent_span(self, request: Request) -> _ParentSpan:
        """Use the span that the app's own tracing made for the request, or else make one."""
        ids = {"request_id": request.request_id}
        current = get_current_span()
        found = current.get_span_context()
        # After the reply, an ended span is most likely this request's own.
        usable = found.is_valid and (request.finished or not has_ended(current))
        if usable and not found.is_remote:
            parent = _ParentSpan(current, _EMPTY, ids)
        else:
            if usable:
                caller = set_span_in_context(current, _EMPTY)
            else:
                headers = request.carrier.trace_headers() if request.carrier else {}
                caller = propagate.extract(headers, _EMPTY)
            if request.finished and request.span is None:  # A WebSocket, which never has a record.
                parent = _ParentSpan(get_current_span(caller), caller, ids)
            else:
                arrived = time_ns() - int((request.pipeline.clock() - request.started_at) * 1e9)
                parent = _ParentSpan(self._start_server_span(request, caller, arrived), caller, ids)
                parent.is_ours, parent.started_at = True, arrived
            parent.stale_span = current
        parent.labels_are_final = request.finished
        return parent

    def _start_server_span(self, request: Request, caller: Context, at: int) -> Span:
        attributes = request.carrier.span_attributes() if request.carrier else {}
        attributes["request_id"] = request.request_id
        name = attributes.get("rpc.method") or _method_name(request.method) or "request"
        return self._tracer.start_span(name, caller, SpanKind.SERVER, attributes, start_time=at)


def _attach(owner: StepOwner, parent: _ParentSpan) -> None:
    owner.trace_id = f"{parent.trace_id:032x}" if parent.trace_id else None
    owner.span = parent


def _method_name(method: str) -> str:
    return "HTTP" if method == OTHER else method


def _end_waiting_spans(parent: _ParentSpan, record: RequestRecord | None = None) -> None:
    """End the spans that were waiting for labels. Several threads may do so at once."""
    parent.labels_are_final = True
    while parent.waiting_spans:
        try:
            run, active = parent.waiting_spans.popleft()
        except IndexError:
            return
        run.owner.pipeline.guard(_end_step, run, active, record)


def _end_step(run: StepRun, active: ActiveSpan, record: RequestRecord | None = None) -> None:
    owner = run.owner
    labels = record.labels if record and not run.step.model else owner.labels(run.step.model)
    if type(owner.span) is _ParentSpan:
        attributes = labels | owner.span.ids
    else:  # It ran outside any request, or has outlived its batch.
        attributes = labels | {"request_ids": ids} if (ids := owner.request_ids()) else labels
    _end(active.span, attributes, run.error_type, active.ended_at)


def _end_request(span: Span, record: RequestRecord, carrier: Carrier | None, at: int) -> None:
    attributes: dict[str, Any] = {**record.labels, "outcome": record.outcome}
    status: int | str | None = record.status
    if record.method == GRPC_METHOD and carrier:
        attributes["rpc.status_code"] = status = carrier.span_attributes()["rpc.status_code"]
    else:
        if status and status != 499:  # 499 stands for no reply.
            attributes["http.response.status_code"] = status
        if record.route not in ("", UNMATCHED_ROUTE, OTHER):
            attributes["http.route"] = record.route
            span.update_name(f"{_method_name(record.method)} {record.route}")
    for name, value in record.values.items():
        attributes[f"values.{name}"] = value
    error_type = str(status) if (record.status or 0) >= 500 else "_OTHER"
    _end(span, attributes, error_type if record.outcome == "error" else None, at)


def _end(span: Span, attributes: Mapping[str, Any], error_type: str | None, at: int | None) -> None:
    if collector.collecting_thread and collector.in_collection():
        garbage.defer(_end, span, attributes, error_type, at)
        return
    span.set_attributes(attributes)  # The SDK charges more for each call than for each attribute.
    if error_type:
        span.set_attribute("error.type", error_type)
        span.set_status(StatusCode.ERROR)
    span.end(at)

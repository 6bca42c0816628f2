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
    Span,
    SpanKind,
    StatusCode,
    Tracer,
    get_current_span,
    set_span_in_context,
)

from .._capture.call import MAX_HELD, Call, Run, batch_labels
from .._capture.exchange import Exchange
from .._capture.routes import UNMATCHED
from .._capture.waiting import Batch
from .._core.records import Labels
from .._core.schema import Model, label_value
from .._store import OTHER, watch_forks
from . import _otel_garbage as garbage
from ._otel_context import Activation, has_ended

_EMPTY = Context()
_RECORDED = object()  # `call.span` of a request that ended before it had a step or a wait


class _Place:
    """Where in a trace the steps of a request or batch belong. It is kept in `call.span`."""

    is_ours = False  # `span` is a server span that we must end
    over = False  # steps no longer wait for the request's labels
    leftover: Span | None = None  # an earlier request's span that is still current in this one
    activation: Activation  # of a batch

    def __init__(self, span: Span, context: Context, ids: dict[str, Any]) -> None:
        self.span = span
        self.context = set_span_in_context(span, context)
        self.trace_id = span.get_span_context().trace_id
        self.ids = ids
        self.held: deque[Run] = deque()

    def holds(self, span: Span) -> bool:
        return span is not self.leftover and span.get_span_context().trace_id == self.trace_id


class Spans:
    """The pipeline's `Tracer`."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._reset()
        watch_forks(self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # A request's first steps may begin on several threads.

    def step_began(self, run: Run) -> None:
        context, place = get_current(), run.call.span
        if type(place) is not _Place:
            place = self._place(run.call)
        if place is None or not place.trace_id:
            if has_ended(get_current_span(context)):
                context = set_span_in_context(INVALID_SPAN, context)
        elif not context:
            context = place.context
        elif not place.holds(get_current_span(context)):
            context = Context({**context, **place.context})
        run.span = span = Activation(self._tracer.start_span(run.step.name, context), context)
        span.enter()

    def step_resumed(self, run: Run) -> None:
        if run.span:
            run.span.enter()

    def step_paused(self, run: Run) -> None:
        if run.span:
            run.span.leave()

    def step_ended(self, run: Run) -> None:
        if not (span := run.span):
            return
        span.leave()
        span.ended = time_ns()
        if run.paused:
            span.span.set_attribute("own_seconds", run.duration)
        place = run.call.span
        if isinstance(place, _Place) and not place.over and len(place.held) < MAX_HELD:
            # Like the step's record, its span waits for labels that come later.
            place.held.append(run)
            if place.over:  # Another thread has just ended the request.
                _release(place)
        else:
            _end_step(run)

    def wait_began(self, call: Call) -> None:
        self._place(call)

    def batch_began(self, batch: Batch) -> None:
        # A trace of its own: what is current here belongs to whoever started the batching task.
        places = [call.span for call in batch.requests if isinstance(call.span, _Place)]
        ids = {"request_ids": tuple(call.request_id or "" for call in batch.requests)}
        links = [Link(each.span.get_span_context(), each.ids) for each in places if each.trace_id]
        span = self._tracer.start_span("batch", _EMPTY, attributes=ids, links=links)
        place = _Place(span, _EMPTY, ids)
        place.over, place.activation = True, Activation(span, _EMPTY)
        _settle(batch, place)
        place.activation.enter()
        for each in places:
            if each.span.is_recording():
                each.span.add_link(span.get_span_context())

    def batch_ended(self, batch: Batch, error_type: str | None) -> None:
        if place := batch.span:
            place.activation.leave()
            place.activation.ended = time_ns()
            _end(place.span, _labels(batch), error_type, place.activation.ended)

    def request_ended(self, call: Call) -> None:
        with self._lock:
            place, call.span = call.span, call.span or _RECORDED
        if place:
            try:
                _release(place)
            finally:
                if place.is_ours:
                    _end_request(place.span, call, time_ns())

    def request_forgotten(self, call: Call) -> None:
        with self._lock:
            place = call.span
        if isinstance(place, _Place) and not place.over:
            _release(place)
            if place.is_ours:
                place.span.end()

    def _place(self, call: Call) -> _Place | None:
        """Return a call's place, which its first step or wait decides. None outside a request."""
        if isinstance(place := call.span, _Place):
            return place
        if call.request_id is None:
            return None
        with self._lock:
            if not isinstance(call.span, _Place):
                _settle(call, self._new_place(call))
            return call.span  # type: ignore[no-any-return]

    def _new_place(self, call: Call) -> _Place:
        ids = {"request_id": call.request_id}
        current = get_current_span()
        found = current.get_span_context()
        # After the reply, an ended span is most likely this request's own.
        usable = found.is_valid and (call.done or not has_ended(current))
        if usable and not found.is_remote:
            place = _Place(current, _EMPTY, ids)
        else:
            caller = set_span_in_context(current, _EMPTY) if usable else _inbound(call)
            if call.done and call.span is not _RECORDED:  # a WebSocket, whose end we never hear of
                place = _Place(get_current_span(caller), caller, ids)
            else:
                place = _Place(self._server_span(call, caller), caller, ids)
                place.is_ours = True
            place.leftover = current
        place.over = call.done
        return place

    def _server_span(self, call: Call, caller: Context) -> Span:
        name, attributes = "request", {"request_id": call.request_id or ""}
        if isinstance(call, Exchange):
            method = call._target.method
            name = "HTTP" if method == OTHER else method
            attributes["http.request.method"] = "_OTHER" if method == OTHER else method
            attributes["url.scheme"] = call._scope.get("scheme", "http")
            attributes["url.path"] = label_value(call._scope["path"])
        arrived = time_ns() - int((call.clock() - call.began) * 1e9)
        span = self._tracer.start_span(
            name, caller, SpanKind.SERVER, attributes, start_time=arrived
        )
        if call.span is _RECORDED:  # The first step is in a background task.
            _end_request(span, call, arrived + int(call.duration * 1e9))
        return span


def _settle(call: Call, place: _Place) -> None:
    call.trace_id = f"{place.trace_id:032x}" if place.trace_id else None
    call.span = place


def _inbound(call: Call) -> Context:
    """Return the caller's span and baggage, from the request's headers."""
    if not isinstance(call, Exchange):
        return _EMPTY
    headers: dict[str, list[str]] = {}
    for name, value in call._scope["headers"]:
        headers.setdefault(name.decode("latin-1").lower(), []).append(value.decode("latin-1"))
    return propagate.extract(headers, _EMPTY)


def _labels(call: Call, model: Model | None = None) -> Labels:
    if isinstance(call, Batch) and call.requests:
        return batch_labels(call.requests, model)
    return call.labels_now(model)


def _release(place: _Place) -> None:
    """End the spans that were waiting. Several threads may do so at once."""
    place.over = True
    while place.held:
        try:
            run = place.held.popleft()
        except IndexError:
            return
        run.call.pipeline.guard(_end_step, run)


def _end_step(run: Run) -> None:
    # All attributes in one call: the SDK charges more for each call than for each attribute.
    labels = getattr(run, "labels", None) or _labels(run.call, run.step.model)
    attributes = labels | place.ids if isinstance(place := run.call.span, _Place) else labels
    _end(run.span.span, attributes, run.error_type, run.span.ended)


def _end_request(span: Span, call: Call, at: int) -> None:
    attributes: dict[str, Any] = {**call.labels, "outcome": call.outcome}
    if call.status and call.status != 499:  # 499 stands for no reply.
        attributes["http.response.status_code"] = call.status
    if call.route not in ("", UNMATCHED, OTHER):
        attributes["http.route"] = call.route
        span.update_name(f"{'HTTP' if call.method == OTHER else call.method} {call.route}")
    error_type = str(call.status) if (call.status or 0) >= 500 else "_OTHER"
    _end(span, attributes, error_type if call.outcome == "error" else None, at)


def _end(span: Span, attributes: Mapping[str, Any], error_type: str | None, at: int) -> None:
    if garbage.collecting and garbage.is_here():
        garbage.put_off(_end, span, attributes, error_type, at)
        return
    span.set_attributes(attributes)
    if error_type:
        span.set_attribute("error.type", error_type)
        span.set_status(StatusCode.ERROR)
    span.end(at)

"""Follows one gRPC call, and tells its `Request` what happened."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from math import inf
from typing import Any

from grpc import StatusCode

from .._asgi.models import valid_model
from .._capture.carrier import GRPC_METHOD, Routing
from .._capture.context import reset_current, set_current
from .._capture.errors import CANCELLED, FAILED, TIMED_OUT, status_of
from .._capture.outcome import RouteHistory
from .._capture.request import Request
from .._core import ids
from .._core.labels import UNMATCHED_ROUTE
from .._core.pipeline import Pipeline
from .._core.schema import Model, label_value
from .._diagnosis.owners import profile_of
from .._diagnosis.profile import Blame
from ._context import HTTP_STATUSES, Metadatum, WatchedContext
from ._deadline import Deadline

# The Open Inference Protocol's call, and the streaming one that Triton adds to it.
_INFERENCE_METHODS = (
    "/inference.GRPCInferenceService/ModelInfer",
    "/inference.GRPCInferenceService/ModelStreamInfer",
)
# The standard health service, and the Open Inference Protocol's checks.
_is_health_check = re.compile(r"[./]Health/|/(?:ServerLive|ServerReady|ModelReady)$").search
_HAND_OVER_SECONDS = 0.001  # An idle thread takes up to this long to start on a call.
_MAX_METHODS = 1024  # A generic handler may answer any name that a client makes up.


class MethodState:
    """What the calls of one method share.

    Attributes:
        timeout: That of the latest call that reached the handler, in seconds.
    """

    def __init__(self, name: str) -> None:
        self.history = RouteHistory(serves_inference=False if _is_health_check(name) else None)
        self.timeout = inf


@dataclass
class ServerState:
    """What the calls of one server share.

    Attributes:
        id_key: The metadata key of a call's id.
        is_threaded: True for a `grpc.server`, and False for a `grpc.aio.server`.
        method: Returns the state of the method with a given name.
    """

    pipeline: Pipeline
    id_key: str
    is_threaded: bool
    diagnose: bool
    method: Callable[[str], MethodState] = field(
        default_factory=lambda: lru_cache(_MAX_METHODS)(MethodState)
    )


class Call:
    """One call, from its arrival. It is the carrier of its request.

    Attributes:
        handler: The method's handler, once it is found.
        has_more_to_do: The function has returned an iterator, whose replies are still to come.
        streams_from_a_thread: The function is a plain one whose replies are a stream.
    """

    streams_from_a_thread = False
    request_start: bytes | None = None
    handler: Any = None

    def __init__(self, server: ServerState, details: Any) -> None:
        self._server = server
        self._arrived_at = server.pipeline.clock()
        self._route = route = label_value(details.method)
        self.routing: Routing = lambda scope, status: route, {}
        self._method = server.method(self._route)
        self._deadline = Deadline()
        self._metadata = details.invocation_metadata or ()
        self._request: Request | None = None
        self._context: WatchedContext | None = None
        self._model: Model | None = None
        self._request_bytes = 0
        self._code: Any = None  # What the client was told, once the call has been recorded.
        self._had_a_bad_message = False  # One could not be decoded or encoded.
        self._error: BaseException | None = None  # What the function raised, until the call ends.
        self._is_running = self.has_more_to_do = self._waits_for_its_task = False

    def start(self) -> Request:
        """Return the request, and start it if need be. Diagnosis then follows this thread."""
        if self._request is None:
            pipeline = self._server.pipeline
            given = next((text for key, text in self._metadata if key == self._server.id_key), "")
            request_id = ids.valid_or_none(given) or pipeline.new_id()
            self._request = Request(pipeline, request_id, GRPC_METHOD, self)
            self._request.has_new_id = request_id != given
            self._request.inference = self._route in _INFERENCE_METHODS
            self._request.client_model = self._model
            waited = self._request.started_at - self._arrived_at
            self._request.started_at = self._arrived_at
            if self._server.diagnose and waited > _HAND_OVER_SECONDS:
                profile_of(self._request).add(None, [(Blame("thread_pool"), 1.0)], waited)
        return self._request

    def watch(self, context: Any) -> WatchedContext:
        """Return the context to give to the app's function."""
        request_id = self.start().request_id
        # An id from `new_id=` can be any printable text, but gRPC's metadata must be ASCII.
        id_metadata = (Metadatum(self._server.id_key, request_id),) if request_id.isascii() else ()
        self._method.timeout = self._deadline.read_from(context)
        if self._server.is_threaded:
            context.add_callback(self._deadline.note_closing)
        self._context = WatchedContext(context, id_metadata)
        return self._context

    def __enter__(self) -> Request:
        """Make the request current while the app's code runs."""
        self._is_running, self.has_more_to_do = True, False
        self._token = set_current(request := self.start())
        return request

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with suppress(ValueError):  # An abandoned generator is closed in another context.
            reset_current(self._token)
        self._is_running = False
        # A successful call with a single reply ends in `serialize`, when that has been encoded.
        is_done = self.handler.response_streaming or self._code_of_the_app() is not StatusCode.OK
        if self.start().finished:
            self.end(error)
        elif error is not None or (is_done and not self.has_more_to_do):
            if self.streams_from_a_thread and not self._server.is_threaded:
                # An asyncio server queues those replies, and may not have encoded them all yet.
                self._error, self._waits_for_its_task = error, True
            else:
                self.end(error)

    def deserialize(self, data: bytes) -> Any:
        self._request_bytes += len(data)
        if self._request:  # A stream from the client is not stuck while this grows.
            self._request.request_bytes = self._request_bytes
        message = self._convert(self.handler.request_deserializer, data)
        if self._model is None and self._route in _INFERENCE_METHODS:
            name, version = (getattr(message, key, "") for key in ("model_name", "model_version"))
            self._model = valid_model(name, version)
            if self._request:
                self._request.client_model = self._model
        return message

    def serialize(self, message: Any) -> Any:
        try:
            data = self._convert(self.handler.response_serializer, message)
        except Exception as error:
            self.end(error)
            raise
        request = self.start()
        request.reply_bytes += len(data) if isinstance(data, bytes) else 0
        if not self.handler.response_streaming:
            self.end(None)
        elif not request.finished:
            request.get_stream().add_chunk(request.pipeline.clock())
            # A stream's status comes last, but a reply already confirms the client's model.
            request.status = 200
        return data

    def _convert(self, convert: Any, value: Any) -> Any:
        """Decode or encode a message, and note if gRPC will fail the call for the result."""
        try:
            result = value if convert is None else convert(value)
        except Exception:
            self._had_a_bad_message = True
            raise
        if result is None and self._server.is_threaded:  # As when a handler returns None.
            self._had_a_bad_message = True
        return result

    def _code_of_the_app(self) -> Any:
        return (None if self._context is None else self._context._self_code) or StatusCode.OK

    def end(self, error: BaseException | None) -> None:
        """Record the call, now that its function has raised or its last reply is ready."""
        if status_of(error) == CANCELLED or self._has_lost_its_client():
            return self.abandon()
        code = self._code_of_the_app()
        code = StatusCode.UNKNOWN if error is not None and code is StatusCode.OK else code
        self._finish(code, HTTP_STATUSES[code])

    def _has_lost_its_client(self) -> bool:
        if self._context is None:
            return False
        # An asyncio server has no `is_active`, and cancels the call's task instead.
        is_closed = self._server.is_threaded and not self._context.is_active()
        return is_closed or self._deadline.has_passed()

    def abandon(self) -> None:
        """Record the call as one that got no answer, unless it has been recorded."""
        if self._request is not None and self._request.closed:
            return
        if self._deadline.was_missed(self._method.timeout):
            self._finish(StatusCode.DEADLINE_EXCEEDED, TIMED_OUT)
        else:
            self._finish(StatusCode.CANCELLED, CANCELLED)

    def end_with_its_task(self, task: "asyncio.Task[Any]") -> None:
        """Record a call of an asyncio server that is still open when its task ends.

        A plain function runs in a thread. It may have ended before its replies were sent, and it
        may still be running after its `abort`, which does not raise there.
        """
        error, self._error = self._error, None  # Its traceback refers to this call.
        has_aborted = self._context is not None and self._context._self_has_aborted
        if has_aborted or (self._waits_for_its_task and not task.cancelling()):
            self.end(error)
        else:
            self.abandon()

    def end_as_unknown_method(self) -> None:
        """Record it as HTTP would a path with no route: the fault is the client's."""
        self._route = UNMATCHED_ROUTE
        self.start().inference = False
        self._finish(StatusCode.UNIMPLEMENTED, 404)

    def _finish(self, code: Any, status: int) -> None:
        """Record the call, with the code that its client got and the status that stands for it."""
        server = self._server
        try:
            request = self.start()
            if not request.finished:
                if self._had_a_bad_message:  # gRPC has answered for that, whatever the handler did.
                    code = StatusCode.INTERNAL if server.is_threaded else StatusCode.UNKNOWN
                    status = FAILED
                self._code, request.status = code, status
                request.request_bytes = self._request_bytes
                if status == TIMED_OUT and self._context is None:
                    # It only ever waited for its handler. Like a declared wait, that gets a span.
                    server.pipeline.call_each(server.pipeline.observers.wait_started, request)
                history = None if self._route == UNMATCHED_ROUTE else self._method.history
                request.finish(status, self._route, history)
            if not self._is_running:
                request.close()
        except Exception as error:
            server.pipeline.internal_error(error)

    def id_header_name(self) -> str:
        return self._server.id_key

    def connection(self) -> tuple[object, Any, Any]:
        return None, None, None  # Calls share a connection, so its times say nothing of one.

    def trace_headers(self) -> dict[str, list[str]]:
        headers: dict[str, list[str]] = {}
        for key, value in self._metadata:
            if isinstance(value, str):
                headers.setdefault(key, []).append(value)
        return headers

    def span_attributes(self) -> dict[str, str]:
        attributes = {"rpc.system.name": "grpc", "rpc.method": self._route.lstrip("/")}
        return attributes | {"rpc.status_code": self._code.name} if self._code else attributes

"""Follows one gRPC call, and tells its `Request` what happened."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from grpc import StatusCode

from .._asgi.models import valid_model
from .._capture.carrier import GRPC_METHOD
from .._capture.context import reset_current, set_current
from .._capture.errors import outcome_of
from .._capture.inspection import steps_of
from .._capture.request import Request
from .._core import ids
from .._core.labels import UNMATCHED_ROUTE
from .._core.pipeline import Pipeline
from .._core.schema import Model, label_value
from .._diagnosis.owners import profile_of
from .._diagnosis.profile import Blame
from .._store import OTHER
from ._context import HTTP_STATUSES, Metadatum, WatchedContext, outcome_of_status

# The Open Inference Protocol's call, and the streaming one that Triton adds to it.
_INFERENCE_METHODS = (
    "/inference.GRPCInferenceService/ModelInfer",
    "/inference.GRPCInferenceService/ModelStreamInfer",
)
_HAND_OVER_SECONDS = 0.001  # An idle thread takes up to this long to start on a call.


@dataclass
class ServerState:
    """What the calls of one server share.

    Attributes:
        bad_message_code: What the server answers if it cannot decode or encode a message.
        inference_methods: Those that have served inference. Their later calls count as such.
    """

    pipeline: Pipeline
    id_key: str
    bad_message_code: Any
    diagnose: bool
    inference_methods: set[str] = field(default_factory=lambda: set(_INFERENCE_METHODS))


class Call:
    """One call, from its arrival. It is the carrier of its request.

    Attributes:
        handler, function: The method's handler and the app's function in it, once they are found.
        has_more_to_do: The function has returned an iterator, whose replies are still to come.
        encodes_later: gRPC queues the function's replies, and may encode them after it has ended.
    """

    encodes_later = False
    request_start: bytes | None = None
    handler: Any = None
    function: Any = None

    def __init__(self, server: ServerState, details: Any) -> None:
        self._server = server
        self._arrived_at = server.pipeline.clock()
        self._route = label_value(details.method)
        self._metadata = details.invocation_metadata or ()
        self._request: Request | None = None
        self._context: WatchedContext | None = None
        self._model: Model | None = None
        self._request_bytes = 0
        self._code: Any = None  # What the client is told.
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
            self._request.client_model = self._model
            waited = self._request.started_at - self._arrived_at
            self._request.started_at = self._arrived_at
            if self._server.diagnose and waited > _HAND_OVER_SECONDS:
                profile_of(self._request).add(None, [(Blame("thread_pool"), 1.0)], waited)
        return self._request

    def watch(self, context: Any) -> WatchedContext:
        """Return the context to give to the app's function."""
        request_id = str(self.start().request_id)
        # An id from `new_id=` can be any text, and gRPC fails a call whose metadata is not ASCII.
        can_be_sent = request_id.isascii() and request_id.isprintable()
        id_metadata = (Metadatum(self._server.id_key, request_id),) if can_be_sent else ()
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
        # The encoding of a single reply is still to come, and `serialize` ends the call then.
        is_done = self.handler.response_streaming or self._code_of_the_app() is not StatusCode.OK
        if self.start().finished:
            self.end(error)
        elif error is not None or (is_done and not self.has_more_to_do):
            if self.encodes_later:
                self._error, self._waits_for_its_task = error, True
            else:
                self.end(error)

    def deserialize(self, data: bytes) -> Any:
        self._request_bytes += len(data)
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
        try:
            return value if convert is None else convert(value)
        except Exception:
            self._code = self._code or self._server.bad_message_code
            raise

    def _code_of_the_app(self) -> Any:
        return (None if self._context is None else self._context._self_code) or StatusCode.OK

    def end(self, error: BaseException | None) -> None:
        """Record the call, now that its function has raised or its last reply is ready."""
        code, context = self._code_of_the_app(), self._context
        # Only the threaded server's context has `is_active`. The other cancels the call's task.
        is_active = context is None or getattr(context, "is_active", lambda: True)()
        if not is_active or self._is_past_its_deadline() or outcome_of(error) == "cancelled":
            return self.abandon()
        code = StatusCode.UNKNOWN if error is not None and code is StatusCode.OK else code
        self._finish(code, HTTP_STATUSES[code])

    def abandon(self) -> None:
        """Record the call as one that got no answer, unless it has been recorded."""
        if self._request is None or not self._request.closed:
            late = self._is_past_its_deadline()
            self._finish(StatusCode.DEADLINE_EXCEEDED if late else StatusCode.CANCELLED, 499)

    def end_with_its_task(self, task: object) -> None:
        """Under asyncio, a plain function may end before its call or, by an `abort`, after it."""
        if self._waits_for_its_task:
            error, self._error = self._error, None  # Its traceback refers to this call.
            self.end(error)
        elif self._context is not None and self._context._self_has_aborted:
            self.end(None)
        else:
            self.abandon()

    def end_as_unknown_method(self) -> None:
        """Record it as HTTP would a path with no route: the fault is the client's."""
        self._route = UNMATCHED_ROUTE
        self._finish(StatusCode.UNIMPLEMENTED, 404)

    def _is_past_its_deadline(self) -> bool:
        return self._context is not None and self._context.time_remaining() == 0

    def _finish(self, code: Any, status: int) -> None:
        server = self._server
        try:
            request = self.start()
            if not request.finished:
                if self._code:  # A message was bad, which decides whatever came of it.
                    code, status = self._code, 500
                self._code, request.status = code, status
                request.request_bytes = self._request_bytes
                self._decide_on_inference(request)
                request.finish(outcome_of_status(status), self._route)
            if not self._is_running:
                request.close()
        except Exception as error:
            server.pipeline.internal_error(error)

    def _decide_on_inference(self, request: Request) -> None:
        """A call that fails before its first step is inference, if that is its method's job."""
        known = self._server.inference_methods
        if request.first_step_at is None and not request.inference:
            has_steps = request.status != 200 and bool(steps_of(self.function))
            request.inference = has_steps or self._route in known
        elif self._route not in known and request.pipeline.labeler.routes[self._route] != OTHER:
            known.add(self._route)

    def id_header_name(self) -> str:
        return self._server.id_key

    def connection(self) -> tuple[int | None, Any, Any]:
        return None, None, None  # Calls share a connection, so its times say nothing of one.

    def route_and_endpoint(self) -> tuple[str, object]:
        return self._route, self.function

    def trace_headers(self) -> dict[str, list[str]]:
        headers: dict[str, list[str]] = {}
        for key, value in self._metadata:
            if isinstance(value, str):
                headers.setdefault(key, []).append(value)
        return headers

    def span_attributes(self) -> dict[str, str]:
        attributes = {"rpc.system.name": "grpc", "rpc.method": self._route.lstrip("/")}
        return attributes | {"rpc.status_code": self._code.name} if self._code else attributes

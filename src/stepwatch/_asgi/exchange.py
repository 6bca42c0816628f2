"""Watches one request's ASGI messages as they pass, and tells its `Request` what they mean.

It never calls `receive` itself, and never holds a message back.
"""

import re
from math import inf
from operator import attrgetter
from typing import Any
from urllib.parse import quote

from starlette.types import Message, Receive, Scope, Send

from .._capture.errors import CANCELLED, FAILED, is_failure
from .._capture.request import Request
from .._core import ids
from .._core.labels import UNMATCHED_ROUTE
from .._core.pipeline import Pipeline
from .._core.schema import label_value
from .._store import OTHER
from . import chunks, models
from .body import ModelFinder
from .options import AppOptions
from .paths import PathInfo
from .server_timing import server_timing

SCOPE_KEY = "stepwatch.exchange"
"""Where a scope holds its `Request`, or None if an outer app has chosen not to count it."""

_BODY_MESSAGES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")
# In a request, this header's value is replaced by our id. An id header of any other name belongs to
# a gateway or a tracer, and keeps the value that it has.
_OUR_HEADER = b"x-request-id"
_MAX_SPAN_PATH = 2048
_SLOW_SEND_SECONDS = 0.001
_WRITE_BUFFER_BYTES = 2**16  # With more than this to write, asyncio waits for the client.
_NOT_PRINTABLE = re.compile(rb"[^!-~]+")


class HttpExchange:
    """An HTTP request and its reply. The app is called with this object's `receive` and `send`."""

    __slots__ = (
        *("request", "_options", "_path", "_scope", "_receive", "_send", "_id_header"),
        *("_reply_start", "_disconnected", "_unsent_bytes", "_body", "request_start"),
        *("_is_delivered", "_content_type", "_has_new_model", "_sent_at"),
    )

    def __init__(
        self,
        pipeline: Pipeline,
        options: AppOptions,
        path: PathInfo,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        self._options = options
        self._path = path
        self._scope = scope
        self._receive = receive
        self._send = send
        self._reply_start: Message | None = None
        self._disconnected = False
        self._is_delivered = False  # The client has the whole reply, and is free to leave.
        # For a reply in several messages: how many bytes are still to come, or `inf` for a stream.
        self._unsent_bytes: float | None = None
        self._body: ModelFinder | None = None

        name, headers = options.request_id_header, [*scope["headers"]]
        given = _header(name, headers)
        request_id = given.decode() if given and ids.is_valid(given) else pipeline.new_id()
        start_header = options.request_start_header
        self.request_start = start_header and _header(start_header, headers)
        self._id_header = name, request_id.encode()
        if given is None:
            headers.append(self._id_header)
        elif name == _OUR_HEADER:
            headers = [*_without(name, headers), self._id_header]

        # The scope is changed in place, because middleware around us reads what the router adds.
        scope["headers"] = headers
        state = scope.get("state")
        if state is None or ("request_id" in state and scope.get("http_version") == "2"):
            # hypercorn 0.17 gives one dict to all the streams of a connection.
            state = scope["state"] = {**(state or {})}
        state["request_id"] = request_id

        self.request = scope[SCOPE_KEY] = request = Request(pipeline, request_id, path.method, self)
        request.has_new_id = self._id_header[1] != given
        request.inference = path.inference
        self._sent_at: float | None = None
        self._has_new_model = False  # The path names a model that is not trusted yet.
        if path.model in pipeline.labeler.trusted_models:
            request.client_model = path.model
        elif path.names_a_model and pipeline.labeler.model is None:
            if path.model:
                self._check_the_model_in_the_path()
            elif path.model_source == "body":
                self._body = ModelFinder()
            elif path.model_source == "query":
                request.client_model = models.from_query(scope.get("query_string", b""))

    def _check_the_model_in_the_path(self) -> None:
        request = self.request
        try:
            request.client_model = self._path.checked_model(self._scope)
        except Exception as error:
            request.client_model = None
            request.pipeline.internal_error(error)
        self._has_new_model = request.client_model is not None

    async def receive(self) -> Message:
        message = await self._receive()
        kind, request = message.get("type"), self.request
        if kind == "http.request":
            request.request_bytes += len(message.get("body") or b"")
            is_early = request.first_step_at is None and self._reply_start is None
            if is_early and not message.get("more_body"):
                clock = request.pipeline.clock
                request.body_read_at = clock()
            if self._body is not None:
                self._look_for_the_model(self._body, message)
        elif kind == "http.disconnect" and not self._is_delivered:
            self._disconnected = True
        return message

    def _look_for_the_model(self, body: ModelFinder, message: Message) -> None:
        request = self.request
        try:
            body.add(message.get("body") or b"")
            if body.gave_up:
                self._body = None
                request.pipeline.faults.count("body_too_large")
            elif not message.get("more_body"):
                self._body = None
                request.client_model = models.valid_model(body.name())
        except Exception as error:
            request.pipeline.internal_error(error)

    async def send(self, message: Message) -> None:
        # Read before sending: a server may announce a disconnect as soon as it has the last byte.
        disconnected, was_delivered, is_last = self._disconnected, self._is_delivered, False
        try:
            kind = message["type"]
            if kind == "http.response.start":
                self._reply_start = message = self._with_our_headers(message)
                if self._has_new_model:
                    # A 2xx status publishes the name. Middleware may have hidden the routes so far.
                    self._check_the_model_in_the_path()
                if not disconnected:
                    self.request.status = message["status"]
            elif kind in _BODY_MESSAGES and self._reply_start is not None:
                body, more_body = message.get("body") or b"", message.get("more_body")
                self.request.reply_bytes += len(body)
                if more_body or self._unsent_bytes:
                    self._add_chunk(self._reply_start, body)
                elif kind != "http.response.body":  # The server sends a file by itself.
                    self.request.reply_bytes = _announced_length(self._reply_start) or 0
                is_last = not more_body and not self._reply_start.get("trailers")
            elif kind == "http.response.trailers":
                is_last = not message.get("more_trailers")
        except Exception as error:
            self.request.pipeline.internal_error(error)
        clock = self.request.pipeline.clock
        before_sending = clock() if is_last else 0.0
        try:
            await self._send(message)
        except OSError:
            if was_delivered:
                self._finish(None)
            self._disconnected = True
            raise
        if is_last:
            now = clock()
            if now - before_sending > _SLOW_SEND_SECONDS and self._was_written_at_once(message):
                now = before_sending
            self._finish(CANCELLED if disconnected else None, self._end_time(now))
        elif self._unsent_bytes == 0 and self._sent_at is None:
            self._sent_at = clock()

    def _end_time(self, now: float) -> float:
        """Return when the reply ended, which is when its announced length had been sent.

        A middleware's closing message can come several turns of the event loop after that.
        """
        if self._sent_at is None or (self._reply_start or {}).get("trailers"):
            return now
        return max([self._sent_at, *(run.ended_at for run in self.request.pending_steps)])

    def _was_written_at_once(self, message: Message) -> bool:
        """Tell whether the client already had the reply while the last `send` was still running.

        On HTTP/1, hypercorn writes at once and then waits for a closing connection to close. That
        takes several turns of the event loop, which is long if the loop is being held.
        """
        is_hypercorn = str(getattr(self._send, "__module__", "")).startswith("hypercorn.")
        is_http_1 = str(self._scope.get("http_version")).startswith("1")
        return is_hypercorn and is_http_1 and len(message.get("body", b"")) <= _WRITE_BUFFER_BYTES

    def _with_our_headers(self, message: Message) -> Message:
        """Return a copy with our headers, because the app may send the same objects again."""
        name, headers = self._id_header[0], [*message.get("headers", ())]
        for each, _ in headers:
            if each.lower() == name:
                break  # An id that the app has put on its reply stays.
        else:
            headers.append(self._id_header)
        if self._options.server_timing and self.request.pending_steps:
            headers.append((b"server-timing", server_timing(self.request)))
        return {**message, "headers": headers}

    def _add_chunk(self, reply_start: Message, chunk: bytes) -> None:
        """Follow a reply in several messages. It is a stream unless its length was announced."""
        if self._unsent_bytes is None:
            length = _announced_length(reply_start)
            self._unsent_bytes = inf if length is None else length
            self._content_type = (_header(b"content-type", reply_start["headers"]) or b"").lower()
        if self._unsent_bytes != inf:
            self._unsent_bytes = max(self._unsent_bytes - len(chunk), 0)
            self._is_delivered = self._unsent_bytes == 0
        elif chunk := bytes(chunk):
            is_output = chunks.is_output(chunk, self._content_type)
            if is_output:
                self.request.get_stream().add_chunk(self.request.pipeline.clock())
            if is_output or not self._is_delivered:
                self._is_delivered = chunks.ends_the_stream(chunk)

    def end(self, error: BaseException | None) -> None:
        """Note that the app has returned or raised, and finish the request if its reply did not."""
        if not self.request.finished:
            failed = error is not None and is_failure(error)
            if self._disconnected:
                self._finish(CANCELLED)
            elif self._is_delivered and not failed:
                # The client had all that it wanted, and left before the app's closing message.
                self._finish(None)
            else:
                self._finish(FAILED if failed or error is None else CANCELLED)
        self.request.close()
        self._scope.pop(SCOPE_KEY, None)

    def _finish(self, ending: int | None, at: float | None = None) -> None:
        """Record the request. With no `ending`, the reply is whole and its status decides."""
        request = self.request
        if request.finished:
            return
        status = request.status
        if not (isinstance(status, int) and 100 <= status < 1000):
            request.status = status = ending or FAILED
        elif type(status) is not int:  # It is an `HTTPStatus`.
            request.status = status = int(status)
        try:
            route, history = self._path.route_and_history(self._scope, status)
        except Exception as error:
            route, history = UNMATCHED_ROUTE, None
            request.pipeline.internal_error(error)
        request.finish(ending or status, route, history, at)

    def id_header_name(self) -> str:
        return self._id_header[0].decode()

    def connection(self) -> tuple[object, Any, Any]:
        return self._receive, self._scope.get("server"), self._scope.get("client")

    routing: Any = property(attrgetter("_path.route", "_scope"))

    def trace_headers(self) -> dict[str, list[str]]:
        headers: dict[str, list[str]] = {}
        for name, value in self._scope["headers"]:
            headers.setdefault(name.decode("latin-1").lower(), []).append(value.decode("latin-1"))
        return headers

    def span_attributes(self) -> dict[str, str]:
        scope = self._scope
        # Some servers leave the query in `raw_path`. It is kept out, because it may hold secrets.
        raw_path = (scope.get("raw_path") or b"").partition(b"?")[0]
        path = raw_path or quote(scope["path"], "/:@", errors="replace").encode()
        attributes = {
            "http.request.method": self._path.method,
            "url.scheme": scope.get("scheme", "http"),
            "url.path": _NOT_PRINTABLE.sub(_percent_encoded, path[:_MAX_SPAN_PATH]).decode(),
        }
        if self._path.method == OTHER:
            attributes["http.request.method"] = "_OTHER"
            attributes["http.request.method_original"] = label_value(scope.get("method", ""))
        return attributes


class WebSocketExchange(HttpExchange):
    """A WebSocket. It has an id, and its steps are recorded as they end, but it has no record."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.request.discard()

    async def send(self, message: Message) -> None:
        try:
            if message["type"] in ("websocket.accept", "websocket.http.response.start"):
                message = self._with_our_headers(message)
        except Exception as error:
            self.request.pipeline.internal_error(error)
        await self._send(message)


def discard_request(scope: Scope) -> None:
    """Leave the request that has this scope out of the traffic, as a scrape is."""
    if request := scope.get(SCOPE_KEY):
        request.discard()


def _percent_encoded(match: re.Match[bytes]) -> bytes:
    return quote(match[0]).encode()


def _header(name: bytes, headers: list[Any]) -> bytes | None:
    """Return the first value of a header, whose name must be given in lower case."""
    length = len(name)  # Comparing lengths first saves making most names' lower-case copies.
    for each, value in headers:
        if len(each) == length and each.lower() == name:
            return value  # type: ignore[no-any-return]
    return None


def _announced_length(reply_start: Message) -> int | None:
    length = _header(b"content-length", reply_start["headers"]) or b""
    return int(length) if length.isdigit() else None


def _without(name: bytes, headers: list[Any]) -> list[Any]:
    return [header for header in headers if header[0].lower() != name]

"""One ASGI request or WebSocket: watches the messages as they pass, and never holds one back."""

import re
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from .._core import ids
from .._core.pipeline import Pipeline
from .._core.records import Outcome
from .._store import OTHER
from . import models
from .call import NONE, Call, error_type
from .routes import UNMATCHED, Templates

SCOPE_KEY = "stepwatch.exchange"

_METHODS = frozenset("GET HEAD POST PUT PATCH DELETE OPTIONS TRACE CONNECT QUERY".split())
_BODY_MESSAGES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")
_MAX_TIMINGS = 32
_STREAM = float("inf")
_name = itemgetter(0)


class Site:
    """What the exchanges of one app share."""

    def __init__(self, app: Any, pipeline: Pipeline, header: str, server_timing: bool) -> None:
        self.pipeline = pipeline
        self.header = header.lower().encode()
        self.server_timing = server_timing
        self.templates = Templates(app)
        patterns: Any = pipeline.host.schema.model_routes
        self.patterns = models.KNOWN_ROUTES if patterns is None else patterns


class Target:
    """What is known of a method and path, kept for the next request to them."""

    def __init__(self, site: Site, method: str, path: str) -> None:
        self.site = site
        self.pipeline = pipeline = site.pipeline
        self.header, self.server_timing = site.header, site.server_timing
        self.path = path
        self.method = method if method in _METHODS else OTHER
        on_route, model, source = models.match(site.patterns, path)
        self.inference = on_route and method in ("POST", "PUT")
        # In `GET /predictions/<x>`, x is as likely a job's id as a model.
        declared = method == "GET" and site.patterns is not models.KNOWN_ROUTES
        credible = self.inference or declared or model in pipeline.labeler.trusted
        self.model = model if credible else None
        self.model_in = source if self.inference and pipeline.labeler.model is None else ""
        if not pipeline.serving:
            pipeline.start(serving=True)
        self.lock = pipeline.store.lock
        with self.lock:
            self.in_flight = pipeline.in_flight[pipeline.fixed]
        self.ending = Ending(None, 0, UNMATCHED)  # Replaced whole, because threads may share it.


class Ending:
    """How a target's last request ended, and what follows for the next if it ends alike."""

    def __init__(self, endpoint: object, status: int, route: str) -> None:
        self.endpoint, self.status, self.route = endpoint, status, route
        # For a usual request, by whether it is an inference request.
        self.shortcuts: list[Callable[[Call], None] | None] = [None, None]


class Exchange(Call):
    """An HTTP request."""

    request_id: str
    _head: Message | None = None
    _left = False  # the client has gone
    _unsent: float | None = None  # of a reply in chunks, the bytes to come; infinite in a stream
    _body: list[bytes] | None = None  # kept while it may hold the model's name
    _body_size = 0

    def __init__(self, target: Target, scope: Scope, receive: Receive, send: Send) -> None:
        key, pipeline = target.header, target.pipeline
        headers = [*scope["headers"]]
        if b" ".join(map(_name, headers)).lower().find(key) >= 0:  # Much faster than a loop.
            given = [value for name, value in headers if name.lower() == key]
            kept = given and ids.is_valid(given[0])
            request_id = given[0].decode() if kept else pipeline.new_id()
            headers = _without(key, headers)
        else:
            request_id = pipeline.new_id()
        Call.__init__(self, pipeline, request_id)
        self._target = target
        self._scope = scope
        self._receive = receive
        self._send = send
        self.inference = target.inference
        self.claimed = target.model
        if target.model_in:
            self.unusual = True
            if target.model_in == "body":
                self._body = []
            else:
                self.claimed = models.from_query(scope.get("query_string", b""))

        # In place, not in a copy: middleware around us reads what the router adds to the scope.
        self._id_header = header = (key, request_id.encode())
        headers.append(header)
        scope["headers"] = headers
        try:
            state = scope["state"]
            if "request_id" in state and scope.get("http_version") == "2":
                # hypercorn 0.17 gives all of a connection's streams one dict.
                scope["state"] = state = {**state}
            state["request_id"] = request_id
        except KeyError:
            scope["state"] = {"request_id": request_id}
        scope[SCOPE_KEY] = self
        self.in_flight = in_flight = target.in_flight
        lock = target.lock
        lock.acquire()  # Half the cost of `with`.
        try:
            in_flight[0] += 1.0
        finally:
            lock.release()

    async def receive(self) -> Message:
        message = await self._receive()
        kind = message.get("type")
        if kind == "http.request":
            if self.before_steps is None and not message.get("more_body") and self._head is None:
                self.body_read = self.clock() - self.began
            if self.unusual and self._body is not None:
                self.pipeline.protect(self._watch_body, self._body, message)
        elif kind == "http.disconnect" and self._unsent != 0:
            self._left = self.unusual = True
        return message

    def _watch_body(self, chunks: list[bytes], message: Message) -> None:
        chunks.append(message.get("body", b""))
        self._body_size += len(chunks[-1])
        if self._body_size > models.MAX_BODY_BYTES:
            self._body = None
            self.pipeline.faults.count("body_too_large")
        elif not message.get("more_body"):
            self._body = None
            self.claimed = models.from_body(chunks)

    async def send(self, message: Message) -> None:
        last = cancelled = False
        try:
            kind = message["type"]
            if kind == "http.response.start":
                self._head = message = self._with_headers(message)
                self.status = message["status"]
                if self.unusual or "trailers" in message:
                    self.unusual = True
                    if self._left:
                        self.status = None  # Nobody gets this reply.
            elif kind == "http.response.body" and not (self.unusual or message.get("more_body")):
                last = True
            else:
                # Read now: a server may announce a disconnect as soon as it has the last message.
                last, cancelled = self._is_last(kind, message), self._left
        except Exception as fault:
            self.pipeline.internal_error(fault)
        try:
            await self._send(message)
        except OSError:
            self._left = self.unusual = True
            raise
        if last and not self.done:
            self._finish("cancelled" if cancelled else None)

    def _is_last(self, kind: str, message: Message) -> bool:
        if kind == "http.response.trailers":
            return not message.get("more_trailers")
        if kind not in _BODY_MESSAGES or self._head is None:
            return False
        more = message.get("more_body")
        if more or self._unsent:
            self.unusual = True
            self._watch_chunk(len(message.get("body", b"")))
        return not more and not self._head.get("trailers")

    def _with_headers(self, message: Message) -> Message:
        # Copies, because the app may send the same objects again.
        target = self._target
        headers = [*message.get("headers", ())]
        for name, _ in headers:
            if name.lower() == target.header:
                headers = _without(target.header, headers)
                break
        headers.append(self._id_header)
        if target.server_timing and self.held:
            headers.append((b"server-timing", self._server_timing()))
        message = dict(message)
        message["headers"] = headers
        return message

    def _server_timing(self) -> bytes:
        totals = self.totals(sorted(self.held, key=lambda run: run.start))
        return ", ".join(
            f"{re.sub(r'[^A-Za-z0-9_.-]', '_', name[:64])};dur={seconds * 1000:.3f}"
            for name, seconds in list(totals.items())[:_MAX_TIMINGS]
        ).encode()

    def _watch_chunk(self, size: int) -> None:
        """Follow a reply in several messages. It is a stream unless its length was announced."""
        if self._unsent is None:
            headers = self._head["headers"] if self._head else ()
            lengths = [value for name, value in headers if name.lower() == b"content-length"]
            self._unsent = float(lengths[0]) if lengths and lengths[0].isdigit() else _STREAM
        if self._unsent != _STREAM:
            self._unsent = max(self._unsent - size, 0)
        elif size:
            now = (self.rare or self.extras()).last_chunk = self.clock()
            if self.first_chunk is None:
                self.first_chunk = now - self.began

    def end(self, error: BaseException | None) -> None:
        """The app has returned or raised."""
        if not self.done:
            failed = error is not None and error_type(error) is not None
            if self._unsent == 0 and not failed and not self._left:
                # The client had every announced byte, and left before the app's closing message.
                self._finish(None)
            else:
                cancelled = self._left or (error is not None and not failed)
                self._finish("cancelled" if cancelled else "error")
        self.closed = True
        self.quick = NONE
        self._scope.pop(SCOPE_KEY, None)

    def forget(self) -> None:
        """This is a scrape, or excluded: not traffic."""
        with self.pipeline.store.lock:
            if not self.done:
                self.leave()
                self.held += self.steps  # Any that have run are recorded alone.
        self.spill()
        if tracer := self.pipeline.tracer:
            self.pipeline.guard(tracer.request_forgotten, self)

    def _finish(self, outcome: Outcome | None) -> None:
        """Record the request. With no `outcome`, the reply is whole and its status decides."""
        ending = self._target.ending
        try:
            if self.status != ending.status or self._scope.get("endpoint") is not ending.endpoint:
                return self._finish_slowly(outcome, None)
            shortcut = ending.shortcuts[self.inference]
            if shortcut is not None and outcome is None:
                self.duration = self.clock() - self.began
                lock = self._target.lock
                lock.acquire()
                try:
                    if not self.unusual:  # Read under the lock: a thread may be ending a step.
                        self.leave()
                        shortcut(self)
                        return self.steps.clear()
                finally:
                    lock.release()
            self._finish_slowly(outcome, ending)
        except Exception as fault:
            self.done = True
            self.pipeline.internal_error(fault)

    def _finish_slowly(self, outcome: Outcome | None, repeated: Ending | None) -> None:
        pipeline, status = self.pipeline, self.status
        if not (isinstance(status, int) and 100 <= status < 1000):
            status = 499 if outcome == "cancelled" else 500
        self.status = status = int(status)
        route = (repeated or self._new_ending(status)).route
        self.method, self.route = self._target.method, pipeline.labeler.routes.admit(route)
        by_status: Outcome = "ok" if status < 400 else "client_error" if status < 500 else "error"
        self.finish(outcome or by_status)

        # Only once an ending repeats: many targets are never seen again.
        if not repeated or not pipeline.only or self.unusual or outcome or self.route != route:
            return
        if not self.inference or pipeline.labeler.is_settled(self.claimed, self.labels):
            draft: Any = self
            repeated.shortcuts[self.inference] = pipeline.only._request_shortcut(draft)

    def _new_ending(self, status: int) -> Ending:
        target, route = self._target, UNMATCHED
        try:
            route = target.site.templates.find(self._scope, target.path, status)
        except Exception as fault:
            self.pipeline.internal_error(fault)
        target.ending = ending = Ending(self._scope.get("endpoint"), status, route)
        return ending


def _without(key: bytes, headers: list[Any]) -> list[Any]:
    return [header for header in headers if header[0].lower() != key]


class Socket(Exchange):
    """A WebSocket. It has an id, and its steps are recorded as they end, but it is no request."""

    def __init__(self, target: Target, scope: Scope, receive: Receive, send: Send) -> None:
        target.in_flight = memoryview(bytearray(8)).cast("d")  # A gauge that nobody reads.
        super().__init__(target, scope, receive, send)
        self.forget()

    async def send(self, message: Message) -> None:
        try:
            if message["type"] in ("websocket.accept", "websocket.http.response.start"):
                message = self._with_headers(message)
        except Exception as fault:
            self.pipeline.internal_error(fault)
        await self._send(message)

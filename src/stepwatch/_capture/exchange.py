"""One ASGI request or WebSocket: watches the messages as they pass, and never holds one back."""

import re
from operator import itemgetter
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from .._core import ids
from .._core.pipeline import Pipeline
from .._core.records import Outcome
from .._store import OTHER
from . import models
from .call import Call, error_type
from .routes import UNMATCHED, Templates

SCOPE_KEY = "stepwatch.exchange"

_METHODS = frozenset("GET HEAD POST PUT PATCH DELETE OPTIONS TRACE CONNECT QUERY".split())
_MAX_TARGETS = 1024
_MAX_TIMINGS = 32
_STREAM = float("inf")
_name = itemgetter(0)


class Target:
    """What is known of a method and path, kept for the next request to them."""

    def __init__(self, site: "Site", method: str, path: str) -> None:
        self.path = path
        self.method = method if method in _METHODS else OTHER
        on_route, self.model, source = models.match(site.patterns, path)
        self.inference = on_route and method in ("POST", "PUT")
        self.model_in = source if self.inference and site.pipeline.labeler.model is None else ""
        # The last endpoint and status, and the route and outcome that they meant.
        self.ending: tuple[Any, int, str, Outcome] = (None, 0, UNMATCHED, "ok")


class Site:
    """What the exchanges of one app share."""

    def __init__(self, app: Any, pipeline: Pipeline, header: str, server_timing: bool) -> None:
        self.pipeline = pipeline
        self.header = header.lower().encode()
        self.server_timing = server_timing
        self.templates = Templates(app)
        self.targets: dict[tuple[str, str], Target] = {}
        patterns: Any = pipeline.host.schema.model_routes
        self.patterns = models.KNOWN_ROUTES if patterns is None else patterns

    def new_target(self, method: str, path: str) -> Target:
        target = Target(self, method, path)
        if len(method) + len(path) <= models.MAX_PATH_LENGTH:
            if len(self.targets) >= _MAX_TARGETS:
                self.targets.clear()
            self.targets[method, path] = target
        return target


class Exchange(Call):
    """An HTTP request."""

    request_id: str
    _head: Message | None = None
    _left = False  # the client has gone
    _unsent: float | None = None  # of a reply in chunks, the bytes to come; infinite in a stream
    _body: list[bytes] | None = None  # kept while it may hold the model's name
    _body_size = 0

    def __init__(
        self, site: Site, target: Target, scope: Scope, receive: Receive, send: Send
    ) -> None:
        key = site.header
        headers = [*scope["headers"]]
        if key in b" ".join(map(_name, headers)).lower():  # Much faster than a loop.
            given = [value for name, value in headers if name.lower() == key]
            kept = given and ids.is_valid(given[0])
            request_id = given[0].decode() if kept else site.pipeline.new_id()
            headers = [header for header in headers if header[0].lower() != key]
        else:
            request_id = site.pipeline.new_id()
        Call.__init__(self, site.pipeline, request_id)
        self._site = site
        self._target = target
        self._scope = scope
        self._receive = receive
        self._send = send
        self.inference = target.inference
        self.claimed = target.model
        if target.model_in == "body":
            self._body = []
        elif target.model_in:
            self.claimed = models.from_query(scope.get("query_string", b""))

        # In place, not in a copy: middleware around us reads what the router adds to the scope.
        self._id_header = header = (key, request_id.encode())
        headers.append(header)
        scope["headers"] = headers
        scope.setdefault("state", {})["request_id"] = request_id
        scope[SCOPE_KEY] = self

    async def receive(self) -> Message:
        message = await self._receive()
        try:
            if message["type"] == "http.request":
                if self._body is not None:
                    self._watch_body(self._body, message)
                if self.before_steps is None and self._head is None:
                    if not message.get("more_body"):
                        self.body_read = self.clock() - self.began
            elif message["type"] == "http.disconnect" and self._unsent != 0:
                self._left = True
        except Exception as fault:
            self.pipeline.internal_error(fault)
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
        # Read first: a server may announce a disconnect as soon as it has the last message.
        left = self._left
        last = False
        try:
            kind = message["type"]
            if kind == "http.response.start":
                self._head = message = self._with_headers(message)
                if not left:
                    self.status = message["status"]
            elif kind == "http.response.body" or kind == "http.response.zerocopysend":
                more = message.get("more_body")
                if more or self._unsent:
                    self._watch_chunk(len(message.get("body", b"")))
                last = not more and self._head is not None and not self._head.get("trailers")
            elif kind == "http.response.trailers":
                last = not message.get("more_trailers")
            elif kind == "http.response.pathsend":
                last = self._head is not None and not self._head.get("trailers")
        except Exception as fault:
            self.pipeline.internal_error(fault)
        try:
            await self._send(message)
        except OSError:
            self._left = True
            raise
        if last and not self.done:
            self._finish("cancelled" if left else None)

    def _with_headers(self, message: Message) -> Message:
        # Copies, because the app may send the same objects again.
        key = self._site.header
        headers = [*message.get("headers", ())]
        if key in b" ".join(map(_name, headers)).lower():
            headers = [header for header in headers if header[0].lower() != key]
        headers.append(self._id_header)
        if self._site.server_timing and self.held:
            headers.append((b"server-timing", self._server_timing()))
        return {**message, "headers": headers}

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
        self.close()
        self._scope.pop(SCOPE_KEY, None)

    def forget(self) -> None:
        """This is a scrape, or excluded: not traffic."""
        if not self.done:
            self.done, self.room = True, 0
            with self.pipeline.store.lock:
                self.in_flight[0] -= 1.0

    def _finish(self, outcome: Outcome | None) -> None:
        """Record the request. With no `outcome`, the reply is whole and its status decides."""
        try:
            endpoint, status, route, usual = self._target.ending
            if status != self.status or endpoint is not self._scope.get("endpoint"):
                route, usual = self._new_ending(outcome)
            self.route = route
            self.method = self._target.method
            self.outcome = outcome or usual
            self.finish()
        except Exception as fault:
            self.done = True
            self.pipeline.internal_error(fault)

    def _new_ending(self, outcome: Outcome | None) -> tuple[str, Outcome]:
        status = self.status
        if not (isinstance(status, int) and 100 <= status < 1000):
            status = 499 if outcome == "cancelled" else 500
        self.status = status = int(status)
        usual: Outcome = "ok" if status < 400 else "client_error" if status < 500 else "error"
        try:
            template = self._site.templates.find(self._scope, self._target.path, status)
        except Exception as fault:
            self.pipeline.internal_error(fault)
            return UNMATCHED, usual
        route = self.pipeline.labeler.routes.admit(template)
        if route == template:
            self._target.ending = self._scope.get("endpoint"), status, route, usual
        return route, usual


class Socket(Exchange):
    """A WebSocket. It has an id, and its steps are recorded as they end, but it is no request."""

    room = 0
    done = True

    def arrive(self) -> None:
        if not self.pipeline.started:
            self.pipeline.start()

    async def send(self, message: Message) -> None:
        try:
            if message["type"] in ("websocket.accept", "websocket.http.response.start"):
                message = self._with_headers(message)
        except Exception as fault:
            self.pipeline.internal_error(fault)
        await self._send(message)

"""The metrics endpoint's replies, and the endpoint as an ASGI app."""

import hmac
import re
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import NamedTuple
from urllib.parse import parse_qs

import anyio
from anyio.lowlevel import RunVar, checkpoint
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from .._core.pipeline import Pipeline
from .._runtime import run_off_the_loop
from . import access, page
from .formats import choose_format, preferences
from .page import Contents
from .renderings import PIECE_BYTES, Renderings
from .source import ScrapeSource

LIVE_PARAMETER = "live"
"""With `?live=SECONDS`, the reply has the open requests and those of the last seconds instead."""

LIVE_HEADER = "stepwatch-live"
"""Every scrape says in it whether its client could have that reply, with one of these values."""
LIVE_AVAILABLE, LIVE_NEEDS_TOKEN, LIVE_NEEDS_DIAGNOSIS = "available", "token", "diagnosis"

MAX_SCRAPES = 64
_SEND_SECONDS = 60.0
_limiter: RunVar[anyio.CapacityLimiter] = RunVar("stepwatch_scrape_limiter")


class Reply(NamedTuple):
    status: int
    pieces: Iterable[bytes]
    headers: dict[str, str]

    @property
    def body(self) -> bytes:
        """The pieces, joined. They can be read only once."""
        return b"".join(self.pieces)


def text_reply(status: int, text: str, **headers: str) -> Reply:
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    body = f"{text}\n".encode()
    named |= {"content-type": "text/plain", "content-length": str(len(body))}
    return Reply(status, [body], named)


class Endpoint:
    """An ASGI app that answers any path with a scrape.

    Args:
        gather_live: Returns the reply to `LIVE_PARAMETER`. It is None with diagnosis off.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        sources: Sequence[ScrapeSource],
        token: str | None,
        on_scrape: Callable[[Scope], None],
        gather_live: Callable[[float], bytes | None] | None = None,
    ) -> None:
        if token is not None and not (
            isinstance(token, str) and re.fullmatch(r"\s*[!-~]+\s*", token)
        ):
            raise ValueError(
                "metrics_token must be printable ASCII with no spaces, or None for none."
            )
        self._pipeline = pipeline
        self._sources = sources
        self._token = token and token.strip().encode()
        self._on_scrape = on_scrape
        self._gather_live = gather_live
        self._renderings = Renderings()

    @property
    def needs_token(self) -> bool:
        return bool(self._token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.answer(Contents.WITH_GLOBAL_REGISTRY, scope, receive, send)

    async def answer(self, contents: Contents, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        self._on_scrape(scope)
        header = Request(scope).headers.get
        reply = self.refusal(scope["method"], header)
        if reply is None:
            # A limiter of our own, so that a scrape never waits behind the app's threads.
            if (limiter := _limiter.get(None)) is None:
                _limiter.set(limiter := anyio.CapacityLimiter(MAX_SCRAPES))
            query = scope.get("query_string", b"").decode("latin-1")
            reply = await run_off_the_loop(
                limiter, self.scrape, query, header, contents, access.is_local(scope)
            )
        await _send_reply(reply, scope, receive, send)

    def refusal(self, method: str, header: Callable[[str], str | None]) -> Reply | None:
        """Return the reply to a request that may not scrape, or None if it may."""
        if self._token:
            scheme, _, given = (header("authorization") or "").partition(" ")
            matches = hmac.compare_digest(given.strip().encode(errors="replace"), self._token)
            if scheme.lower() != "bearer" or not matches:
                return text_reply(401, "A bearer token is needed.", www_authenticate="Bearer")
        if method not in ("GET", "HEAD"):
            return text_reply(405, "Use GET.", allow="GET, HEAD")
        return None

    def scrape(
        self,
        query: str,
        header: Callable[[str], str | None],
        contents: Contents = Contents.WITH_GLOBAL_REGISTRY,
        is_local: bool = False,
    ) -> Reply:
        """Answer a request that has no `refusal`. It reads files, so it never runs on a loop."""
        if not self._pipeline.started:
            self._pipeline.start()
        # Lines of code and request ids are more private than counts.
        offer = LIVE_AVAILABLE if is_local or self._token else LIVE_NEEDS_TOKEN
        offer = offer if self._gather_live else LIVE_NEEDS_DIAGNOSIS
        parameters = parse_qs(query)
        try:
            if LIVE_PARAMETER in parameters:
                return self._live(parameters[LIVE_PARAMETER][0], offer)
            reply = self._metrics(frozenset(parameters.get("name[]", ())), header, contents)
        except Exception as error:
            self._pipeline.faults.report("scrape_error", "A scrape failed.", error)
            return text_reply(503, "The metrics could not be read. The server's log has the cause.")
        reply.headers[LIVE_HEADER] = offer
        return reply

    def _live(self, seconds: str, offer: str) -> Reply:
        if self._gather_live is None:
            return text_reply(404, "Open and recent requests need diagnosis.")
        if offer != LIVE_AVAILABLE:
            return text_reply(403, "Run stepwatch report on this machine, or set metrics_token.")
        if not re.fullmatch(r"[0-9]{1,9}", seconds):
            return text_reply(400, f"{LIVE_PARAMETER} must be a whole number of seconds.")
        if (body := self._gather_live(int(seconds))) is None:
            return text_reply(503, "The workers share no files. The server's log has the cause.")
        headers = {"content-type": "application/gzip", "cache-control": "no-store"}
        return Reply(200, [body], headers | {"content-length": str(len(body))})

    def _metrics(
        self, names: frozenset[str], header: Callable[[str], str | None], contents: Contents
    ) -> Reply:
        openmetrics = any(each.openmetrics for each in self._sources)
        protobuf = any(each.protobuf for each in self._sources)
        chosen = choose_format(
            header("accept"), openmetrics=openmetrics, protobuf=protobuf, host=header("host")
        )
        rendering = self._renderings.get(
            (chosen, names, contents),
            lambda: page.render(self._pipeline.metrics, self._sources, chosen, names, contents),
        )
        headers = {"content-type": chosen.content_type, "vary": "Accept, Accept-Encoding"}
        if gzipped := "gzip" in dict(preferences(header("accept-encoding"))):
            headers["content-encoding"] = "gzip"
        headers["content-length"] = str(len(rendering.gzipped) if gzipped else rendering.size)
        return Reply(200, rendering.pieces(gzipped=gzipped), headers)


async def _send_reply(reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
    """Send a large page in pieces, or the server would copy it all for a client that is slow."""
    if int(reply.headers["content-length"]) <= PIECE_BYTES:
        await Response(reply.body, reply.status, reply.headers)(scope, receive, send)
        return

    async def pieces() -> AsyncGenerator[bytes, None]:
        for piece in reply.pieces:
            yield piece
            await checkpoint()  # The app's requests go on in between.

    async with aclosing(pieces()) as body:
        with anyio.move_on_after(_SEND_SECONDS), suppress(ClientDisconnect):
            await StreamingResponse(body, reply.status, reply.headers)(scope, receive, send)

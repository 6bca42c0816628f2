"""Keep-alives and last events in a streamed reply."""

from contextlib import suppress

import anyio
import pytest
from sse_starlette import ServerSentEvent
from starlette.responses import StreamingResponse

from stepwatch import instrument, report_tokens, step
from support import call, http_scope

pytestmark = pytest.mark.anyio
SSE = "text/event-stream"


@pytest.mark.parametrize(
    ("media_type", "chunk", "is_output"),
    [
        (SSE, ServerSentEvent(comment="ping - 2026-01-05 09:30").encode(), False),
        (SSE, b":\n\n", False),
        (SSE, b"retry: 1000\n\n", False),
        (SSE, b'event: ping\ndata: {"type": "ping"}\n\n', False),
        (SSE, b"data: [DONE]\n\n", False),
        (SSE, b"id: 7\nevent: done\ndata: [DONE]\n\n", False),
        (SSE, b": ping\n\ndata: word\n\n", True),
        (SSE, b"id: 1\ndata: ping\n\n", True),
        ("application/x-ndjson", b"\n", False),
        ("text/plain", b" ", True),
        ("text/plain", b": ping\n\n", True),
    ],
)
async def test_a_keep_alive_is_not_output(media_type, chunk, is_output, seen, clock):
    async def app(scope, receive, send):
        headers = [(b"content-type", media_type.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for each in (chunk, b"data: a\n\n", memoryview(b"data: b\n\n"), chunk):
            clock.advance(1)
            await send({"type": "http.response.body", "body": each, "more_body": True})
        report_tokens(2)
        await send({"type": "http.response.body"})

    await call(instrument(app, exporters=[seen], clock=clock))
    [record] = seen.requests
    assert (record.first_chunk, record.time_per_token) == ((1, 3) if is_output else (2, 1))


@pytest.mark.parametrize("spec_version", ["2.3", "2.4"])
@pytest.mark.parametrize(
    ("sent", "outcome"),
    [
        ([b"data: a\n\n", b"data: [DONE]\n\n"], "ok"),
        ([b"data: a\r\n\r\ndata: [DONE]\r\n\r\n", b": ping\r\n\r\n"], "ok"),
        ([b"id: 7\r\nevent: done\r\ndata: [DONE]\r\n\r\n"], "ok"),
        ([b"id: 7\nevent:message_stop\ndata: {}\n\n"], "ok"),
        ([b"event: message_stop\ndata: {}\n\n"], "ok"),
        ([b"event: response.completed\ndata: {}\n\n"], "ok"),
        ([b'data: "data: [DONE]"\n\n'], "cancelled"),
        ([b"data: [DONE]\n\n", b"data: more\n\n"], "cancelled"),
    ],
)
async def test_a_client_may_hang_up_at_the_last_event(sent, outcome, spec_version, seen):
    left = anyio.Event()

    async def chunks():
        for each in sent:
            yield each
        left.set()
        await anyio.wait_all_tasks_blocked()  # By then a listener has seen the client leave.

    async def receive():
        await left.wait()
        return {"type": "http.disconnect"}

    async def send(message):
        if left.is_set() and spec_version == "2.4":
            raise BrokenPipeError

    app = instrument(StreamingResponse(chunks(), media_type=SSE), exporters=[seen])
    with suppress(Exception):  # Starlette raises ClientDisconnect.
        await app(http_scope(asgi={"spec_version": spec_version}), receive, send)
    assert [(record.outcome, record.status) for record in seen.requests] == [(outcome, 200)]


@pytest.mark.parametrize(("fails", "outcome"), [(False, "ok"), (True, "error")])
async def test_a_reply_ends_with_its_last_announced_byte_but_keeps_what_follows(
    seen, clock, fails, outcome
):
    async def app(scope, receive, send):
        headers = [(b"content-length", b"2")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        with step("synthesize"):
            clock.advance(1)
            await send({"type": "http.response.body", "body": b"ok", "more_body": True})
        report_tokens(3)
        if fails:
            raise RuntimeError
        clock.advance(5)  # A middleware's closing message waits for its turn on the loop.
        await send({"type": "http.response.body"})

    with suppress(RuntimeError):
        await call(instrument(app, exporters=[seen], clock=clock))
    [record] = seen.requests
    assert (record.duration, record.outcome) == (1, outcome)
    assert (record.step_totals, record.tokens) == ({"synthesize": 1}, 3)

"""How our threads start, and what happens if they cannot."""

import threading
from contextvars import ContextVar
from functools import partial

import httpx
import pytest

from stepwatch import configure, instrument
from stepwatch._runtime import start_thread
from stepwatch._scrape.endpoint import MAX_SCRAPES
from support import answer, call, free_port


def test_a_thread_is_a_named_daemon_with_an_empty_context():
    variable, seen = ContextVar("variable", default="unset"), []
    variable.set("the request's")
    thread = start_thread("test", lambda default: seen.append(variable.get(default)), "empty")
    thread.join()
    assert (thread.name, thread.daemon, seen) == ("stepwatch-test", True, ["empty"])


def test_the_listener_answers_again_after_it_was_out_of_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    address = f"127.0.0.1:{free_port()}"
    with (
        configure(metrics_address=address),
        httpx.Client(base_url=f"http://{address}", timeout=30, trust_env=False) as client,
    ):
        with monkeypatch.context() as patched:
            patched.setattr(threading.Thread, "start", refuse)
            for _ in range(MAX_SCRAPES + 1):
                with pytest.raises(httpx.TransportError):
                    client.get("/metrics")
        assert client.get("/metrics").status_code == 200


@pytest.mark.anyio
async def test_a_scrape_and_the_shutdown_need_no_thread_under_gevent(monkeypatch):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            await answer(send)

    async def receive():
        return {"type": events.pop(0)}

    async def send(message):
        sent.append(message["type"])

    def never_runs(*arguments, **keywords):
        raise AssertionError("this would wait for ever")

    served, events, sent = instrument(app), ["lifespan.startup", "lifespan.shutdown"], []
    with monkeypatch.context() as patched:
        patched.setattr(threading, "get_ident", partial(threading.get_ident))
        patched.setattr("anyio.to_thread.run_sync", never_runs)
        assert b"stepwatch_requests_in_flight" in (await call(served, "GET", "/metrics")).body
        await served({"type": "lifespan"}, receive, send)
    assert sent == ["lifespan.startup.complete", "lifespan.shutdown.complete"]

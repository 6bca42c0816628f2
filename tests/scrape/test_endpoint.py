"""The three ways to serve a scrape, and start-up and shutdown."""

import gzip
import socket
import threading
from contextlib import asynccontextmanager

import anyio
import httpx
import pytest
from fastapi import APIRouter, FastAPI
from starlette.responses import PlainTextResponse

from stepwatch import StepwatchMiddleware, configure, instrument, request
from stepwatch.exporters import PrometheusExporter
from support import Scrape, answer, call, fetch, free_port, scrape

pytestmark = pytest.mark.anyio

COUNT = "stepwatch_request_duration_seconds_count"


async def ok(scope, receive, send):
    await answer(send)


async def lifespan(app, during=None):
    """Start an app and stop it. Returns its messages, and what it raised."""
    inbox, sent = ["lifespan.startup", "lifespan.shutdown"], []

    async def receive():
        if len(inbox) == 1 and during:
            await during()
        return {"type": inbox.pop(0)}

    async def send(message):
        sent.append(message)

    try:
        await app({"type": "lifespan", "state": {}}, receive, send)
    except Exception as error:
        return sent, error
    return sent, None


async def test_a_scrape_is_classic_text_and_is_not_traffic():
    app = instrument(ok)
    await call(app)
    for _ in range(2):
        reply = await call(app, path="/metrics", headers={"accept": "application/openmetrics-text"})
    assert reply.header("content-type") == ["text/plain; version=0.0.4; charset=utf-8"]
    page = Scrape(reply.body)
    assert (page.total(COUNT), page.series("stepwatch_requests_in_flight")[0][1]) == (1, 0)
    assert page.total("python_info") == 1


async def test_openmetrics_is_negotiated_with_exemplars():
    app = instrument(ok, exporters=[PrometheusExporter(exemplars=True)])
    accept = {"accept": "application/openmetrics-text;version=1.0.0,text/plain;q=0.5"}
    assert (await call(app, path="/metrics", headers=accept)).body.endswith(b"# EOF\n")
    assert b"# EOF" not in (await call(app, path="/metrics")).body


async def test_gzip_and_names():
    app, path = instrument(ok), "/metrics?name[]=python_info&name%5B%5D=stepwatch_requests_waiting"
    packed = await call(app, path=path, headers={"accept-encoding": "br, GZIP;q=0.5"})
    plain = await call(app, path=path, headers={"accept-encoding": "gzip;q=0"})
    assert packed.header("content-encoding") == ["gzip"]
    assert gzip.decompress(packed.body) == plain.body
    assert [each[0] for each in Scrape(plain.body).samples] == [
        "stepwatch_requests_waiting",
        "python_info",
    ]
    assert (await call(app, path="/metrics?name[]=%ff&&=")).status == 200


@pytest.mark.parametrize(
    ("header", "status"),
    [
        (b"Bearer secret", 200),
        (b"bearer secret", 200),
        (b"Bearer \xff", 401),
        (b"secret", 401),
        (b"", 401),
    ],
)
async def test_the_bearer_token(header, status):
    app = instrument(ok, metrics_token="secret\n")
    reply = await call(app, path="/metrics", headers={"authorization": header})
    assert (reply.status, b"stepwatch" in reply.body) == (status, status == 200)


async def test_the_path_can_move_or_go():
    moved, off = instrument(ok, metrics_path="/stats"), instrument(ok, metrics_path=None)
    assert b"# TYPE" in (await call(moved, path="/api/stats", root_path="/api")).body
    assert [(await call(app, path="/metrics")).body for app in (moved, off)] == [b"ok"] * 2


async def test_the_endpoint_can_be_mounted():
    recorder, app = configure(), FastAPI()
    app.add_route("/metrics", recorder.metrics_app)
    app = instrument(app, recorder=recorder, metrics_path=None)
    await call(app, path="/nope")
    await scrape(app)
    page = await scrape(app)
    assert (page.total(COUNT), page.total("stepwatch_requests_in_flight")) == (1, 0)


async def test_rendering_is_off_the_loop_and_ahead_of_the_apps_threads():
    class Spy:
        def collect(self):
            threads.append(threading.current_thread())
            return []

    threads, app = [], instrument(ok, exporters=[PrometheusExporter(registry=Spy())])
    limiter = anyio.to_thread.current_default_thread_limiter()
    for holder in range(int(limiter.total_tokens)):
        await limiter.acquire_on_behalf_of(holder)
    try:
        with anyio.fail_after(30):
            await scrape(app)
    finally:
        for holder in range(int(limiter.total_tokens)):
            limiter.release_on_behalf_of(holder)
    assert threads[0] is not threading.current_thread()


async def test_the_listener_answers_while_the_loop_is_blocked():
    address = f"127.0.0.1:{free_port()}"
    app = instrument(FastAPI(), metrics_address=address, metrics_token="t")

    async def during():
        assert (await call(app, path="/metrics")).status == 404
        # These calls block the loop.
        with httpx.Client(base_url=f"http://{address}", timeout=30, trust_env=False) as client:
            assert [client.get(path).status_code for path in ("/metrics", "/")] == [401, 404]
            reply = client.get("/metrics", headers={"authorization": "Bearer t"})
        assert (reply.headers["content-encoding"], Scrape(reply.text).total(COUNT)) == (
            "gzip",
            len(rounds),
        )

    rounds = []
    for _ in range(2):
        rounds.append(None)
        assert (await lifespan(app, during))[1] is None
        with pytest.raises(httpx.ConnectError):
            fetch(f"http://{address}/metrics")


def test_the_listener_on_a_unix_socket_with_no_app(tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "m"
    for _ in range(2):  # The second finds the first's socket file.
        with (
            configure(metrics_address=f"unix:{path}"),
            httpx.Client(transport=httpx.HTTPTransport(uds=str(path)), timeout=30) as client,
        ):
            with request():
                pass
            assert Scrape(client.get("http://localhost/metrics").text).total(COUNT) == 1


async def test_a_taken_address_fails_the_start_up():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        app = instrument(FastAPI(), metrics_address=taken.getsockname())
        with request():  # A warm-up, which must not raise, and must not hide the failure.
            pass
        [message], _ = await lifespan(app)
    assert message["type"] == "lifespan.startup.failed"
    assert "metrics_address: cannot listen" in message["message"]


async def test_lifespan_passes_through_and_closes_the_exporters_first():
    events = []

    class Closing:
        def on_request(self, record): ...

        def close(self):
            events.append("closed")

    @asynccontextmanager
    async def own(app):
        yield
        events.append("the app's shutdown")

    recorder = configure(exporters=[Closing()])
    first, second = (instrument(FastAPI(lifespan=own), recorder=recorder) for _ in range(2))
    sent, _ = await lifespan(first, lambda: lifespan(second))
    assert [each["type"] for each in sent] == [
        "lifespan.startup.complete",
        "lifespan.shutdown.complete",
    ]
    assert events == ["the app's shutdown", "the app's shutdown", "closed"]


def add_own_metrics(app):
    router = APIRouter()
    router.get("/metrics")(lambda: PlainTextResponse("log in", 401))
    app.include_router(router)
    return app


async def test_the_apps_own_metrics_route_is_never_taken_silently(caplog):
    with pytest.raises(ValueError, match=r"own /metrics.*metrics_path=None"):
        instrument(add_own_metrics(FastAPI()))

    @asynccontextmanager
    async def adding(app):
        yield add_own_metrics(app) and None

    as_middleware = add_own_metrics(FastAPI())
    as_middleware.add_middleware(StepwatchMiddleware)
    later = add_own_metrics(instrument(FastAPI()))
    for app in (later, instrument(FastAPI(lifespan=adding)), as_middleware):
        [message], error = await lifespan(app)
        assert (message["type"], type(error)) == ("lifespan.startup.failed", ValueError)
        assert "own /metrics" in message["message"]

    assert (await call(later, path="/metrics")).status == 401  # as a server with no lifespan finds
    assert "own /metrics" in caplog.text
    chosen = instrument(add_own_metrics(FastAPI()), metrics_path="/metrics")
    assert (await call(chosen, path="/metrics")).status == 200


async def test_bad_middleware_options_fail_the_start_up():
    app = FastAPI()
    app.add_middleware(StepwatchMiddleware, modelname="m")
    [message], _ = await lifespan(app)
    assert message["type"] == "lifespan.startup.failed"
    assert "Did you mean 'model_name'?" in message["message"]


async def test_an_app_whose_routes_cannot_be_read_gets_one_warning(caplog):
    await scrape(instrument(ok, metrics_path="/metrics"))
    assert not caplog.records
    app = instrument(ok)
    await scrape(app), await scrape(app)
    assert caplog.text.count("ours hides it") == 1


def test_a_users_exporter_is_closed_once():
    closed = []

    class Mine:
        def on_request(self, record): ...

        def close(self):
            closed.append(self)

    with configure(exporters=[Mine()]) as recorder:
        recorder.close()
    assert len(closed) == 1

"""Requests are recorded once whatever their ending, and the app sees what it would without us."""

import copy
import inspect
import uuid

import anyio
import pytest
from fastapi import BackgroundTasks, FastAPI, Request, WebSocket
from starlette.applications import Starlette
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Mount, Route

from stepwatch import (
    StepwatchMiddleware,
    current_request_id,
    instrument,
    step,
    timed_step,
)
from stepwatch.exporters import PrometheusExporter
from stepwatch.testing import sequential_ids
from support import Reply, answer, call, data_kept_by, http_scope, scrape

pytestmark = pytest.mark.anyio

PREDICT = "/v1/models/m:predict"
COUNT = "stepwatch_request_duration_seconds_count"


async def ok(scope, receive, send):
    await answer(send)


def watched(app, seen, **options):
    return instrument(app, exporters=[PrometheusExporter(), seen], **options)


async def test_the_whole_record_of_a_request(clock, seen):
    app = FastAPI()

    @app.post("/v2/models/{name}/versions/{version}/infer")
    async def infer(request: Request):
        clock.advance(1)
        await request.body()
        clock.advance(2)
        with step("predict"):
            clock.advance(4)
            with step("tokenize"):
                clock.advance(8)
        clock.advance(16)

    app = watched(app, seen, clock=clock, new_id=sequential_ids())
    await call(app, "POST", "/v2/models/bert/versions/2/infer", body=b"x")

    [record] = seen.requests
    assert (record.request_id, record.model_name, record.model_version) == ("req-1", "bert", "2")
    assert record.route == "/v2/models/{name}/versions/{version}/infer"
    assert (record.method, record.status, record.outcome) == ("POST", 200, "ok")
    assert (record.duration, record.body_read, record.before_steps) == (31, 1, 2)
    assert [(s.name, s.parent, s.start, s.duration) for s in record.steps] == [
        ("predict", None, 3, 12),
        ("tokenize", "predict", 7, 8),
    ]
    assert (record.step_totals, record.steps_span) == ({"predict": 12, "tokenize": 8}, 12)
    page = await scrape(app)
    assert page.total("ts_inference_latency_microseconds") == 30e6
    assert page.total("ts_queue_latency_microseconds") == 2e6
    with pytest.raises(AttributeError):
        record.duration = 0
    with pytest.raises(TypeError):
        record.labels["model_name"] = "other"


@pytest.mark.parametrize(
    "given",
    ["0af7651916cd43dd8448eb211c80319c", str(uuid.UUID(int=255)).upper(), "01ARZ3NDEKTSV4R"],
)
@pytest.mark.parametrize("name", ["x-request-id", "X-Request-Id"])
async def test_a_valid_id_is_kept(given, name):
    reply = await call(instrument(ok), headers={name: given})
    assert reply.header("x-request-id") == [given]


@pytest.mark.parametrize("given", [b"a" * 65536, b"a" * 129, b"a\x00b", b"a\n", b"\xff\xfe", b""])
async def test_a_bad_id_is_replaced_everywhere_and_never_logged(given, caplog):
    saw = []

    async def app(scope, receive, send):
        ids = [value.decode() for name, value in scope["headers"] if name == b"x-request-id"]
        saw.extend([*ids, scope["state"]["request_id"], current_request_id()])
        await answer(send)

    reply = await call(instrument(app), headers=[(b"x-request-id", given)] * 2)
    [fresh] = reply.header("x-request-id")
    assert (reply.status, saw, caplog.records) == (200, [fresh] * 3, [])
    assert str(uuid.UUID(fresh, version=4)) == fresh
    assert current_request_id() is None


async def test_new_ids_are_distinct_uuid4s():
    app = instrument(ok, request_id_header="X-Trace")
    ids = [(await call(app)).header("x-trace")[0] for _ in range(600)]
    assert len(set(ids)) == 600
    assert [str(uuid.UUID(each, version=4)) for each in ids] == ids


async def test_one_response_object_gets_one_id_each_time():
    response = PlainTextResponse("hi")
    before = list(response.raw_headers)
    app = instrument(response, new_id=sequential_ids())
    assert [(await call(app)).header("x-request-id") for _ in "ab"] == [["req-1"], ["req-2"]]
    assert response.raw_headers == before


async def test_an_id_that_the_app_puts_on_its_reply_stays():
    app = instrument(PlainTextResponse("hi", headers={"X-Request-Id": "the app's"}))
    assert (await call(app)).header("x-request-id") == ["the app's"]


async def test_a_handler_that_raises(seen):
    app, error = FastAPI(), RuntimeError("boom")
    app.add_exception_handler(Exception, lambda r, e: PlainTextResponse(current_request_id(), 500))

    @app.post(PREDICT)
    def fail():
        raise error

    reply = Reply()
    with pytest.raises(RuntimeError) as raised:
        await call(watched(app, seen), "POST", PREDICT, reply=reply)
    assert raised.value is error
    assert (reply.status, reply.header("x-request-id")) == (500, [reply.body.decode()])
    assert [(r.status, r.outcome) for r in seen.requests] == [(500, "error")]


async def test_an_app_that_never_replies_is_an_error(seen):
    async def app(scope, receive, send):
        pass

    await call(watched(app, seen))
    assert [(r.status, r.outcome) for r in seen.requests] == [(500, "error")]


async def test_cancelled_before_the_headers(seen):
    async def app(scope, receive, send):
        assert (await scrape(app)).total("stepwatch_requests_in_flight") == 1
        cancel.cancel()
        await anyio.sleep_forever()

    app = watched(app, seen)
    with anyio.CancelScope() as cancel:
        await call(app)
    assert [(r.status, r.outcome) for r in seen.requests] == [(499, "cancelled")]
    assert (await scrape(app)).total("stepwatch_requests_in_flight") == 0


async def gone():
    return {"type": "http.disconnect"}


async def discard(message):
    pass


async def test_the_app_sees_the_client_leave(seen):
    async def read(request):
        await request.body()

    app = watched(Starlette(routes=[Route("/", read)]), seen)
    with pytest.raises(
        Exception, match=r"^$"
    ):  # ClientDisconnect, which Starlette answers with 500
        await app(http_scope(), gone, discard)
    assert [(r.status, r.outcome) for r in seen.requests] == [(499, "cancelled")]


async def test_leaving_after_a_complete_reply_is_ok(seen):
    async def whole(scope, receive, send):
        await answer(send)
        await receive()

    async def announced(scope, receive, send):
        headers = [(b"Content-Length", b"2")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"ok", "more_body": True})
        await receive()

    for app in (whole, announced):
        await watched(app, seen)(http_scope(), gone, discard)
    assert [(r.outcome, r.first_chunk) for r in seen.requests] == [("ok", None)] * 2


async def test_a_send_that_fails_is_a_cancellation(seen):
    async def send(message):
        if message["type"] == "http.response.body":
            raise OSError

    with pytest.raises(OSError, match=r"^$"):
        await watched(ok, seen)(http_scope(), gone, send)
    assert [(r.status, r.outcome) for r in seen.requests] == [(200, "cancelled")]


async def test_a_background_task_is_outside_the_request_but_its_step_counts(clock, seen):
    app = FastAPI()

    @timed_step
    async def archive():
        assert (await scrape(app)).total("stepwatch_requests_in_flight") == 0
        clock.advance(2)

    @app.post(PREDICT)
    async def predict(tasks: BackgroundTasks):
        clock.advance(0.01)
        tasks.add_task(archive)

    app = watched(app, seen, clock=clock)
    await call(app, "POST", PREDICT, headers={"x-request-id": "a"})
    assert [(r.duration, r.steps) for r in seen.requests] == [(0.01, ())]
    [late] = seen.steps
    assert (late.duration, late.request_id, late.model_name) == (pytest.approx(2), "a", "m")


async def test_chunks_are_forwarded_one_by_one_and_not_kept():
    forwarded = 0

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        for made in range(200):
            assert forwarded == made + 1
            await send({"type": "http.response.body", "body": bytes(2**16), "more_body": True})
        assert data_kept_by(send) < 2**16
        await send({"type": "http.response.body"})

    async def send(message):
        nonlocal forwarded
        forwarded += 1

    await instrument(app)(http_scope(), gone, send)
    assert forwarded == 202


START = {"type": "http.response.start", "status": 200}


@pytest.mark.parametrize(
    "messages",
    [
        [START, {"type": "http.response.pathsend", "path": "/file"}],
        [{"type": "http.response.early_hint"}, START, {"type": "http.response.body"}],
        [
            {**START, "trailers": True},
            {"type": "http.response.body", "body": b"x"},
            {"type": "http.response.trailers", "headers": [], "more_trailers": True},
            {"type": "http.response.trailers", "headers": []},
        ],
    ],
)
async def test_a_request_ends_with_its_last_message(messages, clock, seen):
    async def app(scope, receive, send):
        for message in messages:
            clock.advance(1)
            await send(message)
        clock.advance(100)

    reply = await call(watched(app, seen, clock=clock))
    assert reply.messages[-1] is messages[-1]
    assert [(r.duration, r.outcome) for r in seen.requests] == [(len(messages), "ok")]


async def test_unknown_paths_and_methods_share_series():
    app = instrument(Starlette())
    for n in range(10_000):
        await call(app, f"METHOD{n}" if n % 2 else "GET", f"/{n}")
    page = await scrape(app)
    assert page.by(COUNT, "method", route="unmatched") == {"GET": 5000, "_other": 5000}
    assert len(page.series(COUNT)) == 2
    assert page.series("ts_inference_requests_total") == []


async def test_a_fault_in_finding_the_route_leaves_the_reply_alone(internal_errors):
    class Changed(Starlette):
        @property
        def routes(self):
            raise RuntimeError("as a new release of a framework might")

    async def app(scope, receive, send):
        scope.update(endpoint=app, router=Changed(), app=Changed())
        await answer(send)

    app = instrument(app)
    assert (await call(app)).body == b"ok"
    page = await scrape(app)
    assert page.by(COUNT, "route") == {"unmatched": 1}
    assert page.total("stepwatch_dropped_total", reason="internal_error") == 1
    internal_errors.clear()


async def test_parent_and_mounted_child_count_once_with_the_childs_model(seen):
    child = Starlette(routes=[Route(PREDICT, JSONResponse({}), methods=["POST"])])
    child = watched(child, seen, model_name="child")
    parent = watched(Starlette(routes=[Mount("/child", child)]), seen)
    reply = await call(parent, "POST", f"/child{PREDICT}")
    assert len(reply.header("x-request-id")) == 1
    assert [(r.route, r.model_name) for r in seen.requests] == [(f"/child{PREDICT}", "child")]


async def test_a_call_to_another_app_in_the_process_is_a_request_of_its_own(seen):
    inner = watched(ok, seen, new_id=lambda: "inner")

    async def outer(scope, receive, send):
        await call(inner)
        await answer(send, body=current_request_id().encode())

    assert (await call(watched(outer, seen, new_id=lambda: "outer"))).body == b"outer"
    assert [record.request_id for record in seen.requests] == ["inner", "outer"]


async def test_apps_built_in_one_process_keep_separate_counts():
    apps = [instrument(ok) for _ in range(3)]
    for times, app in enumerate(apps, 1):
        for _ in range(times):
            await call(app)
    assert [(await scrape(app)).total(COUNT) for app in apps] == [1, 2, 3]


async def test_an_exporter_that_raises_harms_nothing(seen, caplog):
    class Broken:
        def on_request(self, record):
            raise RuntimeError

    app = instrument(ok, exporters=[Broken(), PrometheusExporter(), seen])
    assert [(await call(app)).body for _ in range(5)] == [b"ok"] * 5
    assert len(caplog.records) == 1
    page = await scrape(app)
    assert (page.total(COUNT), len(seen.requests)) == (5, 5)
    assert page.total("stepwatch_dropped_total", reason="exporter_error") == 5


async def test_excluded_paths_pass_untouched():
    app = instrument(ok, exclude=["/health", "/static/*"])
    paths = ["/health", "/static/a.css", "/healthy"]
    assert [len((await call(app, path=p)).header("x-request-id")) for p in paths] == [0, 0, 1]
    await call(app, path="/api/health", root_path="/api")
    assert (await scrape(app)).total(COUNT) == 1


async def test_server_timing_holds_the_requests_own_steps(clock):
    async def app(scope, receive, send):
        for name in ("predict", 'a,"b\r\n', "predict", "分词", "推理"):
            with step(name):
                clock.advance(0.002)
        await answer(send)

    assert (await call(instrument(app))).header("server-timing") == []
    timed = instrument(app, server_timing=True, clock=clock)
    for _ in range(2):
        assert (await call(timed)).header("server-timing") == [
            'predict;dur=4.000, a__b__;dur=2.000;desc="a%2C%22b%0D%0A", '
            '__;dur=2.000;desc="%E5%88%86%E8%AF%8D", ___;dur=2.000;desc="%E6%8E%A8%E7%90%86"'
        ]


async def test_a_websocket_has_an_id_and_its_steps_count_at_once(seen):
    app = FastAPI()

    @app.websocket("/ws")
    async def talk(socket: WebSocket):
        await socket.accept()
        with step("predict"):
            pass
        assert [(s.name, s.request_id) for s in seen.steps] == [("predict", "req-1")]
        assert (await scrape(app)).total("stepwatch_requests_in_flight") == 0

    app, sent = watched(app, seen, new_id=sequential_ids()), []
    scope = {**http_scope(path="/ws"), "type": "websocket"}
    del scope["method"]

    async def receive():
        return {"type": "websocket.connect"}

    async def send(message):
        sent.append(message)

    await app(scope, receive, send)
    assert sent[0]["headers"] == [(b"x-request-id", b"req-1")]
    assert seen.requests == []


async def test_the_result_forwards_attributes_and_can_be_copied():
    app = instrument(FastAPI())
    app.state.answer = 42
    app.get("/late")(lambda: app.state.answer)
    assert isinstance(app, FastAPI)
    assert inspect.iscoroutinefunction(app.__call__)
    for each in (app, copy.copy(app)):
        assert (await call(each, path="/late")).body == b"42"
    assert (await scrape(app)).by(COUNT, "route") == {"/late": 2}
    assert (await call(copy.deepcopy(instrument(ok)))).header("x-request-id")


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # On trio, old Starlette warns of its own.
async def test_as_middleware_around_base_http_middleware(seen, anyio_backend):
    app = FastAPI()
    app.post("/score")(timed_step("predict")(lambda: "done"))
    app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, go_on: go_on(request))
    app.add_middleware(StepwatchMiddleware, exporters=[seen], model_name="m")
    reply = await call(app, "POST", "/score")
    [record] = seen.requests
    assert reply.header("x-request-id") == [record.request_id]
    assert (record.route, record.model_name, record.first_chunk) == ("/score", "m", None)
    assert [each.name for each in record.steps] == ["predict"]


async def test_http2_streams_that_share_a_state_keep_their_own_ids():
    scopes, shared = [], {"pool": "theirs"}

    async def app(scope, receive, send):
        scopes.append(scope)
        await answer(send)

    app = instrument(app, new_id=sequential_ids())
    for _ in range(2):
        await call(app, http_version="2", state=shared)
    assert [scope["state"] for scope in scopes] == [
        {"pool": "theirs", "request_id": f"req-{n}"} for n in (1, 2)
    ]


@pytest.mark.parametrize("new_id", [uuid.uuid4, lambda: "a\nb", lambda: "a "])
async def test_whatever_new_id_returns_the_header_is_valid(new_id):
    reply = await call(instrument(ok, new_id=new_id))
    assert uuid.UUID(reply.header("x-request-id")[0]).version == 4


@pytest.mark.parametrize("own_reply_header", [[], [(b"X-Amzn-Trace-Id", b"the-apps")]])
async def test_a_header_that_others_own_is_left_as_it_is(own_reply_header):
    given, saw = [(b"x-amzn-trace-id", b"Root=1-" + b"a" * 129), (b"x-amzn-trace-id", b"2")], []

    async def app(scope, receive, send):
        saw.extend([scope["headers"], current_request_id()])
        await answer(send, headers=own_reply_header)

    reply = await call(instrument(app, request_id_header="x-amzn-trace-id"), headers=given)
    assert saw[0] == given
    assert len(saw[1]) == 36
    assert reply.header("x-amzn-trace-id") == ["the-apps" if own_reply_header else saw[1]]

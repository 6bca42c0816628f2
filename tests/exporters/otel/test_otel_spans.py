"""Each step is one span, in its request's trace, and current exactly while its code runs."""

import asyncio
import contextvars
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import anyio
import pytest
from opentelemetry import baggage, context, propagate, trace
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.sampling import (
    ALWAYS_OFF,
    Decision,
    ParentBasedTraceIdRatio,
    StaticSampler,
    TraceIdRatioBased,
)
from opentelemetry.trace import StatusCode
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.responses import Response, StreamingResponse
from starlette.routing import Mount, Route

from stepwatch import (
    DimensionSchema,
    batch,
    enqueue,
    instrument,
    mark_failed,
    request,
    set_model,
    step,
    timed_step,
)
from stepwatch.exporters import OpenTelemetryExporter
from stepwatch.testing import sequential_ids
from support import answer, call, eventually, http_scope

pytestmark = pytest.mark.anyio

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
INBOUND = {"traceparent": f"00-{TRACE}-{CALLER}-01"}


@timed_step
def predict():
    pass


async def predicting(scope, receive, send):
    predict()
    await answer(send)


def routed(endpoint, path="/run"):
    return Starlette(routes=[Route(path, endpoint, methods=["POST"])])


def current_name():
    return getattr(trace.get_current_span(), "name", None)


async def test_the_server_span_is_backdated_and_continues_the_callers_trace(sdk, clock, seen):
    async def endpoint(request):
        clock.advance(30)
        with step("predict"), sdk.tracer.start_as_current_span("query"), step("inner"):
            pass
        with step("postprocess"):
            return Response()

    schema = DimensionSchema(model_name="resnet", hostname="h")
    app = sdk.instrument(routed(endpoint, "/run/{x}"), seen, schema=schema, clock=clock)
    await call(app, "POST", "/run/7", headers={**INBOUND, "x-request-id": "abc"})

    (server,) = sdk.servers
    common = {"request_id": "abc", "model_name": "resnet", "model_version": "default"}
    assert dict(sdk.span("predict").attributes) == {**common, "hostname": "h"}
    assert dict(server.attributes) == {
        **common,
        "hostname": "h",
        "outcome": "ok",
        "http.request.method": "POST",
        "http.route": "/run/{x}",
        "http.response.status_code": 200,
        "url.path": "/run/7",
        "url.scheme": "http",
    }
    assert sdk.ancestors(sdk.span("inner")) == ["query", "predict", "POST /run/{x}"]
    assert sdk.ancestors(sdk.span("postprocess")) == ["POST /run/{x}"]
    assert (server.context.trace_id, server.parent.span_id) == (int(TRACE, 16), int(CALLER, 16))
    assert seen.requests[0].trace_id == TRACE
    assert sdk.span("predict").start_time - server.start_time >= 30e9
    assert sdk.span("predict").end_time <= sdk.span("postprocess").start_time
    assert sdk.span("postprocess").end_time <= server.end_time
    assert not context.get_current()


async def test_a_request_with_no_step_has_no_span(sdk):
    await call(sdk.instrument(routed(lambda request: Response())), "POST", "/run")
    assert sdk.spans == ()
    assert sdk.count("stepwatch.request.duration") == 1


@pytest.mark.parametrize("value", [b"", b"00-zz", b"\xff\xfe", b"00-" + b"0" * 32 + b"-1-01"])
async def test_a_bad_traceparent_starts_a_new_trace(sdk, value):
    await call(sdk.instrument(predicting), headers=[(b"traceparent", value)])
    assert sdk.servers[0].parent is None
    assert sdk.ancestors(sdk.span("predict")) == ["GET"]


async def test_made_up_methods_and_paths_stay_out_of_span_names(sdk):
    await call(sdk.instrument(predicting), "BREW", "/" + "x" * 5000)
    attributes = sdk.span("HTTP").attributes
    assert (attributes["http.request.method"], len(attributes["url.path"])) == ("_OTHER", 2048)
    assert attributes["http.request.method_original"] == "BREW"


@pytest.mark.parametrize(
    ("path", "raw_path", "expected"),
    [
        ("/a/b c", b"/a%2fb%20c", "/a%2fb%20c"),
        ("/run", b"/run?key=secret", "/run"),
        ("/é\x1b", b"/\xc3\xa9\x1b", "/%C3%A9%1B"),
        ("/é 1%:predict", None, "/%C3%A9%201%25:predict"),
    ],
)
async def test_the_path_is_as_sent_and_has_no_query(sdk, path, raw_path, expected):
    await call(sdk.instrument(predicting), "GET", f"{path}?key=secret", raw_path=raw_path)
    assert sdk.servers[0].attributes["url.path"] == expected
    assert "secret" not in sdk.servers[0].to_json()


async def test_baggage_reaches_every_step_beside_the_apps_own_context(sdk):
    found = []

    async def app(scope, receive, send):
        token = context.attach(context.set_value("own", 1))
        for _ in range(2):
            with step("predict"):
                found.append((baggage.get_baggage("tenant"), context.get_value("own")))
        context.detach(token)
        await answer(send)

    await call(sdk.instrument(app), headers={"Baggage": "tenant=acme"})
    assert found == [("acme", 1)] * 2


async def test_a_trace_that_is_not_sampled_is_still_counted(sdk, seen):
    await call(sdk.instrument(predicting, seen), headers={"traceparent": f"00-{TRACE}-{CALLER}-00"})
    assert sdk.spans == ()
    assert (sdk.count("stepwatch.step.duration"), seen.requests[0].trace_id) == (1, TRACE)


async def test_a_model_that_is_named_or_admitted_late_reaches_earlier_spans(sdk):
    async def app(scope, receive, send):
        predict()
        with step("embed", model_name="own"):
            pass
        if scope["path"] == "/late":
            set_model("bert", 2)
        await answer(send, 404 if "madeup" in scope["path"] else 200)

    app = sdk.instrument(app)
    for path in ("/late", "/v1/models/resnet:predict", "/v1/models/madeup:predict"):
        await call(app, "POST", path)
    for spans in (sdk.named("predict"), sdk.servers):
        assert [span.attributes["model_name"] for span in spans] == ["bert", "resnet", "own"]
    assert {span.attributes["model_name"] for span in sdk.named("embed")} == {"own"}


async def test_a_failure_marks_the_step_and_the_request_without_its_message(sdk):
    async def endpoint(request):
        with step("predict"):
            raise KeyError("a patient's name")

    with pytest.raises(KeyError):
        await call(sdk.instrument(routed(endpoint)), "POST", "/run")
    errors = [(span.status.status_code, span.attributes["error.type"]) for span in sdk.spans]
    assert errors == [(StatusCode.ERROR, "KeyError"), (StatusCode.ERROR, "500")]
    assert not any("patient" in span.to_json() for span in sdk.spans)


@pytest.mark.parametrize(("status", "error"), [(422, None), (200, "_OTHER")])
async def test_only_the_servers_own_failures_are_errors(sdk, status, error):
    async def app(scope, receive, send):
        predict()
        if error:
            mark_failed()
        await answer(send, status)

    await call(sdk.instrument(app))
    assert sdk.servers[0].attributes.get("error.type") == error
    assert sdk.servers[0].status.is_ok is (error is None)


async def test_a_cancelled_request_ends_its_spans_with_no_error(sdk):
    async def app(scope, receive, send):
        with step("predict"):
            cancel.cancel()
            await anyio.sleep_forever()

    with anyio.CancelScope() as cancel:
        await call(sdk.instrument(app))
    assert [span.status.status_code for span in sdk.spans] == [StatusCode.UNSET] * 2
    assert sdk.servers[0].attributes["outcome"] == "cancelled"
    assert "http.response.status_code" not in sdk.servers[0].attributes


def test_a_generator_is_current_only_while_it_runs(sdk, clock):
    @timed_step
    def generate():
        clock.advance(1)
        yield current_name()
        with sdk.tracer.start_as_current_span("own"), step("block"):
            yield current_name()
            yield current_name()
        yield current_name()

    sdk.configure(clock=clock)
    names = []
    with request(), sdk.tracer.start_as_current_span("consumer"):
        for inside in generate():
            names.append((inside, current_name()))
            clock.advance(10)
            predict()
    assert names == [(name, "consumer") for name in ("generate", "block", "block", "generate")]
    assert sdk.ancestors(sdk.span("block")) == ["own", "generate", "consumer"]
    assert [sdk.ancestors(span) for span in sdk.named("predict")] == [["consumer"]] * 4
    assert sdk.span("generate").attributes["own_seconds"] == 1


async def test_a_sync_generator_may_get_a_new_thread_and_context_for_each_item(sdk):
    @timed_step
    def generate():
        with step("block"):
            yield current_name()
            yield current_name()
        yield current_name()

    app = sdk.instrument(routed(lambda request: StreamingResponse(generate())))
    assert (await call(app, "POST", "/run")).body == b"blockblockgenerate"
    assert sdk.ancestors(sdk.span("block")) == ["generate", "POST /run"]


async def test_an_async_generator_may_be_closed_in_another_task(sdk):
    @timed_step
    async def generate():
        try:
            yield
        finally:
            names.append(current_name())

    async def close(items):
        with sdk.tracer.start_as_current_span("closer"):
            await items.aclose()
            names.append(current_name())

    sdk.configure()
    names, items = [], generate()
    await anext(items)
    names.append(current_name())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(close, items)
    assert names == [None, "generate", "closer"]
    assert sdk.span("generate").status.status_code is StatusCode.UNSET


async def test_a_plain_function_that_returns_a_coroutine(sdk):
    async def work():
        return current_name()

    sdk.configure()
    pending = timed_step("predict")(lambda: work())()
    assert (current_name(), await pending, current_name()) == (None, "predict", None)
    assert len(sdk.spans) == 1


def test_closing_an_abandoned_coroutine_leaves_the_closers_span_current(sdk):
    class Pause:
        def __await__(self):
            yield

    @timed_step
    async def abandoned():
        await Pause()

    sdk.configure()
    coroutine = abandoned()
    contextvars.copy_context().run(coroutine.send, None)
    with step("closer"):
        coroutine.close()
        assert current_name() == "closer"
    assert [span.name for span in sdk.spans] == ["abandoned", "closer"]


def test_the_garbage_collector_never_enters_the_sdk(sdk):
    """It can run while its thread holds one of the SDK's locks."""
    depths = []

    class Collecting(SpanProcessor):
        depth = 0

        def on_end(self, span):
            depths.append(self.depth)
            self.depth += 1
            cycle.clear()
            gc.collect()
            during.append(sdk.count("stepwatch.step.duration", step="generate"))
            self.depth -= 1

    @timed_step
    def generate():
        yield

    sdk.configure()
    sdk.tracers.add_span_processor(Collecting())
    cycle, during = [[generate()]], []
    cycle[0].append(cycle[0])
    next(cycle[0][0])
    predict()
    assert (depths, during[0]) == ([0, 0], 0)
    assert sdk.count("stepwatch.step.duration", step="generate") == len(sdk.named("generate")) == 1


def test_thousands_of_abandoned_generators_are_all_recorded(sdk):
    @timed_step
    def generate():
        yield

    recorder = sdk.configure()
    cycle = [generate() for _ in range(2000)]
    list(map(next, cycle))
    cycle.append(cycle)
    del cycle
    gc.collect()
    recorder.close()
    assert sdk.count("stepwatch.step.duration") == len(sdk.spans) == 2000


async def test_first_steps_on_several_threads_share_one_server_span(sdk):
    class Slow(SpanProcessor):
        def on_start(self, span, parent_context=None):
            threading.Event().wait(0.02)

    def work():
        together.wait(10)
        predict()

    async def app(scope, receive, send):
        async with anyio.create_task_group() as tasks:
            for _ in range(8):
                tasks.start_soon(anyio.to_thread.run_sync, work)
        await answer(send)

    together = threading.Barrier(8)
    sdk.tracers.add_span_processor(Slow())
    await call(sdk.instrument(app))
    assert len(sdk.servers) == 1
    assert [sdk.ancestors(span) for span in sdk.named("predict")] == [["GET"]] * 8


async def test_concurrent_requests_keep_to_their_own_traces(sdk):
    async def app(scope, receive, send):
        for name in ("preprocess", "predict"):
            with step(name):
                await anyio.sleep(0.001)
        await answer(send)

    app = sdk.instrument(app)
    async with anyio.create_task_group() as tasks:
        for _ in range(20):
            tasks.start_soon(call, app)
    pairs = {(span.context.trace_id, span.attributes["request_id"]) for span in sdk.spans}
    assert (len(sdk.spans), len(pairs), len({trace_id for trace_id, _ in pairs})) == (60, 20, 20)


def test_a_step_in_a_bare_thread_pool_belongs_to_no_request(sdk):
    sdk.configure()
    with request(), step("outer"), ThreadPoolExecutor() as pool:
        pool.submit(predict).result()
    assert sdk.span("predict").parent is None
    assert "request_id" not in sdk.span("predict").attributes


@pytest.mark.parametrize("first", [True, False])
async def test_steps_of_a_background_task_follow_the_ended_server_span(sdk, first):
    async def endpoint(request):
        if not first:
            with step("preprocess"):
                pass
        return Response(background=BackgroundTask(lambda: [predict(), predict()]))

    await call(sdk.instrument(routed(endpoint)), "POST", "/run")
    (server,) = sdk.servers
    assert [sdk.ancestors(span) for span in sdk.named("predict")] == [["POST /run"]] * 2
    assert server.start_time < server.end_time < sdk.named("predict")[0].start_time


def test_a_task_that_outlives_its_request_starts_traces_of_its_own(sdk):
    sdk.configure()
    with request(), step("starter"):
        inherited = contextvars.copy_context()
    inherited.run(predict)
    assert sdk.span("predict").parent is None


@pytest.mark.parametrize("headers", [{}, INBOUND])
def test_an_earlier_requests_span_that_leaked_is_not_a_parent(sdk, headers):
    """A server can hand the next request on a connection the context of the last one."""

    async def app(scope, receive, send):
        predict()
        predict()
        await answer(send)

    with sdk.tracer.start_as_current_span("earlier", propagate.extract(headers)):
        leaked = contextvars.copy_context()
    leaked.run(asyncio.run, call(sdk.instrument(app), headers=headers))
    assert [sdk.ancestors(span) for span in sdk.named("predict")] == [["GET"]] * 2


def test_a_leaked_step_is_known_to_be_over_even_if_it_was_not_sampled(make_sdk, seen):
    sdk = make_sdk(sampler=ALWAYS_OFF)
    app = sdk.instrument(predicting, seen)
    with request(), step("earlier"):
        leaked = contextvars.copy_context()
    leaked.run(asyncio.run, call(app))
    assert len({record.trace_id for record in seen.requests} - {None}) == 2


def test_a_step_stays_in_its_requests_trace(sdk):
    sdk.configure()
    with request():
        with step("first"):
            pass
        with sdk.tracer.start_as_current_span("another trace"):
            predict()
    assert sdk.ancestors(sdk.span("predict")) == ["request"]


def test_a_request_block_continues_a_context_that_the_app_extracted(sdk):
    sdk.configure()
    token = context.attach(propagate.extract(INBOUND))
    with request("job-1", model_name="bert"):
        predict()
    context.detach(token)
    (server,) = sdk.servers
    assert (server.parent.span_id, server.attributes["request_id"]) == (int(CALLER, 16), "job-1")
    assert sdk.ancestors(sdk.span("predict")) == ["request"]


@pytest.mark.parametrize("headers", [{}, INBOUND])
async def test_a_websockets_steps_end_at_once_and_it_has_no_server_span(sdk, headers):
    async def app(scope, receive, send):
        with step("message"):
            predict()
        assert sdk.ancestors(sdk.span("predict")) == ["message"]

    scope = http_scope(headers=headers, type="websocket")
    del scope["method"]
    await sdk.instrument(app, new_id=sequential_ids())(scope, None, None)
    assert [span.attributes["request_id"] for span in sdk.spans] == ["req-1"] * 2
    assert (sdk.span("message").context.trace_id == int(TRACE, 16)) is bool(headers)


@pytest.mark.usefixtures("no_maintenance")
def test_only_a_bounded_number_of_spans_wait_for_the_request(sdk):
    sdk.configure()
    with request():
        for _ in range(1000):
            predict()
        assert len(sdk.spans) == 1000 - 32
    assert len(sdk.named("predict")) == sdk.count("stepwatch.step.duration") == 1000


async def test_spans_end_when_a_request_turns_out_to_be_excluded(sdk):
    def authenticating(app):
        async def middleware(scope, receive, send):
            with step("authenticate"):
                pass
            await app(scope, receive, send)

        return middleware

    inner = instrument(predicting, exporters=[], exclude=["/health"])
    outer = Starlette(routes=[Mount("/inner", inner)], middleware=[Middleware(authenticating)])
    await call(sdk.instrument(outer), "GET", "/inner/health")
    assert sdk.ancestors(sdk.span("authenticate")) == ["GET"]


async def test_a_batch_is_under_its_first_request_and_links_to_them_all(sdk, seen):
    tickets, done = [], anyio.Event()

    async def app(scope, receive, send):
        tickets.append(enqueue())
        if len(tickets) == 3:
            with step("dispatch"), batch(tickets):
                predict()
            done.set()
        await done.wait()
        await answer(send)

    app = sdk.instrument(app, seen, model_name="resnet", new_id=sequential_ids())
    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(call, app)

    span = sdk.span("batch")
    servers = {server.attributes["request_id"]: server.context for server in sdk.servers}
    assert {link.attributes["request_id"]: link.context for link in span.links} == servers
    assert [[link.context for link in each.links] for each in sdk.servers] == [[span.context]] * 3
    assert span.parent == servers["req-1"]
    assert sdk.ancestors(sdk.span("predict")) == ["batch", "GET"]
    for each in (span, sdk.span("predict")):
        assert each.attributes["request_ids"] == ("req-1", "req-2", "req-3")
        assert each.attributes["model_name"] == "resnet"
    assert all(int(r.trace_id, 16) == servers[r.request_id].trace_id for r in seen.requests)
    assert sdk.count("stepwatch.step.duration", step="predict") == 1
    assert [(p.count, p.sum) for p in sdk.points("stepwatch.batch.size")] == [(1, 3)]


@pytest.mark.parametrize("sampler", [ParentBasedTraceIdRatio, TraceIdRatioBased])
def test_a_batch_is_kept_exactly_when_one_of_its_requests_is(make_sdk, sampler):
    sdk = make_sdk(sampler=sampler(0.2))
    sdk.configure()
    batches = [tuple(f"{number}-{member}" for member in range(3)) for number in range(100)]
    for ids in batches:
        tickets = []
        for each in ids:
            with request(each):
                tickets.append(enqueue())
        with batch(tickets):
            predict()
    kept = {server.attributes["request_id"]: server.context for server in sdk.servers}
    expected = [ids for ids in batches if kept.keys() & ids]
    assert 0 < len(expected) < len(batches)
    for name in ("batch", "predict"):
        assert [span.attributes["request_ids"] for span in sdk.named(name)] == expected
    for span, ids in zip(sdk.named("batch"), expected, strict=True):
        assert [link.context for link in span.links] == [kept[each] for each in ids if each in kept]


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.usefixtures("no_maintenance")
def test_a_long_request_keeps_few_of_the_sdks_spans_alive(sdk, batched):
    started = weakref.WeakSet()

    class Watching(SpanProcessor):
        def on_start(self, span, parent_context=None):
            started.add(span)

    sdk.tracers.add_span_processor(Watching())
    sdk.configure()
    with request():
        for _ in range(300):
            with batch([enqueue()]) if batched else nullcontext():
                predict()
        gc.collect()
        assert len(started) == (1 if batched else 1 + 32)
    assert len(sdk.named("predict")) == 300


def test_a_failed_batch_of_requests_that_have_left(sdk):
    sdk.configure()
    with request(model_name="bert"):
        ticket = enqueue()
    with pytest.raises(MemoryError), batch([ticket]):
        raise MemoryError
    span = sdk.span("batch")
    assert (span.attributes["error.type"], span.attributes["model_name"]) == ("MemoryError", "bert")
    assert [link.context for link in span.links] == [sdk.span("request").context]
    assert current_name() is None


async def test_a_sampler_that_raises_harms_no_reply_and_no_metric(make_sdk, complaints):
    class Broken(StaticSampler):
        def should_sample(self, *args, **kwargs):
            raise RuntimeError("broken")

    sdk = make_sdk(sampler=Broken(Decision.DROP))
    assert (await call(sdk.instrument(predicting))).status == 200
    assert sdk.count("stepwatch.step.duration") == 1
    assert sdk.value("stepwatch.dropped", reason="exporter_error") == 1
    assert "RuntimeError: broken" in eventually(lambda: complaints and complaints.pop())
    assert current_name() is None


async def test_a_subclass_gets_records_and_still_makes_spans(sdk, seen):
    class Mine(OpenTelemetryExporter):
        def on_request(self, record):
            super().on_request(record)
            seen.on_request(record)

    await call(instrument(predicting, exporters=[Mine(**sdk.providers)]))
    assert [each.name for each in seen.requests[0].steps] == ["predict"]
    assert (len(sdk.spans), sdk.count("stepwatch.step.duration")) == (2, 1)

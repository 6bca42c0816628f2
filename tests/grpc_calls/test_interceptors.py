"""What a client of a real gRPC server gets, beside what is recorded."""

import asyncio
import json
import logging
import queue
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import grpc
import pytest
from grpc import StatusCode
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from stepwatch import RequestIdFilter, configure, current_request_id, request_id_headers, step
from stepwatch._capture.current import current_requests
from stepwatch.exporters import OpenTelemetryExporter
from stepwatch.grpc import AioServerInterceptor, ServerInterceptor
from support import eventually

pytestmark = pytest.mark.server

METHOD = "/shop.Ranker/Rank"
INFER = "/inference.GRPCInferenceService/ModelInfer"
KINDS = ["unary_unary", "unary_stream", "stream_unary", "stream_stream"]
only_threads = pytest.mark.parametrize("style", ["threads"])
only_asyncio = pytest.mark.parametrize("style", ["asyncio"])


def handler(style, work, kind="unary_unary", *codecs):
    """Return a handler that replies with `work(messages, context)`, and twice if it streams."""
    reads_a_stream, writes_a_stream = (part == "stream" for part in kind.split("_"))

    def plain(argument, context):
        with step("predict"):
            return work(list(argument) if reads_a_stream else [argument], context)

    def generator(argument, context):
        yield from [plain(argument, context)] * 2

    async def coroutine(argument, context):
        with step("predict"):
            messages = [each async for each in argument] if reads_a_stream else [argument]
            result = work(messages, context)
            return await result if hasattr(result, "__await__") else result

    async def async_generator(argument, context):
        for reply in [await coroutine(argument, context)] * 2:
            yield reply

    functions = (coroutine, async_generator) if style == "asyncio" else (plain, generator)
    return getattr(grpc, f"{kind}_rpc_method_handler")(functions[writes_a_stream], *codecs)


def begin(channel, kind="unary_unary", message=b"abc", method=METHOD, timeout=30, **options):
    stub = getattr(channel, kind)(method)
    argument = iter([message] * 3) if kind.startswith("stream") else message
    return getattr(stub, "future", stub)(argument, timeout, **options)


def records(seen, count=1):
    eventually(lambda: len(seen.requests) >= count)
    assert len(seen.requests) == count
    return seen.requests


def ending(record):
    return record.status, record.outcome


@pytest.mark.parametrize("kind", KINDS)
def test_a_call_is_a_request(serve, style, seen, clock, kind):
    def work(messages, context):
        clock.advance(2)
        return current_request_id().encode()

    def slowly(message):
        clock.advance(0.25)
        return message

    channel = serve({METHOD: handler(style, work, kind, None, slowly)}, clock=clock, model_name="m")
    call = begin(channel, kind, metadata=[("x-request-id", "mine"), ("blob-bin", b"\xff")])
    streams = kind.endswith("stream")
    assert (list(call) if streams else [call.result()]) == [b"mine"] * (1 + streams)
    assert list(call.trailing_metadata()) == [("x-request-id", "mine")]

    [record] = records(seen)
    assert (record.method, record.route, *ending(record)) == ("GRPC", METHOD, 200, "ok")
    assert (record.request_id, record.labels["model_name"]) == ("mine", "m")
    assert record.step_totals == {"predict": 2}
    assert record.duration == (2.5 if streams else 2.25)
    assert record.first_chunk == (2.25 if streams else None)
    assert record.request_bytes == (9 if kind.startswith("stream") else 3)
    assert record.reply_bytes == 4 * (1 + streams)


def test_a_stream_from_the_client_shows_progress_while_it_is_open(serve, style):
    """The count of its bytes is what keeps it from being called stuck."""

    def work(messages, context):
        return str(current_requests()[0].request_bytes).encode()

    channel = serve({METHOD: handler(style, work, "stream_unary")})
    assert begin(channel, "stream_unary").result() == b"9"


@pytest.mark.parametrize(
    ("fails", "expected"),
    [
        (None, (200, "ok", 4_000_004)),
        ("handler", (500, "error", 4_000_004)),
        ("encoder", (500, "error", 4_000_000)),
    ],
)
@pytest.mark.parametrize("style", ["threads", "asyncio with plain handlers"])
def test_the_last_reply_counts_when_the_one_before_is_slow_to_send(
    serve, seen, clock, fails, expected
):
    def rank(message, context):
        yield bytes(4_000_000)
        yield b"last"
        if fails == "handler":
            raise ValueError

    def encode(message):
        clock.advance(0.25)
        if fails == "encoder" and message == b"last":
            raise ValueError
        return message

    channel = serve({METHOD: grpc.unary_stream_rpc_method_handler(rank, None, encode)}, clock=clock)
    with suppress(grpc.RpcError):
        list(begin(channel, "unary_stream"))
    [record] = records(seen)
    assert (*ending(record), record.reply_bytes, record.duration) == (*expected, 0.5)


@pytest.mark.parametrize("given", [None, "has spaces", "x" * 129])
def test_an_id_that_is_missing_or_bad_is_replaced(serve, style, seen, given):
    channel = serve({METHOD: handler(style, lambda *_: b"")}, key="Trace", new_id=lambda: "new")
    call = begin(channel, metadata=given and [("trace", given)])
    assert list(call.trailing_metadata()) == [("trace", "new")]
    assert records(seen)[0].request_id == "new"


def test_the_id_goes_on_under_the_servers_key(serve, style):
    work = handler(style, lambda *_: json.dumps(request_id_headers()).encode())
    call = begin(serve({METHOD: work}, key="trace"), metadata=[("trace", "mine")])
    assert json.loads(call.result()) == {"trace": "mine"}


def test_an_id_that_grpc_cannot_send_fails_no_call(serve, style, seen):
    call = begin(serve({METHOD: handler(style, lambda *_: b"ok")}, new_id=lambda: "né"))
    assert (call.result(), list(call.trailing_metadata())) == (b"ok", [])


def test_the_handlers_own_metadata_is_kept(serve, style):
    def work(messages, context):
        context.set_trailing_metadata([("cost", "3")])
        return context.send_initial_metadata((("early", "1"),)) or b""

    call = begin(serve({METHOD: handler(style, work, "unary_unary", None, lambda _: b"")}))
    assert list(call.initial_metadata()) == [("early", "1")]
    assert [key for key, _ in call.trailing_metadata()] == ["cost", "x-request-id"]


@pytest.mark.parametrize("kind", ["unary_unary", "stream_stream"])
@pytest.mark.parametrize("how", ["abort", "set_code"])
def test_the_code_decides_the_outcome(serve, style, seen, kind, how):
    expected = {
        "INVALID_ARGUMENT": (400, "client_error"),
        "RESOURCE_EXHAUSTED": (429, "client_error"),
        "CANCELLED": (499, "cancelled"),
        "UNAVAILABLE": (503, "error"),
        "DEADLINE_EXCEEDED": (504, "error"),
    }

    def work(messages, context):
        code = StatusCode[messages[0].decode()]
        return (context.abort(code, "why") if how == "abort" else context.set_code(code)) or b""

    channel = serve({METHOD: handler(style, work, kind)})
    for count, (name, wanted) in enumerate(expected.items(), 1):
        call = begin(channel, kind, name.encode())
        if kind == "stream_stream":
            with pytest.raises(grpc.RpcError):
                list(call)
        record = records(seen, count)[-1]
        assert (call.code().name, ending(record)) == (name, wanted)
        assert dict(call.trailing_metadata()) == {"x-request-id": record.request_id}
    if how == "abort" and style != "asyncio with plain handlers":  # There, it does not raise.
        assert [bool(each.error_type) for each in seen.steps] == [False] * 3 + [True] * 2


@pytest.mark.parametrize("style", ["asyncio with plain handlers"])
def test_a_handler_that_goes_on_after_its_abort_keeps_the_code(serve, seen):
    def rank(message, context):
        with suppress(grpc.aio.AbortError):
            context.abort(StatusCode.NOT_FOUND, "why")
        yield b"too late"
        eventually(lambda: seen.requests)

    call = begin(serve({METHOD: grpc.unary_stream_rpc_method_handler(rank)}), "unary_stream")
    assert call.code() is StatusCode.NOT_FOUND
    assert ending(records(seen)[0]) == (404, "client_error")


@pytest.mark.parametrize(
    ("style", "how"),
    [("threads", "status"), *(("asyncio", n) for n in ("status", "name", "place"))],
)
def test_an_abort_with_metadata_has_the_id_too(serve, style, how):
    code, metadata = StatusCode.NOT_FOUND, (("cost", "3"),)
    status = SimpleNamespace(code=code, details="why", trailing_metadata=metadata)
    work = {
        "status": lambda _, context: context.abort_with_status(status),
        "name": lambda _, context: context.abort(code, "why", trailing_metadata=metadata),
        "place": lambda _, context: context.abort(code, "why", metadata),
    }[how]
    call = begin(serve({METHOD: handler(style, work)}))
    assert (call.code(), call.details()) == (code, "why")
    assert [key for key, _ in call.trailing_metadata()] == ["cost", "x-request-id"]


@pytest.mark.parametrize("kind", KINDS)
def test_an_exception_is_an_error_and_its_traceback_has_the_id(serve, style, seen, caplog, kind):
    caplog.handler.addFilter(log_filter := RequestIdFilter())
    try:
        call = begin(serve({METHOD: handler(style, lambda *_: 1 / 0, kind)}), kind)
        assert call.code() is StatusCode.UNKNOWN
    finally:
        caplog.handler.removeFilter(log_filter)
    assert "division by zero" in call.details()
    [record] = records(seen)
    assert (*ending(record), record.steps[0].error_type) == (500, "error", "ZeroDivisionError")
    logged = [each.request_id for each in caplog.records if each.levelno == logging.ERROR]
    assert logged == [record.request_id] == [dict(call.trailing_metadata())["x-request-id"]]


# After a bad message in a stream_unary call, a threaded server may never stop, even a bare one.
@pytest.mark.parametrize(
    ("kind", "way"),
    [*((kind, "out") for kind in KINDS), *((k, "in") for k in KINDS if k != "stream_unary")],
)
def test_a_bad_message_is_an_error(serve, style, seen, kind, way):
    codecs = (json.loads, None) if way == "in" else (None, json.loads)
    call = begin(serve({METHOD: handler(style, lambda *_: b"{", kind, *codecs)}), kind)
    assert call.code() is (StatusCode.INTERNAL if style == "threads" else StatusCode.UNKNOWN)
    [record] = records(seen)
    assert (*ending(record), record.route) == (500, "error", METHOD)


def test_a_made_up_method_makes_no_route(serve, seen):
    assert begin(serve({})).code() is StatusCode.UNIMPLEMENTED
    [record] = records(seen)
    assert (record.route, *ending(record)) == ("unmatched", 404, "client_error")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ("cancel", (499, "cancelled")),
        pytest.param("deadline", (504, "error"), marks=pytest.mark.realtime),
    ],
)
def test_a_client_that_gives_up(serve, style, seen, kind, how, expected):
    started = threading.Event()

    def work(messages, context):
        started.set()
        if style == "asyncio":
            return asyncio.sleep(30)
        eventually(lambda: not context.is_active() if style == "threads" else seen.requests)
        return b"late"

    channel = serve({METHOD: handler(style, work, kind)})
    grpc.channel_ready_future(channel).result(30)
    call = begin(channel, kind, timeout=0.3 if how == "deadline" else 30)
    if how == "cancel":
        assert started.wait(30)
        call.cancel()
    assert ending(records(seen)[0]) == expected
    eventually(lambda: seen.steps)
    assert [(each.name, each.error_type) for each in seen.steps] == [("predict", None)]


@only_threads
@pytest.mark.realtime
def test_a_cancelled_call_stays_so_if_its_handler_outlasts_the_deadline(serve, style, seen):
    started = threading.Event()

    def work(messages, context):
        started.set()
        eventually(lambda: context.time_remaining() == 0)
        return b"late"

    call = begin(serve({METHOD: handler(style, work)}), timeout=0.5)
    assert started.wait(30)
    call.cancel()
    assert ending(records(seen)[0]) == (499, "cancelled")


@pytest.mark.realtime
@pytest.mark.parametrize("style", ["threads", "asyncio with plain handlers"])
def test_a_missed_deadline_is_an_error_also_in_the_wait_for_a_thread(serve, style, seen):
    spans, tracers = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    release = threading.Event()
    stuck = handler(style, lambda *_: release.wait(30) and b"")
    channel = serve({METHOD: stuck}, OpenTelemetryExporter(tracer_provider=tracers), threads=1)
    grpc.channel_ready_future(channel).result(30)
    calls = [begin(channel, timeout=0.3) for _ in range(3)]
    assert {call.code() for call in calls} == {StatusCode.DEADLINE_EXCEEDED}
    if style != "threads":
        records(seen, 3)
    release.set()
    assert {(*ending(each), each.inference) for each in records(seen, 3)} == {(504, "error", True)}
    calls = [each for each in spans.get_finished_spans() if each.name != "predict"]
    errors = [(each.status.is_ok, each.attributes["error.type"]) for each in calls]
    assert errors == [(False, "DEADLINE_EXCEEDED")] * 3


@pytest.mark.parametrize("then", ["returns", "raises"])
@pytest.mark.parametrize(
    ("style", "reads"), [("threads", False), ("asyncio", False), ("asyncio", True)]
)
def test_a_cancellation_is_not_taken_for_the_end_of_the_clients_stream(
    serve, style, seen, reads, then
):
    def finish():
        if then == "raises":
            raise EOFError

    def plain(messages, context):
        yield from messages
        finish()

    async def generator(messages, context):
        async for message in messages:
            yield message
        finish()

    async def reader(messages, context):
        while (message := await context.read()) is not grpc.aio.EOF:
            await context.write(message)
        finish()

    function = plain if style == "threads" else reader if reads else generator
    channel = serve({METHOD: grpc.stream_stream_rpc_method_handler(function)})
    for number in range(20):
        messages = queue.SimpleQueue()
        metadata = [("x-request-id", "cancels" if number % 2 else "closes")]
        call = channel.stream_stream(METHOD)(iter(messages.get, None), 30, metadata)
        messages.put(b"word")
        assert next(call) == b"word"
        if number % 2:
            call.cancel()
        messages.put(None)
        with suppress(grpc.RpcError):
            list(call)
    assert {(each.request_id, each.outcome) for each in records(seen, 20)} == {
        ("cancels", "cancelled"),
        ("closes", "error" if then == "raises" else "ok"),
    }


def test_a_handler_that_returns_none_counts_as_its_client_sees_it(serve, style, seen):
    code = begin(serve({METHOD: handler(style, lambda *_: None)})).code()
    expected = (StatusCode.INTERNAL, "error") if style == "threads" else (StatusCode.OK, "ok")
    assert (code, records(seen)[0].outcome) == expected


@pytest.mark.parametrize("style", ["threads", "asyncio"])
@pytest.mark.parametrize("writes", [False, True])
def test_a_client_may_leave_an_endless_stream(serve, style, seen, writes):
    def plain(argument, context):
        with step("generate"):
            while True:
                yield b"word"

    async def generator(argument, context):
        with step("generate"):
            while True:
                yield b"word"

    async def writer(argument, context):
        with step("generate"):
            while True:
                await context.write(b"word")

    function = plain if style == "threads" else writer if writes else generator
    call = begin(serve({METHOD: grpc.unary_stream_rpc_method_handler(function)}), "unary_stream")
    assert next(call) == b"word"
    call.cancel()
    [record] = records(seen)
    assert (ending(record), record.first_chunk > 0) == ((499, "cancelled"), True)
    eventually(lambda: seen.steps)
    assert [(each.name, each.error_type) for each in seen.steps] == [("generate", None)]


@only_threads
def test_a_client_that_leaves_in_mid_upload_fails_no_step(serve, seen):
    messages, has_one = queue.SimpleQueue(), threading.Event()

    def upload(argument, context):
        with step("read"):
            next(argument)
            has_one.set()
            eventually(lambda: not context.is_active())
            next(argument)

    channel = serve({METHOD: grpc.stream_unary_rpc_method_handler(upload)})
    call = channel.stream_unary(METHOD).future(iter(messages.get, None), 30)
    messages.put(b"part")
    assert has_one.wait(30)
    call.cancel()
    messages.put(None)
    [record] = records(seen)
    assert (*ending(record), record.steps[0].error_type) == (499, "cancelled", None)


@only_threads
@pytest.mark.realtime
def test_the_wait_for_a_thread_counts_also_if_the_client_leaves_meanwhile(serve, style, seen):
    arrivals, release = queue.SimpleQueue(), threading.Event()

    class Arrivals(grpc.ServerInterceptor):
        def intercept_service(self, continuation, details):
            arrivals.put(time.perf_counter())
            return continuation(details)

    def work(messages, context):
        release.wait(30)
        return b""

    channel = serve({METHOD: handler(style, work)}, threads=1, inner=[Arrivals()], diagnose=True)
    calls = []
    for name in ("first", "waits", "leaves"):
        calls.append(begin(channel, metadata=[("x-request-id", name)]))
        arrived_at = arrivals.get(timeout=30)
    calls[2].cancel()
    # The server handles events in order, so it has seen that when it answers this.
    assert begin(channel, method="/no.Such/Method").code() is StatusCode.UNIMPLEMENTED
    time.sleep(0.1)
    waited = time.perf_counter() - arrived_at
    release.set()

    by_id = {record.request_id: record for record in records(seen, 4)}
    assert ending(by_id["leaves"]) == (499, "cancelled")
    assert by_id["waits"].before_steps >= waited
    assert by_id["waits"].causes[0].cause == "thread_pool"


@pytest.mark.realtime
def test_diagnosis_names_the_handlers_function(serve, style, seen):
    def fetch_features(messages, context):
        time.sleep(0.15)
        return b""

    channel = serve({METHOD: handler(style, fetch_features)}, diagnose=True)

    def named():
        count = len(seen.requests)
        begin(channel).result()
        cause = records(seen, count + 1)[-1].causes[0]
        found = cause.cause, cause.function, cause.step, cause.route
        return found == ("blocked", "fetch_features", "predict", METHOD)

    eventually(named)
    assert (seen.requests[-1].loop_held > 0.1) == (style == "asyncio")


def test_an_inference_call_names_a_model_that_is_trusted_once_served(serve, style, seen):
    def work(messages, context):
        if messages[0].model_name != "ranker":
            context.set_code(StatusCode.NOT_FOUND)
        return b""

    def decode(data):
        name, _, version = data.decode().partition(":")
        return SimpleNamespace(model_name=name, model_version=version)

    both = handler(style, work, "unary_unary", decode)
    channel = serve({INFER: both, METHOD: both})
    sent = [(INFER, b"ranker:2"), (INFER, b"ranker"), (INFER, b"made-up"), (METHOD, b"ranker")]
    for count, (method, message) in enumerate(sent, 1):
        begin(channel, message=message, method=method).code()
        records(seen, count)
    models = [(each.labels["model_name"], each.labels["model_version"]) for each in seen.requests]
    assert models == [("ranker", "2"), ("ranker", "default"), *[("unknown", "default")] * 2]


def test_a_failure_before_any_step_counts_for_the_model_and_a_health_check_does_not(serve, seen):
    def rank(message, context):
        with step(message.decode()):
            return b""

    def check(message, context):
        return message.decode().encode()

    make = grpc.unary_unary_rpc_method_handler
    checks = ["/grpc.health.v1.Health/Check", "/inference.GRPCInferenceService/ModelReady"]
    channel = serve({METHOD: make(rank), **dict.fromkeys(checks, make(check))})
    for count, method in enumerate([METHOD, *checks], 1):
        assert begin(channel, message=b"\xff", method=method).code() is StatusCode.UNKNOWN
        records(seen, count)
    assert [each.inference for each in seen.requests] == [True, False, False]


@only_asyncio
def test_an_interceptor_that_raises_gives_an_error(serve, seen):
    class Broken(grpc.aio.ServerInterceptor):
        async def intercept_service(self, continuation, details):
            raise KeyError

    assert begin(serve({}, inner=[Broken()])).code() is StatusCode.UNKNOWN
    assert ending(records(seen)[0]) == (500, "error")


def test_the_server_span_continues_the_callers_trace(serve, style, seen):
    spans, tracers = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    tracers.add_span_processor(SimpleSpanProcessor(spans))
    failing = handler(style, lambda _, context: context.abort(StatusCode.UNAVAILABLE, "") or b"")
    channel = serve({METHOD: failing}, OpenTelemetryExporter(tracer_provider=tracers))
    metadata = [("traceparent", f"00-{7:032x}-{9:016x}-01"), ("x-request-id", "mine")]
    assert begin(channel, metadata=metadata).code() is StatusCode.UNAVAILABLE

    assert records(seen)[0].trace_id == f"{7:032x}"
    predict, server = spans.get_finished_spans()
    assert (server.name, server.parent.span_id) == ("shop.Ranker/Rank", 9)
    assert predict.parent == server.context
    assert {key: value for key, value in server.attributes.items() if "." in key} == {
        "rpc.system.name": "grpc",
        "rpc.method": "shop.Ranker/Rank",
        "rpc.status_code": "UNAVAILABLE",
        "error.type": "UNAVAILABLE",
    }


@pytest.mark.parametrize("interceptor", [ServerInterceptor, AioServerInterceptor])
def test_bad_options_are_refused(interceptor):
    with pytest.raises(TypeError, match="configure"):
        interceptor(None)
    for name in ("request id", "id-bin"):
        with pytest.raises(ValueError, match="request_id_header"):
            interceptor(configure(exporters=[]), request_id_header=name)

"""One rule gives a request its outcome and model, whatever brought it."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import grpc
import pytest
from anyio.from_thread import start_blocking_portal
from fastapi import FastAPI, HTTPException

from stepwatch import configure, current_request_id, instrument, mark_failed, set_model, timed_step
from stepwatch.grpc import AioServerInterceptor, ServerInterceptor
from support import call, eventually


@timed_step(model_name="bert")
def bert():
    pass


def work(script, refuse):
    """Do what each word of a script says. `refuse` is the transport's way to give a 400."""
    actions = {
        "bert": bert,
        "gpt": timed_step("gpt", model_name="gpt")(lambda: None),
        "step": timed_step("step")(lambda: None),
        "set_model": partial(set_model, "named"),
        "mark_failed": mark_failed,
        "raise": lambda: 1 / 0,
        "refuse": refuse,
    }
    for word in script.split():
        actions[word]()


def refuse_over_http():
    raise HTTPException(400)


def over_http(recorder, stack):
    api = FastAPI()
    api.post("/score")(lambda script="": work(script, refuse_over_http))
    app = instrument(api, recorder=recorder, metrics_path=None)
    return lambda script: asyncio.run(call(app, "POST", f"/score?script={script}"))


def over_request(recorder, stack):
    return recorder.request()(partial(work, refuse=refuse_over_http))


def over_request_with_a_coroutine(recorder, stack):
    async def job(script):
        await asyncio.sleep(0)
        work(script, refuse_over_http)

    start = recorder.request()(lambda script: job(script))
    return lambda script: asyncio.run(start(script))


def over_grpc(recorder, stack):
    def score(message, context):
        work(message.decode(), partial(context.abort, grpc.StatusCode.INVALID_ARGUMENT, ""))
        return b""

    pool = stack.enter_context(ThreadPoolExecutor(1))
    server = grpc.server(pool, [service(score)], [ServerInterceptor(recorder)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    stack.callback(lambda: server.stop(0).wait(30))
    return stub(port, stack)


def over_grpc_aio(recorder, stack):
    async def score(message, context):
        work(message.decode(), partial(context.set_code, grpc.StatusCode.INVALID_ARGUMENT))
        return b""

    portal = stack.enter_context(start_blocking_portal())
    server = portal.call(grpc.aio.server, None, [service(score)], [AioServerInterceptor(recorder)])
    port = server.add_insecure_port("127.0.0.1:0")
    portal.call(server.start)
    stack.callback(portal.call, server.stop, None)
    return stub(port, stack)


def service(function):
    methods = {"Score": grpc.unary_unary_rpc_method_handler(function)}
    return grpc.method_handlers_generic_handler("shop.Ranker", methods)


def stub(port, stack):
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
    score = stack.enter_context(channel).unary_unary("/shop.Ranker/Score")
    return lambda script: score(script.encode(), 30)


NO_MODEL = ""

# The app's model, and then each request's script with the outcome and the model that it gets.
CASES = {
    "each ending": (
        "m",
        ("step", "ok", "m"),
        ("step raise", "error", "m"),
        ("step refuse", "client_error", "m"),
        ("step mark_failed", "error", "m"),
    ),
    "a route that fails from the start": (
        "m",
        *[("raise", "error", "m")] * 50,
        ("step", "ok", "m"),
    ),
    "a route that has run a step stays the model's": (
        "m",
        ("step", "ok", "m"),
        ("", "ok", "m"),
        ("refuse", "client_error", "m"),
        ("raise", "error", "m"),
    ),
    "a route that has succeeded with no step is no model's": (
        "m",
        ("refuse", "client_error", NO_MODEL),
        ("", "ok", NO_MODEL),
        ("raise", "error", NO_MODEL),
        ("step", "ok", "m"),
        ("raise", "error", "m"),
    ),
    "a failure before the step that names the model": (
        None,
        ("raise", "error", "unknown"),
        ("bert", "ok", "bert"),
        ("raise", "error", "bert"),
        ("step raise", "error", "bert"),
        ("refuse", "client_error", "bert"),
        ("step", "ok", "unknown"),
    ),
    "a route with two models": (
        None,
        ("bert", "ok", "bert"),
        ("gpt raise", "error", "gpt"),
        ("raise", "error", "unknown"),
    ),
    "the order of sources": ("m", ("bert", "ok", "m"), ("bert set_model raise", "error", "named")),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "transport",
    [
        over_http,
        over_request,
        over_request_with_a_coroutine,
        pytest.param(over_grpc, marks=pytest.mark.server),
        pytest.param(over_grpc_aio, marks=pytest.mark.server),
    ],
)
def test_the_outcome_and_the_model(seen, transport, case):
    app_model, *requests = CASES[case]
    with configure(exporters=[seen], model_name=app_model) as recorder, ExitStack() as stack:
        send = transport(recorder, stack)
        for count, (script, _, _) in enumerate(requests, 1):
            with suppress(ZeroDivisionError, HTTPException, grpc.RpcError):
                send(script)
            eventually(lambda count=count: len(seen.requests) == count)
    # To write `request()` is to say that it is an inference request.
    no_model = app_model if transport in (over_request, over_request_with_a_coroutine) else NO_MODEL
    expected = [(outcome, model or no_model) for _, outcome, model in requests]
    assert [(each.outcome, each.model_name) for each in seen.requests] == expected


def test_a_request_lasts_as_long_as_the_coroutine_that_its_function_returns(seen, clock):
    async def job():
        clock.advance(0.25)
        raise KeyError(current_request_id())

    running = configure(exporters=[seen], clock=clock).request("mine")(lambda: job())()
    assert (current_request_id(), seen.requests) == (None, [])
    with pytest.raises(KeyError, match="mine"):
        asyncio.run(running)
    assert [(each.duration, each.outcome) for each in seen.requests] == [(0.25, "error")]


@pytest.mark.filterwarnings("error")
def test_a_coroutine_that_never_starts_is_a_cancelled_request(seen):
    running = configure(exporters=[seen]).request()(lambda: asyncio.sleep(0))()
    running.close()
    del running
    assert [each.outcome for each in seen.requests] == ["cancelled"]

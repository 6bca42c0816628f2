"""Planted faults, found by the real sampler. test_classify.py has each cause from fixtures."""

import asyncio
import gc
import inspect
import io
import json
import os
import sys
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest
import uvloop
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from stepwatch import batch, configure, enqueue, get_recorder, queued, request, step, timed_step
from stepwatch._diagnosis.sampler import sampler
from stepwatch.exporters import JsonLogExporter, PrometheusExporter
from support import Scrape, call, eventually

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.realtime,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a thread's state"),
]
LONG = 0.4


def forward():
    time.sleep(LONG)


async def lookup(seconds=LONG):
    await asyncio.sleep(seconds)


def compute():
    end = time.perf_counter() + LONG
    while time.perf_counter() < end:
        pass


@timed_step
def predict():
    forward()


def app_of(*endpoints, **options):
    def route(function):
        async def endpoint(request):
            return await function() or Response()

        return Route(f"/{function.__name__}", endpoint)

    return Starlette(routes=list(map(route, endpoints)), **options)


def main_cause(record, ignoring=("cpu_wait",)):
    """Return the largest cause, with its step, route and function."""
    totals = Counter()
    for each in record.causes:
        if each.cause not in ignoring:
            totals[each.cause, each.step, each.route, each.function] += each.seconds
    return totals.most_common(1)[0][0]


async def call_all(app, *paths):
    await asyncio.gather(*(call(app, "GET", path) for path in paths))


def by_route(seen):
    return {record.route: record for record in seen.requests}


async def test_a_victim_of_a_blocked_loop_names_the_culprit(diagnosed, seen):
    async def victim():
        with step("fetch"):
            await lookup(0.001)

    async def culprit():
        predict()

    exporter = PrometheusExporter(registry=None)
    await call_all(diagnosed(app_of(victim, culprit), exporter), "/victim", "/culprit")

    records = by_route(seen)
    assert main_cause(records["/victim"]) == ("event_loop", "predict", "/culprit", "forward")
    assert main_cause(records["/culprit"]) == ("blocked", "predict", "/culprit", "forward")
    largest = records["/victim"].causes[0]
    assert (largest.during, largest.line) == ("fetch", inspect.getsourcelines(forward)[1] + 1)
    assert largest.file.endswith("test_causes.py")
    assert not largest.file.startswith("/")
    assert [frame.function for frame in largest.stack][-3:] == ["culprit", "predict", "forward"]
    for record in seen.requests:
        assert sum(each.seconds for each in record.causes) == pytest.approx(record.duration)
    assert records["/culprit"].loop_held > LONG / 2 > records["/victim"].loop_held

    page = Scrape(exporter.render())
    assert (
        page.total("stepwatch_cause_seconds_total", cause="event_loop", step="predict") > LONG / 2
    )
    held = page.total("stepwatch_event_loop_held_seconds_total", route="/culprit", step="predict")
    assert held > LONG / 2


async def test_a_background_task_is_a_culprit_with_no_route(diagnosed, seen):
    async def victim():
        await lookup(0.01)

    async def refresh():
        await lookup(0.002)
        forward()

    await asyncio.gather(call(diagnosed(app_of(victim)), "GET", "/victim"), refresh())
    assert main_cause(seen.requests[0]) == ("event_loop", None, "", "forward")


@pytest.mark.parametrize(("ready_after", "cause"), [(0.0, "event_loop"), (3 * LONG, "awaiting")])
async def test_a_held_loop_costs_only_those_whose_io_is_ready(diagnosed, seen, ready_after, cause):
    async def reader():
        asyncio.get_running_loop().call_later(ready_after + 0.002, done.set)
        await done.wait()

    async def culprit():
        forward()

    done = asyncio.Event()
    await call_all(diagnosed(app_of(reader, culprit)), "/reader", "/culprit")
    causes = [each for each in by_route(seen)["/reader"].causes if each.cause != "cpu_wait"]
    named = sum(each.seconds for each in causes if each.cause == cause)
    assert named > 0.6 * sum(each.seconds for each in causes)


@pytest.mark.parametrize(
    "pool", ["anyio", "to_thread", "run_in_executor", "gather", "shield", "wait", "wait_for"]
)
async def test_a_full_pool_names_the_code_that_holds_its_threads(diagnosed, seen, pool):
    loop, limiter = asyncio.get_running_loop(), anyio.CapacityLimiter(1)
    loop.set_default_executor(ThreadPoolExecutor(1))
    run = {
        "anyio": lambda function: anyio.to_thread.run_sync(function, limiter=limiter),
        "to_thread": asyncio.to_thread,
        "run_in_executor": lambda function: loop.run_in_executor(None, function),
        "gather": lambda function: asyncio.gather(loop.run_in_executor(None, function)),
        "shield": lambda function: asyncio.shield(loop.run_in_executor(None, function)),
        "wait": lambda function: asyncio.wait([loop.run_in_executor(None, function)]),
        "wait_for": lambda function: asyncio.wait_for(loop.run_in_executor(None, function), 30),
    }[pool]

    async def holder():
        await run(forward)

    async def victim():
        await run(int)

    await call_all(diagnosed(app_of(holder, victim)), "/holder", "/victim")
    assert main_cause(by_route(seen)["/victim"]) == ("thread_pool", None, "/holder", "forward")
    assert main_cause(by_route(seen)["/holder"]) == ("blocked", None, "/holder", "forward")


@pytest.mark.parametrize("pool", ["anyio", "executor"])
async def test_a_pool_may_be_held_by_code_that_is_no_request(diagnosed, seen, pool):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    in_anyio = partial(anyio.to_thread.run_sync, limiter=anyio.CapacityLimiter(1))
    run = in_anyio if pool == "anyio" else asyncio.to_thread

    async def victim():
        await run(int)

    await asyncio.gather(run(forward), call(diagnosed(app_of(victim)), "GET", "/victim"))
    assert main_cause(seen.requests[0]) == ("thread_pool", None, "", "forward")


async def test_what_runs_after_a_reply_is_not_its_routes(diagnosed, seen):
    async def victim():
        await lookup(0.01)

    async def audit():
        forward()

    async def replies():
        return Response(background=BackgroundTask(audit))

    await call_all(diagnosed(app_of(victim, replies)), "/victim", "/replies")
    assert main_cause(by_route(seen)["/victim"]) == ("event_loop", None, "", "forward")


async def test_a_long_operator_is_not_blamed_on_the_next_function(diagnosed, seen):
    def innocent():
        return 1

    async def search():
        for _ in range(10):
            assert -1 not in numbers
            innocent()

    numbers = list(range(2_000_000))
    await call(diagnosed(app_of(search)), "GET", "/search")
    assert main_cause(seen.requests[0]) == ("running", None, "/search", "search")


async def with_a_watcher():
    async def watch():
        await asyncio.sleep(10)

    watchers = [asyncio.create_task(watch()) for _ in range(8)]
    await lookup()
    for each in watchers:
        each.cancel()


async def in_gather():
    await asyncio.gather(lookup(), asyncio.sleep(0))


async def in_task_group():
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lookup)


async def in_stream():
    async def chunks():
        yield "first"
        await lookup()

    return StreamingResponse(chunks())


@pytest.mark.parametrize("endpoint", [lookup, with_a_watcher, in_gather, in_task_group, in_stream])
async def test_it_follows_awaits_into_other_tasks(diagnosed, seen, endpoint):
    async def pass_through(request, call_next):
        return await call_next(request)

    middleware = [Middleware(BaseHTTPMiddleware, dispatch=pass_through)]
    path = f"/{endpoint.__name__}"
    await call(diagnosed(app_of(endpoint, middleware=middleware)), "GET", path)
    assert main_cause(seen.requests[0]) == ("awaiting", None, path, "lookup")


async def test_it_follows_requests_into_a_batch_on_a_thread_of_the_apps(diagnosed, seen):
    tickets, loop, done = [], asyncio.get_running_loop(), asyncio.Event()

    def run_batch():
        with batch(tickets):
            predict()
        loop.call_soon_threadsafe(done.set)

    async def submit():
        tickets.append(enqueue())
        if len(tickets) == 2:
            threading.Thread(target=run_batch).start()
        await done.wait()

    await call_all(diagnosed(app_of(submit)), "/submit", "/submit")
    assert (
        list(map(main_cause, seen.requests)) == [("blocked", "predict", "/submit", "forward")] * 2
    )


async def test_a_declared_wait_is_a_queue(diagnosed, seen):
    async def wait_for_the_gpu():
        async with queued(gpu):
            pass

    gpu = asyncio.Semaphore(0)
    asyncio.get_running_loop().call_later(LONG, gpu.release)
    await call(diagnosed(app_of(wait_for_the_gpu)), "GET", "/wait_for_the_gpu")
    assert main_cause(seen.requests[0]) == ("queue", None, "/wait_for_the_gpu", "wait_for_the_gpu")


async def finalize():
    """Run a collection that takes long."""

    class SlowToFinalize:
        def __del__(self):
            compute()

    cycle = SlowToFinalize()
    cycle.itself = cycle
    del cycle
    gc.collect()


async def test_a_collection_is_not_the_codes_fault(diagnosed, seen):
    await call(diagnosed(app_of(finalize)), "GET", "/finalize")
    largest = seen.requests[0].causes[0]
    assert (largest.cause, largest.generation, largest.function) == ("gc", 2, None)


async def test_requests_that_end_right_after_a_collection_know_of_it(diagnosed, seen):
    async def collect():
        gc.collect()

    app, heap = diagnosed(app_of(collect)), [[] for _ in range(1_000_000)]
    for _ in range(4):
        await call(app, "GET", "/collect")
    heap.clear()
    assert [main_cause(record)[0] for record in seen.requests] == ["gc"] * 4


async def test_a_collection_that_no_snapshot_saw_does_not_count_as_running_too(
    diagnosed, seen, monkeypatch
):
    app = diagnosed(app_of(finalize))
    await call(app, "GET", "/missing")
    monkeypatch.setattr(sampler, "pipelines", weakref.WeakSet())  # The sampler goes to sleep.
    eventually(lambda: not sampler.is_awake)
    monkeypatch.setattr(sampler, "wake", lambda: None)
    await call(app, "GET", "/finalize")
    record = seen.requests[-1]
    assert (record.causes[0].cause, record.causes[0].generation) == ("gc", 2)
    assert record.causes[0].seconds == pytest.approx(record.duration, rel=0.1)


async def test_many_threads_cost_the_app_few_descriptors(diagnosed, seen):
    def wait():
        waiting.append(threading.current_thread())
        release.wait(60)

    async def in_thread():
        await anyio.to_thread.run_sync(wait, limiter=limiter)

    release, limiter, waiting = threading.Event(), anyio.CapacityLimiter(60), []
    app = diagnosed(app_of(in_thread))
    before = len(os.listdir("/proc/self/fd"))
    began = time.perf_counter()
    calls = asyncio.create_task(call_all(app, *["/in_thread"] * 60))
    while len(waiting) < 60 and not calls.done():
        await lookup(0.01)
    # Starting threads holds the loop, for long on a busy machine. Their wait must outlast that.
    await lookup(LONG + 3 * (time.perf_counter() - began))
    during = len(os.listdir("/proc/self/fd"))
    release.set()
    await calls
    assert Counter(main_cause(record)[0] for record in seen.requests)["blocked"] > 40
    assert during - before < 40


async def test_samples_keep_none_of_the_apps_objects_alive(diagnosed):
    def infer():
        alive.add(tensor := threading.Event())
        forward()
        return id(tensor)

    async def serve():
        infer()

    alive = weakref.WeakSet()
    gc.disable()
    try:
        await call(diagnosed(app_of(serve)), "GET", "/serve")
        await lookup()
        assert not alive
    finally:
        gc.enable()


def test_a_very_short_sleep_on_uvloop_is_sampled(diagnosed, seen):
    async def victim():
        await lookup(0.0001)

    async def culprit():
        forward()

    uvloop.run(call_all(diagnosed(app_of(victim, culprit)), "/victim", "/culprit"))
    assert main_cause(by_route(seen)["/victim"]) == ("event_loop", None, "/culprit", "forward")


async def test_waiting_for_the_gil_names_its_holder(diagnosed, seen):
    def hog():
        while not stop:
            pass

    def release_the_gil_often():
        end = time.perf_counter() + LONG
        while time.perf_counter() < end:
            time.sleep(0)

    async def in_thread():
        await anyio.to_thread.run_sync(release_the_gil_often)

    stop, thread = False, threading.Thread(target=hog)
    thread.start()
    try:
        await call(diagnosed(app_of(in_thread)), "GET", "/in_thread")
    finally:
        stop = True
        thread.join()
    ignoring = ("cpu_wait", "running")  # On a busy machine the hog itself may lack a core.
    assert main_cause(seen.requests[0], ignoring) == ("gil", None, "", "hog")


def test_a_request_block_with_no_loop_runs_its_own_code(seen):
    with configure(exporters=[seen], diagnose=True), request(), step("predict"):
        compute()
    assert main_cause(seen.requests[0]) == ("running", "predict", "", "compute")


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_on_trio_the_cause_is_unknown(diagnosed, seen):
    async def in_thread():
        await anyio.to_thread.run_sync(predict)

    assert (await call(diagnosed(app_of(in_thread)), "GET", "/in_thread")).status == 200
    [record] = seen.requests
    assert [(each.cause, each.seconds) for each in record.causes] == [("unknown", record.duration)]


async def test_a_long_stall_is_logged_once_with_its_stack(diagnosed, caplog, monkeypatch):
    monkeypatch.setattr("stepwatch._diagnosis.sampler.sampler.stalls._next_warning_at", 0.0)

    async def culprit():
        predict()
        predict()

    app = diagnosed(app_of(culprit))
    for request_id in ("first", "second"):
        await call(app, "GET", "/culprit", headers={"x-request-id": request_id})
        await lookup(0.3)
    [message] = [each for each in caplog.messages if "was blocked" in each]
    assert "by request first (route '/culprit', step 'predict'), in forward (" in message
    assert ", in culprit\n" in message


async def test_lines_have_causes_of_bounded_size_even_with_no_step(diagnosed):
    async def many_functions():
        for number in range(40):
            function = forward.__code__.replace(co_qualname=f"function_{number}")
            exec(function, {"time": time, "LONG": 0.03})

    app = diagnosed(app_of(many_functions), JsonLogExporter(stream := io.StringIO()))
    await call(app, "GET", "/many_functions")
    get_recorder(app).close()
    line = json.loads(stream.getvalue())
    assert line["inference"] is False
    assert 5 < sum("function" in each for each in line["causes"]) <= 10
    assert sum("stack" in each for each in line["causes"]) == 3
    total = sum(each["seconds"] for each in line["causes"])
    assert total == pytest.approx(line["total_seconds"], abs=1e-6)


async def test_many_requests_in_flight_are_sampled_in_turn(diagnosed, seen):
    async def wait():
        await lookup(1.5)

    await call_all(diagnosed(app_of(wait)), *["/wait"] * 200)
    causes = Counter(main_cause(record)[0] for record in seen.requests if record.causes)
    assert causes.most_common(1)[0][0] == "awaiting"


@pytest.mark.parametrize(
    ("value", "is_on"), [("1", True), (" True ", True), ("0", False), ("", False)]
)
def test_the_variable_turns_it_on(monkeypatch, seen, value, is_on):
    monkeypatch.setenv("STEPWATCH_DIAGNOSE", value)
    for options in ({}, {"diagnose": False}):
        with configure(exporters=[seen], **options), request():
            pass
    assert [record.causes is not None for record in seen.requests] == [is_on, False]


def test_a_bad_value_of_the_variable_is_refused(monkeypatch):
    monkeypatch.setenv("STEPWATCH_DIAGNOSE", "2")
    with pytest.raises(ValueError, match="STEPWATCH_DIAGNOSE is '2'"):
        configure()

"""A request that waits for other code in this process is charged with what that code does."""

import asyncio
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from time import monotonic

import anyio
import httpx
import pytest
from asgiref.sync import sync_to_async
from diagnosis.stage import ON_LINUX, hold
from fastapi.concurrency import contextmanager_in_threadpool
from fastapi.responses import StreamingResponse

pytestmark = [pytest.mark.anyio, ON_LINUX]
POOLS = [anyio.to_thread.run_sync, asyncio.to_thread]


@pytest.mark.parametrize("run", POOLS)
async def test_a_c_function_is_named_by_the_line_that_handed_it_over(stage, run):
    async def endpoint():
        await run(stage.block)

    stage.request(endpoint)
    await stage.shows({("blocked", "endpoint"): 1})


@pytest.mark.parametrize("run", POOLS)
async def test_a_librarys_function_is_named_by_the_line_that_handed_it_over(stage, run):
    async def endpoint():
        await run(client.get, "http://{}:{}/".format(*stage.mute_address))

    client = stage.cleanup.enter_context(httpx.Client(timeout=60, trust_env=False))
    stage.request(endpoint)
    await stage.shows({("blocked", "endpoint"): 1})
    assert stage.blames_for("blocked")[0].location.stack[-1].file.startswith("httpcore/")


@pytest.mark.parametrize("run", POOLS)
async def test_the_code_of_a_job_that_holds_the_gil_is_remembered(stage, run):
    def compute():
        while not (stage.snapshot and stage.snapshot.job_code) and monotonic() < deadline:
            pass
        stage.block()

    async def endpoint():
        await run(compute)

    deadline, stage.gil_wait_seconds = monotonic() + 30, 0.005
    stage.request(endpoint)
    await stage.shows({("blocked", "compute"): 1})
    [request] = stage.snapshot.requests.values()
    assert stage.snapshot.job_code[request.tasks[0].await_site].location.frame.function == "compute"


@pytest.mark.parametrize("run", [*POOLS, lambda job: sync_to_async(job, thread_sensitive=False)()])
async def test_each_librarys_call_to_a_thread_is_known(stage, run):
    def job():
        stage.block()

    async def endpoint():
        await run(job)

    stage.request(endpoint)
    await stage.shows({("blocked", "job"): 1})
    [request] = stage.snapshot.requests.values()
    assert [task.awaits_a_job for task in request.tasks].count(True) == 1


@pytest.mark.parametrize(("is_shared", "slots"), [(True, 3), (False, None)])
async def test_an_executor_that_is_made_for_one_request_is_no_limit(stage, is_shared, slots):
    async def endpoint():
        await asyncio.get_running_loop().run_in_executor(executor, stage.block)

    executor = stage.cleanup.enter_context(ThreadPoolExecutor(3))
    if is_shared:
        executor.submit(int).result()
        await stage.shows({})
    stage.request(endpoint)
    await stage.shows({("blocked", "endpoint"): 1})
    [request] = stage.snapshot.requests.values()
    assert [stage.snapshot.threads[each].pool_slots for each in request.threads] == [slots]


async def test_a_new_executor_is_a_limit_once_another_request_waits_for_it(stage):
    async def endpoint():
        await asyncio.get_running_loop().run_in_executor(executor, stage.block)

    executor = stage.cleanup.enter_context(ThreadPoolExecutor(2))
    stage.request(endpoint, times=3)
    await stage.shows({("blocked", "endpoint"): 2, ("thread_pool", "endpoint"): 1})
    threads = [each for request in stage.snapshot.requests.values() for each in request.threads]
    assert [stage.snapshot.threads[each].pool_slots for each in threads] == [2, 2]


async def test_the_limiter_that_fastapi_makes_for_each_dependencys_exit_is_no_limit(stage):
    @contextmanager
    def session():
        yield
        stage.block()

    async def endpoint():
        async with contextmanager_in_threadpool(session()):
            pass

    stage.request(endpoint)
    await stage.shows({("blocked", "session"): 1})
    [request] = stage.snapshot.requests.values()
    assert [stage.snapshot.threads[each].pool_slots for each in request.threads] == [None]


async def test_generated_code_is_not_the_apps_own(stage):
    def endpoint():
        names["generated"]()

    exec("def generated():\n    block()", names := {"block": stage.block})
    stage.request(endpoint)
    await stage.shows({("blocked", "endpoint"): 1})


class Streamer:
    """Has the shape of Hugging Face's `TextIteratorStreamer`."""

    def __init__(self):
        self.texts = queue.Queue()

    def __iter__(self):
        return self

    def __next__(self):
        if (text := self.texts.get(timeout=60)) is None:
            raise StopIteration
        return text


async def test_a_stream_is_charged_with_the_thread_that_fills_its_queue(stage):
    def generate(streamer):
        stage.block()
        streamer.texts.put(None)

    def another_requests(streamer):
        stage.block()

    def endpoint():
        stage.thread(generate, streamer=(streamer := Streamer()))
        stage.thread(another_requests, streamer=Streamer())
        return StreamingResponse(streamer)

    stage.request(endpoint, 2)
    await stage.shows({("blocked", "generate"): 2})
    assert {each.route for each in stage.blames_for("blocked")} == {"/endpoint"}


@pytest.mark.parametrize("kind", ["event", "future", "join"])
async def test_a_thread_is_charged_with_the_thread_that_it_waits_for(stage, kind):
    def generate(event, future):
        stage.block()
        event.set()
        future.set_result(None)

    def endpoint():
        event, future = threading.Event(), Future()
        (thread := threading.Thread(target=generate, args=(event, future))).start()
        {"event": event.wait, "future": future.result, "join": thread.join}[kind]()

    stage.request(endpoint)
    await stage.shows({("blocked", "generate"): 1})


@pytest.mark.parametrize("kind", ["queue", "event", "anyio's event"])
async def test_a_task_is_charged_with_the_thread_that_it_waits_for(stage, kind):
    def generate(output):
        stage.block()

    async def endpoint():
        output = {"queue": asyncio.Queue, "event": asyncio.Event}.get(kind, anyio.Event)()
        stage.thread(generate, output)
        await (output.get() if kind == "queue" else output.wait())

    stage.request(endpoint)
    await stage.shows({("blocked", "generate"): 1})


async def test_a_thread_that_has_an_ended_executors_ident_is_not_in_a_pool(stage):
    def generate(output):
        stage.block()

    async def endpoint():
        stage.thread(generate, output := asyncio.Queue())
        await output.get()

    with ThreadPoolExecutor(1) as start_up:
        start_up.submit(int)
    stage.request(endpoint)
    await stage.shows({("blocked", "generate"): 1})


@pytest.mark.parametrize("idles_in", ["sleep", "queue"])
async def test_an_idle_task_that_merely_refers_to_an_event_is_not_blamed(stage, idles_in):
    async def watch(event):
        await (hold() if idles_in == "sleep" else asyncio.Queue().get())

    async def endpoint():
        await ready.wait()

    stage.task(watch(ready := asyncio.Event()))
    stage.request(endpoint)
    await stage.shows({("awaiting", "endpoint"): 1})


async def batcher_function(jobs, infer):
    while True:
        batch = [await jobs.get() for _ in range(2)]
        await asyncio.to_thread(infer, [item for item, _ in batch])


class Batcher:
    def __init__(self, jobs, infer):
        self.queue, self.infer = jobs, infer

    async def run(self):
        while True:
            items, _futures = zip(*[await self.queue.get() for _ in range(2)], strict=True)
            await asyncio.to_thread(self.infer, items)


@pytest.mark.parametrize("style", ["function", "class"])
async def test_a_batchers_clients_are_in_its_batch_or_in_its_queue(stage, style):
    def infer(items):
        stage.block()

    async def endpoint():
        jobs.put_nowait(("item", reply := asyncio.Future()))
        await reply

    jobs = asyncio.Queue()
    stage.task(batcher_function(jobs, infer) if style == "function" else Batcher(jobs, infer).run())
    stage.request(endpoint, 5)
    await stage.shows({("blocked", "infer"): 2, ("queue", "infer"): 3})
    assert {each.location.activity for each in stage.blames_for("queue")} == {"batcher"}


async def test_a_future_that_no_known_code_has_is_marked_as_such(stage):
    async def endpoint():
        await asyncio.Future()

    stage.request(endpoint)
    await stage.shows({("awaiting", "endpoint"): 1})
    assert stage.blames_for("awaiting")[0].location.activity == "future"


async def test_a_job_that_a_route_put_in_an_executor_is_that_routes(stage):
    def upload():
        stage.block()

    async def submits():
        loop.run_in_executor(None, upload)
        await hold()

    async def resolves():
        await loop.run_in_executor(None, int)

    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(1))
    stage.request(submits)
    await stage.shows({("awaiting", "submits"): 1})
    stage.request(resolves)
    await stage.shows({("awaiting", "submits"): 1, ("thread_pool", "upload"): 1})
    assert stage.blames_for("thread_pool")[0].route == "/submits"

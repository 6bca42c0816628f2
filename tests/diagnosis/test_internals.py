"""Each private name that diagnosis reads, against the real thing. CI runs this on every Python."""

import asyncio
import gc
import inspect
import os
import socket
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress

import anyio
import httpx
import pytest
import uvicorn
from starlette.middleware import base

from stepwatch._capture.context import current
from stepwatch._diagnosis import internals
from stepwatch._diagnosis.atomic import AtomicRead, attribute
from stepwatch._diagnosis.kernel import Kernel
from support import answer, eventually

pytestmark = pytest.mark.anyio


@pytest.fixture(params=[{}, {"use_uvloop": True}], ids=["asyncio", "uvloop"])
def anyio_backend(request):
    return "asyncio", request.param


def names(stack):
    return [code.co_name for code, _ in stack]


@asynccontextmanager
async def started(coroutine, owner=None, make_task=asyncio.create_task):
    """Yield a reference to a task that has run up to its first real wait."""
    token = current.set(owner)
    task = make_task(coroutine)
    current.reset(token)
    for _ in range(10):
        await asyncio.sleep(0)
    try:
        yield weakref.ref(task)
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


class Job:
    """A function for a thread, which runs until the block ends."""

    def __init__(self):
        self.started, self.release, self.thread = threading.Event(), threading.Event(), None

    def __call__(self):
        self.thread = threading.get_ident()
        self.started.set()
        self.release.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.release.set()


def test_a_stack_has_each_frames_code_and_line():
    line = inspect.currentframe().f_lineno + 1
    stack = internals.stack(threading.get_ident())
    assert (test_a_stack_has_each_frames_code_and_line.__code__, line) in stack[:3]
    assert internals.stack(0) == []


def test_frames_can_be_read_where_there_is_a_gil():
    assert internals.can_read_frames() is not (sys.abiflags.startswith("t"))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a thread's state")
def test_a_wait_for_the_gil_is_told_from_a_wait_for_a_lock():
    def spin():
        while not job.release.is_set():
            pass

    def states():
        native_ids = {ident: info.native_id for ident, info in internals.threads().items()}
        found = Kernel({}).read(native_ids, [job.thread, spinner.ident], 1.0)
        return found[job.thread].state, found[spinner.ident].state

    with ThreadPoolExecutor() as pool, Job() as job:
        pool.submit(job)
        (spinner := threading.Thread(target=spin)).start()
        job.started.wait(30)
        eventually(lambda: states() == ("futex", "wants_gil"))
    spinner.join()


def test_the_dispatchers_of_asyncios_loop_are_on_the_stack():
    async def read():
        return {code.co_qualname for code, _ in internals.stack(threading.get_ident())}

    assert set(internals.LOOP_DISPATCHERS) <= asyncio.run(read())


@pytest.mark.parametrize("make_task", [asyncio.create_task, asyncio.tasks._PyTask])
async def test_a_task_is_listed_with_its_owner_and_its_wait(make_task):
    loop, event = asyncio.get_running_loop(), asyncio.Event()
    async with started(event.wait(), "owner", make_task) as task:
        assert task in internals.all_tasks([loop])
        assert internals.innermost_of_tasks([task]) == ([task], ["owner"])
        wait = internals.wait_of(task)
        assert (wait.loop_id, names(wait.stack)[-1], wait.timer_due_at) == (id(loop), "wait", None)
        assert internals.are_still_waiting([task], [wait]) == [True]
        event.set()
        assert internals.are_still_waiting([task], [wait]) == [False]
        await task()
        assert internals.innermost_of_tasks([task]) == ([], [])


async def test_a_running_task_is_found_but_its_awaits_are_not_read():
    task = internals.running_task(asyncio.get_running_loop())
    assert task() is asyncio.current_task()
    assert internals.wait_of(task).stack == []


async def test_awaits_are_followed_through_generators_and_wrappers():
    class Awaitable:
        def __await__(self):
            return innermost().__await__()

    async def innermost():
        await asyncio.Future()

    async def inner():
        await Awaitable()
        yield

    async def outer():
        yield await anext(inner(), None)

    async def outermost():
        async for _ in outer():
            pass

    async with started(outermost()) as task:
        assert names(internals.wait_of(task).stack) == ["innermost", "inner", "outer", "outermost"]


async def test_a_sleep_tells_when_it_is_due():
    async with started(asyncio.sleep(100)) as task:
        due_in = internals.wait_of(task).timer_due_at - asyncio.get_running_loop().time()
    assert 70 < due_in <= 100.01


async def test_a_wait_for_other_tasks_is_known_as_such():
    async def gather():
        await asyncio.gather(asyncio.sleep(100))

    async def task_group():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(asyncio.sleep, 100)

    async with started(gather()) as task:
        assert internals.wait_of(task).is_for_tasks
    for waits in (task_group(), asyncio.wait([asyncio.Future()])):
        async with started(waits) as task:
            assert internals.WAITS_FOR_TASKS & set(names(internals.wait_of(task).stack)[:4])
    assert "async def call_next" in inspect.getsource(base)
    assert "async def body_stream" in inspect.getsource(base)


async def test_anyios_threads_are_matched_with_their_tasks():
    limiter = anyio.CapacityLimiter(1)
    with Job() as job:
        async with (
            started(anyio.to_thread.run_sync(job, limiter=limiter)) as holder,
            started(anyio.to_thread.run_sync(int, limiter=limiter)) as waiter,
        ):
            job.started.wait(30)
            held = internals.wait_of(holder)
            assert held.anyio_job is not None
            assert (
                held.anyio_thread == job.thread or internals.anyio_job(job.thread) == held.anyio_job
            )
            assert held.anyio_slots == 1
            assert not internals.waits_for_anyio_thread(names(held.stack))
            assert internals.threads()[job.thread][1:] == (False, internals.ANYIO_POOL, True, None)
            waiting = internals.wait_of(waiter)
            assert (waiting.anyio_job, waiting.anyio_thread) == (None, None)
            assert internals.waits_for_anyio_thread(names(waiting.stack))
            job.release.set()
            await waiter()
            eventually(lambda: not internals.threads()[job.thread].has_job)


async def test_an_executors_jobs_are_matched_with_those_who_await_them():
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(1))
    with Job() as job:
        async with (
            started(asyncio.to_thread(job), "first") as first,
            started(asyncio.to_thread(int), "second") as second,
        ):
            loop.run_in_executor(None, int)  # Nobody awaits this one.
            job.started.wait(30)
            *_, pool, has_job, slots = internals.threads()[job.thread]
            assert (has_job, slots) == (True, 1)
            assert internals.running_job(job.thread) == (
                internals.wait_of(first).future_id,
                ["first", "first"],
            )
            assert internals.awaiting_queued_jobs(pool) == ["second"]
            assert internals.default_executor_load(loop) == (1, 2)
            job.release.set()
            await second()
            eventually(lambda: internals.default_executor_load(loop) == (0, 0))


def test_reading_a_job_does_not_tie_its_exception_into_a_cycle():
    def fail(argument):
        job()
        raise ValueError

    gc.disable()
    try:
        with ThreadPoolExecutor(1) as pool, Job() as job:
            reference = weakref.ref(argument := Job())
            pool.submit(fail, argument)
            del argument
            job.started.wait(30)
            internals.running_job(job.thread)
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("was_enabled", [True, False])
def test_a_read_that_fails_holds_nothing_and_leaves_the_collector_as_it_was(was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        read = AtomicRead()
        held = read.hold([gc, sys])
        read.copy(map(int, attribute(held, "__name__")))
        with pytest.raises(ValueError, match="invalid literal"):
            read.run()
        assert (held, gc.isenabled()) == ([], was_enabled)
    finally:
        gc.enable()


@pytest.mark.parametrize("run", [anyio.to_thread.run_sync, asyncio.to_thread])
async def test_a_pools_thread_is_between_jobs_once_its_job_has_ended(run):
    with Job() as job:
        async with started(run(job)) as task:
            job.started.wait(30)
            assert not internals.is_between_jobs(internals.stack(job.thread))
            job.release.set()
            await task()
    eventually(lambda: internals.is_between_jobs(internals.stack(job.thread)))


def test_each_executor_has_its_own_pool_and_size():
    with ThreadPoolExecutor(3) as small, ThreadPoolExecutor(7) as large, Job() as a, Job() as b:
        for pool, job in [(small, a), (large, b)]:
            pool.submit(job)
            job.started.wait(30)
        first, second = (internals.threads()[job.thread] for job in (a, b))
    assert (first.pool_slots, second.pool_slots) == (3, 7)
    assert first.pool != second.pool


async def test_variables_give_only_an_id_and_whole_numbers():
    paths = "self._bound_value", "self._waiters", "self.missing", "missing"
    code, semaphore = asyncio.Semaphore.acquire.__code__, asyncio.BoundedSemaphore(1)
    async with semaphore, started(semaphore.acquire()) as task:
        assert internals.variables(task, code, paths) == [id(semaphore), 1, None, None, None]
        assert internals.variables(task, names.__code__, paths) == [None] * 5


def test_a_threads_variables_are_read_and_no_copy_of_them_is_left():
    def work(self):
        tensor = Job()
        references.append(weakref.ref(tensor))
        self()
        del tensor
        return references[0]()

    references = []
    with ThreadPoolExecutor(1) as pool, Job() as job:
        future = pool.submit(work, job)
        job.started.wait(30)
        assert internals.variables(job.thread, work.__code__, ()) == [id(job)]
    assert future.result() is None


async def test_a_task_has_its_variables_and_its_blocks_at_hand():
    async def work(variable):
        async with locks[0]:
            await asyncio.Future()

    locks, variable = [asyncio.Lock(), asyncio.Lock()], object()
    async with started(work(variable)) as task:
        at_hand = internals.ids_at_hand(task)
    assert [id(each) in at_hand for each in (variable, *locks)] == [True, True, False]


async def test_only_what_is_near_is_within_a_tasks_reach():
    async def work(batch, nested, large):
        await asyncio.Future()

    near, deep, among_many = object(), object(), object()
    async with started(work([("item", near)], [[[[deep]]]], [among_many] * 5000)) as task:
        within_reach = internals.ids_within_reach(task)
    assert [id(each) in within_reach for each in (near, deep, among_many)] == [True, False, False]


def test_a_thread_reaches_what_it_was_given_but_not_what_is_in_a_list():
    def work(argument, items, streamer):
        job()

    argument, item, streamer = object(), object(), Job()
    with Job() as job:
        given = {"args": (argument, [item]), "kwargs": {"streamer": streamer}}
        (thread := threading.Thread(target=work, **given)).start()
        job.started.wait(30)
        within_reach = internals.ids_within_reach(thread.ident)
    thread.join()
    assert {id(argument), id(streamer.started), id(job), id(thread)} <= within_reach
    assert id(item) not in within_reach


async def test_uvicorns_receive_leads_to_the_socket():
    async def app(scope, receive, send):
        with socket.socket(fileno=os.dup(internals.socket_descriptor(receive))) as connection:
            await answer(send, body=str(connection.getpeername() == scope["client"]).encode())

    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        async with httpx.AsyncClient(timeout=30, trust_env=False) as client:
            reply = await client.get(url)
        server.should_exit = True
        await serving
    assert reply.text == "True"

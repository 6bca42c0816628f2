"""Contention for real locks and semaphores. CI runs this on every Python, and the oldest anyio."""

import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import anyio
import pytest
from diagnosis.stage import ON_LINUX, hold

pytestmark = [pytest.mark.anyio, ON_LINUX]

ASYNC_LOCKS = {
    "asyncio.Lock": (asyncio.Lock, "lock", 1),
    "asyncio.Semaphore": (partial(asyncio.Semaphore, 2), "semaphore", 2),
    "asyncio.BoundedSemaphore": (partial(asyncio.BoundedSemaphore, 2), "semaphore", 2),
    "anyio.Lock": (anyio.Lock, "lock", 1),
    "anyio.Semaphore": (partial(anyio.Semaphore, 2), "semaphore", 2),
    "anyio.CapacityLimiter": (partial(anyio.CapacityLimiter, 2), "semaphore", 2),
}
THREAD_LOCKS = {
    "Lock": (threading.Lock, "lock", 1),
    "RLock": (threading.RLock, "lock", 1),
    "Semaphore": (partial(threading.Semaphore, 2), "semaphore", 2),
    "BoundedSemaphore": (partial(threading.BoundedSemaphore, 2), "semaphore", 2),
}
gpu = None  # Most apps keep their lock in a global.


def use(lock):
    global gpu
    gpu = lock


async def forward():
    await hold()


async def with_block():
    async with gpu:
        await forward()


async def with_acquire():
    await gpu.acquire()
    try:
        await forward()
    finally:
        gpu.release()


@pytest.mark.parametrize("name", ASYNC_LOCKS)
@pytest.mark.parametrize(
    ("endpoint", "line"), [(with_block, "async with gpu:"), (with_acquire, "await gpu.acquire()")]
)
async def test_tasks_wait_for_those_who_hold_the_slots(stage, name, endpoint, line):
    make, kind, slots = ASYNC_LOCKS[name]
    use(make())
    stage.request(endpoint, slots + 3)
    causes = {("awaiting", "forward"): slots, ("contention", "forward"): 3}
    await stage.shows(causes, (kind, slots, line))
    assert {each.resource.function for each in stage.blames_for("contention")} == {
        endpoint.__name__
    }


@pytest.mark.parametrize("name", THREAD_LOCKS)
@pytest.mark.parametrize("line", ["with gpu:", "gpu.acquire()"])
async def test_threads_wait_for_those_who_hold_the_slots(stage, name, line):
    def forward():
        stage.block()

    def with_block():
        with gpu:
            forward()

    def with_acquire():
        gpu.acquire()
        try:
            forward()
        finally:
            gpu.release()

    make, kind, slots = THREAD_LOCKS[name]
    use(make())
    stage.request(with_block if line == "with gpu:" else with_acquire, slots + 3)
    causes = {("blocked", "forward"): slots, ("contention", "forward"): 3}
    await stage.shows(causes, (kind, slots, line))


async def test_a_wait_with_a_timeout_is_seen(stage):
    async def endpoint():
        await asyncio.wait_for(gpu.acquire(), 60)
        try:
            await forward()
        finally:
            gpu.release()

    use(asyncio.Semaphore(2))
    stage.request(endpoint, 5)
    resource = "semaphore", 2, "await asyncio.wait_for(gpu.acquire(), 60)"
    await stage.shows({("awaiting", "forward"): 2, ("contention", "forward"): 3}, resource)


@pytest.mark.parametrize("name", ASYNC_LOCKS)
async def test_a_lock_for_which_nobody_waits_is_no_cause(stage, name):
    make, _, slots = ASYNC_LOCKS[name]
    use(make())
    stage.request(with_block, slots)
    await stage.shows({("awaiting", "forward"): slots})


async def test_a_thread_that_waits_inside_a_block_does_not_wait_for_its_lock(stage):
    def endpoint():
        with gpu:
            stage.block()

    use(threading.Lock())
    stage.request(endpoint)
    await stage.shows({("blocked", "endpoint"): 1})


async def test_the_holder_may_be_another_routes_request(stage):
    async def victim():
        async with gpu:
            pass

    use(asyncio.Lock())
    stage.request(with_block)
    await stage.shows({("awaiting", "forward"): 1})
    stage.request(victim)
    causes = {("awaiting", "forward"): 1, ("contention", "forward"): 1}
    await stage.shows(causes, ("lock", 1, "async with gpu:"))
    [blame] = stage.blames_for("contention")
    assert (blame.route, blame.resource.function) == ("/with_block", "victim")


@pytest.mark.parametrize("idle_tasks", [0, 100])
async def test_the_holder_may_be_a_background_task(stage, idle_tasks):
    for _ in range(idle_tasks):
        stage.task(hold())
    use(asyncio.Lock())
    stage.task(with_block())
    stage.request(with_block)
    await stage.shows({("contention", "forward"): 1}, ("lock", 1, "async with gpu:"))
    assert stage.blames_for("contention")[0].route == ""


async def test_of_the_background_threads_only_the_holder_is_blamed(stage):
    def reload_model():
        with gpu:
            has_lock.set()
            stage.block()

    def also_waits():
        with gpu:
            pass

    use(threading.Lock())
    has_lock = threading.Event()
    stage.thread(also_waits_after, has_lock, also_waits)
    stage.thread(reload_model)
    stage.thread(also_waits_after, has_lock, also_waits)
    has_lock.wait(30)
    stage.request(also_waits)
    await stage.shows({("contention", "reload_model"): 1}, ("lock", 1, "with gpu:"))


def also_waits_after(event, function):
    event.wait(30)
    function()


async def test_the_holders_thread_is_named_if_it_has_handed_its_work_over(stage):
    def infer():
        stage.block()

    async def endpoint():
        async with gpu:
            await asyncio.to_thread(infer)

    use(asyncio.Semaphore(2))
    stage.request(endpoint, 3)
    causes = {("blocked", "infer"): 2, ("contention", "infer"): 1}
    await stage.shows(causes, ("semaphore", 2, "async with gpu:"))


@asynccontextmanager
async def as_generator():
    async with gpu:
        yield


class as_class:
    async def __aenter__(self):
        await gpu.acquire()

    async def __aexit__(self, *error):
        gpu.release()


@pytest.mark.parametrize("manager", [as_generator, as_class])
async def test_a_semaphore_may_be_behind_a_context_manager(stage, monkeypatch, manager):
    async def endpoint():
        async with as_generator():
            await forward()

    monkeypatch.setitem(globals(), "as_generator", manager)
    use(asyncio.Semaphore(2))
    stage.request(endpoint, 3)
    causes = {("awaiting", "forward"): 2, ("contention", "forward"): 1}
    await stage.shows(causes, ("semaphore", 2, "async with as_generator():"))


async def test_a_threads_lock_may_be_behind_a_context_manager(stage):
    @contextmanager
    def exclusive():
        with gpu:
            yield

    def endpoint():
        with exclusive():
            stage.block()

    use(threading.Lock())
    stage.request(endpoint, 2)
    causes = {("blocked", "endpoint"): 1, ("contention", "endpoint"): 1}
    await stage.shows(causes, ("lock", 1, "with exclusive():"))


class Model:
    def __init__(self, slots):
        self.slots = slots

    async def predict(self):
        async with self.slots:
            await forward()


class Cache:
    def __init__(self):
        self.slots = asyncio.Semaphore(10)

    async def fetch(self):
        async with self.slots:
            await hold()


async def test_another_class_with_the_same_attribute_is_no_holder(stage):
    stage.request(Cache().fetch, 4)
    stage.request(Model(asyncio.Semaphore(2)).predict, 3)
    causes = {("awaiting", "fetch"): 4, ("awaiting", "forward"): 2, ("contention", "forward"): 1}
    await stage.shows(causes, ("semaphore", 2, "async with self.slots:"))


@pytest.mark.parametrize("make", [asyncio.Semaphore, asyncio.BoundedSemaphore, anyio.Semaphore])
async def test_with_a_semaphore_for_each_model_the_size_is_right_or_unknown(stage, make):
    async def small():
        await models["small"].predict()

    async def large():
        await models["large"].predict()

    models, line = {"small": Model(make(2)), "large": Model(make(3))}, "async with self.slots:"
    stage.request(small, 3)
    stage.request(large, 3)
    causes = {("awaiting", "forward"): 5, ("contention", "forward"): 1}
    await stage.shows(causes, ("semaphore", 2, line))
    stage.request(large)
    await stage.shows(causes | {("contention", "forward"): 2}, ("semaphore", None, line))


async def test_a_semaphore_with_two_names_has_no_size(stage):
    async def other():
        async with alias:
            await forward()

    use(alias := asyncio.Semaphore(4))
    for waiters in (0, 4):
        stage.request(with_block, 2)
        stage.request(other, 2)
        causes = {("awaiting", "forward"): 4, ("contention", "forward"): waiters}
        lines = ["async with gpu:", "async with alias:"] if waiters else []
        await stage.shows(
            {key: count for key, count in causes.items() if count},
            *(("semaphore", None, line) for line in lines),
        )


async def test_holders_are_found_with_more_requests_than_one_snapshot_takes(stage):
    use(asyncio.Semaphore(3))
    stage.request(with_block, 150)
    causes = {("awaiting", "forward"): 3, ("contention", "forward"): 147}
    await stage.shows(causes, ("semaphore", 3, "async with gpu:"))

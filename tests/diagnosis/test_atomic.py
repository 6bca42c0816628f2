"""No Python code runs inside a read, so the GIL cannot change hands.

CI runs this on every Python.
"""

import asyncio
import gc
import inspect
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import anyio
import pytest
from diagnosis.stage import ON_LINUX, hold
from packaging.version import Version
from sqlalchemy.util import await_only, greenlet_spawn

from stepwatch._diagnosis import internals, owners
from stepwatch._diagnosis.atomic import AtomicRead

pytestmark = [pytest.mark.anyio, ON_LINUX]


@pytest.fixture(params=[{}, {"use_uvloop": True}], ids=["asyncio", "uvloop"])
def anyio_backend(request):
    return "asyncio", request.param


class Proxy(list):
    """Answers every question in Python, as lazy objects and mocks do."""

    __class__ = property(lambda self: list)
    __getattr__ = __eq__ = lambda self, other: None
    __len__ = __hash__ = lambda self: 1
    __bool__ = lambda self: True  # noqa: E731


@pytest.fixture
def reads(monkeypatch):
    """By the function that planned a read, the Python functions that were called inside it."""
    called_by, run, thresholds = {}, AtomicRead.run, gc.get_threshold()
    empty = AtomicRead()

    def watched_run(read):
        def profile(frame, event, _):
            if event == "call":
                called.add(frame.f_code.co_qualname)

        called = called_by.setdefault(sys._getframe(1).f_code.co_name, set())
        # Python 3.11 would now collect at each allocation, and the collector calls Python code.
        # The steps that an empty read has turn it off and on again, and hold nothing.
        first, last = len(empty._steps), len(read._releases) - len(empty._releases)
        read._steps[first:first] = [(sys.setprofile, profile), (gc.set_threshold, 1)]
        read._releases[last:last] = [(gc.set_threshold, *thresholds), (sys.setprofile, None)]
        run(read)

    monkeypatch.setattr(AtomicRead, "run", watched_run)
    return called_by


def test_python_code_in_a_read_would_be_noticed(reads):
    read = AtomicRead()
    read.copy(map(len, [Proxy()]))
    read.run()
    # Once Python code runs, the collector can too, with whatever callbacks and finalizers exist.
    [called] = reads.values()
    assert "Proxy.<lambda>" in called


async def test_no_read_runs_python_code(stage, reads):
    def infer(_proxy):
        stage.block()

    async def limited():
        proxy = Proxy()
        async with slots:
            await anyio.to_thread.run_sync(infer, proxy, limiter=limiter)

    async def in_executor():
        await asyncio.to_thread(infer, Proxy())

    async def in_greenlet():
        await greenlet_spawn(await_only, hold())

    async def batcher(_jobs, _proxy):
        await asyncio.Future()

    async def streams():
        stage.thread(infer, jobs)
        stage.task(batcher(queue.Queue(), Proxy()))
        await jobs.get()

    async def finished():
        return Proxy()

    slots, limiter, jobs = asyncio.Semaphore(1), anyio.CapacityLimiter(1), asyncio.Queue()
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    await (_kept := asyncio.create_task(finished()))
    for endpoint, times in [(limited, 2), (in_executor, 2), (in_greenlet, 1), (streams, 1)]:
        stage.request(endpoint, times)
    causes = {("blocked", "infer"): 3, ("awaiting", "in_greenlet"): 1}
    causes |= {("contention", "infer"): 1, ("thread_pool", "infer"): 1}
    await stage.shows(causes, ("semaphore", 1, "async with slots:"))

    functions = [*vars(internals).values(), *vars(owners).values()]
    with_a_read = {
        each.__name__
        for each in filter(inspect.isfunction, functions)
        if "AtomicRead" in each.__code__.co_names
    }
    if Version(version("anyio")) < Version("4.17"):  # Its threads need no read.
        with_a_read.remove("anyio_job")
    assert reads == {name: set() for name in with_a_read}

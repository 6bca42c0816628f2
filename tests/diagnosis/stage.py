"""Holds requests in a fixed state, and diagnoses them with snapshots that the test itself takes."""

import asyncio
import inspect
import linecache
import os
import select
import socket
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import cached_property, partial
from time import perf_counter

import pytest
from fastapi import FastAPI

from stepwatch import get_recorder, instrument
from stepwatch._diagnosis.camera import Camera
from stepwatch._diagnosis.classify import classify
from stepwatch._diagnosis.sampler import sampler
from stepwatch._diagnosis.snapshot import SampleInterval
from support import call

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a thread's state")
_STEADY_SNAPSHOTS = 6

hold = partial(asyncio.sleep, 60)
"""Awaits until the test ends. It has no frame, so its caller is the app's innermost function."""


class Stage:
    """An app whose requests stay where they are until the test ends.

    Attributes:
        block: The same as `hold`, for a thread.
        cleanup: Unwound once all requests have ended.
        blames: The largest cause of each request, as it was last seen.
        snapshot: The latest.
        gil_wait_seconds: How long the camera is told that it has waited for the GIL.
        resources: The kind, the size and the text of the waiting line of each known resource.
    """

    def __init__(self):
        self.api, self.cleanup = FastAPI(), AsyncExitStack()
        self.blames, self.resources, self.snapshot = {}, set(), None
        self.gil_wait_seconds = 0.0
        self._app = instrument(self._call_api, exporters=[])
        self._camera = Camera(sampler.thread_work, {get_recorder(self._app)._pipeline})
        self._camera_thread = ThreadPoolExecutor(1, "stepwatch-camera")
        self._read_end, self._write_end = os.pipe()
        self.block = partial(select.select, [self._read_end], [], [], 60)
        self._mute = None
        self._tasks, self._threads, self._to_cancel = [], [], []

    async def _call_api(self, scope, receive, send):
        """This stands for a middleware of the app's, which must never get the blame."""
        await self.api(scope, receive, send)

    @cached_property
    def mute_address(self):
        """Of a server that takes connections and never answers. It resets them at the end."""
        self._mute = socket.create_server(("127.0.0.1", 0))
        return self._mute.getsockname()

    def request(self, endpoint, times=1):
        self.api.add_api_route(path := f"/{endpoint.__name__}", endpoint)
        tasks = [asyncio.create_task(call(self._app, "GET", path)) for _ in range(times)]
        self._tasks += tasks
        if inspect.iscoroutinefunction(endpoint):
            self._to_cancel += tasks

    def task(self, coroutine):
        self._tasks.append(task := asyncio.create_task(coroutine))
        self._to_cancel.append(task)

    def thread(self, target, *args, **kwargs):
        self._threads.append(thread := threading.Thread(target=target, args=args, kwargs=kwargs))
        thread.start()

    async def shows(self, causes, *resources):
        """Assert that snapshots come to show just this, and go on showing it.

        `causes` counts requests by their cause and the function that it names.
        """
        expected, steady, deadline = (causes, set(resources)), 0, perf_counter() + 20
        while steady < _STEADY_SNAPSHOTS:
            await asyncio.sleep(0.002)
            # Unshielded, the test would look like a background task that is busy in a thread.
            await asyncio.shield(asyncio.wrap_future(self._camera_thread.submit(self._look)))
            for task in self._tasks:
                assert not task.done(), task.result()
            found = dict(Counter(map(_cause_and_function, self.blames.values()))), self.resources
            steady = steady + 1 if found == expected else 0
            assert steady or perf_counter() < deadline, f"{found} is not {expected}"

    def blames_for(self, cause):
        return [each for each in self.blames.values() if each.cause == cause]

    def _look(self):
        interval = SampleInterval(
            perf_counter(), 0.01, 0.01, gil_wait_seconds=self.gil_wait_seconds
        )
        self.snapshot = snapshot = self._camera.take(interval)
        for request, charge in classify(snapshot).charges.items():
            self.blames[request] = max(charge.shares, key=lambda share: share[1])[0]
        self.resources = {
            (each.kind, each.slots, linecache.getline(each.file, each.line).strip())
            for each in snapshot.resources.values()
        }

    async def close(self):
        os.close(self._write_end)
        if self._mute:  # A client that is cancelled in mid-handshake would leak its socket.
            self._mute.close()
        else:
            for task in self._to_cancel:
                task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.cleanup.aclose()
        for thread in self._threads:
            await asyncio.to_thread(thread.join)
        await asyncio.get_running_loop().shutdown_default_executor()
        self._camera_thread.shutdown()
        get_recorder(self._app).close()
        os.close(self._read_end)


def _cause_and_function(blame):
    return blame.cause, blame.location.frame and blame.location.frame.function

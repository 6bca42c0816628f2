"""Takes snapshots. It sees the app only through `internals`, so it holds none of its objects."""

import asyncio
import selectors
from collections import defaultdict
from collections.abc import Container
from itertools import repeat
from typing import Any, NamedTuple

from .._capture.batches import requests_of
from .._capture.request import Request
from . import internals
from .frames import Location, Locator
from .internals import ANYIO_POOL, ANYIO_THREAD_CALL, Innermost, TaskReference, ThreadInfo, Wait
from .kernel import Kernel
from .loops import LoopMonitor, monitors
from .owners import ThreadWork, work_of
from .snapshot import (
    Interval,
    LoopSnapshot,
    Pool,
    RequestSnapshot,
    Snapshot,
    TaskSnapshot,
    ThreadSnapshot,
    Work,
)

MAX_REQUESTS_PER_SNAPSHOT = 64
_MAX_POOL_HOLDERS = 8
_TASKS_PER_READ = 1000  # The app cannot take the GIL during a read, so each must be short.


class _Loop(NamedTuple):
    """An event loop, as it was at the start of a snapshot."""

    loop: asyncio.AbstractEventLoop
    time: float
    running: TaskReference | None
    work: Work
    location: Location
    snapshot: LoopSnapshot


class _KnownWait(NamedTuple):
    wait: Wait
    location: Location
    coroutines: tuple[str, ...]


class Camera:
    """Takes one snapshot after another, on the sampler's thread.

    Args:
        pipelines: Those whose requests are diagnosed.
    """

    def __init__(self, thread_work: ThreadWork, pipelines: Container[object]) -> None:
        self._thread_work, self._pipelines = thread_work, pipelines
        self._locator, self._kernel = Locator(), Kernel(_native_ids(internals.threads()))
        self._tasks: list[TaskReference] = []  # Kept, so that the references are not made again.
        self._waits: dict[TaskReference, _KnownWait] = {}
        self._count = 0

    def take(self, interval: Interval) -> Snapshot:
        self._count += 1
        # What changes fastest is read first, since Python may take the GIL from us at any time.
        loops = {
            monitor.thread: self._read_loop(monitor, loop, interval.end)
            for monitor in list(monitors.values())
            if (loop := monitor.loop()) and loop.is_running()
        }
        threads = internals.threads()
        work, on_threads, queued = self._read_jobs(threads)
        for thread, loop_now in loops.items():
            work[thread] = loop_now.work
            on_threads += [(thread, request) for request in loop_now.work.requests]

        self._tasks = internals.all_tasks([each.loop for each in loops.values()])
        innermosts: list[Innermost] = []
        for at in range(0, len(self._tasks), _TASKS_PER_READ):
            innermosts += internals.innermost_of_tasks(self._tasks[at : at + _TASKS_PER_READ])
        owners: list[Any] = list(map(getattr, innermosts, repeat("owner"), innermosts))
        requests = {request for owner in set(owners) for request in requests_of(owner)}
        chosen, groups = self._choose(requests.union(request for _, request in on_threads))

        wanted = {owner for owner in set(owners) if not chosen.isdisjoint(requests_of(owner))}
        of_chosen = zip(self._tasks, innermosts, owners, strict=True)
        tasks = self._read_tasks(
            {t: each for t, each, owner in of_chosen if owner in wanted}, loops
        )

        tasks_of, threads_of, queued_of = (defaultdict(list) for _ in range(3))
        pools: set[Pool] = set()
        for task in tasks:
            for request in task.work.requests:
                tasks_of[request].append(task)
            if task.anyio_thread in threads and threads[task.anyio_thread].has_job:
                # The thread knows of steps that started on it, which the task cannot see.
                work.setdefault(task.anyio_thread, task.work)
                on_threads += [(task.anyio_thread, request) for request in task.work.requests]
            elif task.anyio_thread is None and ANYIO_THREAD_CALL in task.coroutines:
                pools.add(ANYIO_POOL)
        for thread, request in on_threads:
            if request in chosen:
                threads_of[request].append(thread)
        for pool, job in queued:
            for request in chosen.intersection(job.requests):
                queued_of[request].append((pool, job))
                pools.add(pool)

        needed = {*loops, *self._pool_holders(threads, pools)}.union(*threads_of.values())
        scheduling = self._kernel.read(_native_ids(threads), needed, interval.seconds)
        # A pool's thread may be working for a request of another group.
        unknown_work = Work(route="" if groups == 1 else None)
        return Snapshot(
            interval,
            loops={thread: each.snapshot for thread, each in loops.items()},
            threads={
                thread: ThreadSnapshot(
                    scheduling[thread],
                    work.get(thread, unknown_work),
                    loops[thread].location if thread in loops else self._locate(thread),
                    threads[thread].pool if thread in threads and threads[thread].has_job else None,
                )
                for thread in scheduling
            },
            requests={
                request: RequestSnapshot(
                    age=max(request.pipeline.clock() - request.started_at, 0.0),
                    tasks=tasks_of.get(request, ()),
                    threads=threads_of.get(request, ()),
                    queued_in=queued_of.get(request, ()),
                    in_declared_wait=bool(request.waits and request.waits.open),
                )
                for request in chosen
            },
            groups=groups,
            native_cpu_rate=self._kernel.native_cpu_rate,
        )

    def _read_loop(
        self, monitor: LoopMonitor, loop: asyncio.AbstractEventLoop, now: float
    ) -> _Loop:
        stack, running = internals.stack(monitor.thread), internals.running_task(loop)
        is_polling = running is None and all(
            code is monitor.idle_code or code.co_filename == selectors.__file__
            for code, _ in stack[:1]
        )
        innermost = internals.innermost_of_tasks([running])[0] if running else None
        location = self._locator.locate([] if is_polling else stack, stop_at=monitor.idle_code)
        # The timer is overdue during a long hold, so the loop cannot go round without a tick.
        turn = monitor.ticks, running
        polled_at = now if is_polling else monitor.polled_at
        snapshot = LoopSnapshot(is_polling, monitor.overdue_seconds(now), polled_at, turn)
        return _Loop(loop, loop.time(), running, self._work(innermost), location, snapshot)

    def _read_jobs(
        self, threads: dict[int, ThreadInfo]
    ) -> tuple[dict[int, Work], list[tuple[int, Request]], list[tuple[Pool, Work]]]:
        """Return each thread's work, the requests that each holds up, and the queued jobs."""
        work, on_threads, busy_executors = {}, [], set()
        for thread, (_, pool, has_job) in threads.items():
            if has_job and isinstance(pool, int):
                busy_executors.add(pool)
                submitter, *awaiting = internals.running_job(thread) or [None]
                work[thread] = self._work(submitter)
                on_threads += [(thread, r) for each in awaiting for r in self._work(each).requests]
        for thread, innermost in self._thread_work.innermost().items():
            if thread not in monitors:
                work[thread] = self._work(innermost)
                on_threads += [(thread, request) for request in work[thread].requests]
        queued: list[tuple[Pool, Work]] = [
            (pool, self._work(innermost))
            for pool in busy_executors
            for innermost in set(internals.awaiting_queued_jobs(pool))
        ]
        return work, on_threads, queued

    def _choose(self, requests: set[Request]) -> tuple[set[Request], int]:
        """Return the group of requests whose turn it is, and the number of groups."""
        diagnosed = [r for r in requests if r.pipeline in self._pipelines and not r.finished]
        groups = len(diagnosed) // MAX_REQUESTS_PER_SNAPSHOT + 1
        # A tuple's hash mixes the bits of the address, which alone would fill the groups unevenly.
        return {each for each in diagnosed if (hash((each,)) + self._count) % groups == 0}, groups

    def _read_tasks(
        self, tasks: dict[TaskReference, Innermost], loops: dict[int, _Loop]
    ) -> list[TaskSnapshot]:
        """Describe the tasks that are not running. A wait is read once, however long it lasts."""
        threads_by_loop = {id(each.loop): thread for thread, each in loops.items()}
        for each in loops.values():
            tasks.pop(each.running, None)  # type: ignore[arg-type]
        known = [task for task in tasks if task in self._waits]
        are_current = internals.are_still_waiting(known, [self._waits[t].wait for t in known])
        kept = {t: self._waits[t] for t, is_kept in zip(known, are_current, strict=True) if is_kept}
        self._waits = {task: kept.get(task) or self._read_wait(task) for task in tasks}
        waits = [each.wait for each in self._waits.values()]
        are_waiting = internals.are_still_waiting(list(tasks), waits)

        found = []
        for (task, innermost), is_waiting in zip(tasks.items(), are_waiting, strict=True):
            wait, location, coroutines = self._waits[task]
            if (thread := threads_by_loop.get(wait.loop_id or 0)) is not None:
                due_at = wait.timer_due_at
                snapshot = TaskSnapshot(
                    loop=thread,
                    work=self._work(innermost),
                    location=location,
                    coroutines=coroutines,
                    wait=wait.future if is_waiting else None,
                    awaits_tasks=wait.is_for_tasks,
                    timer_overdue=None if due_at is None else loops[thread].time - due_at,
                    anyio_thread=wait.anyio_thread,
                )
                found.append(snapshot)
        return found

    def _read_wait(self, task: TaskReference) -> _KnownWait:
        wait = internals.wait_of(task)
        names = tuple(code.co_name for code, _ in wait.stack)
        return _KnownWait(wait, self._locator.locate(wait.stack), names)

    def _pool_holders(self, threads: dict[int, ThreadInfo], pools: set[Pool]) -> list[int]:
        """Return a few of the busy threads of each of these pools, in rotation."""
        holders = []
        for pool in pools:
            busy = [
                thread for thread, info in threads.items() if info.pool == pool and info.has_job
            ]
            start = self._count % (len(busy) or 1)
            holders += (busy[start:] + busy[:start])[:_MAX_POOL_HOLDERS]
        return holders

    def _locate(self, thread: int) -> Location:
        return self._locator.locate(internals.stack(thread))

    def _work(self, innermost: Innermost) -> Work:
        return work_of(innermost, self._locator)


def _native_ids(threads: dict[int, ThreadInfo]) -> dict[int, int]:
    return {thread: info.native_id for thread, info in threads.items()}

"""Takes snapshots. It sees the app only through `internals`, so it holds none of its objects."""

import asyncio
import selectors
from collections import defaultdict
from collections.abc import Container
from operator import attrgetter
from typing import NamedTuple

from .._capture.request import Request
from . import internals
from .frames import Location, Locator
from .internals import ANYIO_POOL, Stack, TaskReference, ThreadInfo
from .jobs import JobHistory, Jobs
from .kernel import Kernel
from .loops import LoopMonitor, monitors
from .owners import ThreadWork, age_of, work_of
from .resources import KnownResources
from .snapshot import (
    LoopSnapshot,
    RequestSnapshot,
    SampleInterval,
    Scheduling,
    Site,
    Snapshot,
    TaskSnapshot,
    ThreadSnapshot,
    Waiting,
    Work,
)
from .tasks import RunningLoop, TaskReader

MAX_REQUESTS_PER_SNAPSHOT = 64
_MAX_POOL_HOLDERS = 8
_MAX_OTHERS = 32


class _LoopNow(NamedTuple):
    running: RunningLoop
    work: Work
    stack: Stack
    location: Location
    snapshot: LoopSnapshot


class _Selection(NamedTuple):
    """The requests that one snapshot looks at.

    Attributes:
        chosen: Those that it charges: all requests in flight, or one of `groups` groups of them.
        oldest: Those that may be holding what the chosen ones wait for. Queues are served in
            order, so the holders of a resource are among the oldest requests.
    """

    chosen: set[Request]
    groups: int
    oldest: list[Request]


class Camera:
    """Takes one snapshot after another, on the sampler's thread.

    Usually it reads only the requests' own tasks and threads. After a snapshot in which one waited
    for other code in this process, it also *looks around* for that code, in background tasks, in
    the app's own threads and in the oldest requests.

    Args:
        pipelines: Those whose requests are diagnosed.
    """

    def __init__(self, thread_work: ThreadWork, pipelines: Container[object]) -> None:
        self._thread_work, self._pipelines = thread_work, pipelines
        self._locator = Locator()
        self._resources = KnownResources(self._locator)
        self._tasks = TaskReader(self._locator, self._resources)
        self._ids_within_reach: dict[int, frozenset[int]] = {}  # By a thread's native id.
        self._history = JobHistory()
        self._looks_around = False
        self._count = 0
        self.restart()

    def restart(self) -> None:
        """Forget the moving averages and the tasks, after a time with no snapshots."""
        self._kernel = Kernel(_native_ids(internals.threads()))
        self._tasks.forget()

    def take(self, interval: SampleInterval) -> Snapshot:
        self._count += 1
        # What changes fastest is read first, since Python may take the GIL from us at any time.
        loops = {
            monitor.thread: self._read_loop(monitor, loop, interval.end)
            for monitor in list(monitors.values())
            if (loop := monitor.loop()) and loop.is_running()
        }
        infos = internals.threads()
        jobs = self._read_jobs(infos, loops)
        chosen, groups, oldest = selection = self._select_requests(loops, jobs)
        background = _MAX_OTHERS if self._looks_around else 0
        tasks = self._tasks.read(chosen.union(oldest), background, jobs.thread_of_future)
        jobs.add_anyio_jobs(infos, tasks)
        infos = self._history.without_sizes_of_new_executors(infos, jobs)
        threads = self._read_threads(infos, loops, jobs, selection, tasks, interval.seconds)

        requests = _request_snapshots(chosen, jobs, tasks, threads)
        if interval.gil_wait_seconds:
            self._history.remember_code(requests.values(), threads)
        others = [task for task in tasks if chosen.isdisjoint(task.work.requests)]
        waits = [task.waiting for request in requests.values() for task in request.tasks]
        waits += [thread.waiting for thread in threads.values()]
        full: set[Site] = set()
        if self._looks_around:
            awaited = frozenset(each.object_id for each in waits if each.object_id)
            others = [self._tasks.with_references(task, awaited) for task in others]
            threads |= self._with_references(threads, infos, awaited)
            full = _full_resources([*tasks, *threads.values()], selection)
        self._resources.count_holders(full)
        self._looks_around = any(each.site or each.object_id for each in waits)
        self._kernel.find_native_threads(interval.end)

        return Snapshot(
            interval,
            loops={thread: each.snapshot for thread, each in loops.items()},
            threads=threads,
            requests=requests,
            groups=groups,
            other_tasks=others,
            resources=self._resources.resources(),
            job_code=self._history.code,
            process_cpu_rate=self._kernel.process_cpu_rate,
            native_cpu_rate=self._kernel.native_cpu_rate,
        )

    def _read_loop(
        self, monitor: LoopMonitor, loop: asyncio.AbstractEventLoop, now: float
    ) -> _LoopNow:
        stack = internals.stack(monitor.thread)
        task: TaskReference | None = internals.running_task(loop)
        is_polling = task is None and all(
            code is monitor.idle_code or code.co_filename == selectors.__file__
            for code, _ in stack[:1]
        )
        stack = [] if is_polling else stack
        innermosts = internals.innermost_of_tasks([task])[1] if task else []
        work = work_of(next(iter(innermosts), None), self._locator)
        # The timer is overdue during a long hold, so the loop cannot go round without a tick.
        turn = monitor.ticks, task
        polled_at = now if is_polling else monitor.polled_at
        return _LoopNow(
            RunningLoop(monitor.thread, loop, loop.time(), task),
            work,
            stack,
            self._locator.locate(stack, stop_at=monitor.idle_code),
            LoopSnapshot(is_polling, monitor.overdue_seconds(now), polled_at, turn),
        )

    def _read_jobs(self, infos: dict[int, ThreadInfo], loops: dict[int, _LoopNow]) -> Jobs:
        jobs = Jobs()
        jobs.read_executors(infos, self._locator)
        jobs.read_anyio_threads(infos)
        for thread, innermost in self._thread_work.innermost().items():
            if thread not in monitors:
                jobs.add(thread, work := work_of(innermost, self._locator), [work])
        for thread, loop in loops.items():
            jobs.add(thread, loop.work, [loop.work])
        return jobs

    def _select_requests(self, loops: dict[int, _LoopNow], jobs: Jobs) -> _Selection:
        with_tasks = self._tasks.take_census([each.running for each in loops.values()])
        requests = {
            each
            for each in (*with_tasks, *jobs.threads_of)
            if each.pipeline in self._pipelines and not each.finished
        }
        groups = len(requests) // MAX_REQUESTS_PER_SNAPSHOT + 1
        # A tuple's hash mixes the bits of the address, which alone would fill the groups unevenly.
        chosen = {each for each in requests if (hash((each,)) + self._count) % groups == 0}
        by_age = sorted(requests, key=attrgetter("started_at")) if self._looks_around else []
        return _Selection(chosen, groups, by_age[:_MAX_OTHERS])

    def _read_threads(
        self,
        infos: dict[int, ThreadInfo],
        loops: dict[int, _LoopNow],
        jobs: Jobs,
        selection: _Selection,
        tasks: list[TaskSnapshot],
        elapsed_seconds: float,
    ) -> dict[int, ThreadSnapshot]:
        needed = self._needed_threads(infos, jobs, selection.chosen, tasks).union(loops)
        scheduling = self._kernel.read(_native_ids(infos), needed, elapsed_seconds)
        # Our threads work in short bursts, which a moving average would make a rival of.
        ours = {thread for thread, info in infos.items() if info.is_ours} - needed
        scheduling = {thread: each for thread, each in scheduling.items() if thread not in ours}
        handed_over = {task.thread: task for task in tasks}
        # With several groups, a thread of unknown work may be serving another group's request.
        unknown_work = Work(route="" if selection.groups == 1 else None)
        return {
            thread: self._read_thread(
                thread,
                ThreadSnapshot(scheduling[thread], jobs.work.get(thread, unknown_work)),
                infos.get(thread),
                loops.get(thread),
                handed_over.get(thread),
            )
            for thread in scheduling
        }

    def _needed_threads(
        self,
        infos: dict[int, ThreadInfo],
        jobs: Jobs,
        chosen: set[Request],
        tasks: list[TaskSnapshot],
    ) -> set[int]:
        """Return the threads of these requests, and some of those that may be holding them up."""
        needed = {thread for request in chosen for thread in jobs.threads_of.get(request, ())}
        full_pools = {pool for request in chosen for pool, _ in jobs.queued_of.get(request, ())}
        if any(internals.waits_for_anyio_thread(task.coroutines) for task in tasks):
            full_pools.add(ANYIO_POOL)
        for pool in full_pools:
            busy = [thread for thread, info in infos.items() if info.pool == pool and info.has_job]
            start = self._count % (len(busy) or 1)  # They take turns.
            needed.update((busy[start:] + busy[:start])[:_MAX_POOL_HOLDERS])
        if self._looks_around:
            working = [
                t for t, info in infos.items() if info.has_job or not (info.pool or info.is_ours)
            ]
            needed.update(working[: 3 * _MAX_OTHERS])
        return needed

    def _read_thread(
        self,
        thread: int,
        snapshot: ThreadSnapshot,
        info: ThreadInfo | None,
        loop: _LoopNow | None,
        task: TaskSnapshot | None,
    ) -> ThreadSnapshot:
        """Add its code to a thread's snapshot. `task` is the one that gave it its job."""

        def is_in_futex() -> bool:
            """It may have woken and moved on before its stack was read, so ask again after."""
            was_in_futex = snapshot.scheduling.state == "futex"
            return was_in_futex and info is not None and self._kernel.is_in_futex(info.native_id)

        stack = loop.stack if loop else internals.stack(thread)
        if _is_asleep(snapshot.scheduling) and internals.is_between_jobs(stack):
            return ThreadSnapshot(snapshot.scheduling)  # Its job has ended since it was listed.
        location = loop.location if loop else self._locator.locate(stack)
        pool = info.pool if info and info.has_job else None
        slots = info.pool_slots if info else None
        if task and pool:
            location = _with_caller(location, task.location)
            slots = slots or task.anyio_slots
        waiting, holds = Waiting(), self._resources.held_in(stack)
        # A thread of no request's that is at a lock's line may be a waiter too, and no holder.
        if _is_asleep(snapshot.scheduling) and (snapshot.work.requests or holds):
            waiting = self._resources.read_thread(thread, stack, is_in_futex)
        self._resources.note_holds(thread, holds, waiting)
        return snapshot._replace(
            location=location, pool=pool, pool_slots=slots, waiting=waiting, holds=holds
        )

    def _with_references(
        self,
        threads: dict[int, ThreadSnapshot],
        infos: dict[int, ThreadInfo],
        awaited: frozenset[int],
    ) -> dict[int, ThreadSnapshot]:
        """Return the app's own threads, each with the awaited objects that it was given."""
        own = {t: infos[t].native_id for t in threads if t in infos and infos[t].pool is None}
        known = self._ids_within_reach
        self._ids_within_reach = known = {
            native_id: known.get(native_id) or internals.ids_within_reach(thread)
            for thread, native_id in (own.items() if awaited else ())
        }
        return {
            thread: threads[thread]._replace(refers_to=known[native_id] & awaited)
            for thread, native_id in own.items()
            if native_id in known
        }


def _request_snapshots(
    chosen: set[Request], jobs: Jobs, tasks: list[TaskSnapshot], threads: dict[int, ThreadSnapshot]
) -> dict[Request, RequestSnapshot]:
    tasks_of: defaultdict[Request, list[TaskSnapshot]] = defaultdict(list)
    for task in tasks:
        for request in task.work.requests:
            tasks_of[request].append(task)
    working = {ident for ident, thread in threads.items() if thread.work.requests or thread.pool}
    return {
        request: RequestSnapshot(
            age=age_of(request),
            tasks=tasks_of[request],
            threads=list(working.intersection(jobs.threads_of.get(request, ()))),
            queued_in=jobs.queued_of.get(request, ()),
            in_declared_wait=bool(request.waits and request.waits.open),
        )
        for request in chosen
    }


def _full_resources(parts: list[TaskSnapshot | ThreadSnapshot], selection: _Selection) -> set[Site]:
    """Return the resources for which somebody waits, if all their holders are in the snapshot."""
    oldest = set(selection.oldest)
    return {
        part.waiting.site
        for part in parts
        if part.waiting.site and (selection.groups == 1 or oldest.intersection(part.work.requests))
    }


def _with_caller(location: Location, caller: Location) -> Location:
    """Where a thread runs none of the app's code, name the line that handed the work over."""
    activity = caller.activity if location.activity == "framework" else location.activity
    if location.in_app or not caller.in_app:
        return location._replace(activity=activity or location.activity)
    callees = () if location.activity == "framework" else location.stack
    return caller._replace(stack=(*caller.stack, *callees), activity=activity)


def _is_asleep(scheduling: Scheduling) -> bool:
    return scheduling.state in ("futex", "asleep", "unknown")


def _native_ids(infos: dict[int, ThreadInfo]) -> dict[int, int]:
    return {thread: info.native_id for thread, info in infos.items()}

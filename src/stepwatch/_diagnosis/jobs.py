"""Matches threads with the requests that they work for, and finds jobs that have no thread yet."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import product
from time import perf_counter

from .._capture.request import Request
from . import internals
from .frames import Locator
from .internals import ANYIO_POOL, ThreadInfo
from .owners import age_of, work_of
from .snapshot import JobCode, Pool, RequestSnapshot, TaskSnapshot, ThreadSnapshot, Work


class Jobs:
    """What the threads are doing at one snapshot, and for whom.

    Attributes:
        work: By thread.
        threads_of: By request, the threads that it is waiting for.
        queued_of: By request, the jobs that it awaits and that have no thread yet.
        thread_of_future: By the id of a job's asyncio future.
    """

    def __init__(self) -> None:
        self.work: dict[int, Work] = {}
        self.threads_of: defaultdict[Request, set[int]] = defaultdict(set)
        self.queued_of: defaultdict[Request, list[tuple[Pool, Work]]] = defaultdict(list)
        self.thread_of_future: dict[int | None, int] = {}

    def add(self, thread: int, work: Work, waiting: Iterable[Work]) -> None:
        """Say what a thread does, in place of what was said before, and who waits for it."""
        self.work[thread] = work
        for each in waiting:
            for request in each.requests:
                self.threads_of[request].add(thread)

    def read_executors(self, infos: Mapping[int, ThreadInfo], locator: Locator) -> None:
        """Add the running and the queued jobs of every `ThreadPoolExecutor`."""
        busy_executors = set()
        for thread, info in infos.items():
            if info.has_job and isinstance(info.pool, int):
                busy_executors.add(info.pool)
                future_id, innermosts = internals.running_job(thread)
                submitter, *waiting = [work_of(each, locator) for each in innermosts or [None]]
                self.add(thread, submitter, waiting)
                self.thread_of_future[future_id or 0] = thread
        for pool in busy_executors:
            for waiter in set(internals.awaiting_queued_jobs(pool)):
                for request in (work := work_of(waiter, locator)).requests:
                    self.queued_of[request].append((pool, work))

    def read_anyio_threads(self, infos: Mapping[int, ThreadInfo]) -> None:
        """Note which job each of anyio's threads has, so that the task of each can be found."""
        for thread, info in infos.items():
            if info.has_job and info.pool == ANYIO_POOL and (job := internals.anyio_job(thread)):
                self.thread_of_future[job] = thread

    def add_anyio_jobs(self, infos: Mapping[int, ThreadInfo], tasks: list[TaskSnapshot]) -> None:
        """Add the jobs on anyio's threads. Only the task that awaits one knows whose it is."""
        for task in tasks:
            info = infos.get(task.thread or 0)
            if task.thread and info and info.pool == ANYIO_POOL and info.has_job:
                # The thread knows of steps that started on it, which the task cannot see.
                self.add(task.thread, self.work.get(task.thread, task.work), [task.work])


class JobHistory:
    """What earlier snapshots have shown of pools and their jobs.

    Attributes:
        code: As `Snapshot.job_code`.
    """

    def __init__(self) -> None:
        self.code: dict[object, JobCode] = {}
        self._first_seen_at: dict[int, float] = {}  # Of executors' threads, by native id.

    def without_sizes_of_new_executors(
        self, infos: dict[int, ThreadInfo], jobs: Jobs
    ) -> dict[int, ThreadInfo]:
        """An executor that is made for one request, as Django's are, limits no other request.

        It is taken for one if its thread is newer than the request, and no other request waits.
        """
        seen_at = self._first_seen_at = {
            info.native_id: self._first_seen_at.get(info.native_id) or perf_counter()
            for info in infos.values()
            if info.pool_slots
        }
        waiting: defaultdict[Pool | None, set[Request]] = defaultdict(set)
        for request, queued in jobs.queued_of.items():
            for pool, _ in queued:
                waiting[pool].add(request)
        return infos | {
            thread: info._replace(pool_slots=None)
            for thread, work in jobs.work.items()
            if work.requests and (info := infos.get(thread)) and info.pool_slots
            if perf_counter() - seen_at[info.native_id] < age_of(work.requests[0])
            if waiting[info.pool].issubset(work.requests)
        }

    def remember_code(
        self, requests: Iterable[RequestSnapshot], threads: Mapping[int, ThreadSnapshot]
    ) -> None:
        """Call it for a snapshot before which another thread held the GIL."""
        for request in requests:
            for task, ident in product(request.tasks, request.threads):
                location, state = threads[ident].location, threads[ident].scheduling.state
                is_its_job = task.thread == ident or (task.awaits_a_job and not task.thread)
                has_begun = location.in_app and location.stack != task.location.stack
                if is_its_job and has_begun and state == "wants_gil" and threads[ident].pool:
                    self.code[task.await_site] = JobCode(threads[ident].work.step, location)

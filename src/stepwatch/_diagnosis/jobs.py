"""Matches threads with the requests that they work for, and finds jobs that have no thread yet."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from .._capture.request import Request
from . import internals
from .frames import Locator
from .internals import ANYIO_POOL, ThreadInfo
from .owners import work_of
from .snapshot import Pool, TaskSnapshot, Work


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

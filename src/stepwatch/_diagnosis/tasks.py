"""Finds each request's asyncio tasks, and describes them for a snapshot."""

import asyncio
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, compress, islice, repeat
from typing import Any, NamedTuple

from .._capture.batches import requests_of
from .._capture.request import Request
from . import internals
from .frames import Location, Locator
from .internals import ANYIO_THREAD_CALL, WAITS_FOR_TASKS, Innermost, TaskReference, Wait
from .libraries import DEPENDENCY_IN_THREAD, THREAD_CALLS
from .loops import monitors
from .owners import work_of
from .resources import KnownResources
from .snapshot import TaskSnapshot, Waiting, Work

_TASKS_PER_READ = 1000  # The app cannot take the GIL during a read, so each must be short.
_WINDOW_STEP = 3  # Small, because a task's wait is read anew when it comes into the window.


class RunningLoop(NamedTuple):
    """An event loop, with its time and its running task at the start of a snapshot."""

    thread: int
    loop: asyncio.AbstractEventLoop
    time: float
    task: TaskReference | None


class _KnownWait(NamedTuple):
    """`lacks_a_line` is for a task that may wait for a resource, but has none of the app's code."""

    wait: Wait
    location: Location
    coroutines: tuple[str, ...]
    waiting: Waiting
    lacks_a_line: bool
    awaits_a_job: bool


class TaskReader:
    """For each snapshot, call `take_census` and then `read`. A wait is read once while it lasts."""

    def __init__(self, locator: Locator, resources: KnownResources) -> None:
        self._locator, self._resources = locator, resources
        self.forget()

    def forget(self) -> None:
        self._tasks: list[TaskReference] = []  # Kept, so that the references are not made again.
        self._innermosts: list[Innermost] = []
        self._owners: list[Any] = []
        self._loops: dict[int | None, RunningLoop] = {}
        self._waits: dict[TaskReference, _KnownWait] = {}
        self._by_future: dict[int, TaskReference] = {}
        self._involved: set[TaskReference] = set()  # Background tasks that have held a request up.
        self._window_start = 0

    def take_census(self, loops: list[RunningLoop]) -> set[Request]:
        """Return every request that has a task. This makes no object for each of them."""
        self._loops = {id(each.loop): each for each in loops}
        tasks = internals.all_tasks([each.loop for each in loops])
        self._tasks, self._innermosts = [], []
        for at in range(0, len(tasks), _TASKS_PER_READ):
            pending, innermosts = internals.innermost_of_tasks(tasks[at : at + _TASKS_PER_READ])
            self._tasks += pending
            self._innermosts += innermosts
        self._owners = list(map(getattr, self._innermosts, repeat("owner"), self._innermosts))
        return {request for owner in set(self._owners) for request in requests_of(owner)}

    def read(
        self, requests: set[Request], background: int, thread_of_future: Mapping[int | None, int]
    ) -> list[TaskSnapshot]:
        """Describe the suspended tasks of these requests, and some `background` tasks of none."""
        owners = set(self._owners)
        wanted = {owner for owner in owners if not requests.isdisjoint(requests_of(owner))}
        tasks = dict(self._tasks_of(wanted))
        if background:
            ownerless = {owner for owner in owners if not requests_of(owner)}
            tasks.update(self._background_tasks(ownerless, background))
        for running in filter(None, (each.task for each in self._loops.values())):
            tasks.pop(running, None)

        self._update_waits(tasks)
        adopted = self._adopted_waits(tasks)
        found = [
            self._snapshot(task, work, loop, adopted.get(task), thread_of_future)
            for task, work in tasks.items()
            if (loop := self._loops.get(self._waits[task].wait.loop_id))
        ]
        self._innermosts = self._owners = []
        self._loops = {}
        return found

    def with_references(self, task: TaskSnapshot, awaited: frozenset[int]) -> TaskSnapshot:
        """Add those of the awaited objects that a background task of the app's has at hand."""
        if task.work.requests or not (awaited and task.wait and task.location.in_app):
            return task
        reference = self._by_future[id(task.wait)]
        if refers_to := internals.ids_within_reach(reference) & awaited:
            self._involved.add(reference)
        return task._replace(refers_to=refers_to)

    def _tasks_of(self, owners: set[Any]) -> Iterator[tuple[TaskReference, Work]]:
        everything = zip(self._tasks, self._innermosts, self._owners, strict=True)
        return (
            (t, work_of(each, self._locator)) for t, each, owner in everything if owner in owners
        )

    def _background_tasks(self, owners: set[Any], count: int) -> dict[TaskReference, Work]:
        """Return a window that moves slowly over these owners' tasks, and those that mattered."""
        everything = zip(self._tasks, self._innermosts, strict=True)
        innermosts = dict(compress(everything, map(owners.__contains__, self._owners)))
        self._involved = set(islice(self._involved & innermosts.keys(), count))
        self._window_start = start = (self._window_start + _WINDOW_STEP) % (len(innermosts) or 1)
        window = islice(chain(innermosts, innermosts), start, start + count)
        return {t: work_of(innermosts[t], self._locator) for t in (*window, *self._involved)}

    def _update_waits(self, tasks: Collection[TaskReference]) -> None:
        """Read the waits of these tasks, except those that have lasted since the last snapshot."""
        known = [task for task in tasks if task in self._waits]
        are_current = internals.are_still_waiting(known, [self._waits[t].wait for t in known])
        kept = {task: self._waits[task] for task in compress(known, are_current)}
        self._waits = {task: kept.get(task) or self._read_wait(task) for task in tasks}
        self._by_future = {id(each.wait.future): task for task, each in self._waits.items()}

    def _read_wait(self, task: TaskReference) -> _KnownWait:
        wait = internals.wait_of(task)
        waiting = self._resources.read_task(task, wait.stack) if wait.future else Waiting()
        if waiting.is_for_apps_future:
            waiting = Waiting() if wait.is_for_tasks else waiting._replace(object_id=wait.future_id)
        names = tuple(code.co_name for code, _ in wait.stack)
        location = self._locator.locate(wait.stack)
        lacks_a_line = not location.in_app and self._resources.may_acquire(wait.stack)
        awaits_a_job = any(self._locator.function(c).key in THREAD_CALLS for c, _ in wait.stack)
        lacks_a_line = lacks_a_line and bool(wait.future)
        return _KnownWait(wait, location, names, waiting, lacks_a_line, awaits_a_job)

    def _adopted_waits(self, tasks: Mapping[TaskReference, Work]) -> dict[TaskReference, Waiting]:
        """Give the wait of a task with none of the app's code to the task that awaits it.

        `gather(client.get(a), client.get(b))` makes such tasks. So does `wait_for` on Python 3.11.
        """
        children = {tasks[t].requests: t for t, known in self._waits.items() if known.lacks_a_line}
        adopted = {}
        for task, known in self._waits.items() if children else ():
            requests = tasks[task].requests
            child = children.get(requests) if requests and known.location.in_app else None
            if child and (known.wait.is_for_tasks or known.coroutines[0] in WAITS_FOR_TASKS):
                stack = self._waits[child].wait.stack + known.wait.stack
                if site := self._resources.read_task(child, stack).site:
                    adopted[task] = Waiting(site)
        return adopted

    def _snapshot(
        self,
        task: TaskReference,
        work: Work,
        loop: RunningLoop,
        adopted: Waiting | None,
        thread_of_future: Mapping[int | None, int],
    ) -> TaskSnapshot:
        known = self._waits[task]
        wait, due_at = known.wait, known.wait.timer_due_at
        thread = wait.anyio_thread or thread_of_future.get(wait.anyio_job or wait.future_id)
        waiting = Waiting() if thread or wait.anyio_job else adopted or known.waiting
        self._resources.note_holds(task, holds := self._resources.held_in(wait.stack), waiting)
        if holds and not work.requests:
            self._involved.add(task)
        return TaskSnapshot(
            loop=loop.thread,
            work=work,
            location=known.location,
            coroutines=known.coroutines,
            wait=wait.future,
            awaits_tasks=wait.is_for_tasks,
            timer_overdue=None if due_at is None else loop.time - due_at,
            awaits_a_job=known.awaits_a_job,
            thread=thread,
            anyio_slots=_anyio_slots(known, loop),
            waiting=waiting,
            holds=holds,
        )


def _anyio_slots(known: _KnownWait, loop: RunningLoop) -> int | None:
    if ANYIO_THREAD_CALL not in known.coroutines or internals.waits_for_anyio_thread(
        known.coroutines
    ):
        return None
    if known.wait.anyio_slots == 1 and DEPENDENCY_IN_THREAD in known.coroutines:
        return None
    limiter = getattr(monitors.get(loop.thread), "thread_limiter", None)
    default = limiter.total_tokens if limiter and type(limiter.total_tokens) is int else None
    return known.wait.anyio_slots or default

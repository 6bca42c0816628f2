"""Finds each request's asyncio tasks, and describes them for a snapshot."""

import asyncio
from collections.abc import Iterator, Mapping
from itertools import islice, repeat
from typing import Any, NamedTuple

from .._capture.batches import requests_of
from .._capture.request import Request
from . import internals
from .frames import Location, Locator
from .internals import Innermost, TaskReference, Wait
from .loops import monitors
from .owners import work_of
from .resources import KnownResources
from .snapshot import TaskSnapshot, Waiting, Work

_TASKS_PER_READ = 1000  # The app cannot take the GIL during a read, so each must be short.


class RunningLoop(NamedTuple):
    """An event loop, with its time and its running task at the start of a snapshot."""

    thread: int
    loop: asyncio.AbstractEventLoop
    time: float
    task: TaskReference | None


class _KnownWait(NamedTuple):
    wait: Wait
    location: Location
    coroutines: tuple[str, ...]
    waiting: Waiting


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

    def take_census(self, loops: list[RunningLoop]) -> set[Request]:
        """Return every request that has a task. This makes no object for each of them."""
        self._loops = {id(each.loop): each for each in loops}
        self._tasks = tasks = internals.all_tasks([each.loop for each in loops])
        self._innermosts = innermosts = []
        for at in range(0, len(tasks), _TASKS_PER_READ):
            innermosts += internals.innermost_of_tasks(tasks[at : at + _TASKS_PER_READ])
        self._owners = list(map(getattr, innermosts, repeat("owner"), innermosts))
        return {request for owner in set(self._owners) for request in requests_of(owner)}

    def read(
        self, requests: set[Request], background: int, thread_of_future: Mapping[int | None, int]
    ) -> list[TaskSnapshot]:
        """Describe the suspended tasks of these requests, and up to `background` tasks of none."""
        owners = set(self._owners)
        wanted = {owner for owner in owners if not requests.isdisjoint(requests_of(owner))}
        tasks = dict(self._tasks_of(wanted))
        if background:
            ownerless = {owner for owner in owners if not requests_of(owner)}
            tasks.update(islice(self._tasks_of(ownerless), background))
        for running in filter(None, (each.task for each in self._loops.values())):
            tasks.pop(running, None)

        known = [task for task in tasks if task in self._waits]
        are_current = internals.are_still_waiting(known, [self._waits[t].wait for t in known])
        kept = {t: self._waits[t] for t, is_kept in zip(known, are_current, strict=True) if is_kept}
        self._waits = {task: kept.get(task) or self._read_wait(task) for task in tasks}
        self._by_future = {id(each.wait.future): task for task, each in self._waits.items()}
        found = [
            self._snapshot(self._waits[task], work, loop, thread_of_future)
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
        within_reach = internals.ids_within_reach(self._by_future[id(task.wait)])
        return task._replace(refers_to=within_reach & awaited)

    def anyio_slots(self, task: TaskSnapshot) -> int | None:
        """Return the size of the limiter under which a task has one of anyio's threads."""
        if task.wait and (slots := self._waits[self._by_future[id(task.wait)]].wait.anyio_slots):
            return slots
        limiter = getattr(monitors.get(task.loop), "thread_limiter", None)
        return limiter.total_tokens if limiter and type(limiter.total_tokens) is int else None

    def _tasks_of(self, owners: set[Any]) -> Iterator[tuple[TaskReference, Work]]:
        everything = zip(self._tasks, self._innermosts, self._owners, strict=True)
        return (
            (t, work_of(each, self._locator)) for t, each, owner in everything if owner in owners
        )

    def _read_wait(self, task: TaskReference) -> _KnownWait:
        wait = internals.wait_of(task)
        waiting = self._resources.read(task, wait.stack) if wait.future else Waiting()
        if waiting.is_for_apps_future:
            waiting = Waiting() if wait.is_for_tasks else waiting._replace(object_id=wait.future_id)
        names = tuple(code.co_name for code, _ in wait.stack)
        return _KnownWait(wait, self._locator.locate(wait.stack), names, waiting)

    def _snapshot(
        self,
        known: _KnownWait,
        work: Work,
        loop: RunningLoop,
        thread_of_future: Mapping[int | None, int],
    ) -> TaskSnapshot:
        wait, due_at = known.wait, known.wait.timer_due_at
        thread = wait.anyio_thread or thread_of_future.get(wait.future_id)
        return TaskSnapshot(
            loop=loop.thread,
            work=work,
            location=known.location,
            coroutines=known.coroutines,
            wait=wait.future,
            awaits_tasks=wait.is_for_tasks,
            timer_overdue=None if due_at is None else loop.time - due_at,
            thread=thread,
            waiting=Waiting() if thread else known.waiting,
            holds=self._resources.held_in(wait.stack),
        )

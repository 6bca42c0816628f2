"""Finds, in a snapshot, the code that a waiting request depends on."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from .profile import Blame, Shares
from .snapshot import Site, Snapshot, TaskSnapshot, ThreadSnapshot
from .thread_causes import code_on

Code = TaskSnapshot | ThreadSnapshot


class Producer(NamedTuple):
    """A thread or a background task of the app's, such as a batcher, that a request waits for.

    Attributes:
        code, thread: What it is doing, and the thread on which it does so.
        clients: How many requests it is working for. Zero for a request that is still queued.
        has_a_queue: Whether any request is.
    """

    code: Code
    thread: int | None
    clients: int
    has_a_queue: bool


def contention_shares(snapshot: Snapshot, site: Site) -> Shares:
    """Divide a wait for a resource among the code that holds it."""
    tasks = [task for request in snapshot.requests.values() for task in request.tasks]
    everyone: list[Code] = [*tasks, *snapshot.other_tasks, *snapshot.threads.values()]
    resource = snapshot.resources.get(site)
    holders = [
        _where_it_works(snapshot, each)
        for each in everyone
        if site in each.holds and each.waiting.site != site
    ]
    blames = [code_on(each, "contention")._replace(resource=resource) for each in holders]
    blames = blames or [Blame("contention", resource=resource)]
    return [(blame, 1 / len(blames)) for blame in blames]


def producers(snapshot: Snapshot, waiters: Mapping[Any, Code | None]) -> dict[Any, Producer]:
    """Return, for those requests that have one, the code that will fill in what they wait for.

    That is code of no request's which has the awaited object at hand. Requests that wait at the
    same line, for an object that nobody has taken yet, are in its queue.
    """
    waiting = {key: each for key, each in waiters.items() if each and each.waiting.object_id}
    candidates: list[tuple[Code, int | None]] = [
        *((task, task.thread) for task in snapshot.other_tasks if _is_working(task)),
        *((each, ident) for ident, each in snapshot.threads.items() if ident not in snapshot.loops),
    ]
    by_object = {
        object_id: at for at, (each, _) in enumerate(candidates) for object_id in each.refers_to
    }
    served = {
        key: by_object[each.waiting.object_id]
        for key, each in waiting.items()
        if each.waiting.object_id in by_object
    }
    by_line = {
        waiting[key].location.frame: at
        for key, at in served.items()
        if waiting[key].waiting.is_for_apps_future
    }
    queued = {
        key: by_line[each.location.frame]
        for key, each in waiting.items()
        if key not in served and each.location.frame in by_line
    }
    clients = Counter(served.values())
    return {
        key: Producer(
            _where_it_works(snapshot, candidates[at][0]),
            candidates[at][1],
            clients[at] if key in served else 0,
            has_a_queue=at in queued.values(),
        )
        for key, at in (served | queued).items()
    }


def _is_working(task: TaskSnapshot) -> bool:
    """One that sleeps, or that waits for a queue itself, may only happen to refer to the object."""
    return task.timer_overdue is None and not (task.waiting.object_id or task.awaits_tasks)


def _where_it_works(snapshot: Snapshot, code: Code) -> Code:
    """Return the thread to which a task has handed its work, if it has."""
    thread = snapshot.threads.get(code.thread or 0) if isinstance(code, TaskSnapshot) else None
    return thread if thread and thread.pool else code

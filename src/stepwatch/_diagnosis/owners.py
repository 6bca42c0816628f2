"""Whom running code works for: its step, its requests and its route."""

import asyncio
import sys
from itertools import compress
from operator import itemgetter
from threading import get_ident

from .._capture.batches import Batch, requests_of
from .._capture.carrier import ROUTING_KEYS, Routing
from .._capture.request import Request
from .._capture.runs import StepOwner, StepRun
from .._runtime import in_forked_child
from .atomic import AtomicRead, attribute, flatten
from .frames import Locator
from .internals import Innermost
from .loops import monitors
from .profile import Profile
from .snapshot import Work

_BATCH_DEPTH = 100  # A batch is deeper than any of the steps that wait for it.


def work_of(innermost: Innermost, locator: Locator) -> Work:
    owner = innermost.owner if isinstance(innermost, StepRun) else innermost
    requests = requests_of(owner)
    step, depth = None, _BATCH_DEPTH * isinstance(owner, Batch)
    if isinstance(innermost, StepRun) and _is_open(innermost):  # A task can outlive its step.
        step, depth = innermost.name, depth + 1 + len(innermost.parents)
    if not requests:
        return Work(step, depth=depth)
    has_replied = requests[0].finished_at is not None
    return Work(step, _route_of(requests[0], locator), requests, depth, has_replied)


def age_of(request: Request) -> float:
    return max(request.pipeline.clock() - request.started_at, 0.0)


def profile_of(request: Request) -> Profile:
    if request.profile is None:
        request.profile = Profile()
    return request.profile  # type: ignore[no-any-return]


def _route_of(request: Request, locator: Locator) -> str:
    """Return a request's route. It is empty once the client has its reply."""
    if request.finished_at is not None:
        return ""
    profile = profile_of(request)
    if profile.route is None and (routing := _copy_routing(request)):
        find_route, scope = routing
        profile.route = request.pipeline.labeler.routes[find_route(scope, 200)]
        locator.add_endpoint(scope.get("endpoint"))
    return profile.route or ""


def _copy_routing(request: Request) -> Routing | None:
    """The whole scope would keep alive what the app has put in it, such as a database session."""
    read = AtomicRead()
    routings = read.hold(attribute([request], "carrier", "routing"))
    finders = read.copy(map(itemgetter(0), routings))
    items = read.hold(flatten(map(dict.items, map(itemgetter(1), routings))))
    scope = read.copy(compress(items, map(ROUTING_KEYS.__contains__, map(itemgetter(0), items))))
    read.run()
    return (finders[0], dict(scope)) if finders else None


class ThreadWork:
    """Which step, batch or request each thread is in, for threads that run no event loop.

    One thread cannot read another's context, so each tells this as it enters something. Leaving
    costs nothing: whatever has ended is dropped when the thread is next looked at.
    """

    def __init__(self) -> None:
        self._entered: dict[int, list[StepRun | StepOwner]] = {}
        in_forked_child(self._entered.clear)

    def enter(self, entered: StepRun | StepOwner) -> None:
        if (thread := get_ident()) not in monitors and not runs_async_code():
            still_open = filter(_is_open, self._entered.get(thread, ()))
            self._entered[thread] = [*still_open, entered]

    def pause(self, run: StepRun) -> None:
        """Forget a generator's run, and the blocks that are open inside it, until it resumes."""
        if run in (entered := self._entered.get(get_ident(), ())):
            self._entered[get_ident()] = list(entered[: entered.index(run)])

    def innermost(self) -> dict[int, StepRun | StepOwner]:
        """Return what each thread is in now, by the thread's ident."""
        found = {}
        for thread, entered in list(self._entered.items()):
            # Changed in place, because the thread may be replacing its list with a newer one.
            entered[:] = filter(_is_open, entered)
            if entered:
                found[thread] = entered[-1]
        return found


def _is_open(entered: StepRun | StepOwner) -> bool:
    return entered.arguments is not None if isinstance(entered, StepRun) else not entered.closed


def runs_async_code() -> bool:
    """Tell whether asyncio or trio is running on this thread."""
    finders = [asyncio.get_running_loop]
    if trio := sys.modules.get("trio.lowlevel"):
        finders.append(trio.current_trio_token)
    for find in finders:
        try:
            find()
        except RuntimeError:
            continue
        return True
    return False

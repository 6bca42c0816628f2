"""Decides, from a snapshot alone, what each request is waiting for and what holds each loop."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from . import needs
from .gil import MIN_MISSED_SECONDS
from .holders import Producer, contention_shares, producers
from .internals import ANYIO_POOL, WAITS_FOR_TASKS, waits_for_anyio_thread
from .libraries import OVERHEAD
from .profile import Blame, Charge, Shares, Use, Uses, scaled
from .snapshot import (
    JobCode,
    Pool,
    RequestSnapshot,
    Snapshot,
    TaskSnapshot,
    ThreadSnapshot,
    Work,
)
from .thread_causes import code_on, thread_shares, with_collections


class LoopHold(NamedTuple):
    """What one event loop is doing, and what that means for those who wait for it.

    Attributes:
        waiting: How the time of a request that is ready to run divides among causes.
        holder: The code that is on the loop, if it is not polling.
        held_share: The share of the snapshot's interval that counts for that code.
    """

    waiting: Shares
    holder: Blame | None = None
    held_share: float = 0.0


class Classification(NamedTuple):
    """Loops and charges are keyed as in the snapshot. `process_uses` has the occupied slots."""

    loops: dict[int, LoopHold]
    charges: dict[Any, Charge]
    process_uses: dict[Use, float]
    uses_after_replies: Uses
    """What requests that have their replies still use of a loop, as in a background task."""


class _State(IntEnum):
    """What one part of a request is doing. The highest speaks for the request."""

    AWAITING = 0
    WAITING_FOR_RESOURCE = 1
    WAITING_FOR_THREAD = 2
    READY = 3
    ON_THREAD = 4
    ON_LOOP = 5


class _Part(NamedTuple):
    """A task, a thread or a queued job of one request."""

    state: _State
    work: Work
    task: TaskSnapshot | None = None
    thread: int | None = None
    pool: Pool | None = None


def classify(snapshot: Snapshot) -> Classification:
    threads = {thread: thread_shares(snapshot, thread) for thread in snapshot.threads}
    loops = {
        thread: _loop_hold(loop.is_polling, threads[thread])
        for thread, loop in snapshot.loops.items()
    }
    uses = needs.thread_uses(snapshot, threads)
    parts = {
        key: part
        for key, request in snapshot.requests.items()
        if (part := max(_parts(snapshot, request), key=_rank, default=None))
    }
    served = producers(snapshot, {key: _waiter(snapshot, part) for key, part in parts.items()})
    charges = {}
    for key, part in parts.items():
        request = snapshot.requests[key]
        charge = _charge(snapshot, request, part, threads, loops)
        own_uses = needs.request_uses(snapshot, request, charge.shares, uses)
        if key in served and not request.in_declared_wait:
            charge = _charge_for_producer(charge, served[key], threads, uses)
        charges[key] = _with_own_overhead(charge, snapshot, part)._replace(
            uses=[*charge.uses, *own_uses]
        )
    works = ((thread, snapshot.threads[thread].work) for thread in snapshot.loops)
    after = [use for t, work in works if work.requests and work.has_replied for use in uses[t]]
    return Classification(loops, charges, needs.process_uses(snapshot, threads), after)


def _waiter(snapshot: Snapshot, part: _Part) -> TaskSnapshot | ThreadSnapshot | None:
    if part.thread is not None:
        return snapshot.threads[part.thread]
    return part.task if part.state is _State.AWAITING else None


def _loop_hold(is_polling: bool, thread_shares: Shares) -> LoopHold:
    waiting, holder, held_share = [], None, 0.0
    for blame, share in thread_shares:
        if blame.cause in ("gc", "gil"):
            waiting.append((blame, share))
        elif blame.cause == "cpu_wait" and not blame.location.in_app:
            waiting.append((Blame("cpu_wait"), share))
        elif is_polling:
            waiting.append((Blame("awaiting"), share))
        else:
            holder = blame._replace(cause="event_loop")
            held_share += share
            waiting.append((holder, share))
    return LoopHold(waiting, holder, held_share)


def _parts(snapshot: Snapshot, request: RequestSnapshot) -> Iterator[_Part]:
    for thread in request.threads:
        state = _State.ON_LOOP if thread in snapshot.loops else _State.ON_THREAD
        yield _Part(state, snapshot.threads[thread].work, thread=thread)
    for pool, work in request.queued_in:
        yield _Part(_State.WAITING_FOR_THREAD, work, pool=pool)
    for task in request.tasks:
        is_due = task.timer_overdue is not None and task.timer_overdue >= 0
        # While a pool's thread is still at the job, that thread outranks its task.
        is_handed_over = _is_at_a_thread_call(snapshot, task) and not request.queued_in
        if task.wait is not None and waits_for_anyio_thread(task.coroutines):
            yield _Part(_State.WAITING_FOR_THREAD, task.work, task, pool=ANYIO_POOL)
        elif task.wait is None or is_due or is_handed_over:
            yield _Part(_State.READY, task.work, task)
        elif task.waiting.site:
            yield _Part(_State.WAITING_FOR_RESOURCE, task.work, task)
        else:
            yield _Part(_State.AWAITING, task.work, task)


def _rank(part: _Part) -> tuple[Any, ...]:
    """Order a request's parts so that the one closest to the real cause is the greatest."""
    task = part.task
    if task is None or part.state is not _State.AWAITING:
        return (part.state,)
    waits_for_tasks = task.awaits_tasks or not WAITS_FOR_TASKS.isdisjoint(task.coroutines[:4])
    waits_for_client = "receive" in task.coroutines[:8]  # For a disconnect, beside a stream.
    is_own_wait = task.location.in_app, not waits_for_tasks, not waits_for_client
    # On a tie, the longest chain of awaits wins: the endpoint's task, and not a side task.
    return part.state, task.work.depth, is_own_wait, len(task.coroutines)


def _charge(
    snapshot: Snapshot,
    request: RequestSnapshot,
    part: _Part,
    threads: dict[int, Shares],
    loops: dict[int, LoopHold],
) -> Charge:
    """Return how a request has spent the time since it was last in a snapshot."""
    interval, (state, work, task, thread, pool) = snapshot.interval, part
    planned = interval.planned_seconds * snapshot.groups
    seconds = min(interval.seconds * snapshot.groups, request.age + planned)
    if thread is not None:
        shares, site = threads[thread], snapshot.threads[thread].waiting.site
        if request.in_declared_wait:
            shares = [(_renamed(blame, "blocked", "queue"), share) for blame, share in shares]
        elif site:
            shares = contention_shares(snapshot, site)
        return Charge(work.step, seconds, shares, is_on_loop=state is _State.ON_LOOP)
    if pool is not None:
        holders = [each for each in snapshot.threads.values() if each.pool == pool]
        shares = [(code_on(each, "thread_pool"), 1 / len(holders)) for each in holders]
        return Charge(work.step, seconds, shares or [(Blame("thread_pool"), 1.0)])

    assert task is not None
    if task.waiting.site and not request.in_declared_wait:
        return Charge(work.step, seconds, contention_shares(snapshot, task.waiting.site))
    if code := _missed_job_code(snapshot, task):
        running = [(Blame("running", code.step, work.route, code.location), 1.0)]
        uses = [(Use(kind, location=code.location), 1.0) for kind in ("cpu", "gil")]
        return Charge(code.step, seconds, with_collections(running, interval), uses=uses)
    own = code_on(task, "queue" if request.in_declared_wait else "awaiting")
    if _is_at_a_thread_call(snapshot, task) and (holder := _gil_holder(snapshot, task)):
        own = code_on(holder, "gil")  # The hop to the thread, and the one back, each need the GIL.
    elif task.waiting.is_for_apps_future and not request.in_declared_wait:
        own = own._replace(location=own.location._replace(activity="future"))
    if_ready = [(own if b.cause == "awaiting" else b, s) for b, s in loops[task.loop].waiting]
    if state is _State.READY:
        # After a long gap between snapshots, a timer may have been due for only a part of it.
        overdue = seconds if task.timer_overdue is None else max(task.timer_overdue, 0.0)
        ready = min((overdue + planned) / seconds, 1.0)
        return Charge(work.step, seconds, [*scaled(if_ready, ready), (own, 1 - ready)])
    loop = snapshot.loops[task.loop]
    may_be_ready = loop.held_seconds and task.timer_overdue is None and not request.in_declared_wait
    return Charge(
        work.step,
        seconds,
        [(own, 1.0)],
        wait=task.wait,
        polled_at=loop.polled_at,
        if_ready=if_ready if may_be_ready else None,
    )


def _is_at_a_thread_call(snapshot: Snapshot, task: TaskSnapshot) -> bool:
    """A bare `run_in_executor` has no coroutine, so it is known only by its earlier jobs."""
    return task.awaits_a_job or task.thread is not None or task.await_site in snapshot.job_code


def _gil_holder(snapshot: Snapshot, task: TaskSnapshot) -> ThreadSnapshot | None:
    """Return the busiest thread of the app's that competes for the GIL, if that was held."""
    if not snapshot.gil_was_held:
        return None
    rivals = (
        thread
        for ident, thread in snapshot.threads.items()
        if ident != task.loop and thread.scheduling.state == "wants_gil" and thread.location.in_app
    )
    return max(rivals, key=lambda each: each.scheduling.cpu_rate, default=None)


def _missed_job_code(snapshot: Snapshot, task: TaskSnapshot) -> JobCode | None:
    """Return the code that a task's job was running when the sampler woke, if that can be told.

    A job that holds the GIL often ends before the sampler gets it. The snapshot then shows a task
    at a line that hands jobs over, with no job, and no other code that can have held the GIL.
    """
    if snapshot.interval.gil_wait_seconds < MIN_MISSED_SECONDS:
        return None
    if not snapshot.loops[task.loop].is_polling or _gil_holder(snapshot, task):
        return None
    return snapshot.job_code.get(task.await_site)


def _charge_for_producer(
    charge: Charge, producer: Producer, threads: dict[int, Shares], uses: dict[int, Uses]
) -> Charge:
    """Charge a request with what the code that it is waiting for does."""
    if not producer.clients:
        blame = code_on(producer.code, "queue")
        blame = blame._replace(location=blame.location._replace(activity="batcher"))
        return Charge(charge.during, charge.seconds, [(blame, 1.0)])
    shares = threads.get(producer.thread or 0) or [(code_on(producer.code, "awaiting"), 1.0)]
    used = [*uses.get(producer.thread or 0, ())]
    if producer.has_a_queue:
        used.append((Use("lock", "batcher", 1, producer.code.location), needs.own_share(shares)))
    own_uses = [(use, slots / producer.clients) for use, slots in used]
    route = charge.shares[0][0].route  # The producer has no route of its own.
    shares = [(b if b.cause == "gil" else b._replace(route=route), share) for b, share in shares]
    return Charge(charge.during, charge.seconds, shares, uses=own_uses)


def _with_own_overhead(charge: Charge, snapshot: Snapshot, part: _Part) -> Charge:
    """While a request is in a framework's overhead, that explains the plumbing around it."""
    code = part.task if part.thread is None else snapshot.threads[part.thread]
    if code is None or (activity := code.location.activity) not in OVERHEAD.values():
        return charge

    def explained(blame: Blame) -> Blame:
        if blame.cause == "blocked":  # It is in an iterator of the app's that has no frame.
            return blame._replace(location=blame.location._replace(activity=None))
        if blame.location.activity == "framework":
            return blame._replace(location=blame.location._replace(activity=activity))
        return blame

    return charge._replace(shares=[(explained(blame), share) for blame, share in charge.shares])


def _renamed(blame: Blame, cause: str, new_cause: str) -> Blame:
    return blame._replace(cause=new_cause) if blame.cause == cause else blame

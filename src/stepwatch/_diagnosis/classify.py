"""Decides, from a snapshot alone, what each request is waiting for and what holds each loop."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from .garbage import LONG_PAUSE_SECONDS
from .internals import ANYIO_POOL, ANYIO_THREAD_CALL, WAITS_FOR_TASKS
from .profile import Blame, Charge, Shares
from .snapshot import (
    BUSY_CPU_RATE,
    Pool,
    RequestSnapshot,
    Scheduling,
    Snapshot,
    TaskSnapshot,
    ThreadSnapshot,
    Work,
)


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
    """Keyed as the snapshot's loops and requests are."""

    loops: dict[int, LoopHold]
    charges: dict[Any, Charge]


class _Activity(IntEnum):
    """What one part of a request is doing. The highest speaks for the request."""

    AWAITING = 0
    WAITING_FOR_THREAD = 1
    READY = 2
    ON_THREAD = 3
    ON_LOOP = 4


class _Part(NamedTuple):
    """A task, a thread or a queued job of one request."""

    activity: _Activity
    work: Work
    task: TaskSnapshot | None = None
    thread: int | None = None
    pool: Pool | None = None


def classify(snapshot: Snapshot) -> Classification:
    threads = {thread: _thread_shares(snapshot, thread) for thread in snapshot.threads}
    loops = {
        thread: _loop_hold(loop.is_polling, threads[thread])
        for thread, loop in snapshot.loops.items()
    }
    charges = {
        key: _charge(snapshot, request, part, threads, loops)
        for key, request in snapshot.requests.items()
        if (part := max(_parts(snapshot, request), key=_rank, default=None))
    }
    return Classification(loops, charges)


def threads_contend(snapshot: Snapshot) -> bool:
    """Tell whether the app's threads compete for the GIL, or a busy one is no request's."""
    working = 0
    for ident, thread in snapshot.threads.items():
        if thread.scheduling.state == "wants_gil":
            if loop := snapshot.loops.get(ident):
                working += not loop.is_polling
            elif thread.work.requests or thread.pool:
                working += 1
            elif thread.location.in_app and thread.scheduling.cpu_rate > 4 * BUSY_CPU_RATE:
                return True
    return working > 1


# Threads


def _thread_shares(snapshot: Snapshot, ident: int) -> Shares:
    """Return how a thread's time divides among causes."""
    thread, interval = snapshot.threads[ident], snapshot.interval
    scheduling = thread.scheduling
    if scheduling.state == "unknown":  # /proc is closed to us, but the CPU clock may still work.
        running = min(scheduling.cpu_rate, 1.0)
        shares = [
            (_code_on(thread, "running"), running),
            (_code_on(thread, "unknown"), 1 - running),
        ]
    elif scheduling.state == "wants_gil":
        shares = _gil_shares(snapshot, ident)
    elif scheduling.state == "runnable" or _waits_for_native_threads(snapshot, scheduling):
        shares = _runnable_shares(thread, 1.0)
    else:
        shares = [(_code_on(thread, "blocked"), 1.0)]
        # A collection costs a sleeping thread nothing, unless it only began to sleep afterwards.
        gc_seconds = sum(interval.gc_shares) * interval.seconds
        if (
            gc_seconds <= max(interval.planned_seconds, LONG_PAUSE_SECONDS)
            or not scheduling.has_run
        ):
            return shares
    if not (gc_share := sum(interval.gc_shares)):
        return shares
    pauses = [(Blame("gc", generation=n), share) for n, share in enumerate(interval.gc_shares)]
    return [*_scaled(shares, 1 - gc_share), *pauses]


def _runnable_shares(thread: ThreadSnapshot, share: float) -> Shares:
    no_core = thread.scheduling.core_wait_share
    running, cpu_wait = _code_on(thread, "running"), _code_on(thread, "cpu_wait")
    return [(running, share * (1 - no_core)), (cpu_wait, share * no_core)]


def _gil_shares(snapshot: Snapshot, ident: int) -> Shares:
    """The sampler took the GIL from one of its waiters. Each has it in proportion to CPU use."""
    thread = snapshot.threads[ident]
    rivals = [
        each
        for other, each in snapshot.threads.items()
        if other != ident
        and each.scheduling.state == "wants_gil"
        and each.scheduling.cpu_rate > BUSY_CPU_RATE
    ]
    if not rivals:
        return _runnable_shares(thread, 1.0)
    own_rate = thread.scheduling.cpu_rate
    own_share = own_rate / (own_rate + sum(each.scheduling.cpu_rate for each in rivals))
    holder = max(rivals, key=lambda each: each.scheduling.cpu_rate)
    return [*_runnable_shares(thread, own_share), (_code_on(holder, "gil"), 1 - own_share)]


def _waits_for_native_threads(snapshot: Snapshot, scheduling: Scheduling) -> bool:
    """Tell whether a sleeping thread takes part in the work of a pool such as torch's.

    It then sleeps only until the pool's other threads catch up, so it shares their fate.
    """
    takes_part = scheduling.state == "futex" and scheduling.cpu_rate > 0.005
    return takes_part and snapshot.native_cpu_rate > 0.25


def _code_on(thread: ThreadSnapshot, cause: str) -> Blame:
    return Blame(cause, thread.work.step, thread.work.route, thread.location)


# Loops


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


# Requests


def _parts(snapshot: Snapshot, request: RequestSnapshot) -> Iterator[_Part]:
    for thread in request.threads:
        activity = _Activity.ON_LOOP if thread in snapshot.loops else _Activity.ON_THREAD
        yield _Part(activity, snapshot.threads[thread].work, thread=thread)
    for pool, work in request.queued_in:
        yield _Part(_Activity.WAITING_FOR_THREAD, work, pool=pool)
    for task in request.tasks:
        is_due = task.timer_overdue is not None and task.timer_overdue >= 0
        # While anyio's thread is still at the job, that thread outranks its task.
        if task.wait is None or is_due or task.anyio_thread is not None:
            yield _Part(_Activity.READY, task.work, task)
        elif ANYIO_THREAD_CALL in task.coroutines:
            yield _Part(_Activity.WAITING_FOR_THREAD, task.work, task, pool=ANYIO_POOL)
        else:
            yield _Part(_Activity.AWAITING, task.work, task)


def _rank(part: _Part) -> tuple[Any, ...]:
    """Order a request's parts so that the one closest to the real cause is the greatest."""
    task = part.task
    if task is None or part.activity is not _Activity.AWAITING:
        return (part.activity,)
    waits_for_tasks = task.awaits_tasks or not WAITS_FOR_TASKS.isdisjoint(task.coroutines[:4])
    waits_for_client = "receive" in task.coroutines[:8]  # For a disconnect, beside a stream.
    is_own_wait = task.location.in_app, not waits_for_tasks, not waits_for_client
    # On a tie, the longest chain of awaits wins: the endpoint's task, and not a side task.
    return part.activity, task.work.depth, is_own_wait, len(task.coroutines)


def _charge(
    snapshot: Snapshot,
    request: RequestSnapshot,
    part: _Part,
    threads: dict[int, Shares],
    loops: dict[int, LoopHold],
) -> Charge:
    """Return how a request has spent the time since it was last in a snapshot."""
    interval, (activity, work, task, thread, pool) = snapshot.interval, part
    planned = interval.planned_seconds * snapshot.groups
    seconds = min(interval.seconds * snapshot.groups, request.age + planned)
    if thread is not None:
        shares = threads[thread]
        if request.in_declared_wait:
            shares = [(_renamed(blame, "blocked", "queue"), share) for blame, share in shares]
        return Charge(work.step, seconds, shares, is_on_loop=activity is _Activity.ON_LOOP)
    if pool is not None:
        holders = [each for each in snapshot.threads.values() if each.pool == pool]
        shares = [(_code_on(each, "thread_pool"), 1 / len(holders)) for each in holders]
        return Charge(work.step, seconds, shares or [(Blame("thread_pool"), 1.0)])

    assert task is not None
    cause = "queue" if request.in_declared_wait else "awaiting"
    own = Blame(cause, work.step, work.route, task.location)
    if_ready = [(own if b.cause == "awaiting" else b, s) for b, s in loops[task.loop].waiting]
    if activity is _Activity.READY:
        # After a long gap between snapshots, a timer may have been due for only a part of it.
        overdue = seconds if task.timer_overdue is None else max(task.timer_overdue, 0.0)
        ready = min((overdue + planned) / seconds, 1.0)
        return Charge(work.step, seconds, [*_scaled(if_ready, ready), (own, 1 - ready)])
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


def _scaled(shares: Shares, factor: float) -> Shares:
    return [(blame, share * factor) for blame, share in shares]


def _renamed(blame: Blame, cause: str, new_cause: str) -> Blame:
    return blame._replace(cause=new_cause) if blame.cause == cause else blame

"""Decides, from a snapshot alone, how each thread's time divides among causes."""

from .garbage import LONG_PAUSE_SECONDS
from .profile import Blame, Shares, scaled
from .snapshot import (
    BUSY_CPU_RATE,
    SampleInterval,
    Scheduling,
    Snapshot,
    TaskSnapshot,
    ThreadSnapshot,
)


def threads_contend(snapshot: Snapshot) -> bool:
    """Tell whether the app's threads compete for the GIL, or a busy one is no request's."""
    working = 0
    for ident, thread in snapshot.threads.items():
        if thread.scheduling.state == "wants_gil":
            is_busy = thread.scheduling.cpu_rate > 4 * BUSY_CPU_RATE
            if ident in snapshot.loops:  # It also wants the GIL briefly, to hand a job over.
                working += thread.location.in_app or is_busy
            elif thread.work.requests or thread.pool:
                working += 1
            elif is_busy and thread.location.activity != "framework":
                return True
    return working > 1


def thread_shares(snapshot: Snapshot, ident: int) -> Shares:
    """Return how a thread's time divides among causes."""
    thread, interval = snapshot.threads[ident], snapshot.interval
    scheduling = thread.scheduling
    if scheduling.state == "unknown":  # /proc is closed to us, but the CPU clock may still work.
        running = min(scheduling.cpu_rate, 1.0)
        shares = [
            (code_on(thread, "running"), running),
            (code_on(thread, "unknown"), 1 - running),
        ]
    elif scheduling.state == "wants_gil":
        shares = _gil_shares(snapshot, ident)
    elif scheduling.state == "runnable" or _waits_for_native_threads(snapshot, scheduling):
        shares = _runnable_shares(thread, 1.0)
    else:
        shares = [(code_on(thread, "blocked"), 1.0)]
        # A collection costs a sleeping thread nothing, unless it only began to sleep afterwards.
        gc_seconds = sum(interval.gc_shares) * interval.seconds
        if (
            gc_seconds <= max(interval.planned_seconds, LONG_PAUSE_SECONDS)
            or not scheduling.has_run
        ):
            return shares
    return with_collections(shares, interval)


def with_collections(shares: Shares, interval: SampleInterval) -> Shares:
    """Give the garbage collector its share of the time of code that needs the GIL."""
    if not (gc_share := sum(interval.gc_shares)):
        return shares
    pauses = [(Blame("gc", generation=n), share) for n, share in enumerate(interval.gc_shares)]
    return [*scaled(shares, 1 - gc_share), *pauses]


def _runnable_shares(thread: ThreadSnapshot, share: float) -> Shares:
    no_core = thread.scheduling.core_wait_share
    running, cpu_wait = code_on(thread, "running"), code_on(thread, "cpu_wait")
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
    if not (rivals and snapshot.gil_was_held):  # Then it waits only for the sampler.
        return _runnable_shares(thread, 1.0)
    own_rate = thread.scheduling.cpu_rate
    own_share = own_rate / (own_rate + sum(each.scheduling.cpu_rate for each in rivals))
    # A loop that is polling has no code to name.
    holder = max(rivals, key=lambda each: (bool(each.location.frame), each.scheduling.cpu_rate))
    return [*_runnable_shares(thread, own_share), (code_on(holder, "gil"), 1 - own_share)]


def _waits_for_native_threads(snapshot: Snapshot, scheduling: Scheduling) -> bool:
    """Tell whether a sleeping thread takes part in the work of a pool such as torch's.

    It then sleeps only until the pool's other threads catch up, so it shares their fate.
    """
    takes_part = scheduling.state == "futex" and scheduling.cpu_rate > 0.005
    return takes_part and snapshot.native_cpu_rate > 0.25


def code_on(thread: ThreadSnapshot | TaskSnapshot, cause: str) -> Blame:
    return Blame(cause, thread.work.step, thread.work.route, thread.location)

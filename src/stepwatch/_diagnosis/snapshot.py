"""The process at one moment, as plain values. `camera.py` takes one, and `classify.py` reads it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from .._core.records import ResourceRecord
from .frames import Location

BUSY_CPU_RATE = 0.05
"""A thread that uses more of a core than this may be holding the GIL."""

KernelState = Literal["runnable", "wants_gil", "futex", "asleep", "unknown"]
Pool = str | int
"""anyio's threads, or one `ThreadPoolExecutor`."""
Site = tuple[str, object]
"""Stands for one lock, semaphore or connection pool, by how a file of the app's reaches it."""


class Waiting(NamedTuple):
    """What a task or a thread waits for, if that is in this process.

    Attributes:
        site: A resource of which it wants a slot.
        object_id: A queue, an event or a future, which other code will fill in.
        is_for_apps_future: The app's own code awaits a bare future, as a batcher's clients do.
    """

    site: Site | None = None
    object_id: int | None = None
    is_for_apps_future: bool = False


class Work(NamedTuple):
    """What some code is part of.

    Attributes:
        route: Empty if no HTTP client waits for the work, and None if that is not known.
        requests: The requests that it is for, as keys of `Snapshot.requests`.
        depth: Greater for a step that is inside more steps, or in a batch.
        has_replied: Its requests have been recorded, and it is what they left to do afterwards.
    """

    step: str | None = None
    route: str | None = ""
    requests: tuple[Any, ...] = ()
    depth: int = 0
    has_replied: bool = False


class Scheduling(NamedTuple):
    """What the kernel says of a thread. Rates are moving averages.

    Attributes:
        cpu_rate: Its CPU seconds a second.
        core_wait_share: The share of its runnable time in which it had no core.
        has_run: Whether it has used any CPU time since the last snapshot.
    """

    state: KernelState = "unknown"
    cpu_rate: float = 0.0
    core_wait_share: float = 0.0
    has_run: bool = True


class ThreadSnapshot(NamedTuple):
    """One thread.

    Attributes:
        pool, pool_slots: Set while it has a job of that pool's.
        holds: The resources whose block it is in, or at whose line it is.
        refers_to: Those of the snapshot's awaited objects that it was given when it was started.
    """

    scheduling: Scheduling = Scheduling()
    work: Work = Work()
    location: Location = Location()
    pool: Pool | None = None
    pool_slots: int | None = None
    waiting: Waiting = Waiting()
    holds: frozenset[Site] = frozenset()
    refers_to: frozenset[int] = frozenset()


class LoopSnapshot(NamedTuple):
    """One event loop. Its thread's snapshot says what code is on it.

    Attributes:
        is_polling: It waits for I/O, with nothing to run.
        held_seconds: How long its timers are overdue. It has not polled for I/O meanwhile.
        polled_at: It has delivered all I/O that was ready by then.
        turn: Equal in two snapshots if the loop has run nothing else in between.
    """

    is_polling: bool = False
    held_seconds: float = 0.0
    polled_at: float = 0.0
    turn: object = None


class TaskSnapshot(NamedTuple):
    """One asyncio task that is not running.

    Attributes:
        loop: The ident of its loop's thread.
        coroutines: The names in its chain of awaits, innermost first.
        wait: Equal in two snapshots if it is in the same wait. None if it is ready to run.
        awaits_tasks: It awaits another task, or `asyncio.gather`.
        timer_overdue: For a sleep, the seconds since it should have ended. Negative until then.
        awaits_a_job: It is in one of the `THREAD_CALLS`.
        thread: The ident of the pool's thread that was given its job.
        anyio_slots: The size of the limiter of which it has a slot, to run a job on a thread.
        holds: As for a thread.
        refers_to: Those of the snapshot's awaited objects that are in its variables.
    """

    loop: int
    work: Work = Work()
    location: Location = Location()
    coroutines: tuple[str, ...] = ()
    wait: object = None
    awaits_tasks: bool = False
    timer_overdue: float | None = None
    awaits_a_job: bool = False
    thread: int | None = None
    anyio_slots: int | None = None
    waiting: Waiting = Waiting()
    holds: frozenset[Site] = frozenset()
    refers_to: frozenset[int] = frozenset()

    @property
    def await_site(self) -> object:
        """Equal for tasks that wait in the same way at the same line of one route."""
        return self.work.route, self.location.frame, self.coroutines


class RequestSnapshot(NamedTuple):
    """One request in flight.

    Attributes:
        age: The seconds since it started.
        threads: The idents of those that run its code, which may include a loop's.
        queued_in: The executors in which it awaits a job that has no thread yet.
    """

    age: float
    tasks: Sequence[TaskSnapshot] = ()
    threads: Sequence[int] = ()
    queued_in: Sequence[tuple[Pool, Work]] = ()
    in_declared_wait: bool = False


class JobCode(NamedTuple):
    step: str | None
    location: Location


class SampleInterval(NamedTuple):
    """The time that a snapshot stands for, which is the time since the one before.

    Attributes:
        end: When it was taken, by `perf_counter`.
        seconds: Without any time for which the process was paused.
        planned_seconds: How long the sampler meant to sleep.
        gc_shares: The share of `seconds` that the garbage collector took, by generation.
        gil_wait_seconds: How late the sampler was, if it went back to sleep to wait for the GIL.
        asked_for_gil_at_once: The switch interval was so short that it may not have had to sleep.
    """

    end: float
    seconds: float
    planned_seconds: float
    gc_shares: Sequence[float] = (0.0, 0.0, 0.0)
    gil_wait_seconds: float = 0.0
    asked_for_gil_at_once: bool = False


class Snapshot(NamedTuple):
    """Loops and threads are keyed by the thread's ident.

    Attributes:
        groups: With many requests in flight, each snapshot has one of this many groups of them.
        threads: Those that work for these requests, or that may be holding them up.
        other_tasks: Tasks of no request or of another group, which may be holding these up.
        job_code: For each `await_site` that hands jobs to threads, the code in which such a job was
            last seen holding the GIL.
        process_cpu_rate: The CPU seconds a second of all threads.
        native_cpu_rate: Those of the threads that are not Python's, such as torch's.
    """

    interval: SampleInterval
    loops: Mapping[int, LoopSnapshot]
    threads: Mapping[int, ThreadSnapshot]
    requests: Mapping[Any, RequestSnapshot]
    groups: int = 1
    other_tasks: Sequence[TaskSnapshot] = ()
    resources: Mapping[Site, ResourceRecord] = {}
    job_code: Mapping[object, JobCode] = {}
    process_cpu_rate: float = 0.0
    native_cpu_rate: float = 0.0

    @property
    def gil_was_held(self) -> bool:
        """Whether another thread held the GIL when the sampler woke."""
        states = (thread.scheduling.state for thread in self.threads.values())
        took_it = self.interval.asked_for_gil_at_once and "wants_gil" in states
        return self.interval.gil_wait_seconds > 0 or took_it

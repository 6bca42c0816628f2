"""One background thread for each process, for small jobs that must also run while it is idle."""

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

from .ballast import Ballast
from .forks import add_weakly, in_forked_child
from .threads import try_start_thread

_jobs: set["weakref.WeakMethod[Callable[[], None]]"] = set()
_thread_started = threading.Lock()  # Taken by whoever starts the thread, and then kept.


def every_second(method: Callable[[], None]) -> None:
    """Call a bound method about once a second in this process, for as long as its object lives.

    Asking twice for one method changes nothing. A forked child starts with no jobs and no thread,
    so it must ask again. All jobs share the thread: a job must not wait for long, and must report
    its own errors, because any that it raises are discarded.
    """
    add_weakly(_jobs, method)
    if _thread_started.acquire(blocking=False) and not try_start_thread("maintenance", _run):
        _thread_started.release()  # The next call tries again.


def _run() -> None:
    ballast = Ballast()
    while True:
        ballast.wait(time.sleep, 1)
        for job in _jobs.copy():
            _call(job)


def _call(job: "weakref.WeakMethod[Callable[[], None]]") -> None:
    # A function of its own, so that no variable keeps the object alive while the thread sleeps.
    if method := job():
        with suppress(Exception):
            method()


def _reset_after_fork() -> None:
    global _thread_started
    _jobs.clear()
    _thread_started = threading.Lock()


in_forked_child(_reset_after_fork)

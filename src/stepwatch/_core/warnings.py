"""The one way in which a warning reaches the `stepwatch` logger after start-up.

Log handlers are the user's code, and may block or take locks. So only a thread that holds no lock
of ours ever calls them.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from .._runtime import ExitStage, at_exit, try_start_thread, watch_child_exit, watch_forks
from .pipes import wait_for_room

_log = logging.getLogger("stepwatch")
_MAX_QUEUED = 1000
_MAX_QUEUED_ERRORS = 32  # An exception keeps alive whatever its frames refer to.
_FLUSH_SECONDS = 1.0


def warn(message: str, error: BaseException | None = None) -> None:
    """Queue a warning, with the traceback of `error`. It is safe on any thread and under any lock.

    It does not limit repeats. `Faults.report` does, and counts them too.
    """
    _queue.put(message, error)


def flush_warnings(seconds: float = _FLUSH_SECONDS) -> bool:
    """Wait for the handlers to take the queued warnings, and tell whether they did in time."""
    return _queue.flush(seconds)


class _WarningQueue:
    def __init__(self) -> None:
        self._reset()
        watch_forks(self._reset)  # What is queued is the parent's to log.

    def _reset(self) -> None:
        self._warnings: deque[tuple[str, BaseException | None]] = deque()
        self._dropped = 0
        self._running = threading.Lock()  # Taken while there is a thread. Nobody waits for it.
        self._last_progress = 0.0

    def put(self, message: str, error: BaseException | None) -> None:
        if (queued := len(self._warnings)) < _MAX_QUEUED:
            self._warnings.append((message, error if queued < _MAX_QUEUED_ERRORS else None))
        else:
            self._dropped += 1
        self._start_thread()

    def flush(self, seconds: float) -> bool:
        self._start_thread()
        began = time.monotonic()
        while self._warnings or self._running.locked():
            # A handler that has been stuck for that long already is not waited for again.
            if time.monotonic() >= min(began, self._last_progress) + seconds:
                return False
            time.sleep(0.002)
        return True

    def _start_thread(self) -> None:
        if not self._warnings or self._running.locked():
            return
        self._last_progress = time.monotonic()
        if self._running.acquire(blocking=False):
            watch_child_exit()
            if not try_start_thread("warnings", self._run):
                self._running.release()  # The next call tries again.

    def _run(self) -> None:
        running = self._running  # A handler may fork, which replaces it.
        try:
            while self._warnings:
                _deliver(*self._warnings.popleft())
                self._last_progress = time.monotonic()
            if dropped := self._dropped:
                self._dropped -= dropped
                _deliver(f"{dropped} more warnings were dropped, because the log was slow.", None)
        finally:
            running.release()
            self._start_thread()  # For a warning that came after the loop ended.


def _deliver(message: str, error: BaseException | None) -> None:
    with suppress(Exception):
        if _log.isEnabledFor(logging.WARNING):
            for handler in _handlers():
                if handler.level <= logging.WARNING:
                    wait_for_room(getattr(handler, "stream", None), len(message))
            _log.warning("%s", message, exc_info=error)


def _handlers() -> Iterator[logging.Handler]:
    """Return the handlers that `logging` gives our warnings to."""
    if not _log.hasHandlers() and logging.lastResort:
        yield logging.lastResort
    logger: logging.Logger | None = _log
    while logger:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None


def _flush_at_exit() -> None:
    if not flush_warnings():
        # Our thread may be stuck in a handler, and `logging.shutdown` takes each handler's lock.
        for handler in _handlers():
            handler.createLock()


_queue = _WarningQueue()
at_exit(ExitStage.FLUSH_WARNINGS, _flush_at_exit)

"""A bounded queue that a thread empties, so that a slow or full disk never stalls a request."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from .._runtime import Ballast, Thread, start_thread, watch_forks
from .faults import Faults

_T = TypeVar("_T")

_GATHER_SECONDS = 0.05
_STALLED_SECONDS = 5.0
_BYTES_PER_WRITE = 2**20
_BYTES_PER_ITEM = 150  # What Python needs to queue an item, beyond its text.


class BackgroundWriter(Generic[_T]):
    """Calls `write` with lists of items, in order, on one thread that starts with the first item.

    The items that are queued or being written take up at most `max_bytes`. Lost items are counted
    as `log_queue_full`, `log_write_error` or `log_stalled`.
    """

    def __init__(self, write: Callable[[list[_T]], None], faults: Faults, max_bytes: int) -> None:
        self._write = write
        self._faults = faults
        self._max_bytes = max_bytes
        self._reset()
        watch_forks(self._reset)  # What is queued is the parent's to write.

    def _reset(self) -> None:
        self._queue: deque[tuple[_T, int]] = deque()
        self._bytes = 0
        # Re-entrant, because the garbage collector can end a request at any moment.
        self._lock = threading.RLock()
        self._wake, self._closing = threading.Event(), threading.Event()
        self._thread: Thread | None = None
        self._write_began: float | None = None
        self._items_in_write = 0

    def put(self, item: _T, size: int) -> None:
        """Queue an item that keeps about `size` bytes alive, or drop it if there is no room."""
        size += _BYTES_PER_ITEM
        with self._lock:
            if self._bytes + size <= self._max_bytes:
                self._bytes += size
                self._queue.append((item, size))
                if not self._wake.is_set():
                    self._wake_thread()
                return
        self._faults.report("log_queue_full", "A log cannot keep up, so lines are dropped.")

    def close(self) -> None:
        """Write what is queued, for 5 seconds at most. What is left then is counted as lost."""
        with self._lock:
            if (thread := self._thread) is None:
                return
            self._closing.set()
            self._wake.set()
        # The time that a sink has already been stalled counts, so a second close does not wait.
        now = time.monotonic()
        thread.join(max(0.0, (self._write_began or now) + _STALLED_SECONDS - now))
        if not thread.is_alive():
            return
        with self._lock:
            abandoned, self._queue = self._queue, deque()
            self._bytes -= sum(size for _, size in abandoned)
            lost, self._items_in_write = len(abandoned) + self._items_in_write, 0
        if lost:
            self._faults.count("log_stalled", lost - 1)
            self._faults.report("log_stalled", "A log is stalled, so its last lines are lost.")

    def _wake_thread(self) -> None:
        if self._thread is None:
            self._thread = start_thread("log", self._run)
        self._wake.set()

    def _run(self) -> None:
        ballast = Ballast()
        while True:
            ballast.wait(self._wake.wait)
            # Waking for each item would fight the event loop for the interpreter.
            ballast.wait(self._closing.wait, _GATHER_SECONDS)
            while self._write_some():
                pass
            with self._lock:
                if not self._queue:
                    self._wake.clear()
                    if self._closing.is_set():
                        self._closing.clear()
                        self._thread = None
                        return

    def _write_some(self) -> bool:
        """Write the oldest items, and tell whether a backlog remains."""
        items: list[_T] = []
        size = 0
        with self._lock:
            while self._queue and size < _BYTES_PER_WRITE:
                item, item_size = self._queue.popleft()
                items.append(item)
                size += item_size
            backlog = bool(self._queue)
            self._items_in_write = len(items)
        self._write_began = time.monotonic()
        try:
            if items:
                self._write(items)
        except Exception as error:
            self._faults.count("log_write_error", len(items) - 1)
            self._faults.report("log_write_error", "A log could not be written.", error)
        with self._lock:
            self._bytes -= size
            self._write_began, self._items_in_write = None, 0
        return backlog

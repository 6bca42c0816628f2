"""Measures how late an event loop runs a timer, which is how long something has held the loop."""

import asyncio
import contextvars
import inspect
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from time import perf_counter
from types import CodeType

import anyio.to_thread

from .._runtime import in_forked_child
from .libc import AVAILABLE, cpu_clock

TICK_SECONDS, IDLE_TICK_SECONDS = 0.01, 0.25
IDLE_AFTER_SECONDS = 2.0
ON_TIME_SECONDS = 0.002  # Timers are rounded to milliseconds, so less than this is no hold.
_REMEMBERED_HOLDS = 4096


class LoopMonitor:
    """A timer that keeps setting itself on one asyncio loop. Times are those of `perf_counter`.

    Attributes:
        thread: The ident of the loop's thread.
        cpu_clock: The id of that thread's CPU clock, on Linux.
        ticks: How many times the timer has run.
        due_at: When it should run next.
        on_time_until: Until then the loop is known not to be held. Zero while it is idle, and
            the timer runs rarely.
        polled_at: The loop has delivered all I/O that was ready by then.
        last_hold_ended_at: When the timer last ran late.
        has_requests: Set for each request, and cleared at each tick.
        idle_code: The code that is on top of the thread's stack while uvloop waits for I/O.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, on_tick: Callable[["LoopMonitor", float], None]
    ) -> None:
        self.loop = weakref.ref(loop)
        self.thread = threading.get_ident()
        self.cpu_clock = cpu_clock(threading.get_native_id()) if AVAILABLE else None
        self.ticks = 0
        self.polled_at = self._last_request_at = now = perf_counter()
        self.last_hold_ended_at = 0.0
        self.has_requests = True
        self.idle_code: CodeType | None = None
        self.thread_limiter = _anyio_limiter()
        self._on_tick = on_tick
        self._holds: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED_HOLDS)  # start, end
        self._timer_number = 0
        self._set_timer(loop, now, TICK_SECONDS)

    def _set_timer(self, loop: asyncio.AbstractEventLoop, now: float, seconds: float) -> None:
        self.due_at = now + seconds
        self.on_time_until = self.due_at + ON_TIME_SECONDS if seconds == TICK_SECONDS else 0.0
        # The handle would keep a closed loop alive, so no timer is cancelled. One with an older
        # number does nothing when it fires.
        self._timer_number += 1
        # An empty context, or the timer would keep alive the request that first set it.
        loop.call_later(seconds, self._tick, self._timer_number, context=contextvars.Context())

    def _tick(self, timer_number: int) -> None:
        if timer_number != self._timer_number:
            return
        now = perf_counter()
        lag = max(now - self.due_at, 0.0)
        if lag > ON_TIME_SECONDS:
            self._holds.append((self.due_at, now))
            self.last_hold_ended_at = now
        self.ticks += 1
        self.polled_at = self.due_at
        if self.idle_code is None:
            with suppress(AttributeError):  # A loop that is driven from C has no caller.
                self.idle_code = attrgetter("f_back.f_code")(inspect.currentframe())
        if self.has_requests:
            self.has_requests, self._last_request_at = False, now
        is_idle = now - self._last_request_at > IDLE_AFTER_SECONDS
        seconds = IDLE_TICK_SECONDS if is_idle else TICK_SECONDS
        self._set_timer(asyncio.get_running_loop(), now, seconds)
        self._on_tick(self, lag)

    def note_request(self, loop: asyncio.AbstractEventLoop, now: float) -> None:
        """Return to quick ticks if they had slowed down. Call it on the loop."""
        self.has_requests = True
        if not self.on_time_until and self.due_at > now + TICK_SECONDS:
            self._set_timer(loop, now, TICK_SECONDS)

    def is_running(self) -> bool:
        return (loop := self.loop()) is not None and loop.is_running()

    def overdue_seconds(self, now: float) -> float:
        return now - self.due_at if now > self.due_at + ON_TIME_SECONDS else 0.0

    def held_seconds(self, since: float) -> float:
        """Return how long the loop has been held since a time. Call it on the loop."""
        now, due_at = perf_counter(), self.due_at
        seconds = 0.0
        if now > due_at + ON_TIME_SECONDS:
            seconds = now - (since if since > due_at else due_at)
        if self.last_hold_ended_at > since:
            for start, end in reversed(self._holds):
                if end <= since:
                    break
                seconds += end - max(start, since)
        return seconds


def _anyio_limiter() -> anyio.CapacityLimiter | None:
    try:
        return anyio.to_thread.current_default_thread_limiter()
    except Exception:  # Older releases cannot find it outside a task.
        return None


monitors: dict[int, LoopMonitor] = {}
"""The monitor of each thread that runs a loop, by the thread's ident."""

in_forked_child(monitors.clear)


def forget_closed_loops() -> None:
    for monitor in list(monitors.values()):
        is_closed = (loop := monitor.loop()) is None or loop.is_closed()
        if is_closed and monitors.get(monitor.thread) is monitor:
            monitors.pop(monitor.thread, None)


def monitor_running_loop(on_tick: Callable[[LoopMonitor, float], None]) -> LoopMonitor | None:
    """Return the monitor of this thread's asyncio loop, and start one if need be."""
    thread = threading.get_ident()
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        monitors.pop(thread, None)
        return None
    monitor = monitors.get(thread)
    if monitor is None or monitor.loop() is not loop:
        forget_closed_loops()
        monitor = monitors[thread] = LoopMonitor(loop, on_tick)
    monitor.note_request(loop, perf_counter())
    return monitor

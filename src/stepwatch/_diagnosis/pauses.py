"""Notices that the whole process was paused, as by SIGSTOP or a frozen container."""

import threading
import time
from itertools import pairwise
from time import perf_counter

from .._core.warnings import warn
from .libc import AVAILABLE, ProcFile

MIN_PAUSE_SECONDS = 0.2
_MAX_CPU_SHARE = 0.2
_REMEMBERED_PAUSES = 16
# A thread that waits for the GIL wakes 200 times a second to ask for it again. One that is stopped
# and continued wakes a few times in all.
_MAX_WAKE_UPS_PER_SECOND = 100


class Pauses:
    """A pause is a time when the sampler was overdue, and yet nothing in the process was running.

    The requests that it delayed may end before the sampler has run again, so any thread can check.
    Each one that does reaches the answer itself, since another may be only halfway there.

    Attributes:
        check_after: Until then, by `perf_counter`, there can be no new pause.
        last_ended_at: When the latest pause ended.
    """

    def __init__(self) -> None:
        self.check_after, self.last_ended_at = float("inf"), 0.0
        self._ends: dict[float, float] = {}  # By the pause's start.
        self._baseline = 0.0, 0.0, 0, 0

    def expect(self, sleep_seconds: float, times_asleep: int) -> None:
        """Say, on the sampler's thread, that it will next run after a sleep of this length."""
        now = perf_counter()
        self.check(now)
        due_at = now + sleep_seconds
        self._baseline = due_at, time.process_time(), threading.get_native_id(), times_asleep
        self.check_after = due_at + MIN_PAUSE_SECONDS
        if len(self._ends) > _REMEMBERED_PAUSES:
            del self._ends[min(self._ends)]

    def stop(self) -> None:
        """Say that the sampler is not due at any time."""
        self.check_after = float("inf")

    def check(self, now: float) -> None:
        due_at, cpu_before, native_id, asleep_before = self._baseline
        if now <= self.check_after or now <= due_at + MIN_PAUSE_SECONDS:
            return
        seconds = now - due_at
        if time.process_time() - cpu_before > _MAX_CPU_SHARE * seconds:
            return
        if _times_asleep(native_id) - asleep_before < _MAX_WAKE_UPS_PER_SECOND * seconds:
            self.last_ended_at = self._ends.setdefault(due_at, now)
            if self._ends[due_at] == now:  # No other thread has found it first.
                warn(
                    f"The process was paused for {seconds * 1000:,.0f} ms, as by SIGSTOP, a "
                    "debugger or a frozen container. No code of the app's is to blame."
                )

    def seconds_since(self, since: float) -> float:
        pauses = self._ends.copy().items()
        return sum(end - max(start, since) for start, end in pauses if end > since)


def _times_asleep(native_id: int) -> int:
    """Return another thread's voluntary context switches, or 0 where the kernel does not tell."""
    words = ProcFile(f"/proc/self/task/{native_id}/status", 8192).words() if AVAILABLE else []
    return int(dict(pairwise(words)).get(b"voluntary_ctxt_switches:", 0))


pauses = Pauses()

"""Decides when the sampler wakes, and sees to it that it then gets the GIL in time."""

import random
import sys
import time
from time import perf_counter

from .._runtime.ballast import Ballast
from .garbage import collections
from .libc import AVAILABLE
from .pauses import pauses
from .snapshot import SampleInterval

if AVAILABLE:
    import resource

MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 0.01, 10.0
CPU_BUDGET = 0.012
"""The share of a core for sampling. Where a snapshot costs more, snapshots are further apart."""

# The first snapshots come sooner, so that a trial of seconds gets a verdict. They must be cheap,
# and a busy process has less time to spare for them.
_EARLY_SNAPSHOTS, _MAX_EARLY_COST_SECONDS = 150, 0.005
_EARLY_CPU_BUDGET, _EARLY_CPU_BUDGET_WHEN_BUSY, _BUSY_CPU_RATE = 0.06, 0.02, 0.7

# Above this rate requests are too short to be sampled one by one, and throughput matters more.
_HIGH_REQUEST_RATE, _CPU_BUDGET_AT_HIGH_RATE = 1000, 0.005

_SHORT_SWITCH_SECONDS = 0.0005
_SHORT_SWITCHES_LAST_SECONDS = 1.0
_CONTENTION_LASTS_SECONDS = 2.0


class Pacer:
    """Sleeps between snapshots. Make it and use it on the sampler's thread.

    A thread that wakes gets the GIL after the switch interval, 5 ms by default, or sooner if the
    holder does I/O. So code that runs for less than that is never seen, and the I/O after it is
    blamed. Once that has happened, the switch interval is lowered during the next second's sleeps.
    It is left alone while the app's own threads compete for the GIL, since it would affect them.

    Attributes:
        seconds: The mean length of the next sleeps.
    """

    switch_seconds_to_restore: float | None = None

    def __init__(self, ballast: Ballast) -> None:
        self.seconds = MIN_INTERVAL_SECONDS
        self._ballast = ballast
        self._random = random.Random()  # Not the shared one, which the app may have seeded.
        self._woke_at = perf_counter()
        self._gc_totals = collections.seconds(self._woke_at)
        self._cpu_seconds = time.thread_time()
        self._process_seconds = time.process_time()
        self._snapshots = 0
        self._missed_code_at = self._contention_at = float("-inf")

    def sleep(self) -> SampleInterval:
        # The sleeps vary, so that snapshots cannot fall in step with the app's own rhythm.
        planned = self.seconds * self._random.uniform(0.7, 1.3)
        switch_seconds, began, sleeps = sys.getswitchinterval(), perf_counter(), _times_asleep()
        if is_lowered := (
            self._contention_at + _CONTENTION_LASTS_SECONDS
            < began
            < self._missed_code_at + _SHORT_SWITCHES_LAST_SECONDS
        ):
            _lower_switch_interval()
        pauses.expect(planned, sleeps)
        self._ballast.refill()
        time.sleep(planned)
        # At once, or the thread that gave us the GIL would take it back in mid-snapshot.
        restore_switch_interval()
        self._ballast.drop()
        now = perf_counter()
        gil_was_held = (sleeps_now := _times_asleep()) > sleeps + 1
        pauses.expect(0.0, sleeps_now)
        is_early_release = _SHORT_SWITCH_SECONDS < now - began - planned < switch_seconds
        if gil_was_held and is_early_release and not is_lowered:
            self._missed_code_at = now

        seconds = max(now - self._woke_at - pauses.seconds_since(self._woke_at), planned)
        gc_totals = collections.seconds(now)
        gc_seconds = [max(a - b, 0.0) for a, b in zip(gc_totals, self._gc_totals, strict=True)]
        gc_shares = [each / max(seconds, sum(gc_seconds)) for each in gc_seconds]
        self._woke_at, self._gc_totals = now, gc_totals
        return SampleInterval(now, seconds, planned, gc_shares, gil_was_held)

    def note_contention(self) -> None:
        self._contention_at = self._woke_at

    def keep_to_budget(self, interval: SampleInterval, new_requests: int) -> None:
        """Move the length of the sleeps toward what the latest snapshot's cost allows."""
        cpu_seconds = time.thread_time()
        cost, self._cpu_seconds = cpu_seconds - self._cpu_seconds, cpu_seconds
        process_seconds = time.process_time()
        is_busy = process_seconds - self._process_seconds > _BUSY_CPU_RATE * interval.seconds
        self._process_seconds = process_seconds
        self._snapshots += 1
        budget = CPU_BUDGET
        if self._snapshots < _EARLY_SNAPSHOTS and cost < _MAX_EARLY_COST_SECONDS:
            budget = _EARLY_CPU_BUDGET_WHEN_BUSY if is_busy else _EARLY_CPU_BUDGET
        if new_requests > max(interval.seconds * _HIGH_REQUEST_RATE, 50):
            budget = _CPU_BUDGET_AT_HIGH_RATE
        # A geometric average: one costly snapshot, such as the first, leaves no long gap, and the
        # sleeps are soon short again after a crowd of requests has gone.
        seconds = self.seconds * (cost / budget / self.seconds) ** 0.4
        self.seconds = min(max(seconds, MIN_INTERVAL_SECONDS), MAX_INTERVAL_SECONDS)


def _times_asleep() -> int:
    """Return this thread's voluntary context switches. A wait for the GIL is one, as a sleep is."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw if AVAILABLE else 0


def _lower_switch_interval() -> None:
    if (before := sys.getswitchinterval()) > _SHORT_SWITCH_SECONDS:
        Pacer.switch_seconds_to_restore = before
        sys.setswitchinterval(_SHORT_SWITCH_SECONDS)


def restore_switch_interval() -> None:
    """Undo the lowering, unless the app has set an interval of its own since."""
    before, Pacer.switch_seconds_to_restore = Pacer.switch_seconds_to_restore, None
    if before and abs(sys.getswitchinterval() - _SHORT_SWITCH_SECONDS) < 2e-6:
        sys.setswitchinterval(before + 1e-7)  # Python rounds it down to a microsecond.

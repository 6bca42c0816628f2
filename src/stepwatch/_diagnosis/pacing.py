"""Decides when the sampler wakes."""

import random
import time
from time import perf_counter

from .._runtime.ballast import Ballast
from .garbage import collections
from .gil import SwitchInterval, restore_switch_interval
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


class Pacer:
    """Sleeps between snapshots. Make it and use it on the sampler's thread.

    Attributes:
        seconds: The mean length of the next sleeps.
    """

    def __init__(self, ballast: Ballast) -> None:
        self.seconds = MIN_INTERVAL_SECONDS
        self._ballast = ballast
        self._random = random.Random()  # Not the shared one, which the app may have seeded.
        self._woke_at = perf_counter()
        self._gc_totals = collections.seconds(self._woke_at)
        self._cpu_seconds = time.thread_time()
        self._process_seconds = time.process_time()
        self._snapshots = 0
        self._switch_interval = SwitchInterval()

    def sleep(self) -> SampleInterval:
        # The sleeps vary, so that snapshots cannot fall in step with the app's own rhythm.
        planned = self.seconds * self._random.uniform(0.7, 1.3)
        began, sleeps = perf_counter(), _times_asleep()
        pauses.expect(planned, sleeps)
        self._switch_interval.lower_if_needed(began)
        self._ballast.refill()
        time.sleep(planned)
        restore_switch_interval()
        self._ballast.drop()
        now, sleeps_now = perf_counter(), _times_asleep()
        pauses.expect(0.0, sleeps_now)
        gil_wake_ups = max(sleeps_now - sleeps - 1, 0)
        gil_wait_seconds = now - began - planned if gil_wake_ups else 0.0
        self._switch_interval.note_wait(now, gil_wait_seconds, gil_wake_ups)

        seconds = max(now - self._woke_at - pauses.seconds_since(self._woke_at), planned)
        gc_totals = collections.seconds(now)
        gc_seconds = [max(a - b, 0.0) for a, b in zip(gc_totals, self._gc_totals, strict=True)]
        gc_shares = [each / max(seconds, sum(gc_seconds)) for each in gc_seconds]
        self._woke_at, self._gc_totals = now, gc_totals
        is_shortest = self._switch_interval.is_shortest
        return SampleInterval(now, seconds, planned, gc_shares, gil_wait_seconds, is_shortest)

    def note_contention(self) -> None:
        self._switch_interval.contention_at = self._woke_at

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

"""The signals that are always on: the event loop's lag, collections, and the thread pools."""

import asyncio
import weakref
from collections import Counter
from contextlib import suppress
from threading import get_ident
from time import perf_counter
from typing import Any

from .._capture.request import Request
from .._core import catalog
from .._core.metrics import RecorderMetrics
from .._runtime import every_second, in_forked_child
from . import internals
from .garbage import collections
from .loops import LoopMonitor, monitor_running_loop, monitors

_POOL_READING_SECONDS = 0.1


class Signals:
    """Writes the process's signals into the metrics of every recorder that has started.

    It is also an observer, which notes on each request how long the loop was held meanwhile.
    """

    def __init__(self) -> None:
        self.recorders: weakref.WeakSet[RecorderMetrics] = weakref.WeakSet()
        self._pool_loads: weakref.WeakKeyDictionary[LoopMonitor, tuple[float, Counter[Any]]]
        self._pool_loads = weakref.WeakKeyDictionary()
        in_forked_child(self.recorders.clear)

    def monitor(self) -> LoopMonitor | None:
        """Return the monitor of the running loop. There is none on trio, or with no loop."""
        return monitor_running_loop(self._on_tick)

    def request_finishing(self, request: Request, record: Any) -> None:
        now, monitor = perf_counter(), monitors.get(get_ident())
        started_at = now - record.duration
        if monitor and now < monitor.on_time_until and monitor.last_hold_ended_at < started_at:
            monitor.has_requests = True
            return
        if monitor and monitor.on_time_until and monitor.is_running():
            monitor.has_requests = True
        elif not (monitor := self.monitor()):
            return
        # The monitor reads the clock again, a moment after the request has ended.
        record.loop_lag = min(monitor.held_seconds(started_at), record.duration) or None

    def _on_tick(self, monitor: LoopMonitor, lag: float) -> None:
        recorders, now = list(self.recorders), perf_counter()
        # An exception would reach the loop's exception handler, which is the app's.
        with suppress(Exception):
            for metrics in recorders:
                metrics.observe(catalog.EVENT_LOOP_LAG, (), lag)
            if now > self._pool_loads.get(monitor, (0.0,))[0] + _POOL_READING_SECONDS:
                self._pool_loads[monitor] = now, _read_pools(monitor)
                self._write_pool_gauges(recorders)

    def _write_pool_gauges(self, recorders: list[RecorderMetrics]) -> None:
        total: Counter[Any] = Counter()
        for _, load in list(self._pool_loads.values()):
            total.update(load)
        for metrics in recorders:
            for (metric, pool), value in total.items():
                metrics.set(metric, (pool,), value)

    def record_collections(self) -> None:
        """Move the pauses that the collector's callback has noted into the histograms."""
        recorders = list(self.recorders)
        with suppress(IndexError):  # Another thread took the last one.
            for _ in range(len(collections.unrecorded)):
                generation, seconds = collections.unrecorded.popleft()
                for metrics in recorders:
                    metrics.observe(catalog.GC_PAUSE, (str(generation),), seconds)
        overflowed, collections.overflowed = collections.overflowed, 0
        for metrics in recorders if overflowed else ():
            metrics.faults.count("gc_pauses_unrecorded", overflowed)


def _read_pools(monitor: LoopMonitor) -> Counter[Any]:
    """Return the busy threads and the waiting work of one loop's pools, by gauge and pool."""
    loads = {}
    if monitor.thread_limiter:
        statistics = monitor.thread_limiter.statistics()
        loads[internals.ANYIO_POOL] = statistics.borrowed_tokens, statistics.tasks_waiting
    if load := internals.default_executor_load(asyncio.get_running_loop()):
        loads["asyncio"] = load
    gauges = catalog.THREAD_POOL_BUSY, catalog.THREAD_POOL_WAITING
    return Counter(
        {
            (gauge, pool): value
            for pool, load in loads.items()
            for gauge, value in zip(gauges, load, strict=True)
        }
    )


signals = Signals()


class SignalsService:
    """Has the signals written to one recorder's metrics, from its start to its close."""

    def __init__(self, metrics: RecorderMetrics) -> None:
        self._metrics = metrics

    def start(self) -> None:
        signals.record_collections()  # Earlier pauses are not this recorder's.
        signals.recorders.add(self._metrics)
        collections.watch()
        every_second(signals.record_collections)
        signals.monitor()

    def close(self) -> None:
        signals.record_collections()
        signals.recorders.discard(self._metrics)

"""Measures the serving process once a second, and keeps the metrics of its utilisation."""

import time
import zlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from time import perf_counter

from .._core import catalog
from .._core.metrics import RecorderMetrics
from .._core.records import ReadOnlyDict, ServerRecord
from . import host
from .classify import Classification
from .loops import monitors


class Usage:
    """One recorder's view of its process.

    Attributes:
        requests: Add one as a request ends.
        lacks_nodelay: Set it for a connection that does not have TCP_NODELAY.
        latest: The record of the latest second in which any request ended.
    """

    def __init__(self, metrics: RecorderMetrics) -> None:
        self._metrics = metrics
        self.requests = 0
        self.lacks_nodelay = False
        self.latest: ServerRecord | None = None
        self._totals: tuple[float, ...] = ()

    def measure(self, native_cpu_rate: float) -> None:
        """The first call gives no rates yet, and they stay None until the next."""
        totals = perf_counter(), self.requests, time.process_time(), _loop_cpu_seconds()
        totals += host.throttled_periods()  # type: ignore[assignment]
        before, self._totals = self._totals or totals, totals
        seconds, requests, cpu, loop_cpu, throttled, periods = (
            now - then for now, then in zip(totals, before, strict=True)
        )
        cores, workers = host.cores(), self._metrics.store.workers()
        for resource, slots in (("event_loop", 1), ("gil", 1), ("cpu", cores / (workers or 1))):
            self._metrics.set(catalog.RESOURCE_SLOTS, (resource, ""), slots)
            self._metrics.add(catalog.RESOURCE_BUSY, (resource, ""), 0.0)  # Idle is not absent.
        if requests or not seconds:
            self.latest = ServerRecord(
                workers=workers,
                cores=cores,
                native_threads=ReadOnlyDict(host.native_threads()),
                requests_per_second=requests / seconds if seconds else None,
                cpu_rate=cpu / seconds if seconds else None,
                loop_cpu_rate=max(loop_cpu, 0.0) / seconds if seconds else None,
                native_cpu_rate=native_cpu_rate,
                throttled_share=throttled / periods if periods else 0.0,
                lacks_nodelay=self.lacks_nodelay,
                uses_gpu=host.uses_gpu(),
            )


def _loop_cpu_seconds() -> float:
    seconds = 0.0
    for monitor in list(monitors.values()):
        with suppress(OSError):  # Its thread has ended.
            seconds += time.clock_gettime(monitor.cpu_clock) if monitor.cpu_clock else 0.0
    return seconds


def count_busy_slots(
    recorders: Iterable[RecorderMetrics], found: Classification, seconds: float
) -> None:
    """Add one snapshot's use of each resource to the metrics."""
    uses = [(use, slots * seconds) for use, slots in found.process_uses.items()]
    uses += [
        (use, slots * charge.seconds)
        for charge in found.charges.values()
        for use, slots in charge.uses
        if use.slots and use.kind != "thread_pool"  # Locks and their like, if the size is known.
    ]
    busy: defaultdict[tuple[str, str], float] = defaultdict(float)
    sizes = {}
    for use, slot_seconds in uses:
        labels = use.kind, _pool_label(use.name or "")
        busy[labels] += slot_seconds
        if use.slots:
            sizes[labels] = use.slots
    for metrics in recorders:
        for labels, slot_seconds in busy.items():
            metrics.add(catalog.RESOURCE_BUSY, labels, slot_seconds)
        for labels, slots in sizes.items():
            metrics.set(catalog.RESOURCE_SLOTS, labels, slots)


def _pool_label(name: str) -> str:
    """A lock is named by a line of code, which a scrape must not show. It gets a checksum."""
    return f"{zlib.crc32(name.encode()):08x}" if ":" in name else name

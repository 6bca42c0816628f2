"""prometheus-client's default process and garbage collector metrics, for the whole server.

Its collectors describe whichever worker answers, so their counters would fall between scrapes.
Here each worker copies them to the store once a second.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from math import fsum
from secrets import token_hex

from prometheus_client import GC_COLLECTOR, PROCESS_COLLECTOR, REGISTRY

from .._core.metrics import RecorderMetrics
from .._runtime import every_second, in_forked_child
from .._scrape.family import Family
from .._store import Spec, Totals, Values

_GROUP = "process"
_START_TIME = "process_start_time_seconds"
_COUNTERS = {
    "process_cpu_seconds_total": (),
    "python_gc_collections_total": ("generation",),
    "python_gc_objects_collected_total": ("generation",),
    "python_gc_objects_uncollectable_total": ("generation",),
}
_GAUGES = (
    "process_virtual_memory_bytes",
    "process_resident_memory_bytes",
    "process_open_fds",
    "process_max_fds",
)
_SPECS = {
    **{name: Spec(name, "counter", "", labels, group=_GROUP) for name, labels in _COUNTERS.items()},
    # A series for each process, so that one with two recorders of the same name counts once.
    **{name: Spec(name, "max", labels=("process",), group=_GROUP) for name in _GAUGES},
    _START_TIME: Spec(_START_TIME, "earliest", group=_GROUP),
}
NAMES = frozenset(_SPECS)


class _ThisProcess:
    def __init__(self) -> None:
        self.reset()
        in_forked_child(self.reset)

    def reset(self) -> None:
        self.id = token_hex(8)
        # By recorder name: how much of each counter has been added to that name's totals.
        self.counted: defaultdict[Hashable, dict[tuple[str, Values], float]] = defaultdict(dict)


_this_process = _ThisProcess()


class ProcessMetrics:
    """Keeps this process's share of the metrics in a recorder's store."""

    def __init__(self, metrics: RecorderMetrics) -> None:
        self._metrics = metrics
        self._tables = {name: metrics.store.table(spec) for name, spec in _SPECS.items()}
        self._started_in: str | None = None

    def start(self) -> None:
        self._started_in = _this_process.id
        self.update()
        every_second(self.update)

    def update(self) -> None:
        """Copy the collectors' values, if the recorder has started in this process."""
        identity = self._metrics.identity
        if self._started_in != _this_process.id or identity is None:
            return
        # Not through the registry: a child forked while this thread held its lock would hang.
        collected = *PROCESS_COLLECTOR.collect(), *GC_COLLECTOR.collect()
        samples = [sample for each in collected for sample in each.samples if sample.name in NAMES]
        with self._metrics.store.lock:
            counted = _this_process.counted[identity.name()]
            for name, labels, value, *_ in samples:
                table, key = self._tables[name], tuple(labels.values())
                if name == _START_TIME:
                    table.set(key, value)
                elif name in _GAUGES:
                    table.set((_this_process.id,), value)
                elif (increase := value - counted.get((name, key), 0.0)) >= 0:
                    counted[name, key] = value
                    table[key][0] += increase

    def families(self, totals: Totals) -> Iterator[Family]:
        """Yield the server's totals, for those of the metrics that the app has left registered."""
        for metric in REGISTRY.restricted_registry(NAMES).collect():
            spec = _SPECS[metric.samples[0].name]
            if series := totals.get(spec):
                family = Family(spec.name, metric.type, metric.documentation)
                if spec.name in _GAUGES:
                    family.add((), (), [fsum(cells[0] for cells in series.values())])
                else:
                    for values, cells in series.items():
                        family.add(spec.labels, values, cells[-1:])
                yield family

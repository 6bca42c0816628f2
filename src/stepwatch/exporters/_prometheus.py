"""Prometheus metrics, added up across a server's processes."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from math import fsum
from typing import Any

from prometheus_client import REGISTRY
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from .._core.checks import DEFAULT_BUCKETS, KSERVE_BUCKETS, check_buckets, check_flag
from .._core.host import Host
from .._core.records import Labels, RequestRecord, StepRecord, legacy_times
from .._scrape import page
from .._scrape.family import Family
from .._store import DROPPED, Snapshot, Table, Values
from . import _exemplars, _kserve
from ._metrics import LEGACY_HELP, Specs


def _request_key(record: RequestRecord) -> tuple[Any, ...]:
    return record.labels.key, record.method, record.route, str(record.status or ""), record.outcome


class PrometheusExporter(page.Source):
    """Keeps the metrics that the endpoint serves. It is also a prometheus-client collector.

    Args:
        buckets: The upper bounds, in seconds, of every duration histogram.
        registry: The app's own prometheus-client metrics, which a scrape includes. It is only
            read. None leaves them out.
        kserve_names: Also show the steps as KServe's four `request_*_seconds` histograms.
        legacy_counters: Also keep TorchServe's three `ts_*` counters.
        exemplars: Put a recent request id on step and request buckets, and answer in OpenMetrics
            when a scraper asks for it.
    """

    def __init__(
        self,
        *,
        buckets: Iterable[float] | None = None,
        registry: Collector | None = REGISTRY,
        kserve_names: bool = True,
        legacy_counters: bool = True,
        exemplars: bool = False,
    ) -> None:
        if registry is not None and not hasattr(registry, "collect"):
            raise TypeError(f"registry must be a CollectorRegistry or None, not {registry!r}.")
        self._bounds = DEFAULT_BUCKETS if buckets is None else check_buckets(buckets)
        self._kserve_bounds = KSERVE_BUCKETS if buckets is None else self._bounds
        self._registry = registry
        self._kserve_names = check_flag("kserve_names", kserve_names)
        self._legacy_counters = check_flag("legacy_counters", legacy_counters)
        self._openmetrics = check_flag("exemplars", exemplars)

    def render(self, names: Iterable[str] = (), *, openmetrics: bool = False) -> bytes:
        """Return a scrape, the app's own metrics included. `names` keeps only those samples."""
        wanted = {names} if isinstance(names, str) else set(names)
        return page.render([self], wanted, open_metrics=openmetrics)

    def collect(self) -> Iterable[Metric]:
        """Return our families, without the app's, so that this can be registered beside them."""
        return [family.metric() for family in page.our_families([self]).values()]

    def _reads_drafts(self) -> bool:
        return type(self) is PrometheusExporter and not self._openmetrics

    def _bind(self, host: Host) -> None:
        self._host = host
        self._store = store = host.store
        self._specs = specs = Specs(host.labeler, self._bounds)
        self._steps, self._inner_steps = store.table(specs.steps), store.table(specs.inner_steps)
        self._errors, self._requests = store.table(specs.errors), store.table(specs.requests)
        self._queue, self._first_chunk = store.table(specs.queue), store.table(specs.first_chunk)
        self._per_token, self._tokens = store.table(specs.per_token), store.table(specs.tokens)
        self._batches, self._legacy = store.table(specs.batches), store.table(specs.legacy)
        self._step_exemplars = store.table(_exemplars.spec_for(specs.steps))
        self._request_exemplars = store.table(_exemplars.spec_for(specs.requests))

    def on_request(self, record: RequestRecord, /) -> None:
        labels, key = record.labels.key, _request_key(record)
        with self._store.lock:
            self._requests.observe(key, record.duration)
            if self._openmetrics:
                self._remember(self._request_exemplars, key, record)
            if not record.inference:
                return
            for step in record.steps:
                if not step.shared:
                    self._add_step(step)
            if self._legacy_counters and record.status != 404:
                cells = self._legacy[labels[:3]]
                cells[0] += 1.0
                if record.outcome == "ok":
                    latency, queue = legacy_times(record)
                    cells[1] += latency * 1e6
                    cells[2] += queue * 1e6
            if record.queue is not None:
                self._queue.observe(labels, record.queue)
            if record.first_chunk is not None:
                self._first_chunk.observe(labels, record.first_chunk)
            if record.tokens is not None:
                self._tokens[labels][0] += record.tokens
            if record.time_per_token is not None:
                self._per_token.observe(labels, record.time_per_token)

    def on_step(self, record: StepRecord, /) -> None:
        with self._store.lock:
            self._add_step(record)

    def _add_step(self, step: StepRecord) -> None:
        key = step.labels.key, step.name
        inner = step.parents and _kserve.is_inside_its_kind(step.name, step.parents)
        (self._inner_steps if inner else self._steps).observe(key, step.duration)
        if step.error_type:
            self._errors[*key, step.error_type][0] += 1.0
        if self._openmetrics:
            self._remember(self._step_exemplars, key, step)

    def _request_shortcut(self, example: RequestRecord) -> Callable[[Any], None] | None:
        bounds, steps, labels = self._bounds, self._steps, example.labels.key
        requests, legacy = self._requests.get(_request_key(example)), self._legacy.get(labels[:3])
        wants_legacy = example.inference and self._legacy_counters
        if requests is None or example.outcome != "ok" or (wants_legacy and legacy is None):
            return None

        by_name: dict[str, memoryview[float]] = {}

        def add(draft: Any) -> None:
            duration = draft.duration
            requests[bisect_left(bounds, duration)] += 1.0
            requests[-1] += duration
            for run in draft.steps:
                try:
                    cells = by_name[run.step.name]
                except KeyError:
                    cells = steps[labels, run.name]
                    if (labels, run.name) in steps:  # Not if the disk is full.
                        by_name[run.name] = cells
                seconds = run.duration
                cells[bisect_left(bounds, seconds)] += 1.0
                cells[-1] += seconds
            if legacy is not None:
                legacy[0] += 1.0
                legacy[1] += (duration - draft.body_read) * 1e6
                legacy[2] += (draft.before_steps or 0.0) * 1e6

        return add

    def _step_shortcut(self, example: StepRecord) -> Callable[[float], None] | None:
        bounds, acquire, release = self._bounds, self._store.lock.acquire, self._store.lock.release
        cells = self._steps.get((example.labels.key, example.name))
        if cells is None:
            return None

        def add(seconds: float) -> None:
            acquire()  # Half the cost of `with`.
            try:
                cells[bisect_left(bounds, seconds)] += 1.0
                cells[-1] += seconds
            finally:
                release()

        return add

    def _on_batch(self, labels: Labels, size: int) -> None:
        with self._store.lock:
            self._batches.observe(labels.key, size)

    def _remember(self, table: Table, key: Any, record: RequestRecord | StepRecord) -> None:
        if record.request_id:
            cells = table[*key, str(bisect_left(self._bounds, record.duration))]
            cells.cast("B")[:] = _exemplars.cells_for(
                record.duration, record.request_id, record.trace_id
            )

    def _families(self, snapshot: Snapshot) -> Iterator[Family]:
        specs, host = self._specs, self._host
        assert host is not None
        ours = [
            *(specs.steps, specs.errors, specs.requests, host.in_flight.spec, host.waiting.spec),
            *(
                specs.queue,
                specs.first_chunk,
                specs.per_token,
                specs.tokens,
                specs.batches,
                DROPPED,
            ),
        ]
        families = {spec.name: Family.of(spec) for spec in ours}
        # In a conflict, this process's declaration wins: the other may be from before a reload.
        own = host.store.declares
        for spec in sorted(snapshot, key=lambda s: (s.group, not own(s), s.bounds, s.kind)):
            if spec.group in ("", "inner", "app"):
                family = families.setdefault(spec.name, Family.of(spec))
                if (family.type, family.bounds) != (Family.of(spec).type, spec.bounds):
                    host.faults.report(
                        "conflicting_family",
                        f"Another process keeps {spec.name} with other buckets or another type, "
                        "and is left out. Give each process the same options, and restart.",
                    )
                    continue
                for values, cells in snapshot[spec].items():
                    family.add(spec.labels, values, cells[1:] if spec.kind == "latest" else cells)
        if self._openmetrics:
            for spec in (specs.steps, specs.requests):
                families[spec.name].exemplars = _exemplars.read(snapshot, spec)
        yield from families.values()
        if self._kserve_names:
            yield from self._kserve_families(snapshot, families[specs.steps.name])
        if self._legacy_counters:
            for at, (name, text) in enumerate(LEGACY_HELP.items()):
                family = Family(name, "counter", text)
                for values, cells in snapshot.get(specs.legacy, {}).items():
                    family.add(specs.legacy.labels, values, [cells[at]])
                yield family

    def _kserve_families(self, snapshot: Snapshot, steps: Family) -> Iterable[Family]:
        families = {
            name: Family(f"request_{name}_seconds", "histogram", text, self._kserve_bounds)
            for name, text in _kserve.HELP.items()
        }
        edges = [0, *(self._bounds.index(bound) + 1 for bound in self._kserve_bounds), -1]
        spans = [*map(slice, edges, edges[1:]), slice(-1, None)]
        parts: dict[tuple[str, Values, Values], list[list[float]]] = {}
        for spec, series in snapshot.items():
            if (spec.name, spec.group, spec.bounds) == (steps.name, "", steps.bounds):
                for values, cells in series.items():
                    if name := _kserve.NAMES.get(values[-1]):
                        parts.setdefault((name, spec.labels[:-1], values[:-1]), []).append(cells)
        for (name, labels, values), rows in parts.items():
            cells = rows[0] if len(rows) == 1 else list(map(fsum, zip(*rows, strict=True)))
            families[name].add(labels, values, [sum(cells[span]) for span in spans])
        return families.values()

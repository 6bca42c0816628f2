"""Prometheus metrics, added up across a server's processes."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from prometheus_client import REGISTRY, CollectorRegistry
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from .._core import catalog
from .._core.catalog import KSERVE_BUCKETS, NO_FIELD_VALUES, field_values
from .._core.checks import check_buckets, check_flag
from .._core.exporters import BuiltInExporter
from .._core.metrics import RecorderMetrics
from .._core.pickling import cannot_pickle
from .._core.records import BatchRecord, RequestRecord, StepRecord, legacy_times
from .._scrape import page
from .._scrape.family import Family
from .._scrape.formats import OPENMETRICS, Format, choose_format
from .._scrape.source import ScrapeSource
from .._scrape.stored import converter, families_from, in_fixed_order
from .._store import DROPPED, Spec, Table, Totals
from . import _exemplars, _kserve, _process, _zeros

_STATUS_LABELS = {status: str(status or "") for status in (None, *range(100, 1000))}


class PrometheusExporter(BuiltInExporter):
    """Keeps the metrics that the endpoint serves. It is also a prometheus-client collector.

    Args:
        buckets: The upper bounds, in seconds, of every duration histogram.
        registry: The app's own prometheus-client metrics, which a scrape includes. It is only
            read. None leaves them out.
        kserve_names: Also show the steps as KServe's four `request_*_seconds` histograms.
        legacy_counters: Also keep TorchServe's three `ts_*` counters.
        exemplars: Put a recent request id on step and request buckets, and answer in OpenMetrics
            when a scraper asks for it.
        native_histograms: Answer in protobuf when a scraper asks for it, with the durations as
            native histograms. Prometheus then drops their `_bucket`, `_count` and `_sum` series,
            unless it is set to keep both.
    """

    def __init__(
        self,
        *,
        buckets: Iterable[float] | None = None,
        registry: Collector | None = REGISTRY,
        kserve_names: bool = True,
        legacy_counters: bool = True,
        exemplars: bool = False,
        native_histograms: bool = False,
    ) -> None:
        if registry is not None and not hasattr(registry, "collect"):
            raise TypeError(f"registry must be a CollectorRegistry or None, not {registry!r}.")
        self._buckets = None if buckets is None else check_buckets(buckets)
        self._kserve_bounds = self._buckets or KSERVE_BUCKETS
        self._registry = registry
        self._kserve_names = check_flag("kserve_names", kserve_names)
        self._legacy_counters = check_flag("legacy_counters", legacy_counters)
        self._openmetrics = check_flag("exemplars", exemplars)
        self._protobuf = check_flag("native_histograms", native_histograms)
        self._metrics: RecorderMetrics | None = None
        self._process: _process.ProcessMetrics | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        options = self._remake.keywords
        if isinstance(options.get("buckets"), Iterator):  # It has been used up.
            options["buckets"] = self._buckets
        if options.get("registry") is REGISTRY:
            del options["registry"]
        if isinstance(options.get("registry"), CollectorRegistry):
            raise cannot_pickle("registry")
        return super().__reduce__()

    def render(self, names: Iterable[str] = (), *, openmetrics: bool = False) -> bytes:
        """Return a scrape, the app's own metrics included. `names` keeps only those samples."""
        wanted = {names} if isinstance(names, str) else set(names)
        return self._render(choose_format(OPENMETRICS, openmetrics=openmetrics), wanted)

    def _render(self, format: Format, names: Collection[str] = ()) -> bytes:
        contents = page.Contents.WITH_GLOBAL_REGISTRY
        return page.render(self._metrics, [self._attachment()], format, names, contents)

    def collect(self) -> Iterable[Metric]:
        """Return our families, without the app's, so that this can be registered beside them."""
        families = page.our_families(self._metrics, [self._attachment()], page.Contents.OURS_ONLY)
        return [family.metric() for family in families.values()]

    def close(self) -> None:
        """Store this process's last CPU time and counts of garbage collections."""
        self._before_reading()

    def _attachment(self) -> ScrapeSource:
        return ScrapeSource(
            attach=self._attach,
            start=self._start,
            kept_in=self._metrics,
            families=self._families,
            process_families=self._process_families,
            before_reading=self._before_reading,
            registry=self._registry,
            openmetrics=self._openmetrics,
            protobuf=self._protobuf,
        )

    def _attach(self, metrics: RecorderMetrics) -> None:
        self._metrics = metrics
        self._store = store = metrics.store
        self._tables = tables = {
            metric: metrics.table(metric, self._buckets) for metric in catalog.RECORD_METRICS
        }
        self._requests = tables[catalog.REQUEST_DURATION]
        self._request_bytes = tables[catalog.REQUEST_BYTES]
        self._reply_bytes = tables[catalog.REPLY_BYTES]
        self._loop_lag = tables[catalog.REQUEST_LOOP_LAG]
        self._shared, self._excluded = tables[catalog.STEP_SHARED], tables[catalog.STEP_EXCLUDED]
        self._steps = tables[catalog.STEP_DURATION]
        # A step inside another of the same KServe name is shown with the rest. It is kept apart so
        # that KServe's histograms can leave it out.
        self._inner_steps = metrics.table(catalog.STEP_DURATION, self._buckets, group="inner")
        self._step_exemplars = store.table(_exemplars.spec_for(self._steps.spec))
        self._request_exemplars = store.table(_exemplars.spec_for(self._requests.spec))
        # TorchServe's three counters are one row, so that a request looks them up once.
        labels, limits = metrics.labeler.names[:3], (metrics.labeler.model_limit,)
        self._legacy = store.table(Spec("ts", "counter", "", labels, (), limits, "legacy", width=3))
        if self._registry is REGISTRY:
            self._process = _process.ProcessMetrics(metrics)

    def _start(self) -> None:
        if self._process:
            self._process.start()

    def _before_reading(self) -> None:
        if self._process:
            self._process.update()

    def on_request(self, record: RequestRecord, /) -> None:
        """Count a request and its steps."""
        labels, status = record.labels.key, record.status
        key = labels, record.method, record.route, _STATUS_LABELS[status], record.outcome
        lock = self._store.lock
        lock.acquire()  # This costs half as much as a `with` statement.
        try:
            self._requests.observe(key, record.duration)
            if self._openmetrics:
                self._keep_exemplar(self._request_exemplars, key, record)
            if record.request_bytes:
                self._request_bytes[labels, record.route][0] += record.request_bytes
            if record.reply_bytes:
                self._reply_bytes[labels, record.route][0] += record.reply_bytes
            if record.causes or field_values(record) != NO_FIELD_VALUES:
                for metric, own_labels, value in catalog.optional_samples(record):
                    if metric.kind == "histogram":
                        self._tables[metric].observe((labels, *own_labels), value)
                    else:
                        self._tables[metric][labels, *own_labels][0] += value
            if not record.inference:
                return
            for step in record.steps:
                if not step.shared:
                    self._add_step(step)
            for step_labels, name, seconds in record._share_corrections:
                table = self._shared if seconds > 0 else self._excluded
                table[step_labels.key, name][0] += abs(seconds)
            if record.loop_lag:
                self._loop_lag[labels][0] += record.loop_lag
            if self._legacy_counters and status != 404:
                cells = self._legacy[labels[:3]]
                cells[0] += 1.0
                if record.outcome == "ok":
                    latency, queue = legacy_times(record)
                    cells[1] += latency * 1e6
                    cells[2] += queue * 1e6
        finally:
            lock.release()

    def on_step(self, record: StepRecord, /) -> None:
        """Count a step that no request's record counts."""
        lock = self._store.lock
        lock.acquire()
        try:
            self._add_step(record)
            self._excluded[record.labels.key, record.name][0] += record.duration
        finally:
            lock.release()

    def on_batch(self, record: BatchRecord, /) -> None:
        """Count a batch."""
        with self._store.lock:
            self._tables[catalog.BATCH_SIZE].observe(record.labels.key, record.size)

    def _add_step(self, step: StepRecord) -> None:
        key = step.labels.key, step.name
        is_inner = step.parents and _kserve.is_inside_its_kind(step.name, step.parents)
        (self._inner_steps if is_inner else self._steps).observe(key, step.duration)
        if step.error_type:
            self._tables[catalog.STEP_ERRORS][*key, step.error_type][0] += 1.0
        if self._openmetrics:
            self._keep_exemplar(self._step_exemplars, key, step)

    def _keep_exemplar(self, table: Table, key: Any, record: RequestRecord | StepRecord) -> None:
        if record.request_id:
            cells = table[*key, str(bisect_left(table.spec.bounds, record.duration))]
            cells.cast("B")[:] = _exemplars.cells_for(record)

    def _families(self, totals: Totals) -> Iterator[Family]:
        metrics = self._metrics
        assert metrics is not None
        tables = *self._tables.values(), *metrics.process_tables.values()
        declared = *(table.spec for table in tables), DROPPED
        stored = [spec for spec in totals if spec.group in ("", "inner", "app")]
        families = families_from(totals, declared, stored, metrics.faults)
        _zeros.add_errors(families[self._requests.spec.name])
        _zeros.add_app_counters(families, metrics)
        if self._openmetrics:
            for spec in (self._steps.spec, self._requests.spec):
                families[spec.name].exemplars = _exemplars.read(totals, spec)
        yield from families.values()
        if self._kserve_names:
            yield from self._kserve_families(totals)
        if self._legacy_counters:
            for at, (name, text) in enumerate(catalog.LEGACY_COUNTERS.items()):
                family = Family(name, "counter", text)
                for values, cells in totals.get(self._legacy.spec, {}).items():
                    family.add(self._legacy.spec.labels, values, [cells[at]])
                for values in _zeros.declared_models(metrics):
                    _zeros.add_zero(family, self._legacy.spec.labels, values)
                yield family

    def _process_families(self, totals: Totals) -> Iterable[Family]:
        return self._process.families(totals) if self._process else ()

    def _kserve_families(self, totals: Totals) -> Iterable[Family]:
        """Return KServe's histograms, by adding up our steps' buckets between its bounds."""
        families = {
            name: Family(f"request_{name}_seconds", "histogram", text, self._kserve_bounds)
            for name, text in _kserve.HELP.items()
        }
        for spec in in_fixed_order(totals):
            if (spec.name, spec.group) == (self._steps.spec.name, ""):
                convert, series = converter(spec, self._kserve_bounds), totals[spec]
                # Several steps can have one KServe name. Sorting fixes how their sum is rounded.
                for values in sorted(key for key in series if key[-1] in catalog.KSERVE_STEPS):
                    family = families[catalog.KSERVE_STEPS[values[-1]]]
                    family.add(spec.labels[:-1], values[:-1], convert(series[values]))
        return families.values()

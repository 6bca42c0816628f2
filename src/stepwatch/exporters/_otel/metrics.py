"""The catalog's metrics as OpenTelemetry instruments."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from opentelemetry.context import Context, get_current
from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation, get_meter_provider
from opentelemetry.trace import INVALID_SPAN, get_current_span, set_span_in_context

from ..._core import catalog
from ..._core.metrics import RecorderMetrics
from ..._core.records import BatchRecord, Labels, RequestRecord, StepRecord
from ..._store import DROPPED, Values
from .series import SeriesAttributes

_all_instruments: "weakref.WeakSet[Instruments]" = weakref.WeakSet()
_EMPTY = Context()
# The SDK takes an empty context for "the current one".
_NO_SPAN = set_span_in_context(INVALID_SPAN, _EMPTY)


class Instruments:
    """Records through one provider, or the global one. `recorders` may grow afterwards."""

    def __init__(self, provider: MeterProvider | None, recorders: list[RecorderMetrics]) -> None:
        self.provider, self.recorders = provider, recorders
        self._attributes = SeriesAttributes(recorders).attributes
        meter = (provider or get_meter_provider()).get_meter("stepwatch")

        def recording_method(metric: catalog.MetricDefinition) -> Callable[..., None]:
            if metric.kind == "counter":
                return meter.create_counter(metric.name, metric.unit, metric.help).add
            bounds = metric.buckets or catalog.DEFAULT_BUCKETS
            return meter.create_histogram(
                metric.name, metric.unit, metric.help, explicit_bucket_boundaries_advisory=bounds
            ).record

        self._methods = methods = {
            metric: recording_method(metric) for metric in catalog.RECORD_METRICS
        }
        self._record_step = methods[catalog.STEP_DURATION]
        self._record_batch = methods[catalog.BATCH_SIZE]

        # The store has these anyway, so reading them from there costs a request nothing.
        _all_instruments.add(self)
        for metric in catalog.PROCESS_METRICS:
            callbacks = [partial(_read_store, provider, metric)]
            if metric.kind == "histogram":
                methods[metric] = recording_method(metric)
            elif metric.kind == "counter":
                meter.create_observable_counter(metric.name, callbacks, metric.unit, metric.help)
            elif metric.takes_largest:
                meter.create_observable_gauge(metric.name, callbacks, metric.unit, metric.help)
            else:
                meter.create_observable_up_down_counter(
                    metric.name, callbacks, metric.unit, metric.help
                )
        meter.create_observable_counter(
            "stepwatch.dropped", [partial(_read_store, provider, None)], "{item}", DROPPED.help
        )

    def add_request(self, record: RequestRecord) -> None:
        labels, context = record.labels, _exemplar_context(record)
        ending = record.method, record.route, str(record.status or ""), record.outcome
        self._add(catalog.REQUEST_DURATION, record.duration, labels, ending, context)
        if record.request_bytes:
            self._add(catalog.REQUEST_BYTES, record.request_bytes, labels, (record.route,))
        if record.reply_bytes:
            self._add(catalog.REPLY_BYTES, record.reply_bytes, labels, (record.route,))
        for step in record.steps:
            if not step.shared:
                self._add_step(step)
        for step_labels, name, seconds in record._share_corrections:
            metric = catalog.STEP_SHARED if seconds > 0 else catalog.STEP_EXCLUDED
            self._add(metric, abs(seconds), step_labels, (name,), context)
        if record.loop_lag and record.inference:
            self._methods[catalog.REQUEST_LOOP_LAG](record.loop_lag, labels, _NO_SPAN)
        if record.causes or catalog.field_values(record) != catalog.NO_FIELD_VALUES:
            for metric, values, value in catalog.optional_samples(record):
                self._add(metric, value, labels, values, context)

    def _add(
        self,
        metric: catalog.MetricDefinition,
        value: float,
        labels: Labels,
        own: Values,
        context: Context = _NO_SPAN,
    ) -> None:
        self._methods[metric](value, self._attributes(metric, labels, own), context)

    def add_process_sample(
        self, metric: catalog.MetricDefinition, labels: dict[str, str], value: float
    ) -> None:
        self._methods[metric](value, labels)

    def add_step(self, step: StepRecord) -> None:
        """Count a step that no request's record counts."""
        self._add_step(step)
        self._add(catalog.STEP_EXCLUDED, step.duration, step.labels, (step.name,))

    def _add_step(self, step: StepRecord) -> None:
        attributes = self._attributes(catalog.STEP_DURATION, step.labels, (step.name,))
        self._record_step(step.duration, attributes, context := _exemplar_context(step))
        if step.error_type:
            self._add(catalog.STEP_ERRORS, 1, step.labels, (step.name, step.error_type), context)

    def add_batch(self, batch: BatchRecord) -> None:
        self._record_batch(batch.size, batch.labels, _exemplar_context(batch))


def _exemplar_context(record: RequestRecord | StepRecord | BatchRecord) -> Context:
    """Return a context with the span for an exemplar to point to, if that span was sampled.

    It is the record's own span, or else the current one of the app's tracing.
    """
    span: Any = getattr(record, "_span", None)
    if span is None:
        if not (context := get_current()):
            return _NO_SPAN
        span = get_current_span(context)
    is_sampled = span.get_span_context().trace_flags.sampled
    return set_span_in_context(span, _EMPTY) if is_sampled else _NO_SPAN


def _read_store(
    provider: MeterProvider | None,
    metric: catalog.MetricDefinition | None,
    options: CallbackOptions,
) -> Iterable[Observation]:
    """Return this process's values of a metric, or of the dropped counter for None.

    It covers every exporter on the provider, because the SDK keeps only the first one's callback.
    """
    default = get_meter_provider()
    recorders = {
        recorder
        for instruments in list(_all_instruments)
        if (instruments.provider or default) is (provider or default)
        for recorder in instruments.recorders
    }
    totals: defaultdict[tuple[Values, Values], float] = defaultdict(int)
    for recorder in recorders:
        with recorder.store.lock:
            table = recorder.process_tables[metric] if metric else recorder.store.table(DROPPED)
            for values, cells in list(table.series.items()):
                key = table.spec.labels, values
                value = cells[0] if metric and metric.unit == "s" else int(cells[0])
                is_maximum = table.spec.kind == "max"
                totals[key] = max(totals[key], value) if is_maximum else totals[key] + value
    return [Observation(total, dict(zip(*key, strict=True))) for key, total in totals.items()]

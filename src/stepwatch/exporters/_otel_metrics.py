"""Our metrics as OpenTelemetry instruments.

Each name and unit is the one that OpenTelemetry's Prometheus mapping turns into our own name.
"""

import weakref
from collections import Counter
from collections.abc import Iterable
from functools import partial

from opentelemetry.metrics import (
    CallbackOptions,
    Histogram,
    MeterProvider,
    Observation,
    get_meter_provider,
)

from .._core.checks import DEFAULT_BUCKETS
from .._core.host import Host
from .._core.records import Labels, RequestRecord, StepRecord
from .._store import DROPPED, Spec, Values
from ._metrics import Specs

_all: "weakref.WeakSet[Instruments]" = weakref.WeakSet()


class Instruments:
    """Records through one provider, or the global one. `hosts` may grow afterwards."""

    def __init__(self, provider: MeterProvider | None, hosts: list[Host]) -> None:
        self.provider, self.hosts = provider, hosts
        meter = (provider or get_meter_provider()).get_meter("stepwatch")
        host = hosts[0]
        specs = Specs(host.labeler, DEFAULT_BUCKETS)

        def histogram(name: str, spec: Spec, unit: str = "s") -> Histogram:
            return meter.create_histogram(
                f"stepwatch.{name}",
                unit,
                spec.help,
                explicit_bucket_boundaries_advisory=spec.bounds,
            )

        self._steps = histogram("step.duration", specs.steps)
        self._requests = histogram("request.duration", specs.requests)
        self._queue = histogram("queue.duration", specs.queue)
        self._first_chunk = histogram("time_to_first_chunk", specs.first_chunk)
        self._per_token = histogram("time_per_output_token", specs.per_token)
        self._batches = histogram("batch.size", specs.batches, "{request}")
        self._errors = meter.create_counter("stepwatch.step.errors", "{error}", specs.errors.help)
        self._tokens = meter.create_counter("stepwatch.output_tokens", "{token}", specs.tokens.help)

        # Read from the cells that capture keeps anyway, so they cost a request nothing.
        _all.add(self)
        for gauge in ("in_flight", "waiting"):
            meter.create_observable_up_down_counter(
                f"stepwatch.requests.{gauge}",
                [partial(_observe, provider, gauge)],
                "{request}",
                getattr(host, gauge).spec.help,
            )
        meter.create_observable_counter(
            "stepwatch.dropped", [partial(_observe, provider, None)], "{item}", DROPPED.help
        )

    def add_request(self, record: RequestRecord) -> None:
        # A draft has its span, for the SDK's exemplars to point to.
        labels, context = record.labels, getattr(getattr(record, "span", None), "context", None)
        attributes = {
            **labels,
            "method": record.method,
            "route": record.route,
            "status": str(record.status or ""),
            "outcome": record.outcome,
        }
        self._requests.record(record.duration, attributes, context)
        for step in record.steps:
            if not step.shared:
                self.add_step(step)
        if record.queue is not None:
            self._queue.record(record.queue, labels, context)
        if record.first_chunk is not None:
            self._first_chunk.record(record.first_chunk, labels, context)
        if record.tokens is not None:
            self._tokens.add(record.tokens, labels, context)
        if record.time_per_token is not None:
            self._per_token.record(record.time_per_token, labels, context)

    def add_step(self, step: StepRecord) -> None:
        attributes, span = {**step.labels, "step": step.name}, getattr(step, "span", None)
        context = span.context if span else None
        self._steps.record(step.duration, attributes, context)
        if step.error_type:
            self._errors.add(1, {**attributes, "error_type": step.error_type}, context)

    def add_batch(self, labels: Labels, size: int) -> None:
        self._batches.record(size, labels)


def _observe(
    provider: MeterProvider | None, gauge: str | None, options: CallbackOptions
) -> Iterable[Observation]:
    """Add up a gauge, or else the dropped counter, in this process.

    It covers every exporter on the provider, because the SDK keeps only the first one's callback.
    """
    default = get_meter_provider()
    alike = [each for each in list(_all) if (each.provider or default) is (provider or default)]
    totals: Counter[tuple[Values, Values]] = Counter()
    for host in {host for each in alike for host in each.hosts}:
        with host.store.lock:
            table = getattr(host, gauge) if gauge else host.store.table(DROPPED)
            for values, cells in list(table.series.items()):
                totals[table.spec.labels, values] += int(cells[0])
    return [Observation(total, dict(zip(*key, strict=True))) for key, total in totals.items()]

import logging

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from stepwatch import configure, instrument
from stepwatch._core.warnings import flush_warnings
from stepwatch.exporters import OpenTelemetryExporter


class Sdk:
    """A real SDK with no views, which keeps everything in memory."""

    def __init__(self, exemplar_filter=None, **tracer_options):
        self._spans, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracers = TracerProvider(shutdown_on_exit=False, **tracer_options)
        self.tracers.add_span_processor(SimpleSpanProcessor(self._spans))
        self.meters = MeterProvider([self._reader], None, exemplar_filter, shutdown_on_exit=False)
        self.providers = {"tracer_provider": self.tracers, "meter_provider": self.meters}
        self.tracer = self.tracers.get_tracer("app")

    def exporter(self):
        return OpenTelemetryExporter(**self.providers)

    def instrument(self, app, *others, **options):
        return instrument(app, exporters=[self.exporter(), *others], **options)

    def configure(self, *others, **options):
        return configure(exporters=[self.exporter(), *others], **options)

    @property
    def spans(self):
        return self._spans.get_finished_spans()

    @property
    def servers(self):
        return [span for span in self.spans if span.kind is trace.SpanKind.SERVER]

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def span(self, name):
        (span,) = self.named(name)
        return span

    def ancestors(self, span):
        """Return the names of a span's parent, its parent's parent, and so on."""
        parents = [s for s in self.spans if span.parent and s.context == span.parent]
        return [parents[0].name, *self.ancestors(parents[0])] if parents else []

    def metrics(self, name=None):
        data = self._reader.get_metrics_data()
        scopes = [s for part in (data.resource_metrics if data else ()) for s in part.scope_metrics]
        return [m for scope in scopes for m in scope.metrics if name in (None, m.name)]

    def points(self, name, /, **labels):
        points = [point for metric in self.metrics(name) for point in metric.data.data_points]
        return [point for point in points if labels.items() <= dict(point.attributes).items()]

    def count(self, name, /, **labels):
        return sum(point.count for point in self.points(name, **labels))

    def value(self, name, /, **labels):
        return sum(point.value for point in self.points(name, **labels))


@pytest.fixture
def make_sdk():
    return Sdk


@pytest.fixture
def sdk():
    return Sdk()


@pytest.fixture(autouse=True)
def complaints():
    """The SDK and our guard only log what goes wrong. A test that expects that clears this."""
    flush_warnings(30)
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(handler.format(record))
    loggers = [logging.getLogger(name) for name in ("opentelemetry", "stepwatch")]
    for logger in loggers:
        logger.addHandler(handler)
    yield messages
    flush_warnings(30)
    for logger in loggers:
        logger.removeHandler(handler)
    assert not messages

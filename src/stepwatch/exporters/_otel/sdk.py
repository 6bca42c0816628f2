"""The SDK that `from_env()` makes for one process. It counts what it loses, and flushes in time."""

import os
import queue
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.sdk import metrics as sdk_metrics
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from ..._core.faults import Faults
from ..._runtime import Ballast, start_thread
from .settings import Destination, Settings

_EXEMPLAR_FILTERS: dict[str, Callable[[], sdk_metrics.ExemplarFilter]] = {
    "trace_based": sdk_metrics.TraceBasedExemplarFilter,
    "always_on": sdk_metrics.AlwaysOnExemplarFilter,
    "always_off": sdk_metrics.AlwaysOffExemplarFilter,
}


class Sdk:
    """The providers of one process.

    Attributes:
        start_error: Why it could not start. Its providers then do nothing, and no thread is left.
        faults: Where losses are counted: with the recorder that started last.
        senders: What sends each signal that is on, by "traces" or "metrics".
    """

    def __init__(self, settings: Settings) -> None:
        self.faults: Faults | None = None
        self.start_error: Exception | None = None
        self.resource = Resource.get_empty()
        self._undo = ExitStack()
        self.stop()
        try:
            self._start(settings, self._undo)
        except Exception as error:
            self.start_error = error
            self.stop()

    def stop(self) -> None:
        """End its threads, and give it providers that do nothing."""
        self._undo.close()
        self.tracers: trace.TracerProvider = trace.NoOpTracerProvider()
        self.meters: metrics.MeterProvider = metrics.NoOpMeterProvider()
        self.senders: dict[str, _Sender] = {}

    def _start(self, settings: Settings, undo: ExitStack) -> None:
        # Workers that shared an identity would overwrite each other's counts.
        given = OTELResourceDetector().detect().attributes.get("service.instance.id")
        instance = f"{given!s}-{os.getpid()}" if given else str(uuid.uuid4())
        self.resource = Resource.create(
            {"service.instance.id": instance, "process.pid": os.getpid()}
        )
        if settings.traces:
            self.tracers = tracers = TracerProvider(resource=self.resource, shutdown_on_exit=False)
            undo.callback(tracers.shutdown)
            spans = _SpanExporter(self, settings.traces, settings.queue_size)
            tracers.add_span_processor(_SpanQueue(spans, settings))
            self.senders["traces"] = _Sender(spans, tracers.force_flush, None, undo)
        if settings.metrics:
            exporter: Any = _MetricExporter(self, settings.metrics)
            # The reader's own thread would start again in a forked child, and send our counts.
            self.meters = meters = sdk_metrics.MeterProvider(
                [PeriodicExportingMetricReader(exporter, float("inf"))],
                self.resource,
                _EXEMPLAR_FILTERS[settings.exemplar_filter](),
                shutdown_on_exit=False,
            )
            seconds = settings.metrics_seconds
            self.senders["metrics"] = _Sender(exporter, meters.force_flush, seconds, undo)

    def flush(self, seconds: float, signal: str | None = None) -> bool:
        """Send what there is, of one signal or of both. Returns False if the time ran out."""
        deadline = time.monotonic() + seconds
        sent = [each.ask() for name, each in self.senders.items() if signal in (None, name)]
        if all(done.wait(deadline - time.monotonic()) for done in sent):
            return True
        self.report_loss("otlp_stalled", "The OTLP collector is stalled, so data may be lost.")
        return False

    def flush_without_retries(self, seconds: float) -> None:
        """Flush for the last time, and give up at once on a collector that refuses."""
        for sender in self.senders.values():
            sender.exporter.connect(seconds)  # Too short for the first pause before a retry.
        self.flush(seconds)

    def report_loss(self, reason: str, message: str, count: int = 1) -> None:
        if self.faults:
            self.faults.report(reason, message)
            if count > 1:
                self.faults.count(reason, count - 1)


class _Exporter:
    """Stands in for one of the SDK's OTLP exporters, to count what that fails to deliver."""

    def __init__(self, sdk: Sdk, destination: Destination) -> None:
        self.sdk, self._destination = sdk, destination
        self.connect()

    def connect(self, timeout: float | None = None) -> None:
        self._otlp = self._destination.exporter_class(self._destination.endpoint, timeout=timeout)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._otlp, name)

    def _send(self, data: object, reason: str, message: str, count: int) -> Any:
        result = None
        try:
            result = self._otlp.export(data)
            return result
        finally:
            if result is None or result.name != "SUCCESS":
                self.sdk.report_loss(reason, message, count)


class _MetricExporter(_Exporter):
    def export(self, data: object, **options: object) -> Any:
        return self._send(data, "metric_export_error", "Metrics could not be sent.", 1)


class _SpanExporter(_Exporter):
    def __init__(self, sdk: Sdk, destination: Destination, queue_size: int) -> None:
        super().__init__(sdk, destination)
        self.free_places = threading.Semaphore(queue_size)

    def export(self, spans: list[ReadableSpan]) -> Any:
        self.free_places.release(len(spans))
        return self._send(spans, "span_export_error", "Spans could not be sent.", len(spans))


class _SpanQueue(BatchSpanProcessor):
    """The SDK's queue, with a count of the spans that do not fit."""

    def __init__(self, exporter: Any, settings: Settings) -> None:
        self._counting_exporter = exporter
        super().__init__(exporter, settings.queue_size, max_export_batch_size=settings.batch_size)

    def on_end(self, span: ReadableSpan) -> None:
        if not (span.context and span.context.trace_flags.sampled):
            return
        if self._counting_exporter.free_places.acquire(blocking=False):
            super().on_end(span)
        else:
            self._counting_exporter.sdk.report_loss(
                "span_queue_full", "Spans end faster than OTLP sends, so some are lost."
            )


class _Sender:
    """A thread that calls `flush` every so many `seconds`, and when asked.

    The SDK's own flushes ignore their time limits, and no thread can start once Python is exiting.
    """

    def __init__(
        self,
        exporter: _Exporter,
        flush: Callable[[], object],
        seconds: float | None,
        undo: ExitStack,
    ) -> None:
        self.exporter, self._flush, self._seconds = exporter, flush, seconds
        self._asked: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()
        undo.callback(start_thread("otlp", self._run).join)
        undo.callback(self._asked.put, None)

    def ask(self) -> threading.Event:
        """Have it flush now. The event is set when it has."""
        self._asked.put(done := threading.Event())
        return done

    def _run(self) -> None:
        ballast = Ballast()
        while True:
            done = None
            with suppress(queue.Empty):
                if (done := ballast.wait(self._asked.get, True, self._seconds)) is None:
                    return
            try:
                self._flush()
            except Exception as error:
                message = f"OpenTelemetry could not be flushed: {error}"
                self.exporter.sdk.report_loss("exporter_error", message)
            if done:
                done.set()

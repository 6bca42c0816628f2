"""`OpenTelemetryExporter`: metrics through a `MeterProvider`, and an observer for spans."""

import multiprocessing.util
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from opentelemetry.metrics import MeterProvider, NoOpMeterProvider
from opentelemetry.trace import NoOpTracerProvider, TracerProvider, get_tracer

from ..._core.catalog import MetricDefinition
from ..._core.exporters import Attachment, BuiltInExporter
from ..._core.metrics import RecorderMetrics
from ..._core.pickling import cannot_pickle
from ..._core.records import BatchRecord, RequestRecord, StepRecord
from ..._runtime import collector, watch_forks
from . import garbage
from .metrics import Instruments
from .settings import Settings, read_settings
from .spans import SpanObserver

if TYPE_CHECKING:
    from .sdk import Sdk

_FLUSH_SECONDS = 5.0
_CHILD_FLUSH_SECONDS = 0.5


class OpenTelemetryExporter(BuiltInExporter):
    """Records our metrics through a `MeterProvider`, and makes a span of each step and batch.

    The providers stay yours: they are never flushed or shut down.

    Args:
        tracer_provider: The global one by default, even if that is set later. With a
            `NoOpTracerProvider`, no time goes into spans.
        meter_provider: The global one by default, even if that is set later.
    """

    def __init__(
        self,
        *,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        _check_provider("tracer", tracer_provider)
        _check_provider("meter", meter_provider)
        self._observers: tuple[SpanObserver, ...] = ()
        if not isinstance(tracer_provider, NoOpTracerProvider):
            tracer = get_tracer("stepwatch", tracer_provider=tracer_provider)
            self._observers = (SpanObserver(tracer),)
        self._meter_provider = meter_provider
        self._get_sdk: Callable[[], Sdk] | None = None
        self._made_in_pid = os.getpid()
        self._recorders: list[RecorderMetrics] = []
        self._reset()
        watch_forks(self._reset)

    @classmethod
    def from_env(cls) -> Self:
        """Return an exporter that sends over OTLP, as the `OTEL_*` variables say.

        Each process gets an SDK and an identity of its own when it starts to serve, and flushes at
        shutdown. That SDK also becomes each global provider that is still unset.

        Raises:
            ImportError: The protocol's extra, `otlp` or `otlp-grpc`, is not installed.
            ValueError: An endpoint is no URL, or the SDK refuses a span limit.
        """
        if settings := read_settings():
            exporter = cls._with_an_sdk(settings)
        else:
            exporter = cls(tracer_provider=NoOpTracerProvider(), meter_provider=NoOpMeterProvider())
        exporter._remake = partial(cls.from_env)
        return exporter

    @classmethod
    def _with_an_sdk(cls, settings: Settings) -> Self:
        # These load the SDK, which an app with providers of its own may not want.
        from opentelemetry.sdk.trace import SpanLimits

        from . import providers

        tracers: TracerProvider = NoOpTracerProvider()
        if settings.traces:
            SpanLimits()  # It raises for a bad variable, and better here than in each worker.
            tracers = providers.TracerProvider(settings)
        exporter = cls(tracer_provider=tracers)
        exporter._get_sdk = partial(providers.sdk_of_this_process, settings)
        return exporter

    def __reduce__(self) -> tuple[Any, ...]:
        for option, provider in self._remake.keywords.items():
            if hasattr(provider, "force_flush"):  # An SDK's, which has locks and threads.
                raise cannot_pickle(option)
        return super().__reduce__()

    def _reset(self) -> None:
        self._instruments: Instruments | None = None
        self._sdk: Sdk | None = None
        self._start_error: Exception | None = None

    def _attachment(self) -> Attachment:
        return Attachment(attach=self._attach, start=self._start, observers=self._observers)

    def _attach(self, metrics: RecorderMetrics) -> None:
        self._recorders.append(metrics)
        metrics.histogram_listeners[self] = self._add_process_sample

    def _add_process_sample(
        self, metric: MetricDefinition, labels: dict[str, str], value: float
    ) -> None:
        if self._instruments:
            self._instruments.add_process_sample(metric, labels, value)

    def _start(self) -> None:
        self._get_instruments()
        if self._start_error:
            raise self._start_error.with_traceback(None)

    def _get_instruments(self) -> Instruments:
        """Make the instruments at the first call. If that fails, it is not tried again."""
        if self._instruments is None:
            collector.watch()
            provider = self._meter_provider
            try:
                if self._get_sdk:
                    self._sdk = sdk = self._get_sdk()
                    provider, self._start_error = sdk.meters, sdk.start_error
                    sdk.faults = self._recorders[-1].faults
                self._instruments = Instruments(provider, self._recorders)
            except Exception as error:
                self._instruments, self._start_error = Instruments(NoOpMeterProvider(), []), error
        return self._instruments

    def on_request(self, record: RequestRecord, /) -> None:
        """Record a request's metrics, and those of its steps."""
        self._add(Instruments.add_request, record)

    def on_step(self, record: StepRecord, /) -> None:
        """Record the metrics of a step that no request's record counts."""
        self._add(Instruments.add_step, record)

    def on_batch(self, record: BatchRecord, /) -> None:
        """Record a batch's size."""
        self._add(Instruments.add_batch, record)

    def _add(self, add: Callable[[Instruments, Any], None], record: object) -> None:
        if collector.collecting_thread and collector.in_collection():
            return garbage.defer(lambda: add(self._get_instruments(), record))
        add(self._instruments or self._get_instruments(), record)
        if garbage.deferred:
            garbage.run_deferred()

    def close(self) -> None:
        """Flush the SDK of `from_env()`, for 5 seconds at most. It goes on working afterwards."""
        garbage.run_deferred()
        if self._sdk and self._in_an_exiting_child():  # A request may be waiting to join it.
            self._sdk.flush_without_retries(_CHILD_FLUSH_SECONDS)
        elif self._sdk:
            self._sdk.flush(_FLUSH_SECONDS)

    def _in_an_exiting_child(self) -> bool:
        is_child = multiprocessing.parent_process() or os.getpid() != self._made_in_pid
        is_exiting = multiprocessing.util.is_exiting() or not threading.main_thread().is_alive()
        return bool(is_child and is_exiting)


def _check_provider(kind: str, provider: object) -> None:
    if provider is None or (hasattr(provider, f"get_{kind}") and not isinstance(provider, type)):
        return
    raise TypeError(
        f"{kind}_provider must be a {kind.title()}Provider object, not {provider!r}. Leave it out "
        "to use the global one."
    )

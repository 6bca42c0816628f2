"""Metrics and spans through OpenTelemetry. docs/opentelemetry.md describes them."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

from opentelemetry.metrics import MeterProvider, NoOpMeterProvider
from opentelemetry.trace import NoOpTracerProvider, TracerProvider, get_tracer

from .._core.exporter import BuiltIn
from .._core.host import Host
from .._core.records import Labels, RequestRecord, StepRecord
from .._store import watch_forks
from . import _otel_garbage as garbage
from ._otel_metrics import Instruments
from ._otel_settings import read_settings
from ._otel_spans import Spans

if TYPE_CHECKING:
    from ._otel_sdk import Sdk


class OpenTelemetryExporter(BuiltIn):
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
        if not isinstance(tracer_provider, NoOpTracerProvider):
            self._tracer = Spans(get_tracer("stepwatch", tracer_provider=tracer_provider))
        self._meter_provider = meter_provider
        self._own_sdk: Callable[[], Sdk] | None = None
        self._hosts: list[Host] = []
        self._reset()
        watch_forks(self._reset)

    @classmethod
    def from_env(cls) -> Self:
        """Return an exporter that sends over OTLP/HTTP, as the `OTEL_*` variables say.

        Each process gets an SDK and an identity of its own when it starts to serve, and flushes at
        shutdown. That SDK also becomes each global provider that is still unset.

        Raises:
            ImportError: The `otlp` extra is not installed.
            ValueError: A variable has a value that cannot work.
        """
        if (settings := read_settings()) is None:
            return cls(tracer_provider=NoOpTracerProvider(), meter_provider=NoOpMeterProvider())
        try:
            import_module("opentelemetry.exporter.otlp.proto.http")
        except ModuleNotFoundError as error:
            raise ImportError(
                "OpenTelemetryExporter.from_env() needs the otlp extra. Run: "
                "pip install 'stepwatch[otlp]'"
            ) from error
        from . import _otel_sdk

        _otel_sdk.check(settings)
        tracers = _otel_sdk.Tracers(settings) if settings.traces_url else NoOpTracerProvider()
        exporter = cls(tracer_provider=tracers)
        exporter._own_sdk = partial(_otel_sdk.this_process, settings)
        return exporter

    def _reset(self) -> None:
        self._instruments: Instruments | None = None
        self._sdk: Sdk | None = None

    def _reads_drafts(self) -> bool:
        return type(self) is OpenTelemetryExporter

    def _bind(self, host: Host) -> None:
        self._host = host
        self._hosts.append(host)

    def _start(self) -> None:
        self._started()

    def _started(self) -> Instruments:
        if self._instruments is None:
            garbage.watch()
            provider = self._meter_provider
            if self._own_sdk:
                self._sdk = sdk = self._own_sdk()
                provider, sdk.faults = sdk.meters, self._hosts[-1].faults
            self._instruments = Instruments(provider, self._hosts)
        return self._instruments

    def on_request(self, record: RequestRecord, /) -> None:
        if garbage.collecting or garbage.waiting or not self._instruments:
            self._add_carefully(Instruments.add_request, record)
        else:
            self._instruments.add_request(record)

    def on_step(self, record: StepRecord, /) -> None:
        self._add_carefully(Instruments.add_step, record)

    def _add_carefully(self, add: Callable[[Instruments, Any], None], record: Any) -> None:
        if garbage.is_here():
            kept = record.freeze() if self._reads_drafts() else record
            garbage.put_off(lambda: add(self._started(), kept))
        else:
            add(self._started(), record)
            garbage.catch_up()

    def _on_batch(self, labels: Labels, size: int) -> None:
        self._started().add_batch(labels, size)

    def close(self) -> None:
        """Flush the SDK of `from_env()`, for 5 seconds at most. It goes on working afterwards."""
        garbage.catch_up()
        if self._sdk:
            self._sdk.flush()


def _check_provider(kind: str, provider: object) -> None:
    if provider is None or (hasattr(provider, f"get_{kind}") and not isinstance(provider, type)):
        return
    raise TypeError(
        f"{kind}_provider must be a {kind.title()}Provider object, not {provider!r}. Leave it out "
        "to use the global one."
    )

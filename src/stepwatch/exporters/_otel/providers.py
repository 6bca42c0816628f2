"""The providers of `from_env()`, which forward to the SDK of whichever process they are used in.

A global provider can be set only once, and a forked child inherits it with its parent's identity,
counts, locks and connections. So each process makes an SDK of its own, at first use.
"""

import threading
from collections.abc import Callable
from typing import Any

from opentelemetry import metrics, trace

from ..._runtime import in_forked_child
from .sdk import Sdk
from .settings import Settings

_lock = threading.RLock()
_sdk: Sdk | None = None
_observable_instruments: "list[_PerProcess]" = []


def _forget_parent() -> None:
    global _lock, _sdk
    _lock, _sdk = threading.RLock(), None


in_forked_child(_forget_parent)


def sdk_of_this_process(settings: Settings) -> Sdk:
    """The first call makes the SDK, and sets the global providers that are still unset."""
    global _sdk
    if (sdk := _sdk) is None:
        made = Sdk(settings)  # Not under the lock: it runs the user's detectors and log handlers.
        with _lock:
            sdk = _sdk = _sdk or made
        if sdk is not made:
            made.stop()
        elif not sdk.start_error:
            _set_global_providers(settings)
    return sdk


def _set_global_providers(settings: Settings) -> None:
    for instrument in list(_observable_instruments):
        instrument.real()
    if settings.traces and isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(TracerProvider(settings))
    if settings.metrics and _is_stand_in(metrics.get_meter_provider()):
        metrics.set_meter_provider(MeterProvider(settings))


def _is_stand_in(provider: metrics.MeterProvider) -> bool:
    """The API's stand-in has no public name, but the no-op provider is its only other one."""
    is_the_apis = type(provider).__module__.startswith(metrics.__name__)
    return is_the_apis and not isinstance(provider, metrics.NoOpMeterProvider)


class _Provider:
    """What both providers have. They lack `add_metric_reader` and `add_span_processor` on purpose.

    Through those, FastAPI's `auto_configure` would add an exporter, and everything be sent twice.
    """

    _signal: str

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @property
    def resource(self) -> Any:
        return sdk_of_this_process(self._settings).resource

    def force_flush(self, timeout_millis: float = 5000) -> bool:
        """Send what there is. Returns False if the time ran out."""
        return _sdk is None or _sdk.flush(timeout_millis / 1000, self._signal)

    def shutdown(self, timeout_millis: float = 5000) -> None:
        """Flush. It goes on working, because requests may finish after the app has called this."""
        self.force_flush(timeout_millis)


class TracerProvider(_Provider, trace.TracerProvider):
    _signal = "traces"

    def get_tracer(self, *args: Any, **kwargs: Any) -> trace.Tracer:
        return _Tracer(self._settings, lambda sdk: sdk.tracers.get_tracer(*args, **kwargs))


class MeterProvider(_Provider, metrics.MeterProvider):
    _signal = "metrics"

    def get_meter(self, *args: Any, **kwargs: Any) -> Any:
        return _Meter(self._settings, lambda sdk: sdk.meters.get_meter(*args, **kwargs))


class _PerProcess:
    """Stands for an object that each process gets from its own SDK, by calling `make`."""

    def __init__(self, settings: Settings, make: Callable[[Sdk], Any]) -> None:
        self._settings, self._make = settings, make
        self._made: tuple[Sdk, Any] | None = None

    def real(self) -> Any:
        if self._made is None or self._made[0] is not _sdk:
            sdk = sdk_of_this_process(self._settings)
            self._made = sdk, self._make(sdk)
        return self._made[1]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.real(), name)


class _Tracer(_PerProcess, trace.Tracer):
    def start_span(self, *args: Any, **kwargs: Any) -> Any:
        return self.real().start_span(*args, **kwargs)

    def start_as_current_span(self, *args: Any, **kwargs: Any) -> Any:
        return self.real().start_as_current_span(*args, **kwargs)


class _Meter(_PerProcess):
    def __getattr__(self, name: str) -> Any:
        def create(*args: Any, **kwargs: Any) -> _PerProcess:
            instrument = _PerProcess(
                self._settings, lambda sdk: getattr(self.real(), name)(*args, **kwargs)
            )
            if name.startswith("create_observable_"):  # Nobody calls these, so no use makes them.
                _observable_instruments.append(instrument)
                if _sdk:
                    instrument.real()
            return instrument

        return create if name.startswith("create_") else super().__getattr__(name)

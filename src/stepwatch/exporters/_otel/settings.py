"""The `OTEL_*` variables that we must read ourselves. The SDK reads all the others.

A platform often sets them for all of its programs. So, as OpenTelemetry's specification asks, a
choice or a number that we cannot use gets a warning, and does not stop the app.
"""

import logging
import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

_log = logging.getLogger("stepwatch")

# For each protocol, the package that speaks it and the extra that installs that package.
_PROTOCOLS = {"http/protobuf": ("http", "otlp"), "grpc": ("grpc", "otlp-grpc")}


@dataclass(frozen=True)
class Destination:
    """Where one signal is sent. With no `endpoint`, the OTLP exporter's default applies."""

    exporter_class: Any
    endpoint: str | None


@dataclass(frozen=True)
class Settings:
    traces: Destination | None  # None if that signal is off.
    metrics: Destination | None
    metrics_seconds: float
    queue_size: int
    batch_size: int
    exemplar_filter: str


def read_settings() -> Settings | None:
    """Return None if nothing is to be sent. Raises ValueError or ImportError if it cannot work."""
    if _text("OTEL_SDK_DISABLED").lower() == "true":
        return None
    for name in filter(_text, ("OTEL_CONFIG_FILE", "OTEL_EXPERIMENTAL_CONFIG_FILE")):
        _log.warning(
            "%s is ignored: from_env() follows only the other OTEL_* variables. To use the file, "
            "set up the SDK from it yourself, and pass a plain OpenTelemetryExporter().",
            name,
        )
    traces = _destination("TRACES", "trace_exporter", "OTLPSpanExporter")
    metrics = _destination("METRICS", "metric_exporter", "OTLPMetricExporter")
    if not (traces or metrics):
        return None
    queue_size = _number("OTEL_BSP_MAX_QUEUE_SIZE", 2048)
    return Settings(
        traces,
        metrics,
        _number("OTEL_METRIC_EXPORT_INTERVAL", 60_000) / 1000,
        queue_size,
        min(_number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512), queue_size),
        # The specification allows any letter case here, but the SDK raises.
        _choice("OTEL_METRICS_EXEMPLAR_FILTER", "trace_based", "always_on", "always_off"),
    )


def _destination(signal: str, module: str, class_name: str) -> Destination | None:
    if not _asks_for_otlp(signal):
        return None
    protocol = _choice(_deciding_variable(signal, "PROTOCOL"), *_PROTOCOLS)
    package, extra = _PROTOCOLS[protocol]
    try:
        exporters = import_module(f"opentelemetry.exporter.otlp.proto.{package}.{module}")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"To send over {protocol}, OpenTelemetryExporter.from_env() needs the {extra} extra. "
            f'In a clone of Stepwatch, run: pip install ".[{extra}]"'
        ) from error
    name = _deciding_variable(signal, "ENDPOINT")
    if (endpoint := _text(name)) and package == "http":
        if not _is_url(endpoint):  # The value stays out of the message: it may hold a password.
            raise ValueError(f"{name} must be a URL such as http://collector:4318.")
        if signal not in name:
            endpoint = f"{endpoint.rstrip('/')}/v1/{signal.lower()}"
    return Destination(getattr(exporters, class_name), endpoint or None)


def _asks_for_otlp(signal: str) -> bool:
    """Tell whether the signal's list of exporters has `otlp`, and warn of those that we lack.

    A list of others does not fall back to `otlp`, which would send data where nobody asked for it.
    """
    name = f"OTEL_{signal}_EXPORTER"
    exporters = {each.strip() for each in _text(name).lower().split(",")} - {""} or {"otlp"}
    if others := sorted(exporters - {"otlp", "none"}):
        _log.warning(
            "%s names %s, but from_env() has only otlp. It sends %s.%s",
            name,
            ", ".join(map(repr, others)),
            f"{signal.lower()} over OTLP" if "otlp" in exporters else f"no {signal.lower()}",
            " For a scrape, add PrometheusExporter()." * ("prometheus" in others),
        )
    return "otlp" in exporters


def _deciding_variable(signal: str, option: str) -> str:
    """Return the name of the signal's own variable if that is set, or else of the common one."""
    name = f"OTEL_EXPORTER_OTLP_{signal}_{option}"
    return name if _text(name) else f"OTEL_EXPORTER_OTLP_{option}"


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _choice(name: str, default: str, *others: str) -> str:
    if (value := _text(name).lower() or default) not in (default, *others):
        choices = " or ".join((default, *others))
        _log.warning("%s is %r, so %s is used. Set it to %s.", name, value, default, choices)
        return default
    return value


def _number(name: str, default: int) -> int:
    text = _text(name) or str(default)
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        _log.warning("%s is %r, so %s is used. Write a whole number above 0.", name, text, default)
        return default
    return int(text)


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False

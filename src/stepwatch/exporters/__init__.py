"""Where the records go. Pass a list of these as `exporters=`."""

from importlib import import_module
from typing import TYPE_CHECKING

from .._core.exporter import Exporter
from .._core.records import RequestRecord, StepRecord
from ._json_log import JsonLogExporter
from ._latency_log import LatencyLogExporter
from ._prometheus import PrometheusExporter

__all__ = [
    "Exporter",
    "JsonLogExporter",
    "LatencyLogExporter",
    "OpenTelemetryExporter",
    "PrometheusExporter",
    "RequestRecord",
    "StepRecord",
    "TorchServeExporter",
]

if TYPE_CHECKING:
    from ..torchserve import TorchServeExporter
    from ._opentelemetry import OpenTelemetryExporter
else:
    # Loaded on demand, so that an app without them pays nothing for them.
    _MODULES = {"OpenTelemetryExporter": "._opentelemetry", "TorchServeExporter": "..torchserve"}

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)

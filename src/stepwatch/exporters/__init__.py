"""Where the records go. Pass a list of these as `exporters=`."""

from importlib import import_module
from typing import TYPE_CHECKING

from .._core.exporters import Exporter
from .._core.records import (
    BatchRecord,
    CauseRecord,
    NeedRecord,
    RequestRecord,
    ResourceRecord,
    ServerRecord,
    StepRecord,
)
from ._json_log import JsonLogExporter
from ._latency_log import LatencyLogExporter
from ._prometheus import PrometheusExporter

__all__ = [
    "BatchRecord",
    "CauseRecord",
    "Exporter",
    "JsonLogExporter",
    "LatencyLogExporter",
    "NeedRecord",
    "OpenTelemetryExporter",
    "PrometheusExporter",
    "RequestRecord",
    "ResourceRecord",
    "ServerRecord",
    "StepRecord",
    "TorchServeExporter",
]

if TYPE_CHECKING:
    from ..torchserve import TorchServeExporter
    from ._otel.exporter import OpenTelemetryExporter
else:
    # Loaded on demand, so that an app without them pays nothing for them.
    _MODULES = {"OpenTelemetryExporter": "._otel.exporter", "TorchServeExporter": "..torchserve"}

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name], __name__), name)

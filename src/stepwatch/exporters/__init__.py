"""Where the records go. Pass a list of these as `exporters=`."""

from .._core.exporter import Exporter
from .._core.records import RequestRecord, StepRecord
from ._json_log import JsonLogExporter
from ._latency_log import LatencyLogExporter
from ._prometheus import PrometheusExporter

__all__ = [
    "Exporter",
    "JsonLogExporter",
    "LatencyLogExporter",
    "PrometheusExporter",
    "RequestRecord",
    "StepRecord",
]

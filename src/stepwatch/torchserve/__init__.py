"""TorchServe's metrics, for a handler that has moved into an ASGI app. See docs/torchserve.md."""

from ._exporter import TorchServeExporter
from ._types import (
    Dimension,
    MetricsCacheKeyError,
    MetricsCacheTypeError,
    MetricsCacheValueError,
    MetricTypes,
)

__all__ = [
    "Dimension",
    "MetricTypes",
    "MetricsCacheKeyError",
    "MetricsCacheTypeError",
    "MetricsCacheValueError",
    "TorchServeExporter",
]

"""The names that the package exports."""

from ._app_metrics import Counter, Gauge, Histogram
from ._capture.blocks import request
from ._capture.current import (
    RequestIdFilter,
    current_request_id,
    mark_failed,
    report_tokens,
    request_id_headers,
    set_labels,
    set_model,
    set_values,
)
from ._capture.handlers import instrument_handler
from ._capture.queues import Ticket, batch, enqueue, queued
from ._capture.steps import step, timed_step
from ._capture.unrecorded import unrecorded
from ._core.records import Labels, Outcome
from ._core.schema import DimensionSchema
from ._middleware import StepwatchMiddleware, get_recorder, instrument
from ._recorder import Recorder, configure

__all__ = [
    "Counter",
    "DimensionSchema",
    "Gauge",
    "Histogram",
    "Labels",
    "Outcome",
    "Recorder",
    "RequestIdFilter",
    "StepwatchMiddleware",
    "Ticket",
    "batch",
    "configure",
    "current_request_id",
    "enqueue",
    "get_recorder",
    "instrument",
    "instrument_handler",
    "mark_failed",
    "queued",
    "report_tokens",
    "request",
    "request_id_headers",
    "set_labels",
    "set_model",
    "set_values",
    "step",
    "timed_step",
    "unrecorded",
]

"""Request ids, step timing and metrics for the ASGI app that serves your model."""

from ._capture.handlers import instrument_handler
from ._capture.steps import step, timed_step
from ._capture.verbs import (
    RequestIdFilter,
    current_request_id,
    mark_failed,
    report_tokens,
    request,
    set_labels,
    set_model,
)
from ._capture.waiting import Ticket, batch, enqueue, queued
from ._core.schema import DimensionSchema
from ._middleware import StepwatchMiddleware, instrument
from ._recorder import Recorder, configure

__all__ = [
    "DimensionSchema",
    "Recorder",
    "RequestIdFilter",
    "StepwatchMiddleware",
    "Ticket",
    "batch",
    "configure",
    "current_request_id",
    "enqueue",
    "instrument",
    "instrument_handler",
    "mark_failed",
    "queued",
    "report_tokens",
    "request",
    "set_labels",
    "set_model",
    "step",
    "timed_step",
]

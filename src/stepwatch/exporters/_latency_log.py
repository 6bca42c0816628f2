"""KServe's latency log line, with more fields after its five."""

import logging
import os
import re
import sys
import time
from collections.abc import Mapping
from functools import cached_property, lru_cache
from urllib.parse import quote

from .._core.catalog import KSERVE_STEPS
from .._core.pipes import write_lines
from .._core.records import RequestRecord
from . import _kserve
from ._logging import LogExporter, default_to_info, log_record

_OWN_FIELDS = ("total", "before_steps", "queue")
_NO_STEPS: dict[str, float | None] = dict.fromkeys(_kserve.HELP)


class LatencyLogExporter(LogExporter):
    """Logs KServe's latency line, at INFO, for each inference request.

    If the logger has no handler, a thread writes the line to standard error in KServe's layout.

    Args:
        logger: A logger or its name. Pass `"kserve.trace"` to keep that logger's filters and
            handlers. Its level becomes INFO, unless it has one.
    """

    _given_logger: logging.Logger | str = "stepwatch.trace"

    def __init__(self, *, logger: logging.Logger | str = _given_logger) -> None:
        if not isinstance(logger, logging.Logger | str):
            raise TypeError(f"logger must be a logging.Logger or its name, not {logger!r}.")
        self._given_logger = logger

    @cached_property  # Late, because `dictConfig` turns off the loggers that exist before it.
    def _logger(self) -> logging.Logger:
        given = self._given_logger
        logger = logging.getLogger(given) if isinstance(given, str) else given
        default_to_info(logger)
        return logger

    def on_request(self, record: RequestRecord, /) -> None:
        """Log the request's line, if it is an inference request."""
        logger = self._logger
        if not record.inference or not logger.isEnabledFor(logging.INFO):
            return
        line = _line(record)
        if logger.hasHandlers():  # Asked for each line, because an app may add one at any time.
            logger.handle(log_record(logger, line, record.request_id))
            return
        if logger.filters:
            entry = log_record(logger, line, record.request_id)
            if not (kept := logger.filter(entry)):
                return
            # Since Python 3.12, a filter may return another record.
            line = (kept if isinstance(kept, logging.LogRecord) else entry).getMessage()
        second, milliseconds = divmod(time.time_ns() // 1_000_000, 1000)
        self._queue_line(
            f"{_local_time(second)}.{milliseconds:03} {os.getpid()} {logger.name} {line}\n"
        )

    def _write(self, lines: list[str]) -> None:
        write_lines(sys.stderr, lines)


def _line(record: RequestRecord) -> str:
    steps = "".join([f"{name}_ms: {_ms(seconds)}, " for name, seconds in _times(record).items()])
    labels = record.labels
    return (
        f"requestId: {record.request_id}, {steps}total_ms: {_ms(record.duration)}, "
        f"before_steps_ms: {_ms(record.before_steps)}, queue_ms: {_ms(record.queue)}, "
        f"model_name: {_text(labels['model_name'])}, "
        f"model_version: {_text(labels['model_version'])}, outcome: {record.outcome}"
    )


def _times(record: RequestRecord) -> Mapping[str, float | None]:
    """Return the seconds of each step's field, with None for one of KServe's that did not run."""
    times = _NO_STEPS.copy()
    for name, seconds in record.step_totals.items():
        field = _field(name)
        times[field] = (times.get(field) or 0.0) + seconds
    nested = [(step.name, step.parents, step.duration) for step in record.steps if step.parents]
    for name, parents, seconds in (*nested, *record._unlisted):
        if _kserve.is_inside_its_kind(name, parents):
            field = _field(name)
            times[field] = max(0.0, (times[field] or 0.0) - seconds)
    return times


def _ms(seconds: float | None) -> str:
    """Write milliseconds to 9 places with no trailing zeros, as KServe does with `round`."""
    if seconds is None:
        return "0"
    text = f"{seconds * 1000:.9f}".rstrip("0")
    return text + "0" if text[-1] == "." else text


@lru_cache(maxsize=2)
def _local_time(second: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))


@lru_cache(maxsize=1024)
def _field(step: str) -> str:
    if step.startswith("step_") and step.removeprefix("step_") in _OWN_FIELDS:
        return step.replace("_", "%5F", 1)  # Keeps a step `step_total` apart from a step `total`.
    return f"step_{step}" if step in _OWN_FIELDS else _text(KSERVE_STEPS.get(step, step))


@lru_cache(maxsize=1024)
def _text(text: str) -> str:
    """Percent-encode whatever could end a field or a line."""
    return re.sub(r"[^\w./@+:=-]", lambda found: quote(found[0], safe=""), text)

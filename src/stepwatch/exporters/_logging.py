"""What the latency log and the JSON log share: a line goes to a logger, or to a thread."""

import logging

from .._core.background import BackgroundWriter
from .._core.exporters import Attachment, BuiltInExporter
from .._core.faults import Faults
from .._core.metrics import RecorderMetrics
from .._core.records import StepRecord
from .._core.warnings import warn
from .._runtime import ExitStage, at_exit
from .._store import Store

_MAX_QUEUED_BYTES = 8 * 2**20


class LogExporter(BuiltInExporter):
    """An exporter of one line for each request."""

    _writer: BackgroundWriter[str] | None = None
    _has_recorder = False

    def _attachment(self) -> Attachment:
        return Attachment(attach=self._attach, start=self._start)

    def _start(self) -> None:
        """Prepare the sink, if it needs that."""

    def _attach(self, metrics: RecorderMetrics) -> None:
        if not self._has_recorder:
            self._has_recorder = True
            self._writer = BackgroundWriter(self._write, metrics.faults, _MAX_QUEUED_BYTES)

    def _queue_line(self, line: str) -> None:
        """Have the thread write a line. Text, unlike a record, keeps no span or step alive."""
        if self._writer is None:  # It is in no recorder's list: a user's exporter calls it.
            faults = Faults(Store(None, warn))
            self._writer = BackgroundWriter(self._write, faults, _MAX_QUEUED_BYTES)
            at_exit(ExitStage.FLUSH_EXPORTERS, self.close)
        self._writer.put(line, len(line))

    def _write(self, lines: list[str]) -> None:
        """Write lines to the sink. The thread calls this."""
        raise NotImplementedError

    def on_step(self, record: StepRecord, /) -> None:
        """Do nothing: a step has no line of its own."""

    def close(self) -> None:
        """Write the queued lines, giving up on a stalled sink after 5 seconds."""
        if self._writer:
            self._writer.close()


def default_to_info(logger: logging.Logger) -> None:
    """Set a logger's level unless the app has, because the root's WARNING would silence it."""
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)


def log_record(logger: logging.Logger, line: str, request_id: str) -> logging.LogRecord:
    # With no arguments, `logging` leaves a `%` in the line alone.
    record = logger.makeRecord(logger.name, logging.INFO, "", 0, line, (), None)
    record.request_id = request_id  # `extra=` raises if the app's record factory has set this.
    return record

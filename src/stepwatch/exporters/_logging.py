"""A request's line as a `logging` record."""

import logging


def log_record(logger: logging.Logger, line: str, request_id: str) -> logging.LogRecord:
    record = logger.makeRecord(logger.name, logging.INFO, "", 0, "%s", (line,), None)
    record.request_id = request_id  # `extra=` raises if the app's record factory has set this.
    return record

"""One JSON object for each inference request. docs/reference/formats.md has its keys."""

import dataclasses
import io
import json
import logging
import os
import stat
import sys
import time
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

from .._core.pipes import write_lines, write_to_descriptor
from .._core.records import (
    CauseRecord,
    NeedRecord,
    RequestRecord,
    ResourceRecord,
    ServerRecord,
    StepRecord,
)
from ._logging import LogExporter, default_to_info, log_record

_VERSION = 1
_encode = json.JSONEncoder(separators=(",", ":")).encode
_name = lru_cache(maxsize=1024)(_encode)


class JsonLogExporter(LogExporter):
    """Writes one line of JSON for each inference request.

    Args:
        sink: A text stream, or a file's path, which a thread writes to; standard output by
            default. Or a logger, which gets each line inline, at INFO.
        slower_than: Keep only the requests that took longer than this many seconds, or failed.
    """

    def __init__(
        self,
        sink: logging.Logger | TextIO | str | os.PathLike[str] | None = None,
        *,
        slower_than: float | None = None,
    ) -> None:
        if slower_than is not None and not (
            isinstance(slower_than, int | float) and slower_than >= 0
        ):
            raise ValueError(f"slower_than must be seconds, such as 0.5, not {slower_than!r}.")
        if isinstance(sink, str | os.PathLike):
            sink = Path(sink).absolute()
            if sink.is_dir() or not os.access(sink if sink.exists() else sink.parent, os.W_OK):
                raise ValueError(f"sink: cannot write to {sink}. Name a file in a writable folder.")
        elif not (sink is None or isinstance(sink, logging.Logger) or hasattr(sink, "write")):
            raise TypeError(f"sink must be a logger, a text stream or a path, not {sink!r}.")
        elif isinstance(sink, io.RawIOBase | io.BufferedIOBase):
            raise TypeError("sink is a binary stream. Open it in text mode.")
        self._sink: Any = sink
        self._slower_than = slower_than
        self._last_line_was_cut = False

    def _start(self) -> None:
        if isinstance(self._sink, logging.Logger):
            default_to_info(self._sink)

    def on_request(self, record: RequestRecord, /) -> None:
        """Write the request's line, unless `slower_than` drops it.

        Requests that are no inference requests get a line only with diagnosis on.
        """
        if not record.inference and record.causes is None:
            return
        if self._slower_than is not None and record.outcome == "ok":
            waits = (record.proxy_queue or 0.0) + (record.server_queue or 0.0)
            if waits + record.duration <= self._slower_than:
                return
        if self._slower_than is not None and record.server:
            # From the slow requests alone, the report would work out a wrong capacity.
            record = dataclasses.replace(record, server=None)
        if not isinstance(self._sink, logging.Logger):
            self._queue_line(json_line(record) + "\n")
        elif self._sink.isEnabledFor(logging.INFO):
            self._sink.handle(log_record(self._sink, json_line(record), record.request_id))

    def _write(self, lines: list[str]) -> None:
        if not isinstance(self._sink, Path):
            write_lines(sys.stdout if self._sink is None else self._sink, lines)
            return
        with self._sink.open("ab", buffering=0) as file:  # Opened each time, to follow rotation.
            if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                write_to_descriptor(file, lines, "ascii")
                return
            # One append, so that workers' lines never mix.
            data = ("\n" * self._last_line_was_cut + "".join(lines)).encode()
            self._last_line_was_cut = file.write(data) < len(data)
        if self._last_line_was_cut:
            raise OSError(f"the disk that holds {self._sink} is full")


def json_line(record: RequestRecord) -> str:
    """Fill in a template, which takes a third of the time of building a dict and encoding it.

    Any text that comes from the app or a client must go through `_encode` or `_name`.
    """
    second, microseconds = divmod(round(record.time * 1e6), 1_000_000)
    trace_id, labels = record.trace_id, record.labels
    values = f'"values":{_encode(record.values)},' if record.values else ""
    kind = _kind_of_request(
        tuple(labels.items()), record.method, record.route, record.status, record.outcome
    )
    return (
        f'{{"stepwatch":{_VERSION},"request_id":{_encode(record.request_id)},'
        f'"trace_id":{"null" if trace_id is None else _encode(trace_id)},'
        f'"time":"{_utc_time(second)}.{microseconds:06}+00:00",{kind},'
        f'"total_seconds":{record.duration:.9f},"body_read_seconds":{record.body_read:.9f},'
        f'"before_steps_seconds":{_seconds(record.before_steps)},'
        f'"queue_seconds":{_seconds(record.queue)},'
        f'"first_chunk_seconds":{_seconds(record.first_chunk)},'
        f'"first_token_seconds":{_seconds(record.first_token)},'
        f'"time_per_token_seconds":{_seconds(record.time_per_token)},'
        f'"request_bytes":{record.request_bytes},"reply_bytes":{record.reply_bytes},{values}'
        f'"tokens":{"null" if record.tokens is None else record.tokens},'
        f'"worker":{record.worker or "null"},"inference":{"true" if record.inference else "false"},'
        f'"loop_lag_seconds":{_seconds(record.loop_lag)},'
        f'"proxy_queue_seconds":{_seconds(record.proxy_queue)},'
        f'"server_queue_seconds":{_seconds(record.server_queue)},{_diagnosis(record)},'
        f'"steps":[{",".join(map(_step, record.steps))}],'
        f'"unlisted_seconds":{_unlisted_seconds(record) if record._unlisted else "{}"}}}'
    )


def _step(step: StepRecord) -> str:
    batch_size = f',"batch_size":{len(step.batch)}' if step.batch else ""
    return (
        f'{{"name":{_name(step.name)},"parent":{_name(step.parent) if step.parents else "null"},'
        f'"start_seconds":{_seconds(step.start)},"duration_seconds":{step.duration:.9f},'
        f'"error":{_name(step.error_type)}{batch_size}}}'
    )


def _diagnosis(record: RequestRecord) -> str:
    if record.causes is None:
        return '"causes":null'
    text = (
        f'"causes":{_encode([*map(_fields, record.causes)])},'
        f'"sample_weight":{record.sample_weight:.6g},'
        f'"loop_held_seconds":{_seconds(record.loop_held)}'
    )
    if record.server:
        needs = [*map(_fields, record.needs)]
        text += f',"needs":{_encode(needs)},"server":{_encode(_fields(record.server))}'
    return text


def _fields(record: CauseRecord | NeedRecord | ServerRecord) -> dict[str, object]:
    """Return the fields that are known."""
    found: dict[str, object] = {}
    for name in record.__slots__:
        if isinstance(value := getattr(record, name), float):
            found[name] = round(value, 9)
        elif isinstance(value, ResourceRecord):
            found[name] = value._asdict()
        elif value not in (None, ()):
            found[name] = value
    return found


def _unlisted_seconds(record: RequestRecord) -> str:
    totals: dict[str, float] = {}
    for name, _, seconds in record._unlisted:
        totals[name] = totals.get(name, 0.0) + seconds
    return _encode({name: round(seconds, 9) for name, seconds in totals.items()})


@lru_cache(maxsize=1024)
def _kind_of_request(
    labels: tuple[tuple[str, str], ...], method: str, route: str, status: int | None, outcome: str
) -> str:
    """Return the keys that many requests have in common, with no braces around them."""
    keys = {"method": method, "route": route, "status": status, "outcome": outcome}
    return _encode({"labels": dict(labels), **keys})[1:-1]


@lru_cache(maxsize=64)
def _utc_time(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def _seconds(seconds: float | None) -> str:
    return "null" if seconds is None else f"{seconds:.9f}"

"""One of the two log files: formatted and written on a thread, and rotated across workers."""

import logging
import os
import re
import time
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from .._core.background import BackgroundWriter
from .._core.faults import Faults
from .._store import Values
from ._formats import field, java_double, line_dimensions
from ._inputs import require

ROTATE_BYTES = 100 * 2**20
MAX_QUEUED_BYTES = 32 * 2**20

# The time, the name and unit, the value, the dimensions' names and values, and any request ids.
Line = tuple[float, str, float, Values, Values, Values | None]


def check_directory(path: Path) -> None:
    """Raise unless the folder could be made and written to. It opens nothing."""
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise ValueError(
            f"log_dir: cannot write to {path}. Name a writable folder, in log_dir or in "
            "METRICS_LOCATION."
        )
    require("concurrent_log_handler")


class LogFile:
    """A queue of lines for one file. `max_archives` is how many rotated files to keep, or None."""

    def __init__(self, path: Path, faults: Faults, max_archives: int | None) -> None:
        self._path, self._max_archives = path, max_archives
        self._queue: BackgroundWriter[Line | None] = BackgroundWriter(
            self._write, faults, MAX_QUEUED_BYTES
        )
        self._handler: Any = None

    def put(self, line: Line) -> None:
        """Queue a line, or drop and count it if the queue is full."""
        # A line's size in memory is about 200 bytes of tuples and numbers, plus its own text. The
        # metric's name and its dimensions' names are shared between lines, so they do not count.
        *_, values, ids = line
        self._queue.put(line, 200 + len("".join(values + (ids or ()))))

    def create(self) -> None:
        """Ask the writing thread to create the file, because a slow disk could stall the caller."""
        self._queue.put(None, 0)

    def close(self) -> None:
        """Write the queued lines, and stop the thread."""
        self._queue.close()

    def _write(self, lines: list[Line | None]) -> None:
        with suppress(OSError):  # The write below then fails too, and that is reported.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if None in lines:
                self._path.open("a").close()
        if text := "\n".join([_text(*line) for line in lines if line]):
            # After a failed write, the logging handler's buffer may hold part of the text. So the
            # handler is kept for the next write only if this one succeeds.
            handler = self._handler or _handler_class()(self._path, self._max_archives)
            self._handler = None
            handler.emit(logging.makeLogRecord({"msg": text}))
            self._handler = handler


def _text(
    when: float, name: str, value: float, labels: Values, values: Values, ids: Values | None
) -> str:
    second, milliseconds = divmod(int(when * 1000), 1000)
    return (
        f"{_local_time(second)},{milliseconds:03}{name}{java_double(value)}"
        f"{line_dimensions(labels, values)}{_id_field(ids)},timestamp:{second}"
    )


@lru_cache(maxsize=4)
def _local_time(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(second))


@lru_cache(maxsize=64)
def _id_field(ids: Values | None) -> str:
    return "" if ids is None else f",requestID:{','.join(map(field, ids)) or 'null'}"


@cache
def _handler_class() -> Any:
    from concurrent_log_handler import ConcurrentTimedRotatingFileHandler

    class RotatingHandler(ConcurrentTimedRotatingFileHandler):
        """Takes many lines as one record, so that the file lock is taken once for all."""

        def __init__(self, path: Path, max_archives: int | None) -> None:
            super().__init__(
                path,
                when="midnight",
                maxBytes=ROTATE_BYTES,
                backupCount=max_archives or 0,
                use_gzip=True,
                encoding="utf-8",
                keep_file_open=False,  # Or a forked child would inherit the lock, and hold it.
            )

        def finalize_handler_configuration(self) -> None:
            self.suffix = "%d-%b"
            # Turn ts_metrics.log.05-Jan into TorchServe's ts_metrics.05-Jan.log.
            self.namer = lambda name: ".".join(name.rsplit(".log.", 1)) + ".log"
            # Compress in large pieces: after each, this thread waits to get the GIL back.
            self.clh.gzip_buffer = 4 * 2**20

        def getFilesToDelete(self) -> list[str]:
            # An archive's name has no year, so the file's time tells which are the oldest.
            log = Path(self.baseFilename)
            pattern = re.compile(rf"{log.stem}\.\d\d-[^.]+\.+log(\.\d+)?\.gz")
            archives = [str(each) for each in log.parent.iterdir() if pattern.fullmatch(each.name)]
            return sorted(archives, key=os.path.getmtime)[: -self.backupCount]

        def shouldRollover(self, record: logging.LogRecord) -> bool:
            # A full disk or a killed worker can leave a line without its newline. Adding it keeps
            # the next line whole. That is done here because no other hook runs under the file lock.
            with suppress(OSError), open(self.baseFilename, "r+b", buffering=0) as file:
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    file.write(b"\n")
            return super().shouldRollover(record)

        def handleError(self, record: logging.LogRecord) -> None:
            self.close()
            raise

    return RotatingHandler

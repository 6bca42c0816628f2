"""How `stepwatch run` and the processes that serve for it talk to each other.

The command's options travel in a variable. Statuses and the requests' JSON lines come back through
a named pipe, which needs no room on a disk. Without `stepwatch run`, nothing is sent.
"""

import json
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

_VARIABLE = "_STEPWATCH_RUN"
_STARTUP_FOLDER = Path(__file__).with_name("startup")
_STATUS_PREFIX = "status "


class Status(NamedTuple):
    """Whether a worker has loaded the app, with a sentence for the user, and any traceback."""

    loaded: bool
    message: str
    details: str = ""


def environment(pipe: Path, options: dict[str, str], app: str | None) -> dict[str, str]:
    """Return the environment for the server's command.

    Args:
        options: The values that take the place of variables, such as `STEPS` for STEPWATCH_STEPS.
        app: The app's name among uvicorn's arguments, if the user gave that and no command.
    """
    python_path = filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")])
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(python_path),
        _VARIABLE: json.dumps(options | {"PIPE": str(pipe)}),
        f"{_VARIABLE}_APP": app or "",
    }


def options() -> dict[str, str]:
    return dict(json.loads(os.environ.get(_VARIABLE, "{}")))


def pipe() -> Path | None:
    """Return the pipe, if there is one that this process's user may write to."""
    path = options().get("PIPE")
    return Path(path) if path and os.access(path, os.W_OK) else None


def send(status: Status) -> bool:
    """Send a status, and tell whether the command will show it, or another worker's like it."""
    if not (path := pipe()):
        return False
    write(path, f"{_STATUS_PREFIX}{json.dumps(status)}\n")
    return True


def parse_status(line: str) -> Status | None:
    """Return the status in a line from the pipe, or None if the line is a request's."""
    if line.startswith(_STATUS_PREFIX):
        return Status(*json.loads(line.removeprefix(_STATUS_PREFIX)))
    return None


def write(path: Path, lines: str) -> None:
    """Write whole lines. A pipe mixes long writes, so the workers take turns."""
    import fcntl

    lock = os.open(path.parent, os.O_RDONLY)  # macOS cannot lock a pipe.
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # The newline ends a line that a killed worker may have left unfinished.
        data = f"\n{lines}".encode()
        while data:
            data = data[os.write(_write_end(path), data) :]
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)  # Closing is not enough if the process has just forked.
        os.close(lock)


@cache  # It stays open. The command knows that all workers have exited when no writer is left.
def _write_end(path: Path) -> int:
    descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)  # This fails if the command is gone.
    os.set_blocking(descriptor, True)
    return descriptor

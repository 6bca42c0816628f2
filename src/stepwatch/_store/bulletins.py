"""Files in which each process tells the others about its open and recent requests.

A process that is stopped cannot answer a question, so each writes without being asked. The store
does not look inside these files.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from . import files
from .locks import is_locked


class Bulletins:
    """Each live process has one *status*. *Recent* files outlive their process, until they expire.

    Any method may raise OSError.

    Args:
        own_file: This process's file of numbers. Its lock shows that the process is alive.
    """

    def __init__(self, own_file: Path) -> None:
        self._folder, self._status = own_file.parent, own_file.with_suffix(".status")
        self._prefix = own_file.name.partition(".")[0] + "."

    def post_status(self, content: bytes) -> None:
        files.replace(self._status, content)

    def renew_status(self) -> bool:
        """Mark the status as current, which costs far less than writing it. False if it is gone."""
        try:
            os.utime(self._status)
        except FileNotFoundError:
            return False
        return True

    def withdraw_status(self) -> None:
        self._status.unlink(missing_ok=True)

    def post_recent(self, id: str, content: bytes) -> None:
        """Write a recent file, or replace it. `id` is 16 hexadecimal digits."""
        files.replace(self._folder / f"{self._prefix}{id}.recent", content)

    def statuses(self) -> list[tuple[float, bytes]]:
        """Return the age in seconds and the content of each live process's status."""
        found = []
        for age, path in self._newest_first(".status"):
            with suppress(FileNotFoundError):
                if _has_live_owner(path):
                    found.append((age, path.read_bytes()))
        return found

    def recent(self, seconds: float, max_bytes: int) -> list[bytes]:
        """Return the recent files of the last `seconds`, oldest first. The oldest may not fit."""
        found = []
        for age, path in self._newest_first(".recent"):
            if age <= seconds and max_bytes > 0:
                with suppress(FileNotFoundError):
                    found.append(path.read_bytes())
                    max_bytes -= len(found[-1])
        return found[::-1]

    def remove_older_than(self, seconds: float) -> None:
        """Remove any process's expired files. A live process's status never expires."""
        for age, path in self._newest_first(".recent", ".status"):
            if age > seconds and not _has_live_owner(path):
                path.unlink(missing_ok=True)

    def _newest_first(self, *suffixes: str) -> list[tuple[float, Path]]:
        found, now = [], time.time()
        for name in os.listdir(self._folder):
            is_wanted = name.startswith(self._prefix) and name.endswith(suffixes)
            if is_wanted and files.OUR_NAMES.fullmatch(name):
                path = self._folder / name
                with suppress(FileNotFoundError):
                    found.append((max(now - path.stat().st_mtime, 0.0), path))
        return sorted(found)


def _has_live_owner(path: Path) -> bool:
    try:
        return is_locked(path.with_suffix(".worker"))
    except FileNotFoundError:
        return False

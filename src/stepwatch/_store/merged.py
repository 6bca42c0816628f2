"""The merged file: the sum of the dead processes' numbers, and an index of the directory."""

import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from math import inf
from pathlib import Path

from . import files
from .limits import Values
from .locks import is_at
from .spec import Snapshot, Spec

# The file's first family counts how often it has been written.
_REVISION = Spec("revision", "counter", group="directory")

# The second is an index. Each series is a file's name and one of these states:
#   live:    a worker file that was in use, so that its removal can be noticed
#   merged:  a worker file whose numbers are in here, or a removal that is complete. A crash may
#            have left it behind.
#   bad:     a damaged or foreign file that has been counted
#   applied: the id of a removal whose series have left this file, but not yet every worker's
_INDEX = Spec("files", "index", labels=("file", "state"), group="directory")

# Each process looks at the file about once a second.
_SECONDS_FOR_NEWER_COPY = 1.5


class MergedFile:
    """Keeps the newest revision that it has seen open, so as to put it back if it is removed.

    Hold the directory's lock to `write`, and to `read` unless `refresh` has just returned True.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._restored_at = -inf
        self._index: Snapshot = {}
        self._forget()

    def _forget(self) -> None:
        self._reader: files.Reader | None = None
        self._content: Snapshot | None = None
        self._revision = 0.0
        self.live_files: set[str] = set()

    @property
    def just_restored(self) -> bool:
        """Whether the file was put back so recently that a newer copy may still replace it."""
        return time.monotonic() < self._restored_at + _SECONDS_FOR_NEWER_COPY

    def is_unchanged(self) -> bool:
        """Tell whether no other process has written the file since it was last read."""
        return is_at(self._reader.fd, self.path) if self._reader else not self.path.exists()

    def refresh(self) -> bool:
        """Open the file if it has changed. Return False if it is gone, damaged or out of date."""
        if self._reader and is_at(self._reader.fd, self.path):
            return True
        try:
            reader = files.Reader(self.path)
            head = reader.read(max_families=2)
        except FileNotFoundError:
            return self._reader is None
        except files.BadFileError:
            return False
        revision = head.get(_REVISION, {}).get((), [0.0])[0]
        if revision < self._revision:
            return False
        if revision == self._revision:  # The file was removed, and a process has put it back.
            self._restored_at = time.monotonic()
        self._reader, self._content, self._revision = reader, None, revision
        self.live_files = _named(head, "live")
        return True

    def read(self) -> Snapshot:
        """Return a copy of the numbers, and put the file back if it is missing or damaged."""
        in_place = self.refresh()
        try:
            if self._content is None and self._reader:
                self._content = self._reader.read()
        except files.BadFileError:
            self._forget()
            in_place = False
        content = self._content or {}
        if not in_place:
            self._set_aside_if_damaged()
            if content:
                with suppress(OSError):  # On a full disk, the open copy still serves.
                    files.write(self.path, content)
                    self.refresh()
        self._index = {_INDEX: content.get(_INDEX, {})}
        return {spec: dict(series) for spec, series in content.items() if spec.group != "directory"}

    def files_in_state(self, state: str) -> set[str]:
        """Return names from the index that the last `read` found."""
        return _named(self._index, state)

    def write(self, numbers: Snapshot, **states: Iterable[str]) -> None:
        """Replace the file with a new revision. Each keyword gives the files in one state."""
        index: dict[Values, list[float]] = {
            (name, state): [] for state, names in states.items() for name in names
        }
        files.write(self.path, {_REVISION: {(): [self._revision + 1]}, _INDEX: index, **numbers})
        self.refresh()

    def _set_aside_if_damaged(self) -> None:
        # Under a foreign name, it is counted as a bad file and is never overwritten.
        try:
            files.read(self.path)
        except FileNotFoundError:
            pass
        except files.BadFileError:
            self.path.rename(f"{self.path}.{secrets.token_hex(4)}.damaged")


def _named(content: Snapshot, state: str) -> set[str]:
    return {name for name, its_state in content.get(_INDEX, ()) if its_state == state}

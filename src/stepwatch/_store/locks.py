"""File locks that end with the process that took them, however it dies."""

import os
import sys
import threading
from pathlib import Path

from .._runtime import around_fork, in_forked_child

SUPPORTED = sys.platform != "win32"

# A forked child closes these descriptors, or it would keep a dead parent's locks.
# `_guard` keeps a fork from happening after a descriptor is opened and before it is listed here.
_descriptors: dict[object, int] = {}
_guard = threading.RLock()


def release_all() -> None:
    """Release every lock that this process holds."""
    with _guard:
        while _descriptors:
            os.close(_descriptors.popitem()[1])


def _close_in_child() -> None:
    global _guard
    _guard = threading.RLock()
    release_all()


if SUPPORTED:
    import fcntl

    around_fork(lambda: _guard.acquire(), lambda: _guard.release())
    in_forked_child(_close_in_child)


class FileLock:
    """An exclusive lock on a file, which is created if need be. It never waits."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._key = object()

    def acquire(self) -> bool:
        """Take the lock if it is free, and tell whether this object now holds it.

        A lock on a file that has been removed excludes nobody, so it is taken again on a new file.
        """
        with _guard:
            if self.is_held():
                return True
            try:
                fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            except FileNotFoundError:  # The directory was removed, and will be made again.
                return False
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                os.close(fd)
                if isinstance(error, BlockingIOError):
                    return False
                raise
            self.release()
            _descriptors[self._key] = fd
            return True

    def is_held(self) -> bool:
        """Tell whether this object has locked the file that is at its path now."""
        with _guard:
            return self._key in _descriptors and is_at(_descriptors[self._key], self._path)

    def keep(self) -> None:
        """If the lock was taken, keep its file in place, and keep it from looking unused."""
        with _guard:
            if self._key in _descriptors and self.acquire():
                os.utime(self._path)

    def release(self) -> None:
        with _guard:
            if (fd := _descriptors.pop(self._key, None)) is not None:
                os.close(fd)

    def __del__(self) -> None:
        if _descriptors:  # None while the interpreter shuts down.
            self.release()


def is_at(fd: int, path: Path) -> bool:
    """Tell whether an open file is the one that `path` names now."""
    try:
        return os.path.samestat(os.fstat(fd), path.lstat())
    except FileNotFoundError:
        return False


def is_locked(path: Path) -> bool:
    """Tell whether a live process holds a `FileLock` on `path`."""
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False

"""File locks that end with the process that took them, however it dies."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SUPPORTED = sys.platform != "win32"

# A forked child that kept these descriptors would keep a dead parent's locks. The guard stops a
# fork from falling between opening a descriptor and listing it.
_descriptors: dict[object, int] = {}
_guard = threading.RLock()


def release_all() -> None:
    while _descriptors:
        os.close(_descriptors.popitem()[1])


def _close_in_child() -> None:
    global _guard
    _guard = threading.RLock()
    release_all()


if SUPPORTED:
    import fcntl

    os.register_at_fork(
        before=lambda: _guard.acquire(),
        after_in_parent=lambda: _guard.release(),
        after_in_child=_close_in_child,
    )


class FileLock:
    """An exclusive lock on a file, which is created if need be, or on a directory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._key = object()

    def acquire(self) -> bool:
        """Take the lock if it is free, and tell whether this object now holds it."""
        flags = os.O_RDONLY if self._path.is_dir() else os.O_RDWR | os.O_CREAT
        with _guard:
            if self._key in _descriptors:
                return True
            _descriptors[self._key] = fd = os.open(self._path, flags | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self.release()
            if isinstance(error, BlockingIOError):
                return False
            raise
        return True

    def release(self) -> None:
        with _guard:
            if (fd := _descriptors.pop(self._key, None)) is not None:
                os.close(fd)

    def __del__(self) -> None:
        if _descriptors:  # None while the interpreter shuts down.
            self.release()


@contextmanager
def locked(path: Path, timeout_seconds: float) -> Iterator[None]:
    """Hold the lock on `path`, or raise TimeoutError: a stopped process may never let go."""
    lock = FileLock(path)
    deadline = time.monotonic() + timeout_seconds
    while not lock.acquire():
        if time.monotonic() >= deadline:
            raise TimeoutError(f"another process holds the lock on {path}")
        time.sleep(0.002)
    try:
        yield
    finally:
        lock.release()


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

"""A few system calls on Linux, made without releasing the interpreter lock (the GIL).

Python's own functions release it. Winning it back from a busy thread takes 5 ms, which would delay
the event loop, and lets the threads that a sample is describing move on.
"""

import ctypes
import os
import sys
from functools import cache

AVAILABLE = sys.platform == "linux"

MAX_OPEN_FILES = 24  # They count against the app's limit on descriptors.
_FROM_THE_START = ctypes.c_long(0)
_PR_SET_TIMERSLACK = 29
_trivial_call_without_gil = ctypes.CDLL(None).abs if AVAILABLE else None


@cache
def libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)


def cpu_clock(native_id: int) -> int:
    """Return the id of a thread's CPU clock.

    `time.pthread_getcpuclockid` can crash: if the thread has ended, or if gevent gave its ident.
    """
    return ~native_id << 3 | 6


def make_timers_precise() -> None:
    """Linux may otherwise end each of the calling thread's timed waits 50 microseconds late."""
    if AVAILABLE:
        libc().prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1000))


def release_gil_briefly() -> None:
    """Release the GIL and take it again, usually before a thread that waits for it is awake."""
    if _trivial_call_without_gil:
        _trivial_call_without_gil(0)


class ProcFile:
    """A small file in /proc. Opening costs more than reading, so a few such files stay open."""

    _open_files = 0

    def __init__(self, path: str, max_bytes: int = 256) -> None:
        self._path = path.encode()
        self._buffer = ctypes.create_string_buffer(max_bytes)
        self._max_bytes = ctypes.c_size_t(max_bytes)
        self._descriptor = -1
        self._pid = os.getpid()

    def words(self) -> list[bytes]:
        """Return the words that the file holds now, or none if it cannot be read."""
        if self._descriptor < 0:
            self._descriptor = libc().open(self._path, os.O_RDONLY | os.O_CLOEXEC)
            ProcFile._open_files += self._descriptor >= 0
        size = libc().pread(self._descriptor, self._buffer, self._max_bytes, _FROM_THE_START)
        if ProcFile._open_files > MAX_OPEN_FILES:
            self._close()
        return self._buffer.raw[: max(size, 0)].split()

    def _close(self) -> None:
        if self._descriptor >= 0:
            # A forked child may have closed its descriptors, and opened others with these numbers.
            if self._pid == os.getpid():
                libc().close(self._descriptor)
            self._descriptor = -1
            ProcFile._open_files -= 1

    __del__ = _close

"""Where a process that has no space for a file of its own counts the updates that it drops."""

import os
import struct
from contextlib import suppress
from math import isfinite
from pathlib import Path

from .locks import FileLock

_COUNT = struct.Struct("=d")


class DropsFile:
    """One number. The file is made early, so that it can be written to when the disk is full."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.count = 0.0

    def refresh(self) -> None:
        """Read the count. If the file is missing, make it from the count that was read last."""
        with suppress(OSError, struct.error):
            # When two processes make it at once, both append, and both then read the first count.
            flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
            with open(os.open(self.path, flags, 0o600), "r+b", buffering=0) as file:
                if not os.fstat(file.fileno()).st_size:
                    file.write(_COUNT.pack(self.count))
                [count] = _COUNT.unpack(os.pread(file.fileno(), _COUNT.size, 0))
            if isfinite(count):
                self.count = max(count, self.count)

    def add(self, count: int) -> bool:
        """Add to the count, and tell whether that worked. It waits for no other process."""
        lock = FileLock(self.path)
        try:
            if not lock.acquire():
                return False
            self.refresh()
            with self.path.open("r+b") as file:
                file.write(_COUNT.pack(self.count + count))
            return True
        except OSError:
            return False
        finally:
            lock.release()

"""The command's end of the pipe through which the workers send statuses and requests."""

import os
import select
from collections import deque
from collections.abc import Callable
from pathlib import Path

from .._auto import channel

# Adding up lines takes processor time from the server, so that waits until there are this many.
MAX_HELD_BYTES = 16 * 2**20
_WAIT_SECONDS = 0.1


class Inbox:
    """Makes the pipe, and reads it. `add_up` gets the requests' JSON lines, in order."""

    def __init__(self, pipe: Path, add_up: Callable[[list[str]], None]) -> None:
        os.mkfifo(pipe)
        self._read_end = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
        # A pipe with no writer is at its end, so we are one for as long as workers may start.
        self._write_end = pipe.open("wb")
        self._add_up = add_up
        self._unfinished_line = ""
        self._held: deque[list[str]] = deque()
        self._held_bytes = 0
        self.has_writers = True

    def receive(self) -> list[channel.Status]:
        """Wait a moment for something to arrive, and return the statuses in it."""
        if not select.select([self._read_end], [], [], _WAIT_SECONDS)[0]:
            return []
        data = os.read(self._read_end, 2**20)
        self.has_writers = bool(data)
        *lines, self._unfinished_line = (self._unfinished_line + data.decode()).split("\n")
        statuses, requests = [], []
        for line in filter(None, lines):
            if status := channel.parse_status(line):
                statuses.append(status)
            else:
                requests.append(line)
        self._held.append(requests)
        self._held_bytes += sum(map(len, requests))
        self._add_up_all_but(MAX_HELD_BYTES)
        return statuses

    def has_other_writers(self) -> bool:
        """Stop being a writer ourselves, and tell whether any worker still has the pipe open."""
        self._write_end.close()
        poll = select.poll()
        poll.register(self._read_end)
        return not any(events & select.POLLHUP for _, events in poll.poll(0))

    def close(self) -> None:
        self._write_end.close()
        os.close(self._read_end)
        self._add_up_all_but(0)

    def _add_up_all_but(self, size: int) -> None:
        while self._held_bytes > size:
            self._add_up(lines := self._held.popleft())
            self._held_bytes -= sum(map(len, lines))

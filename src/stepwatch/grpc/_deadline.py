"""Tells a call that missed its deadline from one that its client cancelled."""

import time
from math import inf
from typing import Any

# A client cancels its call at the deadline, and the server's copy of that deadline is a little
# later: gRPC rounds the timeout up by as much as 1%, and counts it from the call's arrival.
_SHARE_OF_THE_TIMEOUT = 0.98
_SLACK_SECONDS = 0.02


class Deadline:
    """One call's deadline. It reads the real clock, as gRPC does, and not the recorder's.

    Attributes:
        timeout: The seconds from the call's arrival to its deadline, once gRPC has told them.
    """

    def __init__(self) -> None:
        self.timeout: float | None = None
        self._arrived_at = time.monotonic()
        self._closed_at = inf

    def read_from(self, context: Any) -> float:
        """Take the timeout from the context that the handler is about to get, and return it."""
        remaining = context.time_remaining()
        waited = time.monotonic() - self._arrived_at
        self.timeout = timeout = inf if remaining is None else waited + float(remaining)
        return timeout

    def note_closing(self) -> None:
        """Note when the call was closed, if its handler goes on after that."""
        self._closed_at = time.monotonic()

    def has_passed(self) -> bool:
        return self.timeout is not None and time.monotonic() - self._arrived_at >= self.timeout

    def was_missed(self, usual_timeout: float) -> bool:
        """For a call that ended with no answer, tell whether its deadline was the reason.

        gRPC tells a timeout only to a handler. For a call that ended while it waited for a thread,
        as most do on an overloaded server, `usual_timeout` stands in.
        """
        timeout = usual_timeout if self.timeout is None else self.timeout
        lasted = min(self._closed_at, time.monotonic()) - self._arrived_at
        return lasted >= timeout * _SHARE_OF_THE_TIMEOUT - _SLACK_SECONDS

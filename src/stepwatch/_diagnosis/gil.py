"""Sees to it that the sampler gets the GIL soon after it wakes, and finds the code that ran then.

A waiter gets the GIL after the switch interval, 5 ms by default, or sooner if the holder does I/O.
So two kinds of code are missed, and the I/O after them is blamed:

- Code that runs for less than the interval.
- Code such as scikit-learn's, which releases the GIL every few dozen microseconds and takes it back
  before the waiter is awake. Each release restarts the waiter's interval, so the waiter starves.

Once either has happened, the interval is lowered during our sleeps for a few seconds. It is left
alone while the app's own threads compete for the GIL, since it would affect them.
"""

import sys

from .libc import release_gil_briefly

# No app would choose these very values, so an interval that has one of them is known to be ours.
SHORT_MICROSECONDS, SHORTEST_MICROSECONDS = 503, 11
MIN_MISSED_SECONDS = 0.0005
"""After a wait for the GIL of this length, the code that held it may have ended."""

_LOWERED_FOR_SECONDS = 3.0
_CONTENTION_LASTS_SECONDS = 2.0
_MIN_STARVED_WAKE_UPS, _MAX_SECONDS_BETWEEN_RELEASES = 8, 0.00025

_apps_microseconds = 5000


class SwitchInterval:
    """Decides, from the latest waits for the GIL, how far to lower the interval during a sleep.

    Attributes:
        is_shortest: Whether it was the shortest one during the latest sleep.
        contention_at: When the app's threads last competed for the GIL.
    """

    def __init__(self) -> None:
        self.is_shortest = self._is_lowered = False
        self.contention_at = self._missed_code_at = self._starved_at = float("-inf")

    def lower_if_needed(self, now: float) -> None:
        is_allowed = now > self.contention_at + _CONTENTION_LASTS_SECONDS
        self.is_shortest = is_allowed and now < self._starved_at + _LOWERED_FOR_SECONDS
        has_missed_code = is_allowed and now < self._missed_code_at + _LOWERED_FOR_SECONDS
        self._is_lowered = self.is_shortest or has_missed_code
        if self._is_lowered:
            _lower_to(SHORTEST_MICROSECONDS if self.is_shortest else SHORT_MICROSECONDS)

    def note_wait(self, now: float, seconds: float, wake_ups: int) -> None:
        """Learn from a wait for the GIL, in which the sampler was woken so many times."""
        if self.is_shortest:  # Its own timeouts wake the sampler as often as releases would.
            return
        if wake_ups >= _MIN_STARVED_WAKE_UPS and seconds < wake_ups * _MAX_SECONDS_BETWEEN_RELEASES:
            self._starved_at = now
        elif MIN_MISSED_SECONDS < seconds < sys.getswitchinterval() and not self._is_lowered:
            self._missed_code_at = now


def restore_switch_interval() -> None:
    """Undo any lowering, unless the app has set an interval of its own since."""
    if _microseconds() in (SHORT_MICROSECONDS, SHORTEST_MICROSECONDS):
        _set_microseconds(_apps_microseconds)
        # The thread that gave us the GIL is waiting with the short interval, and would take it back
        # in mid-snapshot. A release makes it start again, with the restored one.
        release_gil_briefly()


def _lower_to(microseconds: int) -> None:
    global _apps_microseconds
    if (before := _microseconds()) > SHORT_MICROSECONDS:
        _apps_microseconds = before
        _set_microseconds(microseconds)


def _microseconds() -> int:
    return int(sys.getswitchinterval() * 1e6 + 0.5)


def _set_microseconds(microseconds: int) -> None:
    sys.setswitchinterval((microseconds + 0.5) / 1e6)  # Python rounds it down.

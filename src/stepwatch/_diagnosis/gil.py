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
from typing import ClassVar

from .libc import make_timers_precise, release_gil_briefly

SHORT_SECONDS, SHORTEST_SECONDS = 0.0005, 0.00001
_LOWERED_FOR_SECONDS = 3.0
_CONTENTION_LASTS_SECONDS = 2.0
_MIN_STARVED_WAKE_UPS = 8


class SwitchInterval:
    """Lowers the interpreter's switch interval and restores it. Make it on the sampler's thread.

    Attributes:
        lowered_to: The interval during the latest sleep, or None if it was the app's.
        contention_at: When the app's threads last competed for the GIL.
    """

    _to_undo: ClassVar[list[tuple[float, float]]] = []  # The app's interval and ours.

    def __init__(self) -> None:
        self.lowered_to: float | None = None
        self.contention_at = self._missed_code_at = self._starved_at = float("-inf")
        make_timers_precise()

    def lower_if_needed(self, now: float) -> None:
        self.lowered_to, before = None, sys.getswitchinterval()
        is_needed = now < max(self._missed_code_at, self._starved_at) + _LOWERED_FOR_SECONDS
        if is_needed and now > self.contention_at + _CONTENTION_LASTS_SECONDS:
            was_starved = now < self._starved_at + _LOWERED_FOR_SECONDS
            if (seconds := SHORTEST_SECONDS if was_starved else SHORT_SECONDS) < before:
                self.lowered_to = seconds
                self._to_undo.append((before, seconds))
                sys.setswitchinterval(seconds)

    @classmethod
    def restore(cls) -> None:
        """Undo the lowering, unless the app has set an interval of its own since."""
        if not cls._to_undo:
            return
        before, ours = cls._to_undo.pop()
        if abs(sys.getswitchinterval() - ours) < 2e-6:
            sys.setswitchinterval(before + 1e-7)  # Python rounds it down to a microsecond.
            # The thread that gave us the GIL is waiting with the short interval, and would take it
            # back in mid-snapshot. A release makes it start again, with the restored one.
            release_gil_briefly()

    def note_wait(self, now: float, seconds: float, wake_ups: int) -> None:
        """Learn from a wait for the GIL, in which the sampler was woken so many times."""
        if wake_ups >= _MIN_STARVED_WAKE_UPS and seconds / wake_ups < SHORT_SECONDS / 2:
            self._starved_at = now
        elif not self.lowered_to and SHORT_SECONDS < seconds < sys.getswitchinterval():
            self._missed_code_at = now

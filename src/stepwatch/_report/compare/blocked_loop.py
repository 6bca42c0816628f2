"""Finds out whether one side's event loop was blocked, and the other's was not.

A blocked loop lets in one request at a time. The others wait in the kernel, where only diagnosis
times them. Once the loop is free, that wait falls inside the app, whose times then seem longer.
"""

from dataclasses import dataclass

from ..model.traffic import Summary
from .comparison import FALL, RISE
from .side import WAITS_BEFORE_APP, Side

_HELD_SHARE = 0.1  # Of the time in the app. A blocking call of a few ms shows as no more.


def moved_wait(before: list[Summary], after: list[Summary]) -> int:
    """Return `RISE` if a wait has moved into the app, `FALL` if out of it, and else 0."""
    first, second = _Loop.of(before), _Loop.of(after)
    if first.kept_out_more_than(second):
        return RISE
    return FALL if second.kept_out_more_than(first) else 0


@dataclass(frozen=True)
class _Loop:
    """What a source tells of its event loop, over all of its models.

    Attributes:
        held_share: The share of the requests' time in the app in which the loop was held. None
            if the source has no lag.
        concurrency: How many requests were in a worker at once. A log with times shows it. In a
            scrape, the number of holds that fit into a request stands for it.
        is_exact: Whether that comes from a log.
        busy_seconds: For how long each request kept its worker from being idle.
        is_back_to_back: Whether a log shows requests that were served one by one, with no gap.
    """

    held_share: float | None
    concurrency: float
    is_exact: bool
    busy_seconds: float
    is_back_to_back: bool

    @classmethod
    def of(cls, summaries: list[Summary]) -> "_Loop":
        lag = in_app = overlapping = busy = requests = 0.0
        is_exact, has_lag = True, False
        for summary in summaries:
            side, evidence, history = Side(summary), summary.evidence, summary.history
            seconds = summary.seconds - side.seconds(*WAITS_BEFORE_APP) * side.requests
            concurrency = history and history.concurrency
            if not concurrency:
                is_exact = False
                hold = evidence and evidence.hold_seconds
                concurrency = max(seconds / side.requests / hold, 1.0) if hold else 1.0
            has_lag |= history is None or history.has_loop_lag
            lag += evidence.loop_lag * evidence.requests if evidence else 0.0
            in_app += seconds
            overlapping += concurrency * seconds
            busy += seconds / concurrency
            requests += side.requests
        in_app = in_app or 1.0
        held_share = lag / in_app if has_lag else None
        in_line = any(each.history and each.history.is_back_to_back for each in summaries)
        return cls(held_share, overlapping / in_app, is_exact, busy / (requests or 1), in_line)

    def kept_out_more_than(self, other: "_Loop") -> bool:
        """Tell whether requests waited outside this app that would wait inside the other."""
        if self.held_share is None and other.held_share is not None and not other.is_exact:
            return self.is_back_to_back and other.held_share < _HELD_SHARE
        if self.held_share is None:
            # Slower code makes requests overlap too, but it also keeps the worker busy for longer.
            return (
                self.is_exact
                and other.is_exact
                and 1.1 * self.concurrency < min(other.concurrency, 1.2)
                and other.busy_seconds < 1.1 * self.busy_seconds
            )
        if self.held_share < _HELD_SHARE or (other.is_exact and other.concurrency < 1.01):
            return False
        # Threads that want the GIL make the loop late too, but they let requests in.
        lets_more_in = other.concurrency > 1.25 * self.concurrency
        return lets_more_in or (other.held_share or 0.0) < self.held_share / 2

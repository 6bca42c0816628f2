"""Finds out whether one side's event loop was blocked, and the other's was not.

A blocked loop lets in one request at a time. The others wait in the kernel, where only diagnosis
times them. Once the loop is free, that wait falls inside the app, whose times then seem longer.
With diagnosis on both sides the causes show this. Without, it is inferred from lag and overlap.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..model.causes import is_material
from ..model.parts import SERVER_QUEUE
from ..model.traffic import Traffic
from .comparison import FALL, RISE
from .side import Side, shows_loop_wait

_HELD_SHARE = 0.1  # Of the time in the app. A blocking call of a few ms shows as no more.


def moved_wait(before: list[Traffic], after: list[Traffic]) -> int:
    """Return `RISE` if a wait has moved into the app, `FALL` if out of it, and else 0."""
    if all(any(map(shows_loop_wait, side)) for side in (before, after)):
        earlier, later = _LoopCauses.of(before), _LoopCauses.of(after)
        moved = earlier.is_blocked_unlike(later), later.is_blocked_unlike(earlier)
    else:
        first, second = _LoopUse.of(before), _LoopUse.of(after)
        moved = first.kept_out_more_than(second), second.kept_out_more_than(first)
    return RISE if moved[0] else FALL if moved[1] else 0


class _LoopCauses(NamedTuple):
    """What diagnosis tells of a source's event loop, for the mean request of all its models.

    Attributes:
        wait: How long it waited for the loop.
        total: How long it took.
        held_share: The share of its time in the app in which it held the loop itself.
    """

    wait: float
    total: float
    held_share: float

    @classmethod
    def of(cls, models: list[Traffic]) -> "_LoopCauses":
        figures, weights = [], []
        for traffic in models:
            if (causes := traffic.causes) and traffic.in_app:
                held_share = causes.own_loop_hold / (traffic.in_app.mean or 1.0)
                at_server = Side(traffic).seconds(SERVER_QUEUE)
                # Samples do not always find what held the loop during a wait at the server.
                wait = max(causes.mean.seconds("event_loop"), held_share * at_server)
                figures.append((wait, causes.mean.total, causes.own_loop_hold, traffic.in_app.mean))
                weights.append(causes.requests)
        wait, total, hold, in_app = map(float, np.average(figures, axis=0, weights=weights))
        return cls(wait, total, hold / (in_app or 1.0))

    def is_blocked_unlike(self, other: "_LoopCauses") -> bool:
        """More workers or fewer clients shorten the wait too, but requests still hold the loop."""
        return (
            is_material(self.wait, self.total)
            and other.wait * self.total < self.wait * other.total / 2
            and other.held_share < max(self.held_share / 2, _HELD_SHARE)
        )


class _Concurrency(NamedTuple):
    """How one model's requests overlapped in a worker.

    Attributes:
        requests: How many were in the app at once, while any was.
        is_measured: True for a log with times. In a scrape, the number of holds of the loop that
            fit into a request stands for it.
        is_back_to_back: Whether most were served one by one with no gap, as from a queue.
    """

    requests: float
    is_measured: bool = False
    is_back_to_back: bool = False


def _concurrency(traffic: Traffic) -> _Concurrency:
    in_app = traffic.in_app
    if traffic.table and in_app and in_app.in_order:
        seconds, weights = in_app.in_order
        gaps = traffic.table.rows["since_last_end"]  # NaN for a line with no time.
        # Between two ends, a worker is busy for at most the time of the later request.
        if busy := np.nansum(np.minimum(seconds, gaps) * weights):
            back_to_back = weights[(0.9 * seconds < gaps) & (gaps < 1.25 * seconds)].sum()
            at_once = float(np.sum((seconds * weights)[~np.isnan(gaps)]) / busy)
            return _Concurrency(at_once, True, bool(back_to_back > weights.sum() / 2))
    hold = traffic.loop and traffic.loop.hold_seconds
    return _Concurrency(max(in_app.mean / hold, 1.0) if in_app and hold else 1.0)


@dataclass(frozen=True)
class _LoopUse:
    """What a source tells of its event loop, over all of its models.

    Attributes:
        held_share: The share of the requests' time in the app in which the loop was held. None
            if the source does not show that.
        concurrency, is_measured, is_back_to_back: As in `_Concurrency`.
        busy_seconds: For how long each request kept its worker from being idle.
    """

    held_share: float | None
    concurrency: float
    is_measured: bool
    is_back_to_back: bool
    busy_seconds: float

    @classmethod
    def of(cls, models: list[Traffic]) -> "_LoopUse":
        overlaps = list(map(_concurrency, models))
        at_once = np.array([each.requests for each in overlaps])
        requests = np.array([each.requests or 0 for each in models])
        seconds = requests * [each.in_app.mean if each.in_app else 0.0 for each in models]
        in_app = float(seconds.sum()) or 1.0
        lag = sum(each.loop.lag * each.loop.requests for each in models if each.loop)
        return cls(
            lag / in_app if any(each.source.shows_loop_lag for each in models) else None,
            float(np.sum(at_once * seconds)) / in_app,
            all(each.is_measured for each in overlaps),
            any(each.is_back_to_back for each in overlaps),
            float(np.sum(seconds / at_once) / (requests.sum() or 1)),
        )

    def kept_out_more_than(self, other: "_LoopUse") -> bool:
        """Tell whether requests waited outside this app that would wait inside the other."""
        if self.held_share is None and other.held_share is not None and not other.is_measured:
            return self.is_back_to_back and other.held_share < _HELD_SHARE
        if self.held_share is None:
            # Slower code makes requests overlap too, but it also keeps the worker busy for longer.
            return (
                self.is_measured
                and other.is_measured
                and 1.1 * self.concurrency < min(other.concurrency, 1.2)
                and other.busy_seconds < 1.1 * self.busy_seconds
            )
        if self.held_share < _HELD_SHARE or (other.is_measured and other.concurrency < 1.01):
            return False
        # Threads that want the GIL make the loop late too, but they let requests in.
        lets_more_in = other.concurrency > 1.25 * self.concurrency
        return lets_more_in or (other.held_share or 0.0) < self.held_share / 2

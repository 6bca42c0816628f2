"""Joins consecutive snapshots of one hold of the event loop into a stall, and logs long ones."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from time import perf_counter

from .._core.pipeline import Pipeline
from .._core.warnings import warn
from .classify import LoopHold
from .frames import Location
from .loops import TICK_SECONDS
from .needs import gil_holders
from .profile import Blame
from .snapshot import Snapshot, ThreadSnapshot

LONG_STALL_SECONDS = 0.25
_HUNG_SECONDS = 5.0  # A stall that has lasted this long is logged without waiting for its end.
_SECONDS_BETWEEN_WARNINGS = 10.0
_MOSTLY = 0.6
_ADVICE = {
    "setup": "That is a set-up: do it once, at start-up, and share the result.",
    "compression": "That is compression: lower its level, or leave it to a proxy.",
    "encoding": "That is the encoding of a reply: return less, or a `Response` that is encoded.",
    "parsing": "That is the parsing of a request: take a smaller body, or a binary one.",
}


class Stall:
    """A time in which one piece of code kept the event loop from running anything else.

    Attributes:
        turn: The turn of the loop that it is in, as in `LoopSnapshot`.
        seconds: An estimate, without the garbage collector's pauses and waits for the GIL.
        request_ids: The requests that the code was working for. Empty for a background task.
        pipeline: The first of those requests' pipeline.
        is_over: False while it goes on.
        was_logged: Whether a warning has told of it.
    """

    def __init__(self, turn: object) -> None:
        self.turn = turn
        self.seconds = 0.0
        self.request_ids: tuple[str, ...] = ()
        self.pipeline: Pipeline | None = None
        self.is_over = self.was_logged = False
        self._gil_seconds = 0.0
        self._seconds_by_code: defaultdict[Blame, float] = defaultdict(float)

    def add(self, thread: ThreadSnapshot, holder: Blame, seconds: float, gil_share: float) -> None:
        self.seconds += seconds
        self._gil_seconds += seconds * gil_share
        if holder in self._seconds_by_code or len(self._seconds_by_code) < 100:
            self._seconds_by_code[holder] += seconds
        if requests := thread.work.requests:  # A server's task runs for a while before its request.
            self.request_ids = tuple(request.request_id for request in requests)
            self.pipeline = requests[0].pipeline

    @property
    def blame(self) -> Blame:
        """The code that took most of it."""
        return max(self._seconds_by_code, key=self._seconds_by_code.__getitem__)

    def describe(self) -> str:
        """Return a sentence that names the code, and then its stack as in a traceback."""
        blame = self.blame
        who = f"request {self.request_ids[0]}" if self.request_ids else "code that is no request"
        facts = [f"route {blame.route!r}"] if blame.route else []
        facts += [f"step {blame.step!r}"] if blame.step else []
        text = f"The event loop was blocked for {'' if self.is_over else 'over '}"
        text += f"{self.seconds * 1000:,.0f} ms by {who}"
        text += f" ({', '.join(facts)})" if facts else ""
        if frame := blame.location.frame:
            text += f", in {frame.function} ({frame.file}:{frame.line})"
        stack = [
            f'\n  File "{f.file}", line {f.line}, in {f.function}' for f in blame.location.stack
        ]
        return f"{text}. {self._advice(blame.location)}{''.join(stack)}"

    def _advice(self, location: Location) -> str:
        if advice := _ADVICE.get(location.activity or ""):
            return advice
        if not location.in_app:
            return "That code is a library's, so give it less to do, or add workers."
        if self._gil_seconds > _MOSTLY * self.seconds:
            return (
                "It holds the GIL, so a thread would let other requests past it but would add no "
                "capacity. More workers would."
            )
        return "Run that call in a thread, with `asyncio.to_thread`."


class StallTracker:
    """Follows the stalls of every loop.

    Attributes:
        listeners: Called on the sampler's thread with each stall, after every snapshot of it.
    """

    def __init__(self) -> None:
        self.listeners: list[Callable[[Stall], None]] = []
        self._open: dict[int, Stall] = {}
        self._next_warning_at = 0.0
        self._unlogged = 0

    def add(self, snapshot: Snapshot, holds: Mapping[int, LoopHold]) -> None:
        before, self._open = self._open, {}
        for thread, (_, holder, held_share) in holds.items():
            if holder is not None:
                loop, interval = snapshot.loops[thread], snapshot.interval
                turn = loop.turn
                goes_on = thread in before and before[thread].turn == turn
                self._open[thread] = stall = before.pop(thread) if goes_on else Stall(turn)
                # Snapshots can be far apart, but a stall is no longer than the loop is late.
                seconds = min(interval.seconds, loop.held_seconds + TICK_SECONDS)
                gil_share = gil_holders(snapshot).get(thread, 0.0)
                stall.add(snapshot.threads[thread], holder, seconds * held_share, gil_share)
                for listener in self.listeners:
                    listener(stall)
                self._log(stall, _HUNG_SECONDS)
        self._end(before)

    def end_all(self) -> None:
        before, self._open = self._open, {}
        self._end(before)

    def _end(self, stalls: dict[int, Stall]) -> None:
        for stall in stalls.values():
            stall.is_over = True
            self._log(stall, LONG_STALL_SECONDS)

    def _log(self, stall: Stall, min_seconds: float) -> None:
        if stall.seconds < min_seconds or stall.was_logged:
            return
        stall.was_logged = True
        if (now := perf_counter()) < self._next_warning_at:
            self._unlogged += 1
            return
        skipped = f"\n{self._unlogged} more stalls since the last such warning were not logged."
        warn(stall.describe() + (skipped if self._unlogged else ""))
        self._next_warning_at, self._unlogged = now + _SECONDS_BETWEEN_WARNINGS, 0

"""Adds up one request's samples, and turns them into the causes in its record."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from .._core.records import CauseRecord, Frame
from .frames import Location

MAX_CAUSES = 10  # Smaller entries than these keep their cause, but lose their code.
MAX_STACKS = 3
_MAX_ENTRIES = 200


class Blame(NamedTuple):
    """A cause, with what is behind it. The fields mean what those of `CauseRecord` do."""

    cause: str
    step: str | None = None
    route: str | None = None
    location: Location = Location()
    generation: int | None = None
    root: str | None = None


Shares = list[tuple[Blame, float]]
"""How one moment divides among causes. The shares add up to one."""


class Charge(NamedTuple):
    """How one request spent the seconds that one snapshot stands for.

    Attributes:
        during: The request's own step.
        is_on_loop: Its own code was running on the event loop.
        wait: If it was awaiting, a value that is equal for as long as that wait lasts.
        polled_at: Its loop had delivered all I/O that was ready by then.
        if_ready: Set if it awaited I/O while the loop was held, so that nobody could see whether
            the I/O was ready. These are then the shares if it was.
    """

    during: str | None
    seconds: float
    shares: Shares
    is_on_loop: bool = False
    wait: object = None
    polled_at: float = 0.0
    if_ready: Shares | None = None


class Profile:
    """One request's samples. The sampler writes it, and the thread that finishes it reads it once.

    Attributes:
        route: The request's route, once a sample has needed it.
        loop_held: The sampled seconds in which its own code was on the event loop.
        waits: The exact entries for the time before the app was called.
    """

    def __init__(self) -> None:
        self.route: str | None = None
        self.loop_held = 0.0
        self.proxy_queue: float | None = None
        self.server_queue: float | None = None
        self.waits: list[CauseRecord] = []
        self.can_be_sampled = True
        self._seconds: defaultdict[tuple[str | None, Blame], float] = defaultdict(float)
        self._wait: object = None
        self._awaited_seconds = 0.0
        self._uncertain: list[tuple[float, Charge]] = []  # Each with the time of its snapshot.

    def add(self, during: str | None, shares: Shares, seconds: float) -> None:
        for blame, share in shares:
            if share * seconds > 0:
                if len(self._seconds) >= _MAX_ENTRIES and (during, blame) not in self._seconds:
                    blame = Blame(blame.cause, blame.step)
                self._seconds[during, blame] += seconds * share

    def charge(self, charge: Charge, at: float) -> None:
        """Add one snapshot's charge, and settle the uncertain ones that it tells more about."""
        if charge.wait is not self._wait:
            self._end_wait()
            self._wait = charge.wait
        uncertain = self._uncertain
        while uncertain and uncertain[0][0] <= charge.polled_at:  # The I/O was not ready then.
            self._add_certain(uncertain.pop(0)[1])
        if charge.if_ready is None:
            return self._add_certain(charge)
        if len(uncertain) >= _MAX_ENTRIES:  # In a very long hold, later snapshots share an entry.
            charge = charge._replace(seconds=charge.seconds + uncertain.pop()[1].seconds)
        uncertain.append((at, charge))

    def _add_certain(self, charge: Charge) -> None:
        self.add(charge.during, charge.shares, charge.seconds)
        if charge.wait is not None:
            self._awaited_seconds += charge.seconds
        if charge.is_on_loop:
            self.loop_held += charge.seconds * sum(s for b, s in charge.shares if b.cause != "gc")

    def _end_wait(self) -> None:
        """Divide the time in which the I/O became ready, at a moment that nobody saw.

        Half of it counts as awaiting, but no more than the wait is known to have lasted before. So
        a quick call is not blamed for a long hold of the loop, nor the loop for a slow call.
        """
        uncertain, self._uncertain = self._uncertain, []
        not_ready = min(sum(charge.seconds for _, charge in uncertain) / 2, self._awaited_seconds)
        for _, charge in uncertain:
            seconds = min(not_ready, charge.seconds)
            not_ready -= seconds
            self.add(charge.during, charge.shares, seconds)
            self.add(charge.during, charge.if_ready or [], charge.seconds - seconds)
        self._awaited_seconds = 0.0

    def finish(self, duration: float) -> tuple[list[CauseRecord], float]:
        """Return the causes, scaled to add up to `duration`, and the seconds that were sampled."""
        self._end_wait()
        entries = list(self._seconds.items())
        sampled = sum(seconds for _, seconds in entries)
        return cause_records(entries, duration) if sampled else [], sampled


def cause_records(
    entries: Iterable[tuple[tuple[str | None, Blame], float]], total_seconds: float
) -> list[CauseRecord]:
    """Return a bounded list of records, largest first, whose seconds add up to `total_seconds`.

    `entries` hold the request's own step, the blame, and a weight. Those of one function become
    one record, with the line and the stack of the heaviest.
    """
    merged: dict[object, tuple[str | None, Blame, float]] = {}

    def merge(key: object, during: str | None, blame: Blame, weight: float) -> None:
        during, blame, before = merged.get(key, (during, blame, 0.0))
        merged[key] = during, blame, before + weight

    for (during, blame), weight in sorted(entries, key=lambda entry: -entry[1]):
        function = blame.location.frame and blame.location.frame[:2]
        merge((during, function, *blame[:3], *blame[4:]), during, blame, weight)
    largest = sorted(merged.values(), key=lambda entry: -entry[2])
    merged.clear()
    for _, blame, weight in largest[MAX_CAUSES:]:
        merge((blame.cause, blame.root), None, Blame(blame.cause, root=blame.root), weight)

    whole = sum(weight for *_, weight in largest)
    records = []
    for at, (during, blame, weight) in enumerate([*largest[:MAX_CAUSES], *merged.values()]):
        frame: Frame | None = blame.location.frame
        if weight > 0:
            record = CauseRecord(
                cause=blame.cause,
                seconds=weight / whole * total_seconds,
                during=during,
                step=blame.step,
                route=blame.route,
                function=frame.function if frame else None,
                file=frame.file if frame else None,
                line=frame.line if frame else None,
                generation=blame.generation,
                root=blame.root,
                stack=blame.location.stack if at < MAX_STACKS else (),
            )
            records.append(record)
    return records

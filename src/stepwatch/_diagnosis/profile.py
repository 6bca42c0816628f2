"""Adds up one request's samples, and turns them into the causes in its record."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._core.records import CauseRecord, NeedRecord, ResourceRecord
from .frames import Location

MAX_CAUSES = 10  # Smaller entries than these keep their cause, but lose their code.
MAX_STACKS = 3
MAX_NEEDS_PER_RESOURCE = 3  # The same goes for smaller needs.
_MAX_ENTRIES = 200


class Blame(NamedTuple):
    """A cause, with what is behind it. The fields mean what those of `CauseRecord` do."""

    cause: str
    step: str | None = None
    route: str | None = None
    location: Location = Location()
    generation: int | None = None
    root: str | None = None
    resource: ResourceRecord | None = None


Shares = list[tuple[Blame, float]]
"""How one moment divides among causes. The shares add up to one."""


def scaled(shares: Shares, factor: float) -> Shares:
    return [(blame, share * factor) for blame, share in shares]


class Use(NamedTuple):
    """A resource, and the code that occupies it. The fields mean what those of `NeedRecord` do."""

    kind: str
    name: str | None = None
    slots: int | None = None
    location: Location = Location()


Uses = Sequence[tuple[Use, float]]
"""How many slots of each resource are occupied at one moment."""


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
    uses: Uses = ()


class Profile:
    """One request's samples. The sampler writes it, and the thread that finishes it reads it once.

    Attributes:
        route: The request's route, once a sample has needed it.
        loop_held: The sampled seconds in which its own code was on the event loop.
        waits: The exact entries for the time before the app was called.
        cpu_at_start: Its thread's CPU clock, while it is known never to have left the loop.
        latest: What it was doing in its latest snapshot.
    """

    def __init__(self) -> None:
        self.route: str | None = None
        self.loop_held = 0.0
        self.proxy_queue: float | None = None
        self.server_queue: float | None = None
        self.waits: list[CauseRecord] = []
        self.can_be_sampled = True
        self.cpu_at_start: float | None = None
        self.latest: Charge | None = None
        self._slot_seconds: defaultdict[Use, float] = defaultdict(float)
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

    def add_uses(self, uses: Uses, seconds: float) -> None:
        for use, slots in uses:
            if slots > 0:
                if len(self._slot_seconds) >= _MAX_ENTRIES and use not in self._slot_seconds:
                    use = use._replace(location=Location())
                self._slot_seconds[use] += slots * seconds

    def heaviest(self) -> Blame | None:
        """Return what has had most of its time so far. Any thread may ask."""
        seconds = self._seconds.copy()
        return max(seconds, key=seconds.__getitem__)[1] if seconds else None

    def note_suspension(self) -> None:
        self.cpu_at_start = None

    def charge(self, charge: Charge, at: float) -> None:
        """Add one snapshot's charge, and settle the uncertain ones that it tells more about."""
        self.latest = charge
        self.add_uses(charge.uses, charge.seconds)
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

    def needs(self, scale: float) -> tuple[NeedRecord, ...]:
        """Return a record for each resource and function, with the line of its largest entry."""
        merged: dict[object, dict[object, tuple[Use, float]]] = defaultdict(dict)
        for use, seconds in sorted(self._slot_seconds.copy().items(), key=lambda item: -item[1]):
            by_code, key = merged[use.kind, use.name], _code_key(use.location)
            if key not in by_code and len(by_code) >= MAX_NEEDS_PER_RESOURCE:
                use, key = use._replace(location=Location()), None
            use, before = by_code.get(key, (use, 0.0))
            by_code[key] = use, before + seconds
        return tuple(
            NeedRecord(
                kind=use.kind,
                seconds=seconds * scale,
                name=use.name,
                slots=use.slots,
                in_app=use.location.in_app,
                **_code_fields(use.location),
            )
            for by_code in merged.values()
            for use, seconds in by_code.values()
        )


def _code_key(location: Location) -> object:
    """Return what is equal for two lines that count as one piece of code."""
    return location.frame and location.frame[:2], location.activity


def _code_fields(location: Location) -> dict[str, Any]:
    return {**(location.frame._asdict() if location.frame else {}), "activity": location.activity}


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
        merge((during, _code_key(blame.location), *blame[:3], *blame[4:]), during, blame, weight)
    largest = sorted(merged.values(), key=lambda entry: -entry[2])
    merged.clear()
    for _, blame, weight in largest[MAX_CAUSES:]:
        no_code = Location(activity=blame.location.activity)
        rest = Blame(blame.cause, location=no_code, root=blame.root, resource=blame.resource)
        merge(rest, None, rest, weight)

    whole = sum(weight for *_, weight in largest)
    records = []
    for at, (during, blame, weight) in enumerate([*largest[:MAX_CAUSES], *merged.values()]):
        if weight > 0:
            record = CauseRecord(
                cause=blame.cause,
                seconds=weight / whole * total_seconds,
                during=during,
                step=blame.step,
                route=blame.route,
                generation=blame.generation,
                root=blame.root,
                stack=blame.location.stack if at < MAX_STACKS else (),
                resource=blame.resource,
                **_code_fields(blame.location),
            )
            records.append(record)
    return records

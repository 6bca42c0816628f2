"""What has changed for one model, on a footing that is the same for both sides."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import sqrt
from typing import NamedTuple

from ..model.causes import HOW_TO_DIAGNOSE
from ..model.parts import OUTSIDE_STEPS, QUEUE, Part, is_step, order
from ..model.traffic import Summary
from .side import WAITS_BEFORE_APP, Extent, Side
from .uncertainty import Interval, Sample, interval

CONFIDENCE = 0.99
RISK = (1 - CONFIDENCE) / 2  # On each side of an interval.
STATISTICS = {"mean": None, "p50": 0.5, "p95": 0.95, "p99": 0.99}
RISE, FALL = 1, -1

_RESOLUTION = 0.01  # Of the buckets in which logs are counted. A smaller change is never clear.
_MIN_SECONDS = 1e-6
_FEW_INDEPENDENT_REQUESTS = 30


class Change(NamedTuple):
    """One figure on both sides, in seconds. None is unknown."""

    before: float | None
    after: float | None
    interval: Interval
    direction: int
    """`RISE` or `FALL` if the change is clear, and else 0."""
    may_be_moved_wait: bool = False
    """Whether it would be clear, but may only be a wait that has moved into or out of sight."""

    @property
    def seconds(self) -> float | None:
        return None if self.before is None or self.after is None else self.after - self.before

    @property
    def relative(self) -> float | None:
        return self.seconds / self.before if self.before and self.seconds is not None else None


@dataclass(frozen=True)
class Pair:
    """The same times on both sides.

    Attributes:
        moved_wait: The direction in which a change proves nothing, or 0.
    """

    before: Sample
    after: Sample
    moved_wait: int = 0

    def change(self, quantile: float | None = None, risk: float = RISK) -> Change:
        bounds = interval(self.before, self.after, quantile, risk)
        direction = RISE if bounds.low > 0 else FALL if bounds.high < 0 else 0
        change = Change(self.before.value(quantile), self.after.value(quantile), bounds, direction)
        least = max(_RESOLUTION * (change.before or 0.0), _MIN_SECONDS)
        if change.seconds is not None and abs(change.seconds) < least:
            return change._replace(direction=0)
        if direction and direction == self.moved_wait:
            return change._replace(direction=0, may_be_moved_wait=True)
        return change


class Comparison:
    """One model, before and after.

    Attributes:
        extent: How much of a request both sides cover.
        moved_wait: `RISE` if a blocked loop was freed, which brings a wait into the app and its
            steps, `FALL` for the reverse, and else 0.
        sees_moved_wait: Whether the totals include that wait wherever it is.
    """

    def __init__(self, before: Summary, after: Summary, moved_wait: int = 0) -> None:
        self.before, self.after = self.sides = Side(before), Side(after)
        self.extent = self._common_extent()
        self.moved_wait = moved_wait
        self.sees_moved_wait = self.extent is Extent.TOTAL and all(
            any(part in side.rows for part in WAITS_BEFORE_APP) for side in self.sides
        )
        samples = (side.whole(self.extent) for side in self.sides)
        self.whole = Pair(next(samples), next(samples), 0 if self.sees_moved_wait else moved_wait)

    def _common_extent(self) -> Extent:
        before, after = self.sides
        if before.total_name != after.total_name:
            return Extent.IN_STEPS if before.has_steps and after.has_steps else Extent.IN_APP
        if before.total_name == Extent.IN_STEPS.value:
            return Extent.IN_STEPS
        if any((part in before.rows) != (part in after.rows) for part in WAITS_BEFORE_APP):
            return Extent.IN_APP
        return Extent.TOTAL

    def title(self) -> str:
        before, after = (side.summary.title() for side in self.sides)
        return before if before == after else f"{before} → {after}"

    @cached_property
    def totals(self) -> dict[str, Change]:
        """The change of each of `STATISTICS` that a side has."""
        has_quantiles = self.whole.before.buckets and self.whole.after.buckets
        return {
            name: self.whole.change(quantile)
            for name, quantile in STATISTICS.items()
            if quantile is None or has_quantiles
        }

    @cached_property
    def parts(self) -> dict[Part, Change]:
        """The change of what each part adds to the mean request."""
        return {part: self.added_time(part).change() for part in self._common_parts}

    @cached_property
    def _common_parts(self) -> list[Part]:
        """The parts of either side, less those of which one source would not tell."""
        common = []
        for part in sorted(self.before.rows | self.after.rows, key=order):
            if self.extent is Extent.IN_STEPS and not is_step(part):
                continue
            if self.extent is Extent.IN_APP and part in WAITS_BEFORE_APP:
                continue
            is_in_both = all(part in side.rows for side in self.sides)
            if is_in_both or (self._is_one_kind and part is not OUTSIDE_STEPS) or part is QUEUE:
                common.append(part)
        return common

    @property
    def _is_one_kind(self) -> bool:
        return self.before.summary.source == self.after.summary.source

    @property
    def _has_shares(self) -> bool:
        return self.before.has_shares and self.after.has_shares

    def added_time(self, part: Part) -> Pair:
        """Return what a part adds to each request."""
        samples = []
        for side in self.sides:
            sample = side.added_time(part, nested=not self._has_shares)
            if part is OUTSIDE_STEPS:  # It takes in what only one source tells apart.
                apart = side.rows.keys() - {*self._common_parts, *WAITS_BEFORE_APP}
                sample = replace(sample, mean=sample.mean + side.seconds(*apart))
            samples.append(sample)
        return Pair(samples[0], samples[1], self._moved_wait_in(part))

    def durations(self, part: Part) -> Pair | None:
        """Return a part's durations, if both sides have them and mean the same by them."""
        if not all(part in side.rows for side in self.sides):
            return None
        if not self._is_one_kind and part is OUTSIDE_STEPS:
            return None
        if self.before.is_scrape != self.after.is_scrape and is_step(part):
            # A log adds up a request's runs of a step, and a scrape does not.
            runs = ((side.rows[part].count or 0) / (side.requests or 1) for side in self.sides)
            if max(runs) > 1.05:
                return None
        before, after = (side.durations(part) for side in self.sides)
        return Pair(before, after, self._moved_wait_in(part))

    def _moved_wait_in(self, part: Part) -> int:
        return 0 if part in WAITS_BEFORE_APP else self.moved_wait

    @cached_property
    def causes(self) -> dict[str, Change]:
        """The change of what each cause adds to the mean request, if both sides know causes."""
        if not (self.before.causes and self.after.causes):
            return {}
        names = self.before.causes | self.after.causes
        changes = {name: self.cause(name).change() for name in names}
        return dict(sorted(changes.items(), key=lambda each: -abs(each[1].seconds or 0.0)))

    def cause(self, name: str) -> Pair:
        return Pair(self.before.cause(name), self.after.cause(name))

    def failure_shares(self) -> tuple[float, float] | None:
        """Return the shares of requests that did not end well, if they clearly differ."""
        before, after = (side.summary.outcomes for side in self.sides)
        if not (before and after):
            return None
        counts = [sum(each.values()) or 1 for each in (before, after)]
        first, second = 1 - before.get("ok", 0) / counts[0], 1 - after.get("ok", 0) / counts[1]
        pooled = (first * counts[0] + second * counts[1]) / sum(counts)
        error = sqrt(pooled * (1 - pooled) * (1 / counts[0] + 1 / counts[1]))
        return (first, second) if abs(second - first) > 2.6 * error else None  # 99% sure.

    def notes(self) -> list[str]:
        """Return what the reader must know of how the two sides were made comparable."""
        notes = []
        if self.extent is Extent.IN_STEPS:
            notes.append("A source times only its steps, so only the time in steps is compared.")
        elif self.before.total_name != self.after.total_name:
            notes.append(
                f"The sources do not time the same: '{self.before.total_name}' is compared with "
                f"'{self.after.total_name}', because one of them has no steps."
            )
        elif self.extent is Extent.IN_APP:
            notes.append("Only one side has a wait before the app, so neither total includes any.")
        if self.moved_wait and self.sees_moved_wait:
            notes.append(
                f"A blocked event loop kept requests outside the app {self.blocked_side}. On the "
                "other side that wait falls inside steps. The totals include it on both."
            )
        wholes = [
            ("before", self.before, self.whole.before),
            ("after", self.after, self.whole.after),
        ]
        for name, side, sample in wholes:
            worth = sample.count / sample.dependence
            if not side.is_scrape and sample.dependence > 5 and worth < _FEW_INDEPENDENT_REQUESTS:
                notes.append(
                    f"Times swing slowly on the {name} side, so its requests tell only as much as "
                    f"about {max(worth, 2):.0f} independent ones. A longer or steadier run would "
                    "narrow the intervals."
                )
        if not self._has_shares and self.parts:
            notes.append("Steps overlap, so each counts with the steps inside it.")
        if apart := [part for part in self._parts_of_one_side() if is_step(part)]:
            names = ", ".join(map(str, apart[:5])) + ", ..." * (len(apart) > 5)
            notes.append(f"Left out, because only one of the sources has them: {names}.")
        if bool(self.before.causes) != bool(self.after.causes):
            notes.append(f"To compare causes, {HOW_TO_DIAGNOSE}, on both sides.")
        if self.totals["mean"].direction and not all(map(_tells_of_loop, self.sides)):
            notes.append(
                "A source does not show the event loop. If only one side blocks it, that side's "
                "requests also waited unseen, and only seem faster."
            )
        for _, side, sample in wholes:
            if side.is_scrape and not sample.buckets and side.summary.total:
                notes.append("A source has only means. Times are taken to vary by as much.")
        return list(dict.fromkeys(notes))

    @property
    def blocked_side(self) -> str:
        return "before" if self.moved_wait == RISE else "after"

    def _parts_of_one_side(self) -> list[Part]:
        return [part for part in self.before.rows | self.after.rows if part not in self.parts]


def _tells_of_loop(side: Side) -> bool:
    """Tell whether a blocked loop would show, or would not matter, as behind TorchServe's queue."""
    summary = side.summary
    if summary.evidence is None:
        return side.total_name == "total"
    return summary.history is None or summary.history.has_loop_lag

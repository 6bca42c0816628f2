"""What has changed for one model, on a footing that is the same for both sides."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ..model.causes import CauseSite
from ..model.notes import Caveat, Note, without_repeats
from ..model.parts import OUTSIDE_STEPS, QUEUE, WAITS_BEFORE_APP, Part, is_step, order
from ..model.table import FAILURES
from ..model.times import QUANTILES
from ..model.traffic import Extent, Traffic
from .functions import FunctionKey, FunctionMatcher, representative_site
from .proportions import difference_bounds, proportion
from .side import Side, shows_loop_wait
from .throughput import have_same_clients, mean_by_rate
from .uncertainty import ChangeInterval, SampleStatistics, interval

CONFIDENCE = 0.99
ALPHA = (1 - CONFIDENCE) / 2  # The significance level of each end of an interval.
STATISTICS = {"mean": None, **QUANTILES}
RISE, FALL = 1, -1

_MIN_RELATIVE_CHANGE, _MIN_SECONDS = 0.01, 1e-6  # A smaller change is never called clear.
_MIN_FUNCTION_SHARE = 0.005  # Of the mean request. A function with less is not compared.
_MAX_FUNCTIONS = 30  # Those whose time differs most.
_MIN_STANDARD_ERRORS = 3  # A mean that rests on n samples is about √n standard errors above zero.
# A log with a longer autocorrelation time, and fewer effective requests, gets a note.
_LONG_AUTOCORRELATION_TIME, _FEW_EFFECTIVE_REQUESTS = 5, 30


class Change(NamedTuple):
    """One figure on both sides, in seconds. None is unknown."""

    before: float | None
    after: float | None
    interval: ChangeInterval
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


class FunctionChange(NamedTuple):
    """What one function adds to the mean request, on both sides."""

    key: FunctionKey
    site: CauseSite
    change: Change

    @property
    def status(self) -> str | None:
        """Whether it is "new" or "gone". Short of a clear change, samples may have missed it."""
        if not self.change.direction:
            return None
        return "new" if not self.change.before else "gone" if not self.change.after else None


class RateChange(NamedTuple):
    """Requests a second on both sides."""

    before: float
    after: float
    interval: tuple[float, float]
    """What the change can be, as a fraction of the earlier rate."""
    clients: float | None
    """Their number, if it was fixed and the same on both sides. Else the rate is only the load."""
    mean_direction: int
    """That of the mean time."""

    @property
    def relative(self) -> float:
        return self.after / self.before - 1

    @property
    def direction(self) -> int:
        """`RISE` or `FALL` if the change is clear, and else 0."""
        if abs(self.relative) < _MIN_RELATIVE_CHANGE:
            return 0
        return RISE if self.interval[0] > 0 else FALL if self.interval[1] < 0 else 0

    @property
    def speed_direction(self) -> int:
        """`direction`, if it shows the server's speed, and else 0.

        Evenly paced load keeps the number of open requests steady too, so the mean has to agree.
        """
        return self.direction if self.clients and self.direction == -self.mean_direction else 0


@dataclass(frozen=True)
class SamplePair:
    """The same times on both sides.

    Attributes:
        moved_wait: The direction in which a change proves nothing, or 0.
        by_rate: With a fixed number of clients, the same two means as the rates bound them.
    """

    before: SampleStatistics
    after: SampleStatistics
    moved_wait: int = 0
    by_rate: tuple[SampleStatistics, SampleStatistics] | None = None

    @property
    def has_quantiles(self) -> bool:
        return bool(self.before.ranks and self.after.ranks)

    def change(self, quantile: float | None = None, alpha: float = ALPHA) -> Change:
        bounds = interval(self.before, self.after, quantile, alpha)
        if self.by_rate and quantile is None:
            by_rate = interval(*self.by_rate, None, alpha)
            bounds = min(bounds, by_rate, key=lambda each: each.high - each.low)
        direction = RISE if bounds.low > 0 else FALL if bounds.high < 0 else 0
        change = Change(self.before.value(quantile), self.after.value(quantile), bounds, direction)
        smallest = max(_MIN_RELATIVE_CHANGE * (change.before or 0.0), _MIN_SECONDS)
        if change.seconds is not None and abs(change.seconds) < smallest:
            return change._replace(direction=0)
        if direction and direction == self.moved_wait:
            return change._replace(direction=0, may_be_moved_wait=True)
        return change

    def changes(self) -> dict[str, Change]:
        """Return the change of each of `STATISTICS` that both sides have."""
        return {
            name: self.change(quantile)
            for name, quantile in STATISTICS.items()
            if quantile is None or self.has_quantiles
        }


class Comparison:
    """One model, before and after.

    Attributes:
        extent: How much of a request both sides cover.
        moved_wait: `RISE` if a blocked loop was freed, which brings a wait into the app and its
            steps, `FALL` for the reverse, and else 0.
        sees_moved_wait: Whether the totals include that wait wherever it is.
    """

    def __init__(self, before: Traffic, after: Traffic, moved_wait: int = 0) -> None:
        self.before, self.after = self.sides = Side(before), Side(after)
        self.extent = self._common_extent()
        self.moved_wait = moved_wait
        self.sees_moved_wait = self.extent is Extent.TOTAL and all(
            any(part in side.parts for part in WAITS_BEFORE_APP) for side in self.sides
        )
        self.whole = self._whole()
        self._is_one_format = before.source.name == after.source.name
        self._has_shares = self.before.has_shares and self.after.has_shares

    def _whole(self) -> SamplePair:
        before, after = (side.whole(self.extent) for side in self.sides)
        whole = SamplePair(before, after, 0 if self.sees_moved_wait else self.moved_wait)
        first, second = (side.throughput for side in self.sides)
        covers_all = all(self.extent in (Extent.TOTAL, side.source.extent) for side in self.sides)
        if not (covers_all and first and second and have_same_clients(first, second)):
            return whole
        by_rate = mean_by_rate(before.mean, first, second), mean_by_rate(after.mean, second, first)
        return replace(whole, by_rate=by_rate)

    def _common_extent(self) -> Extent:
        before, after = self.sides
        if before.source.extent != after.source.extent:
            return Extent.IN_STEPS if before.has_steps and after.has_steps else Extent.IN_APP
        if before.source.extent is Extent.IN_STEPS:
            return Extent.IN_STEPS
        if any((part in before.parts) != (part in after.parts) for part in WAITS_BEFORE_APP):
            return Extent.IN_APP
        return Extent.TOTAL

    @property
    def blocked_side(self) -> str:
        return "before" if self.moved_wait == RISE else "after"

    @property
    def causes_show_moved_wait(self) -> bool:
        """Whether the causes show that only one side's loop is blocked. Else that is inferred."""
        return bool(self.moved_wait) and all(shows_loop_wait(side.traffic) for side in self.sides)

    @cached_property
    def rate(self) -> RateChange | None:
        """The change in requests a second, if both sides are logs with times."""
        before, after = (side.throughput for side in self.sides)
        if not (before and after):
            return None
        # The rate is the inverse of the gap between requests, so the sides swap.
        bounds = interval(after.gaps, before.gaps, None, ALPHA)
        clients = max(before.open_requests, after.open_requests) if self.whole.by_rate else None
        rates = before.requests_per_second, after.requests_per_second
        return RateChange(*rates, bounds[2:], clients, self.totals["mean"].direction)

    @cached_property
    def totals(self) -> dict[str, Change]:
        return self.whole.changes()

    @cached_property
    def parts(self) -> dict[Part, Change]:
        """The change of what each part adds to the mean request."""
        return {part: self.added_time(part).change() for part in self._common_parts}

    @cached_property
    def _common_parts(self) -> list[Part]:
        """The parts of either side, less those of which one source would not tell."""
        common = []
        for part in sorted(self.before.parts | self.after.parts, key=order):
            if self.extent is Extent.IN_STEPS and not is_step(part):
                continue
            if self.extent is Extent.IN_APP and part in WAITS_BEFORE_APP:
                continue
            is_in_both = all(part in side.parts for side in self.sides)
            if is_in_both or (self._is_one_format and part is not OUTSIDE_STEPS) or part is QUEUE:
                common.append(part)
        return common

    def added_time(self, part: Part) -> SamplePair:
        """Return what a part adds to each request."""

        def of(side: Side) -> SampleStatistics:
            times = side.added_time(part, nested=not self._has_shares)
            if part is not OUTSIDE_STEPS:
                return times
            # It takes in the parts that only one source tells apart.
            apart = side.parts.keys() - {*self._common_parts, *WAITS_BEFORE_APP}
            return replace(times, mean=times.mean + side.seconds(*apart))

        return SamplePair(of(self.before), of(self.after), self._moved_wait_in(part))

    def durations(self, part: Part) -> SamplePair | None:
        """Return a part's durations, if both sides have them and mean the same by them."""
        if not all(part in side.parts for side in self.sides):
            return None
        if not self._is_one_format and part is OUTSIDE_STEPS:
            return None
        if self.before.source.lists_requests != self.after.source.lists_requests and is_step(part):
            # A log adds up a request's runs of a step, and a scrape does not.
            runs_per_request = (side.parts[part].runs / (side.requests or 1) for side in self.sides)
            if max(runs_per_request) > 1.05:
                return None
        before, after = (side.durations(part) for side in self.sides)
        return SamplePair(before, after, self._moved_wait_in(part))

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

    def cause(self, name: str) -> SamplePair:
        return SamplePair(self.before.cause(name), self.after.cause(name))

    def site_of(self, cause: str) -> CauseSite:
        """Return the code behind the change in one of `causes`."""
        assert self.matcher
        direction = FALL if (self.causes[cause].seconds or 0.0) < 0 else RISE
        return self.matcher.changed_site(cause, direction)

    @cached_property
    def matcher(self) -> FunctionMatcher | None:
        before, after = (side.traffic.causes for side in self.sides)
        return FunctionMatcher(before.mean, after.mean) if before and after else None

    @cached_property
    def functions(self) -> list[FunctionChange]:
        """The change of what each function adds to the mean request, largest first."""
        if not (self.matcher and all(side.names_functions for side in self.sides)):
            return []
        smallest = _MIN_FUNCTION_SHARE * max(self.whole.before.mean, self.whole.after.mean)
        functions = [
            (key, before, after)
            for key, (before, after) in self.matcher.functions().items()
            if max(before.total, after.total) >= smallest
        ]
        functions.sort(key=lambda each: -abs(each[2].total - each[1].total))
        del functions[_MAX_FUNCTIONS:]
        changes = []
        for key, before, after in functions:
            pair = SamplePair(self.before.sites(before.by_site), self.after.sites(after.by_site))
            # Bonferroni's correction: each function is another chance of a false finding.
            direction = pair.change(alpha=ALPHA / len(functions)).direction
            if not (direction or _is_well_sampled(pair.before) or _is_well_sampled(pair.after)):
                continue
            site = representative_site(before, after, RISE if after.total >= before.total else FALL)
            changes.append(FunctionChange(key, site, pair.change()._replace(direction=direction)))
        return changes

    def failure_shares(self) -> tuple[float, float] | None:
        """Return the shares of requests that failed, if they clearly differ."""
        before, after = (proportion(side.traffic, FAILURES) for side in self.sides)
        if not (before and after):
            return None
        low, high = difference_bounds(before, after, ALPHA)
        return (before.share, after.share) if low > 0 or high < 0 else None

    def notes(self) -> list[Note]:
        """Return what the reader must know of how the two sides were made comparable."""
        notes = []
        sources = before, after = [side.source for side in self.sides]
        if self.extent is Extent.IN_STEPS:
            notes.append(Caveat.ONLY_STEPS_COMPARED())
        elif before.extent != after.extent:
            notes.append(
                Caveat.DIFFERENT_EXTENTS(before=before.extent.value, after=after.extent.value)
            )
        elif self.extent is Extent.IN_APP:
            notes.append(Caveat.WAITS_LEFT_OUT())
        if self.causes_show_moved_wait:
            notes.append(Caveat.WAIT_MOVED(side=self.blocked_side))
        wholes = {"before": self.whole.before, "after": self.whole.after}
        for source, (name, times) in zip(sources, wholes.items(), strict=True):
            swings = (
                source.lists_requests and times.autocorrelation.time > _LONG_AUTOCORRELATION_TIME
            )
            if swings and times.effective_count < _FEW_EFFECTIVE_REQUESTS:
                notes.append(Caveat.SLOW_SWINGS(side=name, requests=max(times.effective_count, 2)))
        if not self._has_shares and self.parts:
            notes.append(Caveat.STEPS_OVERLAP())
        all_parts = self.before.parts | self.after.parts
        if steps := [part for part in all_parts if is_step(part) and part not in self.parts]:
            notes.append(Caveat.STEPS_OF_ONE_SIDE(steps=steps))
        if bool(self.before.causes) != bool(self.after.causes):
            notes.append(Caveat.CAUSES_ON_ONE_SIDE())
        hides_waits = any(not (each.shows_loop_lag or each.has_own_frontend) for each in sources)
        if self.totals["mean"].direction and hides_waits:
            notes.append(Caveat.LOOP_NOT_SHOWN())
        for side, times in zip(self.sides, wholes.values(), strict=True):
            if not side.source.lists_requests and not times.ranks and side.traffic.total:
                notes.append(Caveat.ONLY_MEANS())
        return without_repeats(notes)


def _is_well_sampled(times: SampleStatistics) -> bool:
    return times.count * times.mean**2 > _MIN_STANDARD_ERRORS**2 * times.variance

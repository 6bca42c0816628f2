"""Decides whether requests have become slower or faster, and what explains it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from ..model.causes import CauseSite
from ..model.parts import BEFORE_STEPS, QUEUE, WAITS_BEFORE_APP, Part, is_step
from ..model.traffic import MIN_REQUESTS_TO_EXPLAIN_TAIL
from .comparison import FALL, RISE, Comparison, FunctionChange
from .uncertainty import MIN_REQUESTS

_QUEUES = (*WAITS_BEFORE_APP, BEFORE_STEPS, QUEUE)
_NOTABLE_CHANGE = 0.02  # Of the mean request, for a part or a function to be named.
_NOTABLE_SIDE_EFFECT = 0.1  # Of the mean's change, for a wait or a change that goes against it.
_MAX_NAMED_FUNCTIONS = 3
_MAGNIFIABLE_CHANGE = 0.05  # Of the time in steps. A step that grows by less moves no queue.


class Explanation(Enum):
    """Why a comparison has its result."""

    NONE = auto()
    # For "cannot_tell".
    TOO_FEW_REQUESTS = auto()
    HIDDEN_WAIT = auto()
    # For "no_clear_change".
    LOOP_CHANGED = auto()
    PARTS_CHANGED = auto()
    # For a change of the mean or the median.
    ONE_PART = auto()
    STEP_AND_QUEUE = auto()
    LARGEST_OF_SEVERAL = auto()
    NO_CLEAR_PART = auto()
    # For a change of only the higher percentiles.
    PART_IN_TAIL = auto()
    TAIL_UNKNOWN = auto()


@dataclass(frozen=True)
class ChangeVerdict:
    """The answer to "has it changed?"."""

    result: str
    """One of "slower", "faster", "mixed", "no_clear_change" and "cannot_tell"."""
    explanation: Explanation = Explanation.NONE
    changed_parts: Sequence[tuple[Part, float]] = ()
    """The parts that the explanation names, each with its change in seconds."""
    statistics: Sequence[str] = ()
    """Those that show the result. For "mixed", one that fell and one that rose."""
    site: CauseSite | None = None
    """The cause that explains a clear change, and the code in it that changed."""
    functions: Sequence[FunctionChange] = ()
    """Those that have clearly changed, whatever the result."""

    @property
    def part(self) -> Part | None:
        """The part that explains a clear change."""
        return self.changed_parts[0][0] if self.statistics and self.changed_parts else None


def find_change_verdict(comparison: Comparison) -> ChangeVerdict:
    verdict, functions = _verdict(comparison), _changed_functions(comparison)
    if verdict.result == "cannot_tell":
        return verdict
    if verdict.statistics:
        direction = comparison.totals["mean"].direction or comparison.totals["p50"].direction
        verdict = replace(verdict, site=_changed_site(comparison, functions, direction))
    return replace(verdict, functions=functions)


def _verdict(comparison: Comparison) -> ChangeVerdict:
    totals = comparison.totals
    if min(side.requests for side in comparison.sides) < MIN_REQUESTS:
        return ChangeVerdict("cannot_tell", Explanation.TOO_FEW_REQUESTS)
    if any(change.may_be_moved_wait for change in totals.values()):
        return ChangeVerdict("cannot_tell", Explanation.HIDDEN_WAIT)
    rises = [name for name, change in totals.items() if change.direction == RISE]
    falls = [name for name, change in totals.items() if change.direction == FALL]
    if not (changed := rises or falls):
        return _without_clear_change(comparison)

    verdict = ChangeVerdict("slower" if rises else "faster", statistics=changed[:1])
    if rises and falls:
        verdict = ChangeVerdict("mixed", statistics=[falls[0], rises[-1]])
    if not totals["mean"].direction and changed[-1] != "p50":
        return _explained_in_tail(verdict, comparison, RISE if rises else FALL)
    direction = totals["mean"].direction or totals["p50"].direction
    return _explained_by_part(verdict, comparison, direction)


def _without_clear_change(comparison: Comparison) -> ChangeVerdict:
    if comparison.moved_wait and not comparison.sees_moved_wait:
        return ChangeVerdict("cannot_tell", Explanation.HIDDEN_WAIT)
    if comparison.causes_show_moved_wait:
        return ChangeVerdict("no_clear_change", Explanation.LOOP_CHANGED)
    notable = _NOTABLE_CHANGE * comparison.whole.before.mean
    changed = [
        (part, change.seconds)
        for part, change in comparison.parts.items()
        if change.direction and change.seconds and abs(change.seconds) > notable
    ]
    changed.sort(key=lambda each: -abs(each[1]))
    explanation = Explanation.PARTS_CHANGED if changed else Explanation.NONE
    return ChangeVerdict("no_clear_change", explanation, changed[:2])


def _explained_by_part(
    verdict: ChangeVerdict, comparison: Comparison, direction: int
) -> ChangeVerdict:
    if not (parts := comparison.parts):
        return verdict
    # Each part's change, counted as positive if it goes the same way as the total's.
    along = {part: direction * (change.seconds or 0.0) for part, change in parts.items()}
    clear = [p for p, c in parts.items() if along[p] > 0 and (c.direction or c.may_be_moved_wait)]
    largest = max(along, key=along.__getitem__)

    def explained(explanation: Explanation, *named: Part) -> ChangeVerdict:
        changed_parts = [(part, direction * along[part]) for part in named]
        return replace(verdict, explanation=explanation, changed_parts=changed_parts)

    step = max(filter(is_step, clear), key=along.__getitem__, default=None)
    in_steps = sum(change.before or 0.0 for part, change in parts.items() if is_step(part))
    queue_changed_most = largest in _QUEUES and not comparison.moved_wait
    if step is not None and queue_changed_most and along[step] >= _MAGNIFIABLE_CHANGE * in_steps:
        return explained(Explanation.STEP_AND_QUEUE, step, largest)
    if largest not in clear:
        return explained(Explanation.NO_CLEAR_PART)
    if along[largest] < abs(comparison.totals["mean"].seconds or 0.0) / 2:
        return explained(Explanation.LARGEST_OF_SEVERAL, largest)
    return explained(Explanation.ONE_PART, largest)


def _changed_functions(comparison: Comparison) -> list[FunctionChange]:
    """Return the largest clear changes. Waits come last, since they follow from the others."""
    before, after = comparison.whole.before.mean, comparison.whole.after.mean

    def is_notable(function: FunctionChange) -> bool:
        seconds, least = function.change.seconds or 0.0, _NOTABLE_CHANGE * min(before, after)
        if function.key.wait or seconds * (after - before) < 0:
            least = max(least, _NOTABLE_SIDE_EFFECT * abs(after - before))
        return abs(seconds) > least

    def movement(function: FunctionChange) -> object:
        return function.key.name, function.key.file, function.change.direction

    clear = [each for each in comparison.functions if each.change.direction]
    waits = [each for each in clear if each.key.wait and is_notable(each)]
    # Behind a long queue, a function's own time is a small part of the total that it decides.
    moved_queues = set(map(movement, waits))
    own = [
        each
        for each in clear
        if not each.key.wait and (is_notable(each) or movement(each) in moved_queues)
    ]
    return (own + waits)[:_MAX_NAMED_FUNCTIONS]


def _changed_site(
    comparison: Comparison, functions: Sequence[FunctionChange], direction: int
) -> CauseSite | None:
    """Return the code that changed most in the cause that changed most, if either is clear."""
    if not direction:
        return None
    causes = comparison.causes
    cause = max(causes, key=lambda each: direction * (causes[each].seconds or 0.0), default=None)
    if cause and causes[cause].direction == direction:
        return comparison.site_of(cause)
    return next((each.site for each in functions if each.change.direction == direction), None)


def _explained_in_tail(
    verdict: ChangeVerdict, comparison: Comparison, direction: int
) -> ChangeVerdict:
    before, after = (side.traffic.tail for side in comparison.sides)
    if (
        not (before and after)
        or min(before.requests, after.requests) < MIN_REQUESTS_TO_EXPLAIN_TAIL
    ):
        return replace(verdict, explanation=Explanation.TAIL_UNKNOWN)
    changes = {
        part: after.parts.get(part, (0.0, 0.0))[1] - before.parts.get(part, (0.0, 0.0))[1]
        for part in comparison.parts
    }
    part = max(changes, key=lambda each: direction * changes[each], default=None)
    if part is None or direction * changes[part] <= 0:
        return verdict
    changed_parts = [(part, changes[part])]
    return replace(verdict, explanation=Explanation.PART_IN_TAIL, changed_parts=changed_parts)

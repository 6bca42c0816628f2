"""Finds the part that takes most of a request's time."""

from enum import Enum, auto
from typing import NamedTuple

from ..model.parts import OUTSIDE_STEPS, Part, is_step
from ..model.traffic import PartTimes, Traffic
from .verdict import Verdict

# The waits that lengthen whichever step they fall in.
_HIDDEN_WAITS = ("event_loop", "thread_pool", "gc", "gil", "cpu_wait")


class BottleneckKind(Enum):
    LARGEST_SHARE = auto()
    HOLDS_LOOP = auto()
    # A part is the longest, but other time inside it may be why.
    LONGEST_WITH_NESTED_STEPS = auto()
    LONGEST_WITH_WAITS = auto()
    # No part is named.
    HIDDEN_BY_LOOP = auto()
    NO_STEPS = auto()
    NOTHING_TIMED = auto()


class Bottleneck(NamedTuple):
    kind: BottleneckKind
    figures: PartTimes | None = None

    @property
    def part(self) -> Part | None:
        return self.figures.part if self.figures else None


def find_bottleneck(traffic: Traffic, verdict: Verdict) -> Bottleneck:
    """Return the part with most self time. If the loop was held, only the step that held it."""
    has_steps = any(is_step(each.part) for each in traffic.parts)
    if verdict.alarm and verdict.culprit and verdict.cause == "event_loop":
        step = verdict.culprit.site.step
        if holder := next((each for each in traffic.parts if each.part == step), None):
            return Bottleneck(BottleneckKind.HOLDS_LOOP, holder)
        return Bottleneck(BottleneckKind.HIDDEN_BY_LOOP if has_steps else BottleneckKind.NO_STEPS)
    longest = max(traffic.parts, key=lambda each: each.self_time or 0.0, default=None)
    if not (longest and longest.self_time):
        return Bottleneck(BottleneckKind.NOTHING_TIMED)
    if longest.part is OUTSIDE_STEPS and not has_steps:
        return Bottleneck(BottleneckKind.NO_STEPS)
    if longest.share is None:
        return Bottleneck(BottleneckKind.LONGEST_WITH_NESTED_STEPS, longest)
    if verdict.alarm and verdict.cause in _HIDDEN_WAITS:
        return Bottleneck(BottleneckKind.LONGEST_WITH_WAITS, longest)
    return Bottleneck(BottleneckKind.LARGEST_SHARE, longest)

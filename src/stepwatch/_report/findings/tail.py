"""Finds what the slowest requests have more of than typical ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from ..model.causes import (
    OWN_WORK,
    UNKNOWN,
    CauseBreakdown,
    CauseShare,
    CauseSite,
    Culprit,
    is_material,
)
from ..model.parts import Part
from ..model.traffic import MIN_REQUESTS_TO_EXPLAIN_TAIL, LoopEvidence, Tail, Traffic, is_a_tail
from .sizes import SizeEffect, find_size_effect

_MATERIAL_TAIL_SECONDS = 0.025


class TailKind(Enum):
    NO_TAIL = auto()
    TOO_FEW_REQUESTS = auto()
    # With diagnosis.
    TOO_FEW_SAMPLES = auto()
    SMALL_CAUSE = auto()
    """It adds too little to be worth advice."""
    BEHIND_LARGE_REQUESTS = auto()
    """The advice on sizes replaces that on the cause."""
    CAUSE = auto()
    # Without it.
    HELD_LOOP = auto()
    ONLY_PART = auto()


@dataclass(frozen=True)
class TailVerdict:
    """The answer to "why are the slowest requests slow?"."""

    kind: TailKind
    tail: Tail
    """The times that it rests on. Those of diagnosis leave out the warm-up, and have no parts."""
    part: Part | None = None
    """The part that grows the most."""
    size: SizeEffect | None = None
    culprit: Culprit | None = None
    share: float | None = None
    """The cause's share of what the slowest requests add."""
    alarm: bool = False
    causes: Sequence[CauseShare] = ()
    """What the slowest requests add, by cause."""

    @property
    def may_be_held_up(self) -> bool:
        """Whether a wait holds the slowest requests up, or the data cannot rule that out."""
        cannot_tell = self.kind in (TailKind.TOO_FEW_REQUESTS, TailKind.TOO_FEW_SAMPLES)
        added = self.tail.slowest - self.tail.typical
        return self.alarm or (cannot_tell and _is_material_to_tail(added, self.tail.typical))


def find_tail_verdict(traffic: Traffic) -> TailVerdict | None:
    if (tail := traffic.tail) is None:
        return None
    verdict = TailVerdict(TailKind.NO_TAIL, tail)
    if (part := tail.growing_part) is not None:
        verdict = TailVerdict(TailKind.ONLY_PART, tail, part, find_size_effect(traffic))
    if tail.requests - traffic.warm_up_requests < MIN_REQUESTS_TO_EXPLAIN_TAIL:
        # A value is still named, because its significance test rests on all requests.
        kind = TailKind.NO_TAIL if part is None else TailKind.TOO_FEW_REQUESTS
        return TailVerdict(kind, tail, size=verdict.size)
    if traffic.causes and traffic.causes.typical_and_slowest:
        tail = replace(tail, leaves_out_warm_up=traffic.warm_up_requests > 0)
        return _with_cause(replace(verdict, tail=tail), *traffic.causes.typical_and_slowest)
    return _with_loop_lag(verdict, traffic.loop) if traffic.loop and part is not None else verdict


def _with_cause(
    verdict: TailVerdict, typical: CauseBreakdown, slowest: CauseBreakdown
) -> TailVerdict:
    growth = slowest.growth_over(typical)
    tail = replace(verdict.tail, typical=typical.total, slowest=slowest.total, parts={})
    verdict = replace(verdict, tail=tail, causes=growth.shares())
    if not is_a_tail(typical.total, slowest.total):
        return replace(verdict, kind=TailKind.NO_TAIL)
    (cause, *_), seconds, share = verdict.causes[0]
    # Unknown time in typical requests may be of any cause, so the growth must be larger than it.
    if cause == UNKNOWN or seconds < typical.seconds(UNKNOWN):
        return replace(verdict, kind=TailKind.TOO_FEW_SAMPLES)
    small_ones_wait = verdict.size and verdict.size.small_seconds
    if seconds < _MATERIAL_TAIL_SECONDS:
        kind = TailKind.SMALL_CAUSE
    elif small_ones_wait and cause in ("queue", "server_queue", *OWN_WORK):
        kind = TailKind.BEHIND_LARGE_REQUESTS
    else:
        kind = TailKind.CAUSE
    alarm = cause not in OWN_WORK and _is_material_to_tail(seconds, typical.total)
    return replace(verdict, kind=kind, culprit=growth.culprit(cause), share=share, alarm=alarm)


def _with_loop_lag(verdict: TailVerdict, loop: LoopEvidence) -> TailVerdict:
    matters = loop.was_held or _is_material_to_tail(loop.tail_lag, verdict.tail.typical)
    if not (matters and is_material(loop.tail_lag, loop.tail_growth)):
        return verdict
    culprit = Culprit(CauseSite("event_loop"), dominates=False)
    share = loop.tail_lag / max(loop.tail_growth, loop.tail_lag)
    return replace(verdict, kind=TailKind.HELD_LOOP, culprit=culprit, share=share, alarm=True)


def _is_material_to_tail(added: float, typical: float) -> bool:
    return added >= max(_MATERIAL_TAIL_SECONDS, typical / 2)

from typing import NamedTuple

from ..model.limit import LatencyTarget
from ..model.traffic import Traffic
from .bottleneck import Bottleneck, find_bottleneck
from .capacity import Capacity, capacity_of
from .fixes import Fix, find_fixes
from .tail import TailVerdict, find_tail_verdict
from .verdict import Verdict, find_verdict


class Findings(NamedTuple):
    """What every output of the report says of one model."""

    traffic: Traffic
    verdict: Verdict
    bottleneck: Bottleneck
    tail: TailVerdict | None
    capacity: Capacity | None
    fixes: list[Fix]
    """For the verdict's wait if it raises an alarm, else for the tail's, else for the capacity."""


def examine(traffic: Traffic, target: LatencyTarget | None = None) -> Findings:
    verdict, tail = find_verdict(traffic), find_tail_verdict(traffic)
    capacity = capacity_of(traffic, target)
    problem = next((each.culprit for each in (verdict, tail) if each and each.alarm), None)
    overhead = verdict.overhead and verdict.overhead[0]
    fixes = find_fixes(traffic, capacity, problem, overhead) if verdict.culprit else []
    return Findings(traffic, verdict, find_bottleneck(traffic, verdict), tail, capacity, fixes)

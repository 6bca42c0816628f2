"""Pure functions that judge one model's traffic. They return data, and no sentences."""

from typing import NamedTuple

from ..model.traffic import Traffic
from .bottleneck import Bottleneck, find_bottleneck
from .tail import TailVerdict, find_tail_verdict
from .verdict import Verdict, find_verdict


class Findings(NamedTuple):
    """What every output of the report says of one model."""

    traffic: Traffic
    verdict: Verdict
    bottleneck: Bottleneck
    tail: TailVerdict | None


def examine(traffic: Traffic) -> Findings:
    verdict = find_verdict(traffic)
    return Findings(traffic, verdict, find_bottleneck(traffic, verdict), find_tail_verdict(traffic))

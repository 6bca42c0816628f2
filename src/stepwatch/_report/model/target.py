"""A latency target of `--target`, and its syntax."""

import re
from argparse import ArgumentTypeError
from typing import NamedTuple

_TARGET = re.compile(
    r"\s*(mean|median|p\d\d?(?:\.\d)?)\s*<=?\s*(\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})\s*(m?s)\s*",
    re.IGNORECASE,
)


class LatencyTarget(NamedTuple):
    """A quantile of None is the mean."""

    statistic: str
    quantile: float | None
    seconds: float


def parse_target(text: str) -> LatencyTarget:
    """Read a target such as p95<200ms, for argparse."""
    if not (found := _TARGET.fullmatch(text)):
        hint = "" if "<" in text else " It needs a <, and quotes, or the shell takes that away."
        raise ArgumentTypeError(
            f"{text[:100]!r} is no target such as 'p95<200ms' or 'mean<1.5s'.{hint}"
        )
    statistic = found[1].lower().replace("median", "p50")
    quantile = None if statistic == "mean" else float(statistic[1:]) / 100
    return LatencyTarget(statistic, quantile, float(found[2]) / (1 if len(found[3]) == 1 else 1000))

"""A limit of `--fail-if` and a target of `--target`, and their syntax."""

import re
from argparse import ArgumentTypeError
from typing import NamedTuple

_SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6}
_NUMBER = r"(?P<number>\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})"
_STATISTIC = r"(?P<statistic>mean|median|p\d{1,2}(?:\.\d{1,4})?)"
_TARGET = re.compile(rf"{_STATISTIC}\s*<=?\s*{_NUMBER}\s*(?P<unit>[muµμ]?s)", re.IGNORECASE)
_LIMIT = re.compile(
    rf"(?:(?P<target>.+?)\s*[.:\s]\s*)??{_STATISTIC}\s*>=?\s*"
    rf"(?P<plus>\+?)\s*{_NUMBER}\s*(?P<unit>%|[muµμ]?s)",
    re.IGNORECASE,
)
_SHARE_LIMIT = re.compile(
    rf"(?P<figure>error|failure)(?:s|[ _-]?rate)?\s*>=?\s*(?P<plus>\+?)\s*{_NUMBER}\s*%",
    re.IGNORECASE,
)
_CAPACITY_LIMIT = re.compile(
    rf"capacity\s*<=?\s*(?P<minus>-?)\s*{_NUMBER}\s*(?P<unit>%|(?:req|requests)?/s|rps|)",
    re.IGNORECASE,
)
_SEVERAL = r">\s*\+?[\d.]+\s*(%|[mu]?s).*(mean|median|p\d).*>"
# For a limit that is not understood, the first pattern that is found gives the hint.
_HINTS = {
    r"^[\w.: -]*$": "Put it in quotes, or the shell takes the > away.",
    r"^['\"“]": "The quotes have become part of it. Leave them out, or on Windows use double ones.",
    r"[<>].*[<>]": "Give each limit its own --fail-if.",
    r"^(error|failure)(s|[ _-]?rate)?\s*[<>]": "Write 'errors>1%', or for a rise, 'errors>+1%'.",
    r"^capacity\s*[<>]": "Write 'capacity<100/s', or for a fall, 'capacity<-10%'.",
    r"<|>\s*-": "A limit says when to fail, so it has > and the most that is allowed.",
    r"^(?!(.*[.:\s])?(mean|median|p\d\d?(\.\d+)?)\s*>).*>": (
        "Just before the > comes mean, median, or a percentile such as p95 or p99.9."
    ),
    r">=?\s*\+?\s*[\d.]+\s*[a-z]*$": "The number needs a unit: %, s, ms or us.",
}


class FailLimit(NamedTuple):
    """One `--fail-if`.

    Attributes:
        target: For a time, a step, another part or a cause. None is the whole request.
        quantile: For a time. None is the mean.
        amount: A fraction if `is_relative`, and else in the figure's unit: seconds, a share of the
            requests, or requests a second. A fall of capacity is negative.
        is_change: Whether it limits the change from before to after, and not the figure itself.
    """

    text: str
    target: str | None
    quantile: float | None
    amount: float
    is_change: bool
    is_relative: bool
    figure: str = "time"
    """One of "time", "error", "failure" and "capacity"."""


def parse_limit(text: str) -> FailLimit:
    """Read a limit such as p95>+5%, errors>1% or capacity<-10%, for argparse."""
    text = text.strip()
    if found := _SHARE_LIMIT.fullmatch(text):
        if (share := float(found["number"]) / 100) >= 1:
            raise ArgumentTypeError(f"{text} could never fail. Give a share under 100%.")
        figure, is_change = found["figure"].lower(), bool(found["plus"])
        return FailLimit(text, None, None, share, is_change, False, figure)
    if found := _CAPACITY_LIMIT.fullmatch(text):
        is_relative = found["unit"] == "%"
        amount = float(found["number"]) / (100 if is_relative else 1)
        if is_relative and not (found["minus"] and amount < 1):
            raise ArgumentTypeError("give a fall of under 100%, as in 'capacity<-10%'.")
        is_change = bool(found["minus"])
        return FailLimit(
            text, None, None, -amount if is_change else amount, is_change, is_relative, "capacity"
        )
    found = _LIMIT.fullmatch(text) if len(text) < 500 else None
    if not found or re.search(_SEVERAL, text, re.IGNORECASE):
        end = text[-100:].lower()
        hint = next((f" {each}" for key, each in _HINTS.items() if re.search(key, end)), "")
        raise ArgumentTypeError(
            f"{text[:100]!r} is no limit such as 'p95>+5%', 'predict.p50>1s' or 'errors>1%'.{hint}"
        )
    _, quantile, amount = _statistic_and_amount(found)
    is_relative = found["unit"] == "%"
    is_change = is_relative or bool(found["plus"])
    return FailLimit(text, found["target"], quantile, amount, is_change, is_relative)


class LatencyTarget(NamedTuple):
    """A quantile of None is the mean."""

    statistic: str
    quantile: float | None
    seconds: float


def parse_target(text: str) -> LatencyTarget:
    """Read a target such as p95<200ms, for argparse."""
    if not (found := _TARGET.fullmatch(text.strip())):
        hint = "" if "<" in text else " It needs a <, and quotes, or the shell takes that away."
        raise ArgumentTypeError(
            f"{text[:100]!r} is no target such as 'p95<200ms' or 'mean<1.5s'.{hint}"
        )
    return LatencyTarget(*_statistic_and_amount(found))


def _statistic_and_amount(found: re.Match[str]) -> tuple[str, float | None, float]:
    """Return the statistic's name, its quantile, and the amount in seconds or as a fraction."""
    statistic = found["statistic"].lower().replace("median", "p50")
    quantile = None if statistic == "mean" else float(statistic[1:]) / 100
    if quantile == 0:
        raise ArgumentTypeError("a percentile must be above 0.")
    scale = _SECONDS_PER_UNIT.get(found["unit"].lower(), 0.01)
    return statistic, quantile, float(found["number"]) * scale

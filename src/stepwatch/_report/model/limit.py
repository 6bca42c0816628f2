"""A limit of `--fail-if`, and its syntax."""

import re
from argparse import ArgumentTypeError
from typing import NamedTuple

_SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6}
_LIMIT = re.compile(
    r"(?:(?P<target>.+?)\s*[.:\s]\s*)??(?P<statistic>mean|median|p\d{1,2}(?:\.\d{1,4})?)\s*>=?\s*"
    r"(?P<plus>\+?)\s*(?P<number>\d{1,9}(?:\.\d{0,9})?|\.\d{1,9})\s*(?P<unit>%|[muµμ]?s)",
    re.IGNORECASE,
)
_SEVERAL = r">\s*\+?[\d.]+\s*(%|[mu]?s).*(mean|median|p\d).*>"
# For a limit that is not understood, the first pattern that is found gives the hint.
_HINTS = {
    r"^[\w.: -]*$": "Put it in quotes, or the shell takes the > away.",
    r"^['\"“]": "The quotes have become part of it. Leave them out, or on Windows use double ones.",
    _SEVERAL: "Give each limit its own --fail-if.",
    r"<|>\s*-": "A limit says when to fail, so it has > and the most that is allowed.",
    r"^(?!(.*[.:\s])?(mean|median|p\d\d?(\.\d+)?)\s*>).*>": (
        "Just before the > comes mean, median, or a percentile such as p95 or p99.9."
    ),
    r">=?\s*\+?\s*[\d.]+\s*[a-z]*$": "The number needs a unit: %, s, ms or us.",
}


class TimeLimit(NamedTuple):
    """One `--fail-if`.

    Attributes:
        target: A step, another part or a cause. None is the whole request.
        quantile: None is the mean.
        amount: A fraction if `is_relative`, and else seconds.
        is_change: Whether it limits the rise from before to after, and not the time itself.
    """

    text: str
    target: str | None
    quantile: float | None
    amount: float
    is_change: bool
    is_relative: bool


def parse_limit(text: str) -> TimeLimit:
    """Read a limit such as p95>+5%, predict.mean>+2ms or p99>1s, for argparse."""
    text = text.strip()
    found = _LIMIT.fullmatch(text) if len(text) < 500 else None
    if not found or re.search(_SEVERAL, text, re.IGNORECASE):
        end = text[-100:].lower()
        hint = next((f" {each}" for key, each in _HINTS.items() if re.search(key, end)), "")
        raise ArgumentTypeError(
            f"{text[:100]!r} is no limit such as 'p95>+5%', 'predict.mean>+2ms' or 'p99>1s'.{hint}"
        )
    statistic, unit = found["statistic"].lower().replace("median", "p50"), found["unit"].lower()
    quantile = None if statistic == "mean" else float(statistic[1:]) / 100
    if quantile == 0:
        raise ArgumentTypeError("a percentile must be above 0.")
    is_relative = unit == "%"
    amount = float(found["number"]) * _SECONDS_PER_UNIT.get(unit, 0.01)
    is_change = is_relative or bool(found["plus"])
    return TimeLimit(text, found["target"], quantile, amount, is_change, is_relative)

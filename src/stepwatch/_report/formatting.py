"""Formats numbers and untrusted text for display."""

from datetime import datetime
from math import floor, log10


def printable(text: str) -> str:
    """Escape the characters that a terminal or a browser would act on or hide."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def milliseconds(seconds: float | None) -> str:
    """Format as milliseconds, with three significant digits and no unit. None gives ""."""
    if seconds is None:
        return ""
    value = seconds * 1000
    decimals = 2 - floor(log10(float(f"{value:.2e}"))) if value > 0 else 0
    return f"{value:,.{min(max(decimals, 0), 3)}f}"


def duration(seconds: float) -> str:
    """Format with a unit, as in "12.5 ms" or "1.50 s"."""
    return f"{milliseconds(seconds)} ms" if seconds < 1 else f"{milliseconds(seconds / 1000)} s"


def percent(share: float | None) -> str:
    """Format a fraction as a whole percentage. None gives ""."""
    if share is None:
        return ""
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def pluralize(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 line" or "1,024 lines"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float) -> str:
    """Format with at least three significant digits, as in "0.125", "12.5" or "1,250"."""
    return f"{value:,.0f}" if 99.5 <= abs(value) < 1e12 else f"{value:.3g}"


def clock_time(at: float) -> str:
    """Format a Unix time as the local time of day."""
    return f"{datetime.fromtimestamp(at):%H:%M:%S}"


def date_and_time(at: float) -> str:
    """Format a Unix time as local time with its zone, in a form that --since takes."""
    return datetime.fromtimestamp(at).astimezone().isoformat(timespec="seconds")

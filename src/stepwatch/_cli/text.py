"""How figures, and other people's text, are written for a reader."""

from math import floor, log10


class Refusal(Exception):
    """Ends the command with one line that names the cause."""


def printable(text: str) -> str:
    """Spell out whatever a terminal or a browser would obey or hide, such as an escape."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def milliseconds(seconds: float | None) -> str:
    """Return three significant digits, down to a microsecond. Empty if unknown."""
    if seconds is None:
        return ""
    value = seconds * 1000
    decimals = 2 - floor(log10(float(f"{value:.2e}"))) if value > 0 else 0
    return f"{value:,.{min(max(decimals, 0), 3)}f}"


def duration(seconds: float) -> str:
    return f"{milliseconds(seconds)} ms" if seconds < 1 else f"{milliseconds(seconds / 1000)} s"


def percent(share: float | None) -> str:
    return "" if share is None else "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

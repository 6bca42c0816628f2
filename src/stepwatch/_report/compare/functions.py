"""Matches the functions of two groups of requests, so that their times can be compared."""

from collections import defaultdict
from typing import NamedTuple

from ..model.causes import OWN_WORK, CauseBreakdown, CauseSite


class FunctionKey(NamedTuple):
    """A function's identity on both sides. It has no line, because any edit moves lines."""

    name: str
    file: str | None
    """None if the name is enough, so that a function can also move to another file."""
    wait: str | None
    """The cause for which requests waited behind the function, or None for its own time."""


class FunctionMatcher:
    """The causes of the mean request on two sides, by function."""

    def __init__(self, before: CauseBreakdown, after: CauseBreakdown) -> None:
        self._sides = before, after
        self._names_in_several_files: set[str | None] = set()
        for side in self._sides:
            files: dict[str | None, str | None] = {}
            for site in side.by_site:
                if files.setdefault(site.function, site.file) != site.file:
                    self._names_in_several_files.add(site.function)

    def key(self, site: CauseSite) -> FunctionKey | None:
        if not site.function:
            return None
        file = site.file if site.function in self._names_in_several_files else None
        return FunctionKey(site.function, file, None if site.cause in OWN_WORK else site.cause)

    def functions(self) -> dict[FunctionKey, tuple[CauseBreakdown, CauseBreakdown]]:
        """Return each function's part of the two sides."""
        groups = self._groups()
        return {key: pair for key, pair in groups.items() if key}

    def changed_site(self, cause: str, direction: int) -> CauseSite:
        """Return the code whose time in a cause has moved furthest: up for 1, and down for -1.

        Where no function is known, as in a scrape, the steps compete instead.
        """
        pairs = list(self._groups(cause).values())
        before, after = max(pairs, key=lambda pair: direction * (pair[1].total - pair[0].total))
        return representative_site(before, after, direction)

    def _groups(
        self, cause: str | None = None
    ) -> dict[FunctionKey | None, tuple[CauseBreakdown, CauseBreakdown]]:
        """Group the sites of one cause, or of all. Those with no function have the key None."""
        groups: defaultdict[FunctionKey | None, tuple[dict[CauseSite, float], ...]]
        groups = defaultdict(lambda: ({}, {}))
        for index, side in enumerate(self._sides):
            for site, seconds in side.by_site.items():
                if seconds > 0 and cause in (None, site.cause):
                    groups[self.key(site)][index][site] = seconds
        return {
            key: (CauseBreakdown(before), CauseBreakdown(after))
            for key, (before, after) in groups.items()
        }


def representative_site(before: CauseBreakdown, after: CauseBreakdown, direction: int) -> CauseSite:
    """Return the site that has moved furthest in a direction, preferring the later side's lines."""

    def movement(site: CauseSite) -> float:
        return direction * (after.by_site.get(site, 0.0) - before.by_site.get(site, 0.0))

    knows_function = any(site.function for site in after.by_site)
    return max([*after.by_site, *(() if knows_function else before.by_site)], key=movement)

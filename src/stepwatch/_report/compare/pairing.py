"""Decides which model of one side is to be compared with which of the other."""

import re
from collections.abc import Callable

from ..errors import CommandError
from ..model.traffic import Summary
from .blocked_loop import moved_wait
from .comparison import Comparison

# How summaries are matched, in turn: by name and version, by name, and by being the only model.
_KEYS: list[Callable[[Summary], object]] = [
    Summary.title,
    lambda summary: summary.model[0] if summary.inference else summary.title(),
    lambda summary: summary.inference or summary.title(),
]


def pair(before: list[Summary], after: list[Summary]) -> tuple[list[Comparison], list[str]]:
    """Return a comparison for each model that both sides have, and warnings on the others."""
    before, after = _once_each(before), _once_each(after)
    moved = moved_wait(before, after)
    comparisons: list[Comparison] = []
    for key in _KEYS:
        if key is _KEYS[-1] and any(each.before.summary.inference for each in comparisons):
            break
        earlier, later = _unique(before, key), _unique(after, key)
        matched = [each for each in earlier if each in later]
        comparisons += [Comparison(earlier[each], later[each], moved) for each in matched]
        before, after = ([s for s in side if key(s) not in matched] for side in (before, after))
    warnings = [
        f"Not compared, because only the {name} side has it: {summary.title()}."
        for name, side in (("before", before), ("after", after))
        for summary in side
    ]
    return comparisons, warnings


def _once_each(summaries: list[Summary]) -> list[Summary]:
    """Drop what has no requests. Of a model that a side has twice, keep the log's summary."""
    chosen: dict[object, Summary] = {}
    for summary in sorted(summaries, key=lambda each: each.history is None):
        if summary.requests and (summary.total or summary.rows):
            route = None if summary.inference else summary.route
            chosen.setdefault((summary.model, summary.group, route), summary)
    return list(chosen.values())


def _unique(summaries: list[Summary], key: Callable[[Summary], object]) -> dict[object, Summary]:
    """Return the summaries by key, without those that share theirs."""
    groups: dict[object, list[Summary]] = {}
    for summary in summaries:
        groups.setdefault(key(summary), []).append(summary)
    return {each: group[0] for each, group in groups.items() if len(group) == 1}


def of_version(summaries: list[Summary], version: str, source_name: str) -> list[Summary]:
    """Return the summaries of one version. Raises CommandError if there is none."""
    if chosen := [each for each in summaries if each.model[1] == version]:
        return chosen
    found = ", ".join(_in_order({each.model[1] for each in summaries})) or "none"
    raise CommandError(f"{source_name} has no version {version}. Its versions: {found}.")


def two_versions(summaries: list[Summary], source_name: str) -> tuple[list[Summary], list[Summary]]:
    """Return the lower and the higher version of each model that has just two."""
    versions: dict[str, set[str]] = {}
    for summary in summaries:
        if summary.requests and summary.model[1]:
            versions.setdefault(summary.model[0], set()).add(summary.model[1])
    several = {name: _in_order(each) for name, each in versions.items() if len(each) > 1}
    if not several:
        raise CommandError(
            f"{source_name} has no model with two versions. Name two sources: BEFORE and AFTER."
        )
    for name, found in several.items():
        # Only numbers show which version is the earlier, and the wrong order would hide a rise.
        if len(found) > 2 or len({re.sub(r"\d+(\.\d+)*", "0", each) for each in found}) > 1:
            raise CommandError(
                f"{name} has the versions {', '.join(found)}. Choose with --versions OLD NEW."
            )
    lower, higher = (
        [s for s in summaries if s.model[0] in several and s.model[1] == several[s.model[0]][index]]
        for index in (0, 1)
    )
    return lower, higher


def _in_order(versions: set[str]) -> list[str]:
    """Sort versions so that 9 comes before 10."""
    return sorted(
        filter(None, versions), key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(20), each)
    )

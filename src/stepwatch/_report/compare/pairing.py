"""Decides which model of one side is to be compared with which of the other."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ..errors import CommandError
from ..model.request import shown_model
from ..model.traffic import Traffic
from .blocked_loop import moved_wait
from .comparison import Comparison

_Key = Callable[[Traffic], object]


def _heading(traffic: Traffic) -> object:
    """Return what the report calls the traffic: its model or else its route, and its version."""
    name, version = shown_model(traffic.model)
    return name or traffic.route or traffic.inference, version


# How models are matched, in turn: by name and version, by name, and by being the only model.
_KEYS: list[_Key] = [
    _heading,
    lambda traffic: traffic.model[0] if traffic.inference else _heading(traffic),
    lambda traffic: traffic.inference or _heading(traffic),
]


class Pairing(NamedTuple):
    comparisons: list[Comparison]
    only_before: list[Traffic]
    only_after: list[Traffic]


def pair(before: list[Traffic], after: list[Traffic]) -> Pairing:
    """Return a comparison for each model that both sides have, and the other models."""
    before, after = _once_each(before), _once_each(after)
    moved = moved_wait(before, after)
    comparisons: list[Comparison] = []
    for key in _KEYS:
        if key is _KEYS[-1] and any(each.before.traffic.inference for each in comparisons):
            break
        earlier, later = _unique(before, key), _unique(after, key)
        matched = [each for each in earlier if each in later]
        comparisons += [Comparison(earlier[each], later[each], moved) for each in matched]
        before, after = ([t for t in side if key(t) not in matched] for side in (before, after))
    return Pairing(comparisons, before, after)


def _once_each(models: list[Traffic]) -> list[Traffic]:
    """Drop what has no requests. Of a model that a side has twice, keep the log's traffic."""
    chosen: dict[object, Traffic] = {}
    for traffic in sorted(models, key=lambda each: not each.source.lists_requests):
        if traffic.requests and (traffic.total or traffic.parts):
            route = None if traffic.inference else traffic.route
            chosen.setdefault((traffic.model, traffic.group, route), traffic)
    return list(chosen.values())


def _unique(models: list[Traffic], key: _Key) -> dict[object, Traffic]:
    """Return the models by key, without those that share theirs."""
    groups: dict[object, list[Traffic]] = {}
    for traffic in models:
        groups.setdefault(key(traffic), []).append(traffic)
    return {each: group[0] for each, group in groups.items() if len(group) == 1}


def of_version(models: list[Traffic], version: str, source_name: str) -> list[Traffic]:
    """Return the traffic of one version. Raises CommandError if there is none."""
    if chosen := [each for each in models if each.model[1] == version]:
        return chosen
    found = ", ".join(_in_order({each.model[1] for each in models})) or "none"
    raise CommandError(f"{source_name} has no version {version}. Its versions: {found}.")


def two_versions(models: list[Traffic], source_name: str) -> tuple[list[Traffic], list[Traffic]]:
    """Return the lower and the higher version of each model that has just two."""
    versions: dict[str, set[str]] = {}
    for traffic in models:
        if traffic.requests and traffic.model[1]:
            versions.setdefault(traffic.model[0], set()).add(traffic.model[1])
    several = {name: _in_order(each) for name, each in versions.items() if len(each) > 1}
    if not several:
        raise CommandError(
            f"{source_name} has no model with two versions. Name two sources, BEFORE and AFTER, "
            "or a moment with --split TIME."
        )
    for name, found in several.items():
        # Only numbers show which version is the earlier, and the wrong order would hide a rise.
        if len(found) > 2 or len({re.sub(r"\d+(\.\d+)*", "0", each) for each in found}) > 1:
            raise CommandError(
                f"{name} has the versions {', '.join(found)}. Choose with --versions OLD NEW."
            )
    lower, higher = (
        [t for t in models if t.model[0] in several and t.model[1] == several[t.model[0]][index]]
        for index in (0, 1)
    )
    return lower, higher


def _in_order(versions: set[str]) -> list[str]:
    """Sort versions so that 9 comes before 10."""
    return sorted(
        filter(None, versions), key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(20), each)
    )

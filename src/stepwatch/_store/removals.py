"""Requests to remove series from every process of a server. See docs/internals/store.md."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from .limits import Values
from .spec import Snapshot, Spec

# In a file, each of these series removes the matching series that come before it.
REMOVALS = Spec("removals", "index", labels=("id", "selectors"))

_T = TypeVar("_T")

Selector = Mapping[str, Sequence[str]]
"""It matches the series that have each of these labels, with one of the values given for it."""


@dataclass(frozen=True)
class Removal:
    """One request. `selectors` is a JSON list of `Selector`s, of which a series must match one."""

    id: str
    selectors: str

    @cached_property
    def _selectors(self) -> Any:
        return json.loads(self.selectors)

    def select(self, labels: Values, series: Iterable[Values]) -> set[Values]:
        """Return the series that this removes. Each is given by its values for `labels`."""
        selected: set[Values] = set()
        for selector in self._selectors:
            if all(label in labels for label in selector):
                matching = series
                for label, values in selector.items():
                    position = labels.index(label)
                    matching = [each for each in matching if each[position] in values]
                selected.update(matching)
        return selected

    def take_from(self, snapshot: dict[Spec, dict[Values, _T]]) -> dict[Spec, dict[Values, _T]]:
        """Remove its series from a snapshot, and return them."""
        return {
            spec: {values: series.pop(values) for values in selected}
            for spec, series in snapshot.items()
            if (selected := self.select(spec.labels, series))
        }


class FileContents(Snapshot):
    """What a file holds.

    Attributes:
        removed: The removals that its process has carried out, with the series that each took.
    """

    def __init__(self, snapshot: Snapshot, removed: dict[Removal, Snapshot]) -> None:
        super().__init__(snapshot)
        self.removed = removed

    def carry_out(self, removal: Removal) -> Snapshot:
        """Take a removal's series out, unless the process has. Return them in either case."""
        return self.removed[removal] if removal in self.removed else removal.take_from(self)

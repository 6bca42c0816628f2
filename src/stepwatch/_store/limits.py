"""Limits on label values. Values past a limit are folded: they are replaced by `_other`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

OTHER = "_other"

Values = tuple[str, ...]


@dataclass(frozen=True)
class Limit:
    """At most `max_combinations` distinct combinations of values for `kept` and `labels`.

    Attributes:
        labels: Those that are folded in a combination past the limit.
        reserved: Values of `labels` that are always allowed, and do not count. Values that only
            begin with such an entry keep that beginning when they are folded.
        kept: Further labels that are part of a combination, but keep their values.
        name: Families whose limits have one name and the same labels share the room, so they all
            fold the same combinations. Without a name, each family has room of its own.
    """

    labels: Values
    max_combinations: int
    reserved: tuple[Values, ...] = ()
    kept: Values = ()
    name: str = ""


class Admissions(dict[tuple[str, Values], set[Values]]):
    """The combinations that limits have let through, by the limit's name and labels."""

    def forget(self, select: Callable[[Values, Iterable[Values]], set[Values]]) -> None:
        """Free the room of the combinations that `select` picks, given their labels' names."""
        for (_, labels), admitted in list(self.items()):
            admitted -= select(labels, list(admitted))


class _Room:
    """One limit, applied to series that have the labels `labels`."""

    def __init__(self, limit: Limit, labels: Values, admitted: set[Values]) -> None:
        self._limit, self._admitted, self._reserved = limit, admitted, set(limit.reserved)
        self._positions = [*map(labels.index, limit.kept + limit.labels)]

    def fold(self, values: Values) -> Values:
        combination = tuple([values[position] for position in self._positions])
        if combination in self._admitted:
            return values
        start = len(self._limit.kept)
        given = combination[start:]
        if given in self._reserved:
            return values
        prefix = max((n for n in range(len(given)) if given[:n] in self._reserved), default=0)
        to_fold = self._positions[start + prefix :]
        folded = tuple([OTHER if n in to_fold else value for n, value in enumerate(values)])
        if folded != values and len(self._admitted) < self._limit.max_combinations:
            self._admitted.add(combination)
            return values
        return folded


class LabelLimiter:
    """Applies limits to the values of `labels`: first come, first served. It is not thread-safe.

    Limiters can share `admissions`. `family` then stands in for the name of a limit that has none.
    """

    def __init__(
        self, labels: Values, *limits: Limit, admissions: Admissions | None = None, family: str = ""
    ) -> None:
        admissions = Admissions() if admissions is None else admissions
        self.forget = admissions.forget
        self._rooms = []
        for limit in limits:
            key = limit.name or family, limit.kept + limit.labels
            self._rooms.append(_Room(limit, labels, admissions.setdefault(key, set())))

    def fold(self, values: Values) -> Values:
        """Return `values`, with `_other` in place of those that are past a limit."""
        for room in self._rooms:
            values = room.fold(values)
        return values

"""The arithmetic of adding processes up, such that no total ever falls.

Prometheus takes any fall, even in the last digit, for a restart. Plain float addition depends on
its order, and merging changes the order. So totals are exact sums rounded once, and what is merged
is rounded up.
"""

from collections.abc import Callable, Iterable, Sequence
from math import fsum, inf, nextafter

from .spec import DROPPED, Cap, Limit, Snapshot, Spec, Values

Rows = dict[Spec, dict[Values, list[list[float]]]]


def total(snapshots: Iterable[Snapshot]) -> Snapshot:
    """Add processes up, as each family's kind asks."""
    return _reduce(_gather(snapshots), fsum)


def lasting(snapshot: Snapshot) -> Snapshot:
    """Return the part of a process's numbers that outlives it."""
    return {spec: series for spec, series in snapshot.items() if spec.kind not in ("sum", "max")}


def merge(dead: Iterable[Snapshot], live: Sequence[Snapshot]) -> Snapshot:
    """Add dead processes up, oldest first, and fold the series that are past their limits.

    Labels that a live process has are not folded yet: its series would fall.
    """
    caps: dict[Limit, Cap] = {}
    in_use = _gather(live)
    merged: Rows = {}
    folded = 0
    for spec, series in _gather(dead).items():
        checks = [
            ([spec.labels.index(name) for name in limit.labels], caps.setdefault(limit, Cap(limit)))
            for limit in spec.limits
        ]
        target = merged.setdefault(spec, {})
        busy = in_use.get(spec, {})
        for values, rows in series.items():
            admitted = _admit(values, checks)
            if values in busy:
                admitted = values
            folded += admitted != values
            target.setdefault(admitted, []).extend(rows)
    if folded:
        dropped = merged.setdefault(DROPPED, {})
        dropped.setdefault(("merged_series_folded",), []).append([folded])
    return _reduce(merged, _sum_rounded_up)


def _admit(values: Values, checks: list[tuple[list[int], Cap]]) -> Values:
    result = list(values)
    for places, cap in checks:
        for place, value in zip(places, cap.admit(tuple(values[n] for n in places)), strict=True):
            result[place] = value
    return tuple(result)


def _gather(snapshots: Iterable[Snapshot]) -> Rows:
    gathered: Rows = {}
    for snapshot in snapshots:
        for spec, series in snapshot.items():
            target = gathered.setdefault(spec, {})
            for values, cells in series.items():
                target.setdefault(values, []).append(cells)
    return gathered


def _reduce(gathered: Rows, add: Callable[[Sequence[float]], float]) -> Snapshot:
    def added(rows: list[list[float]]) -> list[float]:
        return rows[0] if len(rows) == 1 else list(map(add, zip(*rows, strict=True)))

    return {
        spec: {
            values: max(rows) if spec.kind in ("max", "latest") else added(rows)
            for values, rows in series.items()
        }
        for spec, series in gathered.items()
    }


def _sum_rounded_up(numbers: Sequence[float]) -> float:
    rounded = fsum(numbers)
    return nextafter(rounded, inf) if fsum([*numbers, -rounded]) > 0 else rounded

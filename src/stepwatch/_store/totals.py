"""The arithmetic of adding processes up, such that no total ever falls.

Prometheus takes any fall, even in the last digit, for a restart. Plain float addition depends on
its order, and merging changes the order. So totals are exact sums rounded once, and what is merged
is rounded up.
"""

from collections.abc import Callable, Iterable, Sequence
from math import fsum, inf, nextafter

from .limits import Values
from .spec import Snapshot, Spec

_Sum = Callable[[Sequence[float]], float]


def total(snapshots: Iterable[Snapshot]) -> Snapshot:
    """Add processes up, as each family's kind asks."""
    return _combine(snapshots, fsum)


def merge(snapshots: Iterable[Snapshot]) -> Snapshot:
    """Add dead processes up, for storing."""
    return _combine(snapshots, _sum_rounded_up)


def without_live_gauges(snapshot: Snapshot) -> Snapshot:
    """Return the part of a process's numbers that outlives it."""
    return {spec: series for spec, series in snapshot.items() if spec.outlives_process}


def _combine(snapshots: Iterable[Snapshot], add: _Sum) -> Snapshot:
    families: dict[Spec, dict[Values, list[list[float]]]] = {}
    for snapshot in snapshots:
        for spec, series in snapshot.items():
            family = families.setdefault(spec, {})
            for values, cells in series.items():
                family.setdefault(values, []).append(cells)

    def combine(spec: Spec, family: dict[Values, list[list[float]]]) -> dict[Values, list[float]]:
        if spec.kind in ("max", "latest"):
            # The first cell of a `latest` gauge is its time, so the largest row is the newest.
            return {values: max(rows) for values, rows in family.items()}
        if spec.kind == "earliest":
            return {
                values: min(filter(any, rows), default=rows[0]) for values, rows in family.items()
            }
        add_cells = fsum if spec.kind == "pages" else add  # Whole numbers need no rounding.
        return {
            values: rows[0] if len(rows) == 1 else list(map(add_cells, zip(*rows, strict=True)))
            for values, rows in family.items()
        }

    return {spec: combine(spec, family) for spec, family in families.items()}


def _sum_rounded_up(numbers: Sequence[float]) -> float:
    rounded = fsum(numbers)
    return nextafter(rounded, inf) if fsum([*numbers, -rounded]) > 0 else rounded

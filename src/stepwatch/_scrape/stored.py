"""Turns the store's totals into a scrape's families, also where processes declare them differently.

They do after a reload with other options, and dead processes' numbers stay for the server's life.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise

from .._core.faults import Faults
from .._store import Spec, Totals, histograms
from .family import Exponential, Family


def families_from(
    totals: Totals,
    declared: Iterable[Spec],
    stored: Collection[Spec],
    faults: Faults,
    family_type: type[Family] = Family,
) -> dict[str, Family]:
    """Return a family for each name, with the series of the `stored` specs.

    A name's type and buckets come from `declared`, else from a running process, else from a dead
    one. Numbers with other buckets are converted, and those of another type are left out. Either
    is reported only for as long as a running process keeps such numbers.
    """
    stored = in_fixed_order(stored)
    chosen: dict[str, Spec] = {}
    families: dict[str, Family] = {}
    taken: set[str] = set()
    for spec in (*declared, *sorted(stored, key=lambda spec: spec not in totals.live)):
        family = family_type.of(spec)
        if taken.isdisjoint(names := family.names()):
            chosen[spec.name], families[spec.name] = spec, family
            taken |= names

    for spec in stored:
        shown = chosen.get(spec.name)
        if shown and shown.kind == spec.kind:
            family, convert = families[spec.name], converter(spec, shown.bounds)
            for values, cells in totals[spec].items():
                family.add(spec.labels, values, convert(cells))
            if totals.has_pages and spec.exponential:
                _add_exponential(family, totals, spec)
            if shown.bounds == spec.bounds:
                continue
        if spec in totals.live:
            faults.report(
                "conflicting_family",
                f"Workers disagree about what {spec.name} is, so a scrape cannot show it exactly. "
                "Give it one type and one set of buckets, in the app's code or in metrics_config.",
            )
    return families


def _add_exponential(family: Family, totals: Totals, spec: Spec) -> None:
    """Add a stored histogram's exponential buckets."""
    series = family.exponential = family.exponential or {}
    for values in totals[spec]:
        series.setdefault((spec.labels, values), Exponential())
    for values, cells in totals.get(histograms.pages_of(spec), {}).items():
        if histogram := series.get((spec.labels, values[:-1])):
            histogram.pages.append((int(values[-1]) * histograms.PAGE_SIZE, cells))


def in_fixed_order(specs: Iterable[Spec]) -> list[Spec]:
    """Sort specs, so that every worker chooses the same ones and rounds their sums alike."""
    return sorted(specs, key=lambda s: (s.name, s.kind, s.bounds, s.group, s.labels, s.width))


def converter(spec: Spec, bounds: tuple[float, ...]) -> Callable[[list[float]], list[float]]:
    """Return a function from a series' cells to its numbers in a family with these bounds.

    Each stored bucket goes into the first bucket that is sure to hold all of it. So the count, the
    sum and each bound that both have are exact, and no bucket's count is too high.
    """
    if spec.kind == "latest":
        return lambda cells: cells[1:]  # The first cell is the time.
    if spec.bounds == bounds:
        return lambda cells: cells
    edges = [0, *(bisect_right(spec.bounds, bound) for bound in bounds), len(spec.bounds) + 1]
    spans = [slice(start, end) for start, end in pairwise(edges)]
    return lambda cells: [*(sum(cells[span], 0.0) for span in spans), cells[-1]]

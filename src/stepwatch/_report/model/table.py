"""A table of logged requests, in numpy arrays. Any group of requests is a mask on it.

What every request has is in `ROW`. The rest differs from line to line: its steps, causes, values
and other measures. Those are stored sparsely, with one `CELL` for each number that a request has.

One rule bounds memory, in `RequestTable.halved`. After it, a row may stand for several requests.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .times import ExactTimes, Floats

Mask = NDArray[Any]
"""For each row, whether it is in a group, or which fraction of it is."""

_Indexes = NDArray[np.intp]

ROW = np.dtype(
    [
        ("section", "i4"),  # The code of its source, its model or route, and its --by group.
        ("outcome", "i1"),  # An index into `OUTCOMES`.
        ("detail", "i1"),  # One of `DETAILS`.
        ("worker", "i4"),  # A code for the process and its host.
        ("weight", "f8"),  # How many requests it stands for.
        ("total", "f8"),
        ("arrived_at", "f8"),  # In Unix time, or NaN.
        ("since_last_end", "f8"),  # From the previous end in its section and worker, or NaN.
    ]
)
CELL = np.dtype(
    [
        ("row", "i4"),
        ("column", "i4"),  # An index into `RequestTable.columns`.
        ("value", "f8"),  # That of one of the requests that the row stands for.
        ("count", "u4"),  # How many of those requests had the number.
        ("sum", "f8"),  # The sum over them.
    ]
)
OUTCOMES = ("ok", "client_error", "error", "cancelled", None)
FAILURES = ("client_error", "error", "cancelled")
# How much a line tells of why its request took its time.
ONLY_TIMES, WITH_LOOP_LAG, WITH_CAUSES = DETAILS = range(3)

_SLOWEST_KEPT = 1 / 8  # The fraction of a section's rows that halving leaves alone.


class Quantity(Enum):
    """A family of columns. Each of its columns has a name."""

    MEASURE = auto()
    """By the names in `request`, such as `LOOP_LAG`."""
    DURATION = auto()
    """By part."""
    SELF_TIME = auto()
    """By part."""
    CAUSE = auto()
    """Seconds, by the request's stage and the `CauseSite`."""
    VALUE = auto()
    """By the app's name for it, such as `words`."""
    ROUTE_TOTAL = auto()
    """The total, by route. Only a model with no name has these."""
    LOOP_HOLD = auto()
    """How long the request itself held the event loop, by route."""
    NEED = auto()
    """Seconds, by `NeedSite`."""
    SETUP = auto()
    """One, by the `ServerSetup` that the line gives."""


@dataclass(frozen=True)
class RequestTable:
    """Requests in the order of their lines. `cells` is sorted by row."""

    rows: NDArray[np.void]
    cells: NDArray[np.void]
    columns: Sequence[tuple[Quantity, Any]]

    @property
    def weight(self) -> Floats:
        return self.rows["weight"]

    @property
    def total(self) -> Floats:
        return self.rows["total"]

    def where(self, mask: Mask) -> "RequestTable":
        """Return a table of the rows that a boolean mask selects."""
        if mask.all():
            return self
        chosen = np.flatnonzero(mask)
        starts = self._row_starts[chosen]
        lengths = self._row_starts[chosen + 1] - starts
        # Each row's cells move forward by the number of earlier cells that are left out.
        shifts = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        cells = self.cells.take(np.arange(len(shifts)) + shifts)
        cells["row"] = np.repeat(np.arange(len(chosen)), lengths)
        return RequestTable(self.rows.take(chosen), cells, self.columns)

    def only(self, quantity: Quantity) -> "RequestTable":
        """Return the same rows with one family of columns, which take less memory."""
        is_wanted = np.array([each is quantity for each, _ in self.columns], bool)
        return RequestTable(self.rows, self.cells[is_wanted[self.cells["column"]]], self.columns)

    def between(self, values: Floats, quantiles: tuple[float, float], among: Mask) -> Mask:
        """Return the mask of the rows between two quantiles of `values`, within another mask.

        Rows with equal values that lie only partly in the range all count in proportion.
        """
        _, tie = np.unique(values, return_inverse=True)
        weights = np.bincount(tie, self.weight * among)
        ends = weights.cumsum()
        low, high = (quantile * ends[-1] for quantile in quantiles)
        in_range = np.clip(ends, low, high) - np.clip(ends - weights, low, high)
        fractions: Floats = in_range / np.where(weights > 0, weights, 1.0)
        return np.multiply(fractions[tie], among)

    def requests(self, mask: Mask | None = None) -> float:
        return float(np.sum(self.weight if mask is None else self.weight * mask))

    def names(self, quantity: Quantity) -> list[Any]:
        """Return the names of a family's columns, in the order in which they first appear."""
        return list(self._cells_by_column[quantity])

    def count(self, quantity: Quantity, name: Any, mask: Mask | None = None) -> float:
        """Return how many requests have a number."""
        return self._add_up("count", quantity, name, mask)

    def sum(self, quantity: Quantity, name: Any, mask: Mask | None = None) -> float:
        return self._add_up("sum", quantity, name, mask)

    def means(self, quantity: Quantity, mask: Mask | None = None) -> dict[Any, float]:
        """Return each of a family's numbers in the mean request. One that lacks it counts as 0."""
        requests = self.requests(mask) or 1.0
        return {name: self.sum(quantity, name, mask) / requests for name in self.names(quantity)}

    def column(self, quantity: Quantity, *names: Any) -> Floats:
        """Return each row's value, or the sum of several. It is NaN if the row has none of them."""
        cells = self._cells(quantity, *names)
        sums = np.bincount(cells["row"], cells["value"], len(self.rows))
        return np.where(np.bincount(cells["row"], minlength=len(self.rows)), sums, np.nan)

    def times(self, quantity: Quantity, name: Any) -> ExactTimes:
        """Return a column's distribution over the requests that have it."""
        cells = self._cells(quantity, name)
        return ExactTimes(
            cells["value"].copy(), cells["count"].astype(float), float(cells["sum"].sum())
        )

    def _add_up(self, field: str, quantity: Quantity, name: Any, mask: Mask | None) -> float:
        cells = self._cells(quantity, name)
        return float(np.sum(cells[field] if mask is None else cells[field] * mask[cells["row"]]))

    def _cells(self, quantity: Quantity, *names: Any) -> NDArray[np.void]:
        by_name = self._cells_by_column[quantity]
        indexes = [by_name[name] for name in names if name in by_name]
        return self.cells.take(np.concatenate(indexes)) if indexes else self.cells[:0]

    @cached_property
    def _cells_by_column(self) -> defaultdict[Quantity, dict[Any, _Indexes]]:
        order = self.cells["column"].argsort(kind="stable")
        groups = np.split(order, _run_starts(self.cells["column"][order])[1:]) if len(order) else []
        by_column: defaultdict[Quantity, dict[Any, _Indexes]] = defaultdict(dict)
        for indexes in sorted(groups, key=lambda each: int(each[0])):
            quantity, name = self.columns[self.cells["column"][indexes[0]]]
            by_column[quantity][name] = indexes
        return by_column

    @cached_property
    def _row_starts(self) -> _Indexes:
        return self.cells["row"].searchsorted(np.arange(len(self.rows) + 1))

    def halved(self) -> "RequestTable":
        """Return a table of about half as many rows, with doubled weights.

        Two rows that took about as long merge into one. It keeps the values of one of them, chosen
        at random, and the counts and sums of both, so those stay exact. The slowest rows of each
        section are left alone, and so are small sections.
        """
        merged_into, weights = _pair_rows(self.rows)
        is_kept = weights > 0
        rows = self.rows[is_kept]
        rows["weight"] = weights[is_kept]

        # Sort the cells by their new row and column, with the kept row's cell first among equals.
        new_rows = (is_kept.cumsum() - 1)[merged_into]
        places = new_rows[self.cells["row"]] * len(self.columns) + self.cells["column"]
        order = (2 * places + ~is_kept[self.cells["row"]]).argsort(kind="stable")
        starts = _run_starts(places[order])
        cells = self.cells.take(order[starts])
        cells["row"] = new_rows[cells["row"]]
        for field in ("count", "sum"):
            cells[field] = np.add.reduceat(self.cells[field][order], starts)
        return RequestTable(rows, cells, self.columns)


def has_outcome(rows: NDArray[np.void], outcomes: Sequence[str]) -> Mask:
    return np.isin(rows["outcome"], list(map(OUTCOMES.index, outcomes)))


def _pair_rows(rows: NDArray[np.void]) -> tuple[_Indexes, Floats]:
    """Return the row that each row merges into, and the new weights, which are 0 for those gone.

    Only rows of equal weight are paired, lightest first, so that the weights stay about even.
    """
    merged_into, weights = np.arange(len(rows)), rows["weight"].copy()
    # Rows merge only within a stratum, so that the counts by section and outcome stay exact.
    strata = (rows["section"] * len(OUTCOMES) + rows["outcome"]) * len(DETAILS) + rows["detail"]
    remaining = np.lexsort((rows["total"], rows["section"]))
    chance = np.random.default_rng(int(weights.sum()))  # The same log gives the same report.
    lightest = 1.0
    while len(remaining) > 0.6 * len(rows) and lightest <= weights.max():
        may_merge = _may_merge(rows["section"][remaining]) & (weights[remaining] == lightest)
        candidates = remaining[may_merge]
        candidates = candidates[strata[candidates].argsort(kind="stable")]
        pairs = candidates[: len(candidates) // 2 * 2].reshape(-1, 2)
        pairs = pairs[strata[pairs[:, 0]] == strata[pairs[:, 1]]]
        kept, dropped = chance.permuted(pairs, axis=1).T
        weights[kept], weights[dropped] = 2 * lightest, 0.0
        merged_into[dropped] = kept
        merged_into = merged_into[merged_into]  # What had merged into a dropped row follows it.
        remaining = remaining[weights[remaining] > 0]
        lightest *= 2
    return merged_into, weights


def _may_merge(sections: NDArray[Any]) -> Mask:
    """Take the sections of rows that are sorted by section, and then by total."""
    sizes = np.bincount(sections)
    slower_rows = sizes.cumsum()[sections] - np.arange(1, len(sections) + 1)
    is_large = sizes > len(sections) / np.count_nonzero(sizes) / 4  # A quarter of the mean size.
    may_merge: Mask = is_large[sections] & (slower_rows >= _SLOWEST_KEPT * sizes[sections])
    return may_merge


def _run_starts(ascending: NDArray[Any]) -> _Indexes:
    """Return the index at which each run of equal numbers starts. None may be negative."""
    return np.flatnonzero(np.diff(ascending, prepend=-1))

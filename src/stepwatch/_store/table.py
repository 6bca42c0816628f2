"""One family's cells in one process."""

import time
from bisect import bisect_left
from typing import Any, Protocol, TypeAlias

from .histograms import layout, pages_of
from .limits import Admissions, LabelLimiter, Values
from .spec import Spec

Cells: TypeAlias = "memoryview[float]"
Key = tuple[Any, ...]


def cells_in_memory(spec: Spec) -> Cells:
    return memoryview(bytearray(8 * spec.cells)).cast("d")


# Stands in for the page of a histogram that has no exponential buckets. It is never read.
_NO_PAGE = memoryview(bytearray(8)).cast("d")


class _Store(Protocol):
    admissions: Admissions

    def open(self) -> None: ...

    def table(self, spec: Spec) -> "Table": ...

    def admit(self, limiter: LabelLimiter, family: str, values: Values) -> Values: ...

    def allocate(self, table: "Table", values: Values) -> "Cells | None": ...


class Table(dict[Key, Cells]):
    """A family's cells by label values, made on demand.

    Use it only while holding the store's lock, and keep no cells after releasing it: they move
    when the process forks or its file is replaced. A key may begin with a tuple of values, which
    saves joining tuples for each update.

    A key that is past one of the family's limits gives the cells of the series that it folds into.
    It is never cached, so that memory stays bounded and each such update is counted.
    """

    __slots__ = (
        "_bounds",
        "_histograms",
        "_pages",
        "_places",
        "_store",
        "limiter",
        "series",
        "spec",
    )

    def __init__(self, store: _Store, spec: Spec) -> None:
        self._store = store
        self.spec = spec
        self.limiter = LabelLimiter(
            spec.labels, *spec.limits, admissions=store.admissions, family=spec.name
        )
        self.series: dict[Values, Cells] = {}  # the same cells, by flat keys
        # For `observe`: the classic buckets and a page, by key and then by the page's power of two.
        self._histograms: dict[Key, dict[int, tuple[Cells, Cells]]] = {}
        self._bounds, self._places = layout(spec.bounds, spec.exponential)
        self._pages = None
        if spec.kind == "histogram" and spec.exponential:
            self._pages = store.table(pages_of(spec))
            self._pages._histograms = self._histograms  # So a page that moves clears this cache.

    def forget_cached_cells(self) -> None:
        """Look every series up in `series` again, because its cells have moved."""
        self.clear()
        self._histograms.clear()

    def __missing__(self, key: Key) -> Cells:
        values, is_folded = self._admit(key)
        if (cells := self._find(values)) is None:
            return cells_in_memory(self.spec)  # The update is dropped.
        if not is_folded:
            self[key] = cells
        return cells

    def _admit(self, key: Key) -> tuple[Values, bool]:
        """Return the label values that a key counts under, and whether they were folded."""
        self._store.open()
        values = (*key[0], *key[1:]) if key and isinstance(key[0], tuple) else key
        if not self.spec.limits or values in self.series:
            return values, False
        admitted = self._store.admit(self.limiter, self.spec.name, values)
        return admitted, admitted != values

    def _find(self, values: Values) -> "Cells | None":
        """Return a series' cells. None means that it is new and there is no space for it."""
        cells = self.series.get(values) or self._store.allocate(self, values)
        if cells is not None:
            self.series[values] = cells
        return cells

    def observe(self, key: Key, value: float) -> None:
        """Add a value to a histogram."""
        power, cell, bucket = self._places[bisect_left(self._bounds, value)]
        try:
            classic, page = self._histograms[key][power]
        except KeyError:
            if (found := self._find_histogram(key, power)) is None:
                return
            classic, page = found
        classic[bucket] += 1.0
        classic[-1] += value
        page[cell] += 1.0

    def _find_histogram(self, key: Key, power: int) -> tuple[Cells, Cells] | None:
        values, is_folded = self._admit(key)
        if (classic := self._find(values)) is None:
            return None
        page = _NO_PAGE if self._pages is None else self._pages[*values, str(power)]
        if not is_folded:
            self._histograms.setdefault(key, {})[power] = classic, page
        return classic, page

    def set(self, key: Key, value: float) -> None:
        """Set a gauge."""
        cells = self[key]
        cells[-1] = value
        if self.spec.kind == "latest":
            cells[0] = time.monotonic()  # All processes share this clock, and it never steps back.

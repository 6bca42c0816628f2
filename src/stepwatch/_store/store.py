"""One recorder's numbers in one process, and the way to everyone else's."""

import logging
import threading
import time
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from .directory import Directory
from .files import Writer
from .forks import watch_forks
from .locks import FileLock
from .server import chosen_directory, joining
from .spec import DROPPED, Snapshot, Spec, Values

_log = logging.getLogger("stepwatch")
_warned: set[str] = set()


def _warn_once(message: str, error: object) -> None:
    if message not in _warned:
        _warned.add(message)
        _log.warning(message, error)


def _flat(key: tuple[Any, ...]) -> Values:
    return (*key[0], *key[1:]) if key and isinstance(key[0], tuple) else key


class Table(dict[tuple[Any, ...], "memoryview[float]"]):
    """A family's cells by label values, made on demand. Index it while holding the store's lock.

    A key may begin with a tuple of values, which saves joining tuples for each observation. Do not
    keep the cells: a fork replaces them.
    """

    def __init__(self, store: "Store", spec: Spec) -> None:
        self._store = store
        self.spec = spec
        self.series: dict[Values, memoryview[float]] = {}

    def __missing__(self, key: tuple[Any, ...]) -> "memoryview[float]":
        self._store.open()
        values = _flat(key)
        cells = self.series.get(values) or self._store.allocate(self.spec, values)
        if cells is None:
            return memoryview(bytearray(8 * self.spec.cells)).cast("d")
        self[key] = self.series[values] = cells
        return cells

    def observe(self, key: tuple[Any, ...], value: float) -> None:
        """Add a value to a histogram."""
        cells = self[key]
        cells[bisect_left(self.spec.bounds, value)] += 1.0
        cells[-1] += value


class Store:
    """Holds no file until a cell is wanted. Without a `name`, nothing is shared."""

    def __init__(self, name: Callable[[], str] | None) -> None:
        self._name = name
        self._chosen = chosen_directory() if name else None
        self._tables: dict[Spec, Table] = {}
        self._dropped = self.table(DROPPED)
        self._reset()
        watch_forks(self._reset)

    def _reset(self) -> None:
        # Re-entrant, because the garbage collector can end a step or a wait at any moment.
        self.lock = threading.RLock()
        self._opened = False
        self._directory: Directory | None = None
        self._writer: Writer | None = None
        self._full_until = 0.0
        self._lost = 0  # observations that had no room, and are not yet counted in the file
        for table in self._tables.values():
            table.clear()
            table.series.clear()

    def table(self, spec: Spec) -> Table:
        return self._tables.setdefault(spec, Table(self, spec))

    def drop(self, reason: str, count: int = 1) -> None:
        """Count something in `stepwatch_dropped_total`."""
        with self.lock:
            self._dropped[reason,][0] += count

    def open(self, *, strict: bool = False) -> None:
        """Join the server's directory, or else keep this process's numbers to itself.

        With `strict`, a failure in STEPWATCH_DIR raises ValueError.
        """
        with self.lock:
            if self._opened or self._name is None:
                return
            self._opened = True
            try:
                with joining(self._chosen) as path:
                    directory = Directory(path, self._name())
                    try:
                        self._writer = directory.new_writer()
                    except OSError:
                        # On a disk that has filled up since, numbers of our own would read as a
                        # fall. So serve the others', and let `allocate` try again.
                        if not directory.in_use():
                            raise
            except OSError as error:
                if strict and self._chosen:
                    self._opened = False
                    raise ValueError(f"STEPWATCH_DIR cannot be used: {error}") from error
                _warn_once(
                    "Metrics cover this process alone, because its numbers cannot be shared: %s. "
                    "Set STEPWATCH_DIR to a writable directory.",
                    error,
                )
                return
            self._directory = directory
            self._count_lost()  # Its cell must exist before the disk is full.
            directory.merge_the_dead()

    def allocate(self, spec: Spec, values: Values) -> "memoryview[float] | None":
        """Return cells for a new series, or None, counted, if there is no room for them."""
        if self._directory is None:
            return memoryview(bytearray(8 * spec.cells)).cast("d")
        if time.monotonic() >= self._full_until:
            try:
                if self._writer is None:
                    self._writer = self._directory.new_writer()
                    self._count_lost()
                return self._writer.add(spec, values)
            except OSError as error:
                self._full_until = time.monotonic() + 1
                _warn_once("New series are dropped until there is room for them: %s", error)
        self._lost += 1
        self._count_lost()
        return None

    def _count_lost(self) -> None:
        if self._writer:
            self.drop("store_full", self._lost)
            self._lost = 0

    def declares(self, spec: Spec) -> bool:
        return spec in self._tables

    def read(self) -> Snapshot:
        """Return the server's totals. Reads files, so keep it off the event loop."""
        self.open()
        if self._directory:
            if (path := (self._writer or self._directory).path).exists():
                return self._directory.read(10)
            _warn_once("Metrics cover this process alone: %s was removed.", path)
        with self.lock:
            return {
                spec: {values: list(cells) for values, cells in list(table.series.items())}
                for spec, table in list(self._tables.items())
            }

    def election(self, job: str) -> FileLock | None:
        """Return the lock of a job that one process does for all. None if nothing is shared."""
        self.open()
        if self._directory is None:
            return None
        return FileLock(self._directory.path / f"{self._directory.name}~{job}.lock")

"""One recorder's numbers in one process, and the way to everyone else's."""

import errno
import json
import os
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from .._runtime import every_second, watch_forks
from .bulletins import Bulletins
from .directory import Directory
from .files import Writer
from .identity import Identity
from .limits import Admissions, LabelLimiter, Values
from .locks import SUPPORTED, FileLock
from .removals import Removal, Selector
from .server import ServerDirectory, configured_directory
from .spec import DROPPED, Snapshot, Spec, Totals, dropped
from .table import Table, cells_in_memory
from .totals import total

_READ_TIMEOUT_SECONDS = 10.0
_SECONDS_TO_WAIT_FOR_TURN = 1.0  # The reader that has the lock may be in a stopped process.
# Rewriting the file holds the lock for as long as it takes, so it is not done for each removal.
_REMOVALS_BETWEEN_REWRITES = 16
_SECONDS_BETWEEN_FRUITLESS_CHECKS = 0.01
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_SHARED = (
    "Metrics cover this process alone, because its numbers cannot be shared: {}. "
    "Set STEPWATCH_DIR to a writable directory."
)
_FULL = "New series are dropped until there is space for them: {}"
_TOO_MANY_SERIES = (
    "{} has too many series, so new ones count as _other. Totals stay exact. To see them apart, "
    "raise max_series in the DimensionSchema."
)
_warned: set[str] = set()  # These describe the process, so all its recorders warn once in all.


class Store:
    """Keeps a recorder's numbers in a file that the server's other processes can read.

    It opens nothing until it is used. Whenever the file cannot be made or has been removed, the
    numbers are kept in memory, and the store tries again each second.

    Args:
        identity: Decides which recorders this one adds up with. With None, nothing is shared.
        warn: Takes a message for the user. It is called while locks are held, so it must do no
            more than queue the message: a log handler is the user's code, and may record or wait.

    Attributes:
        admissions: What the limits of its tables have let through in this process.
        on_removal: Each is called, under `lock`, when this process carries a removal out.
    """

    def __init__(self, identity: Identity | None, warn: Callable[[str], None]) -> None:
        self._identity = identity
        self._warn = warn
        self._configured_directory = configured_directory() if identity else None
        self.admissions = Admissions()
        self._tables: dict[Spec, Table] = {}
        self._dropped = self.table(DROPPED)
        self.on_removal: list[Callable[[Removal], None]] = []
        self._reset()
        watch_forks(self._reset)

    def _reset(self) -> None:
        # Re-entrant, because the garbage collector can end a step or a wait at any moment.
        self.lock = threading.RLock()
        self._opened = False
        self._server: ServerDirectory | None = None
        self._directory: Directory | None = None
        self._writer: Writer | None = None
        # Whether the last attempt to write the file failed, and whether that was for lack of space.
        self._failed = self._full = False
        self._not_in_file: deque[tuple[Table, Values]] = deque()
        self._uncounted_drops = 0
        # The removals that were carried out here and may not be complete, with what each took.
        self._removals: dict[Removal, Snapshot] = {}
        self._unannounced: deque[Removal] = deque()
        self._next_removal_check = 0.0
        self._replaced_writer: Writer | None = None
        self._elections: weakref.WeakSet[FileLock] = weakref.WeakSet()
        for table in self._tables.values():
            table.forget_cached_cells()
            table.series.clear()

    def table(self, spec: Spec) -> Table:
        """Return the table of a family."""
        if spec not in self._tables:
            self._tables.setdefault(spec, Table(self, spec))
        return self._tables[spec]

    def specs(self) -> list[Spec]:
        """Return the families that this process has a table for."""
        return list(self._tables)

    def drop(self, reason: str, count: int = 1) -> None:
        """Count something in `stepwatch_dropped_total`."""
        with self.lock:
            self._dropped[reason,][0] += count

    def open(self, *, strict: bool = False) -> None:
        """Start sharing now. With `strict`, an unusable STEPWATCH_DIR raises ValueError."""
        if self._opened or self._identity is None:
            return
        every_second(self._maintain)
        with self.lock:
            if self._opened:
                return
            self._opened = True
            try:
                self._join()
            except OSError as error:
                if strict and self._configured_directory and self._directory is None:
                    self._opened = False
                    raise ValueError(f"STEPWATCH_DIR cannot be used: {error}") from error
                self._note_failure(error)
        if self._directory:
            self._directory.merge_if_crowded()

    def read(self, *, pages: bool = False) -> Totals:
        """Return the server's totals. This reads files and may wait, so keep it off the event loop.

        The exponential buckets are most of what is stored, so they are read only with `pages`.
        Raises TimeoutError if the files do not hold still for long enough to be read.
        """
        self.open()
        began = time.monotonic()
        while directory := self._keep_sharing():
            out_of_turn = time.monotonic() >= began + _SECONDS_TO_WAIT_FOR_TURN
            if (totals := directory.read(pages=pages, out_of_turn=out_of_turn)) is not None:
                if drops := dropped("store_full", self._uncounted_drops):
                    totals.update(total([{DROPPED: totals.get(DROPPED, {})}, drops]))
                return totals
            if time.monotonic() >= began + _READ_TIMEOUT_SECONDS:
                raise TimeoutError(f"the files in {directory.path} keep changing")
            time.sleep(0.005)
        with self.lock:
            own = {
                spec: {values: list(cells) for values, cells in list(table.series.items())}
                for spec, table in list(self._tables.items())
                if table.series and (pages or spec.kind != "pages")
            }
        return Totals(own, live=own, has_pages=pages)

    def remove(self, *selectors: Selector) -> None:
        """Remove the matching series from the totals now, and soon from each process's tables."""
        self.open()
        removal = Removal(secrets.token_hex(8), json.dumps(selectors))
        with self.lock:
            if self._directory:
                self._unannounced.append(removal)
                with suppress(OSError):  # The maintenance thread tries again.
                    self._exchange_removals(self._directory)
            else:
                self._carry_out(removal)
                del self._removals[removal]

    def catch_up_on_removals(self) -> bool:
        """Carry out now what other processes have removed, and tell whether there was anything."""
        found = False
        if self._directory and time.monotonic() >= self._next_removal_check:
            with self.lock, suppress(OSError):
                found = self._carry_out_new_removals(self._directory)
            if not found:
                self._next_removal_check = time.monotonic() + _SECONDS_BETWEEN_FRUITLESS_CHECKS
        return found

    def _exchange_removals(self, directory: Directory) -> None:
        """Announce this process's removals, and carry out all that it has not yet seen."""
        # A removal is announced before it is carried out here. Otherwise a scrape could lack only
        # this process's share of a series, and the series would seem to fall.
        try:
            while self._unannounced:
                directory.announce(self._unannounced[0])
                self._unannounced.popleft()
        finally:
            self._carry_out_new_removals(directory)

    def _carry_out_new_removals(self, directory: Directory) -> bool:
        removals = directory.removals(known={removal.id for removal in self._removals})
        for removal in removals:
            self._carry_out(removal)
        return bool(removals)

    def _carry_out(self, removal: Removal) -> None:
        self._removals[removal] = removed = {}
        for spec, table in list(self._tables.items()):
            if selected := removal.select(spec.labels, list(table.series)):
                removed[spec] = {values: list(table.series.pop(values)) for values in selected}
                table.forget_cached_cells()
        self._not_in_file = deque(each for each in self._not_in_file if each[1] in each[0].series)
        self.admissions.forget(removal.select)
        for listener in self.on_removal:
            listener(removal)
        if self._writer and not self._failed:
            try:
                self._move_to_file(self._writer)
            except OSError as error:
                self._note_failure(error)

    def _maintain_removals(self, directory: Directory) -> None:
        """Pass removals on in both directions, and free the space of those that are complete."""
        if not (self._removals or self._unannounced or directory.removal_ids()):
            return
        with self.lock:
            self._exchange_removals(directory)
            under_way = directory.removal_ids()
            self._removals = {r: taken for r, taken in self._removals.items() if r.id in under_way}
            old = None if self._failed else self._writer
            if old and len(old.removals - self._removals.keys()) >= _REMOVALS_BETWEEN_REWRITES:
                # The old file stays locked, or a reader that has just opened it would take this
                # process for dead.
                self._replaced_writer = old
                self._replace_file(directory, old)

    def election(self, job: str) -> FileLock | None:
        """Return the lock of a job that one process does for all. None if nothing is shared."""
        self.open()
        if self._directory is None:
            return None
        # The name has no format in it, so that workers of two releases elect only one between them.
        lock = FileLock(self._directory.path / f"{self._directory.name}~{job}.lock")
        with self.lock:
            self._elections.add(lock)
        return lock

    def bulletins(self) -> Bulletins | None:
        """Return the place for what processes tell each other. None if nothing is shared."""
        if self._directory is None or (self._server and self._server.cleaned_up):
            return None
        return Bulletins(self._directory.own_file)

    def workers(self) -> int | None:
        """Return how many live processes share these numbers. None if nothing is shared."""
        with suppress(OSError):
            if self._directory:
                return self._directory.live_workers()
        return None

    def repair(self) -> None:
        """Put back now whatever was removed. Call it at shutdown, which may not last a second."""
        with suppress(OSError):
            if directory := self._keep_sharing():
                directory.restore_merged_file()

    def _maintain(self) -> None:
        with suppress(OSError):
            if directory := self._keep_sharing():
                with self.lock:
                    elections = list(self._elections)
                for lock in elections:
                    lock.keep()
                directory.restore_merged_file()
                directory.maintain()
                self._maintain_removals(directory)

    def _keep_sharing(self) -> Directory | None:
        """Repair what has been removed, and retry what has failed. None if nothing is shared."""
        if not (self._opened and SUPPORTED):
            return None
        if self._server and self._server.cleaned_up:
            return None
        directory = self._directory
        has_file = directory is not None and os.path.exists(directory.own_file)
        usable = directory if has_file else None
        try:
            if self._server:
                self._server.keep()
            usable = directory  # Even with no file of its own, a process shows the others' numbers.
            if self._failed or not has_file:
                with self.lock:
                    self._join()
            return self._directory
        except OSError as error:
            with self.lock:
                self._note_failure(error)
            return usable

    def _join(self) -> None:
        """Move into this process's file the numbers that are not there. Call it under `lock`."""
        assert self._identity is not None
        self._server = self._server or ServerDirectory(self._configured_directory)
        if self._directory is None:
            directory = Directory(self._server.path, self._identity.name(), self._warn)
            # If other processes have numbers there, a scrape shows those even if no file of our
            # own can be made. Showing only this process's would make the totals fall.
            self._directory = directory if directory.in_use() else None
        else:
            directory = self._directory
        if self._writer and directory.own_file.exists():
            self._move_to_file(self._writer)
        else:
            self._carry_out_new_removals(directory)  # Before any series is written.
            self._replace_file(directory)
        self._failed = self._full = False
        self._count_drops(0)

    def _replace_file(self, directory: Directory, old: Writer | None = None) -> None:
        writer = Writer(directory.own_file, old)
        self._directory, self._writer = directory, writer
        self._failed = self._full = False
        tables = list(self._tables.values())
        self._not_in_file = deque((table, key) for table in tables for key in list(table.series))
        try:
            self._count_drops(0)  # Makes the cell that counts drops, while there is still space.
            self._move_to_file(writer)
        except OSError:
            self._uncounted_drops += len(self._not_in_file)  # Scrapes lack these series for now.
            raise
        finally:
            writer.publish()

    def _move_to_file(self, writer: Writer) -> None:
        for removal, removed in list(self._removals.items()):
            if removal not in writer.removals:
                writer.add_removal(removal, removed)
        while self._not_in_file:
            table, values = self._not_in_file[0]
            cells = writer.add(table.spec, values)
            cells[:] = table.series[values]
            table.series[values] = cells
            table.forget_cached_cells()
            self._not_in_file.popleft()

    def admit(self, limiter: LabelLimiter, family: str, values: Values) -> Values:
        """Return a new series' label values, or those that it folds into. Count it if it folds."""
        admitted = limiter.fold(values)
        if admitted != values and self.catch_up_on_removals():
            admitted = limiter.fold(values)
        if admitted != values:
            self.drop("series_folded")
            self._warn_once(_TOO_MANY_SERIES, family)
        return admitted

    def allocate(self, table: Table, values: Values) -> "memoryview[float] | None":
        """Return cells for a new series, or None if its updates must be dropped."""
        if self._writer and not self._failed:
            try:
                return self._writer.add(table.spec, values)
            except OSError as error:
                self._note_failure(error)
        # A gauge is kept in memory: with a rise dropped, the fall after it would make it negative.
        # So is a page, because its histogram's classic buckets have already counted the value.
        if self._full and table.spec.is_cumulative:
            self._count_drops(1)
            return None
        self._not_in_file.append((table, values))
        return cells_in_memory(table.spec)

    def _count_drops(self, count: int) -> None:
        """Count dropped updates in our file, or else the drops file, or else later."""
        self._uncounted_drops += count
        if self._writer and (not self._failed or ("store_full",) in self._dropped.series):
            self.drop("store_full", self._uncounted_drops)
            self._uncounted_drops = 0
        elif self._directory and self._directory.drops.add(self._uncounted_drops):
            self._uncounted_drops = 0

    def _note_failure(self, error: OSError) -> None:
        is_new, self._failed = not self._failed, True
        self._full = self._directory is not None and error.errno in _NO_SPACE
        if is_new and SUPPORTED and not self._full:
            self.drop("not_shared")
        self._warn_once(_FULL if self._full else _NOT_SHARED, error)

    def _warn_once(self, message: str, detail: object) -> None:
        if message not in _warned:
            _warned.add(message)
            self._warn(message.format(detail))

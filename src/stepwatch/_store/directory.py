"""One recorder's files in the server's directory: adding them up, and merging the dead ones."""

import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from . import files
from .drops import DropsFile
from .locks import FileLock, is_at, is_locked
from .merged import MergedFile
from .removals import REMOVALS, FileContents, Removal
from .server_limits import ServerLimits
from .spec import Snapshot, Totals, dropped
from .totals import merge, total, without_live_gauges

# A live process puts its file back within about a second. One that takes longer counts as lost.
_SECONDS_FOR_MISSING_FILE = 3.0
_SECONDS_BETWEEN_CHECKS_FOR_DEAD_WORKERS = 60.0
_MAX_UNMERGED_FILES = 8


class Directory:
    """The files that carry one recorder name. Readers take turns, by a file lock.

    The files' names also carry the format's version. So during a reload that changes the release,
    the workers of each format keep to their own files.
    """

    def __init__(self, path: Path, name: str, warn: Callable[[str], None]) -> None:
        self.path = path
        self.name = name
        self._warn = warn
        self._stem = stem = f"{name}~v{files.VERSION}"
        # Random, because processes in two containers can have one pid.
        self.own_file = path / f"{stem}.{secrets.token_hex(8)}.worker"
        self.drops = DropsFile(path / f"{stem}.drops")
        self._merged = MergedFile(path / f"{stem}.merged")
        self._lock_path = path / f"{stem}.lock"
        self._removal_name = re.compile(rf"{re.escape(stem)}\.([0-9a-f]+)\.removal")
        self._worker_of_another_format = re.compile(
            rf"{re.escape(name)}(?!~v{files.VERSION}\.)(~v\d+)?\.\w+\.worker"
        )
        self._thread_lock = threading.Lock()
        self._missing_since: dict[str, float] = {}
        self._readers: dict[str, files.Reader] = {}
        self._last_workers: set[str] = set()
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS_FOR_DEAD_WORKERS
        self.drops.refresh()
        self._merged.refresh()

    def in_use(self) -> bool:
        """Tell whether any process has left numbers here."""
        return self._merged.path.exists() or bool(self._workers())

    def live_workers(self) -> int:
        return sum(is_locked(self.path / name) for name in self._workers())

    def merge_if_crowded(self) -> None:
        """Merge dead workers' files, in case nobody scrapes and no worker lives for a second."""
        with suppress(OSError):
            if len(self._workers() - self._merged.live_files) > _MAX_UNMERGED_FILES:
                self.read()

    def restore_merged_file(self) -> None:
        """Open the newest merged file, or put it back if it is gone and nobody else is reading."""
        if self._thread_lock.acquire(blocking=False):
            try:
                intact = self._merged.refresh()
            finally:
                self._thread_lock.release()
            if not intact:
                self.read()

    def maintain(self) -> None:
        """Keep the files from looking unused, and merge those of workers that have died."""
        self.drops.refresh()
        for path in (self.own_file, self.drops.path, self._merged.path, self._lock_path):
            with suppress(FileNotFoundError):
                os.utime(path)
        # The lock is taken only when there is work, since a scrape must wait for whoever holds it.
        workers = self._workers()
        due = workers not in (self._merged.live_files, self._last_workers)
        applied = self._merged.files_in_state("applied")
        due = due or len(self.removal_ids() - applied) > _MAX_UNMERGED_FILES
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS_FOR_DEAD_WORKERS
            due = due or not all(is_locked(self.path / name) for name in workers)
        if due and self.read() is not None:
            self._last_workers = workers

    def announce(self, removal: Removal) -> None:
        """Ask every process to carry a removal out."""
        files.write(self._removal_path(removal.id), {REMOVALS: {astuple(removal): []}})

    def removals(self, *, known: Container[str] = ()) -> list[Removal]:
        """Return the removals that some process may have yet to carry out, less the known ids."""
        found: list[Removal] = []
        for id in self.removal_ids():
            if id not in known:
                with suppress(FileNotFoundError, files.BadFileError):
                    found += files.read(self._removal_path(id)).removed
        return found

    def removal_ids(self) -> set[str]:
        """Return the ids of the removals that have been announced and are not yet complete."""
        matches = map(self._removal_name.fullmatch, os.listdir(self.path))
        return {match[1] for match in matches if match}

    def _removal_path(self, id: str) -> Path:
        return self.path / f"{self._stem}.{id}.removal"

    def read(self, *, pages: bool = False, out_of_turn: bool = False) -> Totals | None:
        """Return the totals of every process, live or dead, and merge the dead ones' files.

        None means "try again": another process is reading, or removed files may yet come back.
        With `out_of_turn`, it reads even while another process has the lock, and changes no file.
        """
        if not self._thread_lock.acquire(blocking=False):
            return None
        lock = FileLock(self._lock_path)
        try:
            if lock.acquire():
                return self._read(lock, pages)
            return self._read(None, pages) if out_of_turn and self._merged.refresh() else None
        except FileNotFoundError:
            return None
        finally:
            lock.release()
            self._thread_lock.release()

    def _read(self, lock: FileLock | None, pages: bool) -> Totals | None:
        limits = ServerLimits(self._merged.read())
        already_merged = self._merged.files_in_state("merged")
        listing = set(os.listdir(self.path))
        missing = self._merged.live_files - listing
        if self._may_come_back(missing) or self._merged.just_restored:
            return None  # Prometheus would take totals that are too low for a restart.
        for name in listing & already_merged if lock else ():
            (self.path / name).unlink()
        # A removed series that was folded stays in `_other`, so it is merged, with its pages.
        with_pages = pages or bool(limits.has_earlier_folds and self.removal_ids())
        live, dead, bad = self._read_workers(listing - already_merged, with_pages)
        # Listed after the workers are read, so that it has every removal that their files record.
        removals = self.removals()
        # Another reader may have been at work if the lock's file was removed. Out of turn, a merge
        # shows in the merged file, which is replaced before any other file is removed.
        if not (lock.is_held() if lock else self._merged.is_unchanged()):
            return None

        # A removal is applied once it has left the merged file, and complete once every live
        # worker has carried it out. Until then it is under way.
        applied = self._merged.files_in_state("applied")
        complete = {r.id for r in removals if all(r in each.removed for each in live.values())}
        if limits.has_earlier_folds and not with_pages:
            complete.clear()  # One came after `with_pages` was decided. The next read merges it.
        # `current` is what live workers may still add to. `past` is final, and is merged.
        current: list[Snapshot] = []
        past = [limits.merged]
        for removal in removals:
            if removal.id not in applied:
                limits.remove(removal)
            for name, contents in (live | dead).items():
                is_final = name in dead or removal.id in complete
                folded = limits.folded_part(name, contents.carry_out(removal))
                (past if is_final else current).append(folded)
        current += [limits.apply(name, each) for name, each in live.items()]
        past += [limits.apply(name, without_live_gauges(each)) for name, each in dead.items()]
        if new_bad := sorted(bad - self._merged.files_in_state("bad")):
            self._warn(
                f"Skipping files in {self.path} that are damaged, foreign or in another release's "
                f"format: {new_bad[:10]!r}"
            )
            past.append(dropped("bad_file", len(new_bad)))
        if missing:
            self._warn(f"Files were removed from {self.path}, and their numbers are lost.")
            past.append(dropped("lost_file", len(missing)))

        decisions, under_way = limits.decisions(live), {each.id for each in removals} - complete
        before = self._merged.live_files, limits.earlier_decisions, applied
        if lock and (len(past) > 1 or complete or (set(live), decisions, under_way) != before):
            numbers = merge(past)
            merged = [*dead, *(self._removal_path(id).name for id in complete)]
            with suppress(OSError):  # On a full disk the files stay, and the next read tries again.
                self._merged.write(
                    numbers | decisions, live=live, merged=merged, bad=bad, applied=under_way
                )
                past = [numbers]
                for name in merged:
                    (self.path / name).unlink()
        self.drops.refresh()
        parts = [*past, *current, dropped("store_full", self.drops.count)]
        if not pages:
            parts = [{spec: each[spec] for spec in each if spec.kind != "pages"} for each in parts]
        return Totals(total(parts), (spec for each in current for spec in each), has_pages=pages)

    def _may_come_back(self, missing: set[str]) -> bool:
        now = time.monotonic()
        self._missing_since = {name: self._missing_since.get(name, now) for name in missing}
        return any(now < at + _SECONDS_FOR_MISSING_FILE for at in self._missing_since.values())

    def _read_workers(
        self, listing: set[str], pages: bool
    ) -> tuple[dict[str, FileContents], dict[str, FileContents], set[str]]:
        """Return the live workers' numbers, the dead ones' (oldest first) and the bad files."""
        live, dead = {}, {}
        bad = {name for name in listing if not files.OUR_NAMES.fullmatch(name)}
        bad.update(filter(self._worker_of_another_format.fullmatch, listing))
        ours = [name for name in listing - bad if name.startswith(f"{self._stem}.")]
        paths = [self.path / name for name in ours if name.endswith((".worker", ".new"))]
        for path in sorted(paths, key=lambda path: path.lstat().st_mtime_ns):
            if path.suffix == ".new" and time.time() - path.lstat().st_mtime > 60:
                path.unlink()  # Its process was killed while making it.
            elif path.suffix == ".worker":
                try:
                    # The lock is checked before the read: once it is free, the content is final.
                    if path.is_file() and not path.is_symlink() and is_locked(path):
                        live[path.name] = self._reader(path).read(pages=pages)
                    else:
                        dead[path.name] = files.read(path)
                except (files.BadFileError, PermissionError):
                    bad.add(path.name)
        self._readers = {name: self._readers[name] for name in live}
        return live, dead, bad

    def _reader(self, path: Path) -> files.Reader:
        """Return a live worker's open file. Reading it again costs less than the first time."""
        reader = self._readers.get(path.name)
        if reader is None or not is_at(reader.fd, path):
            reader = self._readers[path.name] = files.Reader(path)
        return reader

    def _workers(self) -> set[str]:
        return {path.name for path in self.path.glob(f"{self._stem}.*.worker")}

"""The file format, version 2. docs/internals/store.md describes it.

A file is a header and a run of entries, and only ever grows. A writer fills an entry in before it
moves the header's end mark past it, so a reader needs no lock.
"""

import errno
import json
import mmap
import os
import re
import stat
import struct
import sys
import weakref
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import astuple
from functools import lru_cache
from math import isfinite
from pathlib import Path
from typing import Any

from .limits import Limit, Values
from .locks import FileLock
from .removals import REMOVALS, FileContents, Removal
from .spec import Snapshot, Spec

VERSION = 2
_MAGIC_OF_ANY_VERSION = b"stepwatch store "
MAGIC = (_MAGIC_OF_ANY_VERSION + b"%d\n" % VERSION).ljust(24, b"\0")
MAX_BYTES = 256 * 2**20

OUR_NAMES = re.compile(
    r"[\w%+~-]+(\.[0-9a-f]{16}\.(worker|new|removal|status|recent|next)"
    r"|\.(merged|next|lock|owner)|~v\d+\.drops)"
)

_HEADER = struct.Struct("=24sQ")  # magic, end of the last whole entry
_ENTRY = struct.Struct("=QII")  # offset of the family's entry (0: is one), text size, text CRC
_FIRST_SIZE = 16 * 2**10

# A double's highest byte holds its sign and most of its exponent. Infinity and NaN have 0x7F there.
_HIGHEST_BYTE = 7 if sys.byteorder == "little" else 0
_NEGATIVE_OR_HUGE = bytes(byte >= 0x7F for byte in range(256))

_Positions = dict[Spec, dict[Values, int]]


class BadFileError(Exception):
    """The file is damaged, or not in this version of our format."""


def _entry(family: int, content: object, cells: bytes = b"") -> bytes:
    text = json.dumps(content, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return _ENTRY.pack(family, len(text), zlib.crc32(text)) + text + cells


def _packed(cells: list[float]) -> bytes:
    return struct.pack(f"={len(cells)}d", *cells)


def _family_entry(spec: Spec) -> bytes:
    return _entry(0, {**vars(spec), "limits": [*map(vars, spec.limits)]})


class Writer:
    """One process's file, locked for as long as the process may write to it.

    Readers must never find it unlocked or half filled, so it has another name until `publish`.
    It starts with room for all that is in `replacing`, so a full disk cannot stop a copy halfway.

    Attributes:
        removals: Those that the file records.
    """

    def __init__(self, path: Path, replacing: "Writer | None" = None) -> None:
        self.path = path
        self.removals: set[Removal] = set()
        self._families: dict[Spec, int] = {}
        self._end: int = _HEADER.size
        self._view = memoryview(b"")
        self._draft = draft = path.with_suffix(".new")
        draft.unlink(missing_ok=True)  # An earlier attempt's cells may still be in use.
        self._lock = FileLock(draft)
        self._lock.acquire()
        try:
            self._fd = os.open(draft, os.O_RDWR)
            weakref.finalize(self, os.close, self._fd).atexit = False
            self._grow(max(_FIRST_SIZE, replacing._end if replacing else 0))
            _HEADER.pack_into(self._view, 0, MAGIC, self._end)
        except OSError:
            draft.unlink(missing_ok=True)
            raise

    def publish(self) -> None:
        """Give the file the name that readers look for."""
        self._draft.rename(self.path)

    def add(self, spec: Spec, values: Values) -> "memoryview[float]":
        """Append a series and return its cells. Raises OSError if the disk is full."""
        size = 8 * spec.cells
        entry = _entry(self._family(spec), values, bytes(size))
        end = self._append(entry) + len(entry)
        return self._view[end - size : end].cast("d")

    def add_removal(self, removal: Removal, removed: Snapshot) -> None:
        """Append a removal, after the series that it took. Raises OSError if the disk is full."""
        for spec, series in removed.items():
            for values, cells in series.items():
                self._append(_entry(self._family(spec), values, _packed(cells)))
        self._append(_entry(self._family(REMOVALS), astuple(removal)))
        self.removals.add(removal)

    def _family(self, spec: Spec) -> int:
        if spec not in self._families:
            self._families[spec] = self._append(_family_entry(spec))
        return self._families[spec]

    def _append(self, entry: bytes) -> int:
        while self._end + len(entry) > len(self._view):
            self._grow(min(2 * len(self._view), len(self._view) + 2**20))
        start = self._end
        self._end += len(entry)
        self._view[start : start + len(entry)] = entry
        self._view[len(MAGIC) : _HEADER.size].cast("Q")[0] = self._end
        return start

    def _grow(self, size: int) -> None:
        _check_size(self.path, size)
        # Real zeros, not a hole: a full disk then fails here, and not by SIGBUS at a later store.
        written = len(self._view)
        while written < size:
            written += os.pwrite(self._fd, bytes(size - written), written)
        # Cells handed out earlier keep their own mapping of the same pages.
        self._view = memoryview(mmap.mmap(self._fd, size))


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise OSError(errno.EFBIG, f"{path} has reached its limit of {MAX_BYTES} bytes")


def write(path: Path, snapshot: Snapshot) -> None:
    """Replace a whole file, in one step."""
    body = bytearray(_HEADER.size)
    for spec, series in snapshot.items():
        family = len(body)
        body += _family_entry(spec)
        for values, cells in series.items():
            body += _entry(family, values, _packed(cells))
    _HEADER.pack_into(body, 0, MAGIC, len(body))
    _check_size(path, len(body))
    replace(path, body)


def replace(path: Path, body: bytes | bytearray) -> None:
    """Give a file new content in one step, for this user alone to read."""
    draft = path.with_suffix(".next")
    try:
        draft.touch(0o600)
        draft.write_bytes(body)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Reader:
    """An open file. It can still be read after it has been replaced or removed.

    Entries never move, so it remembers where they are, and later readings parse only new ones.
    """

    def __init__(self, path: Path) -> None:
        status = path.lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
            raise BadFileError(path)
        try:
            self.fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except PermissionError as error:
            raise BadFileError(path) from error
        weakref.finalize(self, os.close, self.fd).atexit = False
        self._index: _Index | None = None

    def read(self, *, max_families: int | None = None, pages: bool = True) -> FileContents:
        """Return what the file holds. It is copied, not mapped, so truncation raises no SIGBUS."""
        try:
            # The header comes first: the file may grow, but what is before its end mark is whole.
            magic, end = _HEADER.unpack(os.pread(self.fd, _HEADER.size, 0))
            if magic != MAGIC or not _HEADER.size <= end <= os.fstat(self.fd).st_size:
                raise ValueError("bad header")
            data = os.pread(self.fd, end, 0)
            index, self._index = self._index, None  # An error must not leave half an index.
            if index is None or (pages and not index.has_pages):
                index = _Index(has_pages=pages)
            index.extend(data, max_families)
            contents = _contents(data, index, pages)
            self._index = index
            return contents
        except (ValueError, TypeError, LookupError, struct.error) as error:
            raise BadFileError from error


def read(path: Path) -> FileContents:
    """Return what a file holds. Raises BadFileError unless it is whole and in our format."""
    return Reader(path).read()


def is_of_any_version(path: Path) -> bool:
    """Tell whether a file begins as ours do, in this version of the format or in another."""
    reader = Reader(path)
    return os.pread(reader.fd, len(_MAGIC_OF_ANY_VERSION), 0) == _MAGIC_OF_ANY_VERSION


class _Index:
    """Where each series' cells are in a file, counted in doubles."""

    def __init__(self, *, has_pages: bool) -> None:
        self.has_pages = has_pages
        self.series: _Positions = {}
        self.removed: dict[Removal, _Positions] = {}
        self._end = _HEADER.size
        # By offset: each family, the size of a series' cells, and its series unless it is skipped.
        self._families: dict[int, tuple[Spec, int, dict[Values, int] | None]] = {}

    def extend(self, data: bytes, max_families: int | None) -> None:
        """Take in the entries that are new since the last call."""
        offset = self._end
        while offset < len(data):
            family, size, crc = _ENTRY.unpack_from(data, offset)
            text_end = offset + _ENTRY.size + size
            if not family:
                if len(self.series) == max_families:
                    self._end = offset
                    return
                self._add_family(offset, _parse_spec(data[text_end - size : text_end], crc))
                offset = text_end
                continue
            spec, cells_size, series = self._families[family]
            offset = text_end + cells_size
            if series is not None:
                values = _parse_values(data[text_end - size : text_end], crc)
                if len(values) != len(spec.labels):
                    raise ValueError("bad series")
                if spec.kind == "index" and spec == REMOVALS:
                    removal = Removal(*values)
                    self.removed[removal] = removal.take_from(self.series)
                else:
                    series[values] = text_end // 8
        if offset != len(data):
            raise ValueError("bad end mark")
        self._end = offset

    def _add_family(self, offset: int, spec: Spec) -> None:
        is_wanted = self.has_pages or spec.kind != "pages"
        series = self.series.setdefault(spec, {}) if is_wanted else None
        self._families[offset] = spec, 8 * spec.cells, series


def _contents(data: bytes, index: _Index, pages: bool) -> FileContents:
    doubles = array("d", data)
    # Looking at each number is slow, so only those with an unusual highest byte are checked.
    unusual = data[_HIGHEST_BYTE::8].translate(_NEGATIVE_OR_HUGE).find

    def cells_of(spec: Spec, positions: dict[Values, int]) -> dict[Values, Any]:
        width = spec.cells
        for at in positions.values():
            if unusual(1, at, at + width) >= 0:
                _check_cells(spec, doubles[at : at + width])
        if spec.kind == "pages":  # There are many, and arrays take a quarter of the memory.
            return {values: doubles[at : at + width] for values, at in positions.items()}
        return {values: doubles[at : at + width].tolist() for values, at in positions.items()}

    def snapshot_of(series: _Positions) -> Snapshot:
        wanted = [spec for spec in series if spec != REMOVALS and (pages or spec.kind != "pages")]
        return {spec: cells_of(spec, series[spec]) for spec in wanted}

    removed = {removal: snapshot_of(series) for removal, series in index.removed.items()}
    return FileContents(snapshot_of(index.series), removed)


def _check_cells(spec: Spec, cells: Sequence[float]) -> None:
    # How many cells, from the first on, can never be negative. A histogram's sum can be.
    counts = {"counter": spec.cells, "pages": spec.cells, "histogram": spec.cells - 1}.get(
        spec.kind
    )
    if not isfinite(sum(cells)) or (counts and min(cells[:counts]) < 0):
        raise ValueError("bad series")


@lru_cache(maxsize=2**16)
def _parse_values(text: bytes, crc: int) -> Values:
    if zlib.crc32(text) != crc:
        raise ValueError("bad checksum")
    return tuple(json.loads(text))


@lru_cache(maxsize=2**10)
def _parse_spec(text: bytes, crc: int) -> Spec:
    if zlib.crc32(text) != crc:
        raise ValueError("bad checksum")
    fields = json.loads(text)
    fields["limits"] = [Limit(**_with_tuples(limit)) for limit in fields["limits"]]
    return Spec(**_with_tuples(fields))


def _with_tuples(value: Any) -> Any:
    """Turn the lists of parsed JSON back into tuples."""
    if isinstance(value, dict):
        return {key: _with_tuples(each) for key, each in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value

"""The file format, version 1. docs/architecture.md describes it.

A file is a header and a run of entries, and only ever grows. A writer fills an entry in before it
moves the header's end mark past it, so a reader needs no lock.
"""

import json
import mmap
import os
import stat
import struct
import weakref
import zlib
from dataclasses import asdict
from functools import lru_cache
from math import isfinite
from pathlib import Path
from typing import Any

from .locks import FileLock
from .spec import Limit, Snapshot, Spec, Values

MAGIC = b"stepwatch store 1\n".ljust(24, b"\0")
MAX_BYTES = 256 * 2**20

_HEADER = struct.Struct("=24sQ")  # magic, end of the last whole entry
_ENTRY = struct.Struct("=QII")  # offset of the family's entry (0: is one), text size, text CRC
_FIRST_SIZE = 16 * 2**10


class BadFileError(Exception):
    """The file is damaged, or not in this version of our format."""


def _entry(family: int, content: object, cells: bytes = b"") -> bytes:
    text = json.dumps(content, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return _ENTRY.pack(family, len(text), zlib.crc32(text)) + text + cells


class Writer:
    """One process's file, locked for as long as the process may write to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._families: dict[Spec, int] = {}
        self._end = _HEADER.size
        self._view = memoryview(b"")
        # Readers must never find the file empty or unlocked, so it gets its name last.
        draft = path.with_suffix(".new")
        self._lock = FileLock(draft)
        self._lock.acquire()
        try:
            self._fd = os.open(draft, os.O_RDWR)
            weakref.finalize(self, os.close, self._fd).atexit = False
            self._grow(_FIRST_SIZE)
            _HEADER.pack_into(self._view, 0, MAGIC, self._end)
            draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)

    def add(self, spec: Spec, values: Values) -> "memoryview[float]":
        """Append a series and return its cells. Raises OSError if the disk is full."""
        if spec not in self._families:
            self._families[spec] = self._append(_entry(0, asdict(spec)))
        size = 8 * spec.cells
        entry = _entry(self._families[spec], values, bytes(size))
        end = self._append(entry) + len(entry)
        return self._view[end - size : end].cast("d")

    def _append(self, entry: bytes) -> int:
        while self._end + len(entry) > len(self._view):
            self._grow(min(2 * len(self._view), len(self._view) + 2**20))
        start = self._end
        self._end += len(entry)
        self._view[start : start + len(entry)] = entry
        self._view[len(MAGIC) : _HEADER.size].cast("Q")[0] = self._end
        return start

    def _grow(self, size: int) -> None:
        if size > MAX_BYTES:
            raise OSError(f"{self.path} has reached its limit of {MAX_BYTES} bytes")
        # Real zeros, not a hole: a full disk then fails here, and not by SIGBUS at a later store.
        written = len(self._view)
        while written < size:
            written += os.pwrite(self._fd, bytes(size - written), written)
        # Cells handed out earlier keep their own mapping of the same pages.
        self._view = memoryview(mmap.mmap(self._fd, size))


def write(path: Path, snapshot: Snapshot) -> None:
    """Replace a whole file, in one step."""
    body = bytearray(_HEADER.size)
    for spec, series in snapshot.items():
        family = len(body)
        body += _entry(0, asdict(spec))
        for values, cells in series.items():
            body += _entry(family, values, struct.pack(f"={len(cells)}d", *cells))
    _HEADER.pack_into(body, 0, MAGIC, len(body))
    draft = path.with_suffix(".next")
    try:
        draft.touch(0o600)
        draft.write_bytes(body)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(path: Path, *, seldom_changes: bool = False) -> Snapshot:
    """Return what a file holds. It is copied, not mapped, so truncation cannot raise SIGBUS."""
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode) or status.st_size > MAX_BYTES:
        raise BadFileError(path)
    try:
        return dict((_parse_once if seldom_changes else _parse)(path.read_bytes()))
    except (ValueError, TypeError, LookupError, struct.error, PermissionError) as error:
        raise BadFileError(path) from error


def _parse(data: bytes) -> Snapshot:
    magic, end = _HEADER.unpack_from(data)
    if magic != MAGIC or not _HEADER.size <= end <= len(data):
        raise ValueError("bad header")
    doubles: Any = memoryview(data)[:end].cast("d")
    snapshot: Snapshot = {}
    families = {}
    at = _HEADER.size
    while at < end:
        family, size, crc = _ENTRY.unpack_from(data, at)
        start, at = at, at + _ENTRY.size + size
        text = data[at - size : at]
        if not family:
            spec = _spec(text, crc)
            counts = {"counter": spec.cells, "histogram": spec.cells - 1}.get(spec.kind)
            families[start] = snapshot.setdefault(spec, {}), spec.cells, counts, len(spec.labels)
            continue
        series, width, counts, labels = families[family]
        values = _values(text, crc)
        series[values] = cells = doubles[at // 8 : at // 8 + width].tolist()
        at += 8 * width
        if (
            len(values) != labels
            or not isfinite(sum(cells))
            or (counts and min(cells[:counts]) < 0)
        ):
            raise ValueError("bad series")
    if at != end:
        raise ValueError("bad end mark")
    return snapshot


_parse_once = lru_cache(maxsize=2)(_parse)


@lru_cache(maxsize=2**16)
def _values(text: bytes, crc: int) -> Values:
    if zlib.crc32(text) != crc:
        raise ValueError("bad checksum")
    return tuple(json.loads(text))


@lru_cache(maxsize=2**10)
def _spec(text: bytes, crc: int) -> Spec:
    if zlib.crc32(text) != crc:
        raise ValueError("bad checksum")
    fields = json.loads(text)
    fields["labels"], fields["bounds"] = tuple(fields["labels"]), tuple(fields["bounds"])
    fields["limits"] = tuple(
        Limit(tuple(limit["labels"]), limit["most"], tuple(map(tuple, limit["spare"])))
        for limit in fields["limits"]
    )
    return Spec(**fields)

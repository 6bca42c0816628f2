"""Finds the top-level `model` of a JSON body as it passes, without keeping or parsing the body."""

import json
import re
from contextlib import suppress

MAX_BYTES = 64 * 2**20
MAX_PUNCTUATION = 2**20
"""The most quotes and brackets before the field. They cost more to scan than other bytes do."""

_MAX_CANDIDATES = 1000
_SLICE_BYTES = 2**16
# A name has up to 200 characters, and JSON writes each in up to 12 bytes.
_FIELD = re.compile(rb'"model"\s{0,64}:\s{0,64}("(?:[^"\\]|\\.){0,1200}+")')
_MAX_FIELD_BYTES = 2600
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{}'))


class ModelFinder:
    """Follows the nesting of a body's chunks, with a few passes at the speed of C over each.

    Attributes:
        gave_up: Whether it reached one of its limits before it found the field.
    """

    def __init__(self) -> None:
        self.gave_up = False
        self._name: object = None
        self._unread = b""  # The end of the last chunk, where the field may have begun.
        self._depth = self._bytes = self._punctuation = self._candidates = 0
        self._in_string = self._after_backslash = self._ends_an_object = False

    def name(self) -> object:
        """Return the field's value, once the body has ended. One that was cut short has none."""
        return self._name if self._ends_an_object else None

    def add(self, chunk: bytes) -> None:
        if end := chunk[-_MAX_FIELD_BYTES:].rstrip():
            self._ends_an_object = end.endswith(b"}")
        for start in range(0, len(chunk), _SLICE_BYTES):
            if self._name is not None or self.gave_up:
                return
            self._search(self._unread + chunk[start : start + _SLICE_BYTES])
            self.gave_up = self._name is None and (
                self._bytes > MAX_BYTES
                or self._punctuation > MAX_PUNCTUATION
                or self._candidates > _MAX_CANDIDATES
            )

    def _search(self, text: bytes) -> None:
        read = 0
        for field in _FIELD.finditer(text) if b'"' in text else ():
            self._candidates += 1
            self._read(text[read : field.start()])
            if self._depth == 1 and not self._in_string:
                self._name = ""
                with suppress(ValueError):
                    self._name = json.loads(field[1])
                return
            self._read(field[0])
            read = field.end()
        kept_from = max(read, len(text) - _MAX_FIELD_BYTES)
        self._read(text[read:kept_from])
        self._unread = text[kept_from:]

    def _read(self, text: bytes) -> None:
        """Move past some text, and note the depth at its end and whether that is in a string."""
        self._bytes += len(text)
        if self._after_backslash or b"\\" in text:
            text = (b"\\" * self._after_backslash + text).replace(b"\\\\", b"").replace(b'\\"', b"")
            self._after_backslash = text.endswith(b"\\")
        if self._in_string and b'"' not in text:
            return
        punctuation = text.translate(None, _NOT_PUNCTUATION)
        self._punctuation += len(punctuation)
        pieces = punctuation.replace(b'""', b"").split(b'"')
        brackets = b"".join(pieces[self._in_string :: 2])
        self._depth += 2 * (brackets.count(b"{") + brackets.count(b"[")) - len(brackets)
        self._in_string ^= len(pieces) % 2 == 0

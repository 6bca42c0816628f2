"""Request ids: which inbound ones are kept, and how new ones are made."""

import os
import re
from collections.abc import Callable

from .._runtime import in_forked_child
from .faults import Faults

is_valid = re.compile(rb"[A-Za-z0-9\-_.:=+/@;#]{1,128}").fullmatch

_UUIDS_AT_ONCE = 256
_VARIANT = bytes.maketrans(b"0123456789abcdef", b"89ab" * 4)
_unused: list[str] = []

in_forked_child(_unused.clear)


def valid_or_none(text: str) -> str | None:
    """Return an inbound id that came as text, if it may be kept."""
    return text if text.isascii() and is_valid(text.encode()) else None


def new_uuid() -> str:
    """Return a UUID4. Making them 256 at a time costs a tenth of `str(uuid.uuid4())`."""
    while True:
        try:
            return _unused.pop()
        except IndexError:
            _unused.extend(_make_uuids())


def guarded_source(new_id: Callable[[], object], faults: Faults) -> Callable[[], str]:
    """Let a user's source of ids return any object, as `uuid.uuid4` does, or fail."""

    def make_id() -> str:
        try:
            text = str(new_id())
            if not text.isprintable() or text != text.strip():  # A server would refuse the header.
                raise ValueError(f"{text!r} cannot be a header's value.")
            return text
        except Exception as error:
            faults.report("bad_value", "new_id= failed, so a UUID stands in.", error)
            return new_uuid()

    return make_id


def _make_uuids() -> list[str]:
    # Each id starts as 37 random hex digits. Its dashes, its version and variant digits, and a
    # space to split at are then written over them.
    text = bytearray(os.urandom(37 * _UUIDS_AT_ONCE // 2).hex(), "ascii")
    for place, character in ((8, b"-"), (13, b"-"), (14, b"4"), (18, b"-"), (23, b"-"), (36, b" ")):
        text[place::37] = character * _UUIDS_AT_ONCE
    text[19::37] = text[19::37].translate(_VARIANT)
    return text.decode().split()

"""Request ids: which inbound ones are kept, and how new ones are made."""

import os
import re
from collections.abc import Callable

from .._store import in_forked_child

is_valid = re.compile(rb"[A-Za-z0-9\-_.:=+/@;#]{1,128}").fullmatch

_BATCH = 256
_VARIANT = bytes.maketrans(b"0123456789abcdef", b"89ab" * 4)
_unused: list[str] = []

in_forked_child(_unused.clear)


def new_uuid() -> str:
    """Return a UUID4. Making them 256 at a time costs a tenth of `str(uuid.uuid4())`."""
    while True:
        try:
            return _unused.pop()
        except IndexError:
            _unused.extend(_batch())


def as_text(new_id: Callable[[], object]) -> Callable[[], str]:
    """Let a user's source of ids return any object, as `uuid.uuid4` does."""
    return new_uuid if new_id is new_uuid else lambda: str(new_id())


def _batch() -> list[str]:
    # 37 random hex digits for each id, with the fixed places and a separator written over them.
    text = bytearray(os.urandom(37 * _BATCH // 2).hex(), "ascii")
    for place, character in ((8, b"-"), (13, b"-"), (14, b"4"), (18, b"-"), (23, b"-"), (36, b" ")):
        text[place::37] = character * _BATCH
    text[19::37] = text[19::37].translate(_VARIANT)
    return text.decode().split()

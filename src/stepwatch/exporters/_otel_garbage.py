"""Keeps the garbage collector out of the SDK.

It ends the steps of abandoned generators at any moment, even while its thread holds one of the
SDK's locks, which are not re-entrant. So what it ends is put off until the next record.
"""

import gc
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from threading import get_ident

from .._store import in_forked_child

_collecting: int | None = None  # the thread
_put_off: deque[Callable[[], object]] = deque()


@cache
def watch() -> None:
    gc.callbacks.append(_note)
    in_forked_child(_put_off.clear)


def _note(phase: str, info: object) -> None:
    global _collecting
    _collecting = get_ident() if phase == "start" else None


def is_collecting() -> bool:
    return _collecting is not None and _collecting == get_ident()


def put_off(function: Callable[..., object], *args: object) -> None:
    _put_off.append(partial(function, *args))


def catch_up() -> None:
    while _put_off and not is_collecting():
        try:
            function = _put_off.popleft()
        except IndexError:  # Another thread took the last one.
            return
        function()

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

# Readable, so that the usual case costs no call.
collecting: int | None = None  # the thread
waiting: deque[Callable[[], object]] = deque()


@cache
def watch() -> None:
    gc.callbacks.append(_note)
    in_forked_child(waiting.clear)


def _note(phase: str, info: object) -> None:
    global collecting
    collecting = get_ident() if phase == "start" else None


def is_here() -> bool:
    """Tell whether the collector is what runs this code."""
    return collecting == get_ident()


def put_off(function: Callable[..., object], *args: object) -> None:
    waiting.append(partial(function, *args))


def catch_up() -> None:
    while waiting and not is_here():
        try:
            function = waiting.popleft()
        except IndexError:  # Another thread took the last one.
            return
        function()

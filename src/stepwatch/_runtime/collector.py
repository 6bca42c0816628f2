"""Our one callback of the garbage collector."""

import gc
from collections.abc import Callable
from threading import get_ident

_Listener = Callable[[str, dict[str, int]], None]

collecting_thread: int | None = None
"""The ident of the thread that is running a collection now, once `watch` has been called."""

_listeners: list[_Listener] = []


def watch(listener: _Listener | None = None) -> None:
    """Keep `collecting_thread` up to date, and pass the collector's calls on to `listener`.

    A collection can begin while any lock is held, so a listener must take none. Asking twice
    changes nothing.
    """
    if listener and listener not in _listeners:
        _listeners.append(listener)
    if _on_collection not in gc.callbacks:
        gc.callbacks.append(_on_collection)


def in_collection() -> bool:
    """Tell whether the collector is what runs this code."""
    return collecting_thread == get_ident()


def _on_collection(phase: str, info: dict[str, int]) -> None:
    global collecting_thread
    collecting_thread = get_ident() if phase == "start" else None
    for listener in _listeners:
        listener(phase, info)

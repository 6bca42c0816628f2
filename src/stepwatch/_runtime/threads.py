"""Starts every thread of ours."""

import contextvars
import threading
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import TypeVar

import anyio.to_thread

_T = TypeVar("_T")


def start_thread(name: str, target: Callable[..., object], *arguments: object) -> threading.Thread:
    """Call `target` on a new daemon thread, which is named `stepwatch-<name>`.

    Its context is empty. From Python 3.14 on, a thread can inherit the context of the code that
    starts it, and would then keep that request alive and log under its id.

    Raises:
        RuntimeError: The process is out of threads, or is exiting.
    """
    run = contextvars.Context().run
    thread = threading.Thread(None, run, f"stepwatch-{name}", [target, *arguments], daemon=True)
    thread.start()
    return thread


def try_start_thread(name: str, target: Callable[..., object], *arguments: object) -> bool:
    """Start a thread if the process can have one more, and tell whether it could.

    This is for code that runs while the app serves, which must not raise and can try again later.
    """
    try:
        start_thread(name, target, *arguments)
    except RuntimeError:
        return False
    return True


async def run_off_the_loop(
    limiter: anyio.CapacityLimiter, function: Callable[..., _T], *arguments: object
) -> _T:
    """Call a function on one of anyio's threads, or right here if gevent has patched threads.

    A thread is then a greenlet on this very thread. uvloop, or a loop that was made before the
    patch, never yields to it, so waiting for it would never end.
    """
    if not isinstance(threading.get_ident, BuiltinFunctionType):
        return function(*arguments)
    return await anyio.to_thread.run_sync(function, *arguments, limiter=limiter)

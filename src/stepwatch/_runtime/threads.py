"""Starts every thread of ours."""

import contextvars
import threading
from collections.abc import Callable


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

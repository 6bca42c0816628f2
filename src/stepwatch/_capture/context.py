"""The one context variable: the innermost step that is running, or else the request or batch."""

import sys
import threading
from contextvars import ContextVar
from typing import Any

current: ContextVar[Any] = ContextVar("stepwatch", default=None)

_probe: ContextVar[object] = ContextVar("stepwatch_probe")
_this_thread = threading.local()


def _get_unless_inherited() -> Any:
    """Return what is current, but not what the thread inherited from the code that started it.

    A pool starts its threads inside whichever request needs one first, and then gives them other
    requests' work. Work that carries its context along runs in a context other than the thread's.
    """
    value, own_context = current.get(), getattr(threading.current_thread(), "_context", None)
    if own_context is None:
        return value
    inherited = vars(_this_thread).setdefault("inherited", own_context.get(current))
    if value is inherited is not None:
        # Python cannot say which context is running. So set a variable, and see whether the
        # thread's own context has got the value.
        _probe.set(mark := object())
        if own_context.get(_probe) is mark:
            current.set(None)
            _this_thread.inherited = value = None
    return value


# These are looked up once, because they are called several times for each step. Threads inherit a
# context only on free-threaded Python, or with `-X thread_inherit_context`.
_THREADS_INHERIT = getattr(sys.flags, "thread_inherit_context", False)
get_current = _get_unless_inherited if _THREADS_INHERIT else current.get
set_current, reset_current = current.set, current.reset

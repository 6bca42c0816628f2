"""Lets objects reset themselves in a forked child, without keeping them alive."""

import os
import weakref
from collections.abc import Callable

_watchers: set["weakref.WeakMethod[Callable[[], None]]"] = set()


def watch_forks(method: Callable[[], None]) -> None:
    """Call a bound method in every forked child, for as long as its object lives."""
    _watchers.add(weakref.WeakMethod(method, _watchers.discard))


def in_forked_child(function: Callable[[], object]) -> None:
    """Call a function in every forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def _tell_watchers() -> None:
    for watcher in list(_watchers):
        if method := watcher():
            method()


in_forked_child(_tell_watchers)

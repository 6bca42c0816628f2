"""Lets objects reset themselves in a forked child, without keeping them alive."""

import os
import weakref
from collections.abc import Callable

_methods: set["weakref.WeakMethod[Callable[[], None]]"] = set()


def watch_forks(method: Callable[[], None]) -> None:
    """Call a bound method in every forked child, for as long as its object lives."""
    add_weakly(_methods, method)


def add_weakly(
    methods: set["weakref.WeakMethod[Callable[[], None]]"], method: Callable[[], None]
) -> None:
    """Add a bound method to a set, and remove those whose objects are gone."""
    # Not by a callback: if that frees a WeakMethod while its class dies too, as at exit, Python
    # prints a traceback.
    methods.difference_update([each for each in methods.copy() if each() is None])
    methods.add(weakref.WeakMethod(method))


def in_forked_child(function: Callable[[], object]) -> None:
    """Call a function in every forked child."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)


def around_fork(before: Callable[[], object], after_in_parent: Callable[[], object]) -> None:
    """Call two functions on the thread that forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after_in_parent)


def _call_methods() -> None:
    for reference in list(_methods):
        if method := reference():
            method()


in_forked_child(_call_methods)

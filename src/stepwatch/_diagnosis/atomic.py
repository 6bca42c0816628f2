"""Reads other threads' frames, coroutines and variables without ever keeping one alive.

Python code can lose the GIL between any two statements. If it holds a frame then, the function's
locals outlive their function, and end on our thread. If it has just seen that a coroutine is
suspended, the coroutine may be running by the next statement, and reading `cr_await` then crashes
Python 3.11 and 3.12.

A call that runs only C code cannot lose the GIL. So a read is first *planned*, as lazy iterators
from `itertools` and `operator`, and then `AtomicRead.run` does all of it in one call of `list`.

Nothing in a plan may run Python code: no lambda, no generator, no property, and no attribute of
an object whose class is unknown. Pass such objects through `of_type` first. And no iterator may
keep an object once its step is over, as `repeat` or an unfinished `flatten` would.
"""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, compress, islice, repeat, starmap
from operator import call, is_, is_not, itemgetter
from typing import Any

Held = list[Any]
"""A list of the app's objects. It is empty both before and after the read runs."""

flatten = chain.from_iterable
_is_not_none = partial(is_not, None)
_last_item = itemgetter(slice(-1, None))


class AtomicRead:
    """A plan of steps, which run in the order in which they were added."""

    def __init__(self) -> None:
        self._steps: list[tuple[Any, ...]] = []
        self._releases: list[tuple[Any, ...]] = []
        if sys.version_info < (3, 12):
            # Python 3.11 can collect in the middle of a C call, and finalizers are Python code.
            # No other thread runs until the collector is back as it was.
            enable_if_enabled = self.copy(compress([gc.enable], result_of(gc.isenabled)))
            self._steps.append((gc.disable,))
            self._releases.append((list.extend, [], map(call, enable_if_enabled)))

    def hold(self, objects: Iterable[Any]) -> Held:
        """Keep the app's objects for later steps, which may go through them several times."""
        held = self.copy(objects)
        self._releases.insert(0, (list.clear, held))  # Before the collector is back.
        return held

    def follow(self, first: Iterable[Any], successors: Callable[[Held], Any], limit: int) -> Held:
        """Hold a linked list. `successors` maps the objects so far, lazily, to the next of each."""
        held = self.hold(first)
        # The list grows while its own iterator reads it, until an object has no successor.
        self._steps.append((list.extend, held, islice(not_none(successors(held)), limit)))
        return held

    def copy(self, values: Iterable[Any]) -> list[Any]:
        """Return a list that `run` will fill. It may get plain values and weak references only."""
        copied: list[Any] = []
        self._steps.append((list.extend, copied, values))
        return copied

    def run(self) -> None:
        try:
            list(starmap(call, self._steps + self._releases))
        except BaseException:
            list(starmap(call, self._releases))
            raise


def result_of(function: Callable[[], Any]) -> Iterator[Any]:
    """Call a C function or a weak reference when the read runs. None gives no result."""
    return not_none(map(call, (function,)))


def not_none(objects: Iterable[Any]) -> Iterator[Any]:
    return filter(_is_not_none, objects)


def column(objects: Iterable[Any], name: str) -> Iterator[Any]:
    """Give each object's attribute, or None where it has none."""
    return map(getattr, objects, repeat(name), repeat(None))


def attribute(objects: Iterable[Any], *names: str) -> Iterator[Any]:
    """Give the value at a path of attributes, for those objects that have one."""
    for name in names:
        objects = not_none(column(objects, name))
    return iter(objects)


def are_of_type(objects: Iterable[Any], kinds: type | tuple[type, ...]) -> Iterator[bool]:
    # `isinstance` would ask each object for its `__class__`, which a proxy answers in Python.
    return map(issubclass, map(type, objects), repeat(kinds))


def of_type(objects: Held, kinds: type | tuple[type, ...]) -> Iterator[Any]:
    return compress(objects, are_of_type(objects, kinds))


def where(objects: Held, name: str, value: object) -> Iterator[Any]:
    """Give the objects whose attribute is this very value."""
    return compress(objects, map(is_, column(objects, name), repeat(value)))


def referents(objects: Iterable[Any]) -> Iterator[Any]:
    """Give what the objects refer to. For a suspended coroutine, that includes its variables."""
    return flatten(map(gc.get_referents, objects))


def last(objects: Held) -> Iterator[Any]:
    return flatten(map(_last_item, (objects,)))

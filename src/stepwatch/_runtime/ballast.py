"""Keeps the garbage collector, and so the app's finalizers, off our threads.

CPython counts the containers that were made, less those that were freed. The thread that takes
this count past a threshold runs the collection. Raising the threshold while we work would be
visible to the app, and would only save the collection up for the moment when we restore it.
"""

import gc
from collections.abc import Callable
from itertools import repeat, starmap
from types import CellType
from typing import Any, TypeVar
from weakref import WeakSet

from .forks import in_forked_child

_T = TypeVar("_T")

_SIZE = 600  # More containers than a round of our work has alive at once.
_MARGIN = 16  # For the containers that refilling and then starting to wait make.

_of_working_threads: "WeakSet[Ballast]" = WeakSet()
in_forked_child(_of_working_threads.clear)


class Ballast:
    """Empty containers that a thread frees before it works, to lower the collector's count.

    It makes them again before it sleeps, so the app's next collection comes when it would have.
    This is no context manager, because entering one makes containers.
    """

    def __init__(self) -> None:
        self._cells: list[CellType] = []  # Cells have no free list, which would bypass the count.

    def wait(self, block: Callable[..., _T], *arguments: Any) -> _T:
        """Call the function in which a thread sleeps between two rounds of its work."""
        self.refill()
        try:
            return block(*arguments)
        finally:
            self.drop()

    def drop(self) -> None:
        count = gc.get_count()[0]
        shortfall = count + _SIZE - gc.get_threshold()[0]
        if shortfall > 0:  # Calling `min` here would make a tuple, which could start a collection.
            del self._cells[: count if count < shortfall else shortfall]
        _of_working_threads.add(self)

    def refill(self) -> None:
        """Make as many as fit under the threshold. The rest wait for the app's next collection."""
        _of_working_threads.discard(self)
        # Another thread that is in the middle of its work relies on the room that it found.
        reserved = _SIZE if _of_working_threads else _MARGIN
        room = gc.get_threshold()[0] - gc.get_count()[0] - reserved
        missing = _SIZE - len(self._cells)
        if room > 0 and missing:
            self._cells += starmap(CellType, repeat((), min(room, missing)))

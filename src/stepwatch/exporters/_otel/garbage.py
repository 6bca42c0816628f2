"""Keeps the garbage collector from calling into the SDK.

The collector ends the steps of abandoned generators at any moment, even while its thread holds one
of the SDK's locks, which are not re-entrant. So those calls are deferred until the next record.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

from ..._runtime import collector, in_forked_child

deferred: deque[Callable[[], object]] = deque()
in_forked_child(deferred.clear)


def defer(function: Callable[..., object], *arguments: object) -> None:
    deferred.append(partial(function, *arguments))


def run_deferred() -> None:
    while deferred and not collector.in_collection():
        try:
            function = deferred.popleft()
        except IndexError:  # Another thread took the last one.
            return
        function()

"""What runs when a process exits, and in which order."""

import atexit
import os
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto
from functools import cache


class ExitStage(Enum):
    """The stages in the order in which they run. Each may leave work for the ones after it."""

    FLUSH_EXPORTERS = auto()  # For exporters that were used without a started recorder.
    CLOSE_RECORDERS = auto()
    FLUSH_WARNINGS = auto()
    REMOVE_FILES = auto()


_hooks: dict[ExitStage, list[Callable[[], object]]] = {stage: [] for stage in ExitStage}


def at_exit(stage: ExitStage, hook: Callable[[], object]) -> None:
    """Call a function when this process exits, or one that is forked from it."""
    _hooks[stage].append(hook)


def _run(*stages: ExitStage) -> None:
    with ExitStack() as stack:  # It calls the last hook first, and goes on if one raises.
        for stage in reversed(stages):
            for hook in _hooks[stage]:
                stack.callback(hook)


# atexit calls the last registered function first, and both of the imports below register one.
# So warnings are flushed before `logging` closes its handlers. Unless the app imported
# `multiprocessing.util` first, the files are removed after that has waited for the children.
atexit.register(_run, ExitStage.REMOVE_FILES)
import logging  # noqa: E402, F401
import multiprocessing.util  # noqa: E402

atexit.register(
    _run, ExitStage.FLUSH_EXPORTERS, ExitStage.CLOSE_RECORDERS, ExitStage.FLUSH_WARNINGS
)


def watch_child_exit() -> None:
    """Have the hooks run even if this is a process that `multiprocessing` forked.

    Such a process skips atexit, and drops the finalizers that it inherits or is given at the fork.
    So whoever first has something to flush in a process calls this.
    """
    _add_finalizers(os.getpid())


@cache  # Once for each process.
def _add_finalizers(pid: int) -> None:
    if multiprocessing.parent_process():
        stages = ExitStage.FLUSH_EXPORTERS, ExitStage.CLOSE_RECORDERS
        multiprocessing.util.Finalize(None, _run, stages, exitpriority=0)
        multiprocessing.util.Finalize(None, _run, (ExitStage.FLUSH_WARNINGS,), exitpriority=-1)

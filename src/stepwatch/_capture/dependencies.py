"""Pauses a `with step()` block that is open at the `yield` of a FastAPI dependency.

The endpoint runs during that `yield`, and neither its time nor its exception is the block's. Python
tells a block nothing of a `yield`. But FastAPI runs the generator as a `contextlib` context
manager, whose `__enter__` returns just as the generator yields, and whose `__exit__` resumes it.

The app's own `@contextmanager` is left alone: it wraps its `yield` in a step to time the body.
"""

import functools
import inspect
import weakref
from types import FrameType
from typing import Any

from .context import get_current
from .request import Request
from .runs import UNTIMED, PausedRuns, StepRun

GENERATOR_FLAGS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

_CALLERS = ("fastapi.", "anyio.")  # FastAPI enters a plain generator through anyio's threads.


def pause_at_a_dependencys_yield(run: StepRun, frame: FrameType) -> None:
    """If the generator whose frame has just started a block is a dependency, follow its `yield`."""
    if run is UNTIMED or not isinstance(run.owner, Request):
        return
    if (entering := _frame_that_enters_the_dependency(frame)) is None:
        return
    manager = entering.f_locals["self"]
    if not isinstance(manager.gen, _Dependency):
        manager.gen = _Dependency(manager.gen)
        # A frame lets go of its trace function when it returns, which is the only sign of the
        # `yield`. No tracing is turned on, and a debugger's function stays in place inside ours.
        entering.f_trace = trace = functools.partial(entering.f_trace or _trace_nothing)
        weakref.finalize(trace, manager.gen.pause).atexit = False
    manager.gen.runs.append(run)


def _frame_that_enters_the_dependency(generator: FrameType) -> FrameType | None:
    """Return the frame of the `__enter__` or `__aenter__` that FastAPI has called, if it has."""
    entering = generator.f_back
    if entering is None or _module(entering) != "contextlib":
        return None
    if entering.f_code.co_name not in ("__enter__", "__aenter__"):
        return None
    caller = entering.f_back
    while caller and _module(caller) == "contextlib":  # An `ExitStack` lies between.
        caller = caller.f_back
    if caller is None:
        return None
    if _module(caller).startswith(_CALLERS):
        return entering
    # This is a context manager of the app's, but a dependency may be what has entered it.
    is_generator = caller.f_code.co_flags & GENERATOR_FLAGS
    return _frame_that_enters_the_dependency(caller) if is_generator else None


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _trace_nothing(*event: object) -> None:
    pass


class _Dependency:
    """Stands in for a dependency's generator in its context manager, to see it being resumed.

    Attributes:
        runs: The blocks that have started in it, outermost first.
    """

    def __init__(self, generator: Any) -> None:
        self.runs: list[StepRun] = []
        self._generator = generator
        self._paused: tuple[StepRun, PausedRuns] | None = None

    def pause(self) -> None:
        """Pause the outermost open block, and with it those inside."""
        runs, self.runs = [run for run in self.runs if run.arguments is not None], []
        is_running = getattr(self._generator, "ag_running", False)  # A debugger can cause this.
        if runs and runs[-1] is get_current() and not is_running:
            self._paused = runs[0], runs[0].pause()

    def _resumed(self, thrown: BaseException | None = None) -> Any:
        if self._paused:
            (run, paused_runs), self._paused = self._paused, None
            run.resume(paused_runs, thrown)
        return self._generator

    def __next__(self) -> Any:
        return next(self._resumed())

    def __anext__(self) -> Any:
        return anext(self._resumed())

    def throw(self, *exception: Any) -> Any:
        return self._resumed(_instance(exception)).throw(*exception)

    def athrow(self, *exception: Any) -> Any:
        return self._resumed(_instance(exception)).athrow(*exception)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._generator, name)


def _instance(exception: tuple[Any, ...]) -> BaseException:
    """Python 3.11's `contextlib` also passes `throw` the exception's class and its traceback."""
    return next(each for each in exception if isinstance(each, BaseException))

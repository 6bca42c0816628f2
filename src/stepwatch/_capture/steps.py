"""`timed_step` and `step`: timing a function or a block.

cloudpickle copies a wrapper's code, with the globals that it uses. So a wrapper must not use the
ContextVar, which cannot be pickled. And stored pickles need `_awaited`, `_itself` and the
functions of `pytorch.py` under those names.
"""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from dataclasses import replace
from sys import modules
from types import CoroutineType, FunctionType
from typing import Any, Self, TypeVar, overload

from .._core.schema import checked_model, label_value, named_model
from .context import get_current, set_current
from .dependencies import GENERATOR_FLAGS, pause_at_a_dependencys_yield
from .generators import timed_async_generator, timed_generator
from .methods import decorate_function
from .pytorch import COMPILER, is_compiling, synchronize
from .request import Request
from .runs import (
    BLOCK_ARGUMENTS,
    UNTIMED,
    Step,
    StepRun,
    begin,
    sync_in_thread,
)

_F = TypeVar("_F", bound="Callable[..., Any] | classmethod[Any, ..., Any]")
_Sync = Callable[[], object] | None
_new_object = object.__new__


@overload
def timed_step(name: _F, /) -> _F: ...
@overload
def timed_step(
    name: str | None = None,
    *,
    model_name: str | None = None,
    model_version: str | int | None = None,
    sync: _Sync = None,
) -> Callable[[_F], _F]: ...
def timed_step(
    name: Any = None,
    *,
    model_name: str | None = None,
    model_version: str | int | None = None,
    sync: _Sync = None,
) -> Any:
    """Time each call of a function or method, of any kind, as a step.

    A generator gives one sample, without the time that its consumer takes. Inside code that
    `torch.compile` has compiled, a step is skipped.

    Args:
        name: The step's name. The function's own by default.
        model_name: The model that this step belongs to, whatever the request's.
        model_version: That model's version.
        sync: Called before the clock stops, to wait for a device, unless the step raised or a
            CUDA graph is being captured. In an async step it runs in a thread.
    """
    if name is not None and not isinstance(name, str):
        return timed_step(model_name=model_name, model_version=model_version, sync=sync)(name)

    def decorate(function: Any) -> Any:
        if inspect.isclass(function) or not callable(function):
            raise TypeError(
                f"timed_step times functions and methods, not {function!r}. For a class, use "
                "instrument_handler(); on a property, put @timed_step below @property."
            )
        chosen = getattr(function, "__name__", None) if name is None else name
        return timed(function, make_step(chosen, model_name, model_version, sync))

    return functools.partial(decorate_function, decorator=decorate)


def make_step(name: object, model_name: object, model_version: object, sync: _Sync) -> Step:
    if not isinstance(name, str) or not name:
        raise ValueError(f'A step needs a name, as in @timed_step("predict"), not {name!r}.')
    if sync is not None and (not callable(sync) or inspect.iscoroutinefunction(sync)):
        raise TypeError(
            "sync must be a plain function that names its device, such as "
            f"functools.partial(torch.cuda.synchronize, device), not {sync!r}."
        )
    return Step(label_value(name), checked_model(model_name, model_version), sync)


def timed(function: Callable[..., Any], step: Step) -> Callable[..., Any]:
    """Return a plain function of the same kind, which pickles wherever `function` did."""
    step = replace(step, function_name=getattr(function, "__name__", None))
    if inspect.isasyncgenfunction(function):
        wrapper = timed_async_generator(function, step)
    elif inspect.isgeneratorfunction(function):
        wrapper = timed_generator(function, step)
    elif inspect.iscoroutinefunction(function):
        wrapper = _timed_coroutine(function, step)
    else:
        wrapper = _timed_function(function, step)
    wrapper = _with_the_globals_of(inspect.unwrap(function), wrapper)
    functools.update_wrapper(wrapper, function, updated=())
    if inspect.isroutine(function):
        vars(wrapper).update(getattr(function, "__dict__", {}), __wrapped__=function)
        for name in ("cache_clear", "cache_info"):  # of `functools.lru_cache`
            if hasattr(function, name):
                setattr(wrapper, name, getattr(function, name))
    vars(wrapper)["_stepwatch"] = step, function
    if inspect.isfunction(function):  # TorchScript then compiles the function itself.
        vars(wrapper).setdefault("__prepare_scriptable__", functools.partial(_itself, function))
    return wrapper


def _itself(function: object) -> object:
    return function


def _with_the_globals_of(function: Any, wrapper: Any) -> Callable[..., Any]:
    """Return a copy of the wrapper, with code of its own, that knows the names `function` knows.

    `torch.compile` limits its graphs for each code object. TorchScript, `torch.fx` and older
    releases of FastAPI read the source or annotations of `function`, but the wrapper's globals.
    """
    code, namespace = wrapper.__code__, wrapper.__globals__
    if inspect.isfunction(function) and wrapper.__name__ == "plain_wrapper":
        namespace = function.__globals__
    else:
        with suppress(AttributeError, NameError):  # It has no annotations that can be read yet.
            annotations = function.__annotations__.values()
            words = re.findall(r"\w+", " ".join(a for a in annotations if isinstance(a, str)))
            if names := (set(words) & function.__globals__.keys()) - set(code.co_names):
                namespace = namespace | {name: function.__globals__[name] for name in names}
    return FunctionType(code.replace(), namespace, closure=wrapper.__closure__)


def _timed_function(_function: Callable[..., Any], _step: Step) -> Callable[..., Any]:
    # This wrapper gets the globals of the function, so it must use no global or built-in name.
    # TorchScript would let its variables hide the function's own names, so they have underscores.
    _sync, _synchronize, _begin, _time_rest = _step.sync, synchronize, begin, _awaited
    _sys, _compiler, _is_compiling = sys, COMPILER, is_compiling
    _type, _coroutine, _any_error = type, CoroutineType, BaseException

    def plain_wrapper(*args: Any, **kwargs: Any) -> Any:
        if _compiler in _sys.modules and _is_compiling():
            return _function(*args, **kwargs)
        run = _begin(_step, args)
        try:
            # `**kwargs` copies even an empty dict, so it is passed only if it holds something.
            result = _function(*args, **kwargs) if kwargs else _function(*args)
            if _type(result) is _coroutine:
                return _time_rest(result, run, _sync)
            if _sync is not None:
                _synchronize(_sync)
        except _any_error as error:
            run.fail(error)
            raise
        run.end()
        return result

    return plain_wrapper


def _timed_coroutine(function: Callable[..., Any], step: Step) -> Callable[..., Any]:
    sync = step.sync

    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        run = begin(step, args)
        try:
            result = await (function(*args, **kwargs) if kwargs else function(*args))
            if sync is not None:
                await sync_in_thread(sync)
        except BaseException as error:
            run.fail(error)
            raise
        run.end()
        return result

    return wrapper


def _awaited(
    coroutine: Coroutine[Any, Any, Any], started: StepRun, sync: _Sync
) -> Coroutine[Any, Any, Any]:
    """Go on timing a plain function's run until the coroutine that it returned has ended."""
    paused = started.pause()

    async def rest() -> Any:
        run = started if started.resume(paused) else UNTIMED
        try:
            result = await coroutine
            if sync is not None:
                await sync_in_thread(sync)
        except BaseException as error:
            run.fail(error)
            raise
        run.end()
        return result

    return rest()


class _SkippedByTheCompiler:
    """Gives `torch.compile` a `nullcontext`: it cannot go on after a graph break in our block.

    It is a base class so that `inspect.signature` still shows the arguments of `__init__`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if COMPILER in modules and is_compiling():
            return nullcontext()  # type: ignore[return-value]
        return _new_object(cls)


class step(_SkippedByTheCompiler):
    """Time a block as a step: `with step("tokenize"):`, in sync or async code.

    Args:
        name: The step's name.
        model_name: The model that this step belongs to, whatever the request's.
        model_version: That model's version.
        sync: Called before the clock stops, unless the block raised, to wait for a device. In
            async code write `async with`, so that it runs in a thread. It is not called while a
            CUDA graph is being captured.
    """

    def __init__(
        self,
        name: str,
        *,
        model_name: str | None = None,
        model_version: str | int | None = None,
        sync: _Sync = None,
    ) -> None:
        if type(name) is str and model_name is None and sync is None:
            self._step = _plain_step(name)
        else:  # The model's name may come from a client, so a bad one must not raise.
            model_name, model_version = named_model(model_name, model_version) or (None, None)
            self._step = make_step(name, model_name, model_version, sync)
        self._open_runs: list[StepRun] = []

    def __enter__(self) -> None:
        self._open_runs.append(run := begin(self._step, BLOCK_ARGUMENTS))
        if "fastapi" in modules and sys._getframe(1).f_code.co_flags & GENERATOR_FLAGS:
            pause_at_a_dependencys_yield(run, sys._getframe(1))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None and self._step.sync:
                synchronize(self._step.sync)
        except BaseException as raised:
            self._end(raised)
            raise
        self._end(error)

    async def __aenter__(self) -> None:
        self.__enter__()
        if "fastapi" in modules and sys._getframe(1).f_code.co_flags & GENERATOR_FLAGS:
            pause_at_a_dependencys_yield(self._open_runs[-1], sys._getframe(1))

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None and self._step.sync:
                await sync_in_thread(self._step.sync)
        except BaseException as raised:
            self._end(raised)
            raise
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        innermost: Any = get_current()
        # One object may be open in several tasks at once.
        run = innermost if innermost in self._open_runs else self._open_runs[-1]
        self._open_runs.remove(run)
        if run is UNTIMED or run.arguments is None:  # It may have ended with its request.
            return
        if run is not innermost:
            # A generator's block is being closed from other code, whose own step stays current.
            run.token = set_current(innermost)
        if error is None:
            run.end()
            return
        # If a request abandons a generator, the garbage collector closes it at some later time. The
        # block is then taken to have ended with the request.
        finished_at = run.owner.finished_at if isinstance(run.owner, Request) else None
        abandoned = isinstance(error, GeneratorExit) and finished_at is not None
        started_in_time = abandoned and run.started_at + run.paused_seconds <= (finished_at or 0.0)
        run.fail(error, finished_at if started_in_time else None)


@functools.lru_cache(maxsize=1024)
def _plain_step(name: str) -> Step:
    return make_step(name, None, None, None)

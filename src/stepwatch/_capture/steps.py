"""`timed_step` and `step`."""

import functools
import inspect
import re
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from types import CoroutineType, FunctionType
from typing import Any, TypeVar, overload

from .._core.schema import checked_model, label_value, named_model
from .call import Run, Step, get_frame, set_frame
from .generators import timed_async_generator, timed_generator
from .runs import BLOCK, UNTIMED, begin, sync_in_thread

_F = TypeVar("_F", bound="Callable[..., Any] | classmethod[Any, ..., Any]")
_Sync = Callable[[], object] | None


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

    A generator gives one sample, without the time that its consumer takes.

    Args:
        name: The step's name. The function's own by default.
        model_name: The model that this step belongs to, whatever the request's.
        model_version: That model's version.
        sync: Called before the clock stops, unless the step raised, to wait for a device. In an
            async step it runs in a thread.
    """
    if name is not None and not isinstance(name, str):
        return timed_step(model_name=model_name, model_version=model_version, sync=sync)(name)

    def decorate(function: Any) -> Any:
        if isinstance(function, classmethod | staticmethod):
            return type(function)(decorate(function.__func__))
        if inspect.isclass(function) or not callable(function):
            raise TypeError(
                f"timed_step times functions and methods, not {function!r}. For a class, use "
                "instrument_handler(); on a property, put @timed_step below @property."
            )
        chosen = getattr(function, "__name__", None) if name is None else name
        return timed(function, make_step(chosen, model_name, model_version, sync))

    return decorate


def make_step(name: object, model_name: object, model_version: object, sync: _Sync) -> Step:
    if not isinstance(name, str) or not name:
        raise ValueError(f'A step needs a name, as in @timed_step("predict"), not {name!r}.')
    if sync is not None and (not callable(sync) or inspect.iscoroutinefunction(sync)):
        raise TypeError(
            f"sync must be a plain function, such as torch.cuda.synchronize, not {sync!r}."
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
    with suppress(AttributeError, NameError):  # no plain function, or annotations that must wait
        wrapper = _with_annotated_names(wrapper, inspect.unwrap(function))
    functools.update_wrapper(wrapper, function, updated=())
    if inspect.isroutine(function):
        vars(wrapper).update(getattr(function, "__dict__", {}), __wrapped__=function)
        for name in ("cache_clear", "cache_info"):  # of `functools.lru_cache`
            if hasattr(function, name):
                setattr(wrapper, name, getattr(function, name))
    vars(wrapper)["_stepwatch"] = step, function
    return wrapper


def _with_annotated_names(wrapper: Any, function: Any) -> Any:
    """Older releases of FastAPI look the names in quoted annotations up in `wrapper`'s globals."""
    text = " ".join(each for each in function.__annotations__.values() if isinstance(each, str))
    code, theirs = wrapper.__code__, function.__globals__
    names = (set(re.findall(r"\w+", text)) & theirs.keys()) - set(code.co_names)
    if not names:
        return wrapper
    namespace = wrapper.__globals__ | {name: theirs[name] for name in names}
    return FunctionType(code.replace(), namespace, closure=wrapper.__closure__)


def _timed_function(function: Callable[..., Any], step: Step) -> Callable[..., Any]:
    # cloudpickle copies a wrapper's globals, so wrappers must not name the ContextVar.
    # `**kwargs` copies even an empty dict, so wrappers pass it only if it holds something.
    sync = step.sync

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        run = begin(step, args)
        try:
            result = function(*args, **kwargs) if kwargs else function(*args)
            if type(result) is CoroutineType:
                return _awaited(result, run, sync)
            if sync is not None:
                sync()
        except BaseException as error:
            run.fail(error)
            raise
        run.end()
        return result

    return wrapper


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
    coroutine: Coroutine[Any, Any, Any], begun: Run, sync: _Sync
) -> Coroutine[Any, Any, Any]:
    """Carry a plain function's run on into the coroutine that it returned."""
    paused = begun.pause()

    async def rest() -> Any:
        run = begun if begun.resume(paused) else UNTIMED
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


class step:
    """Time a block as a step: `with step("tokenize"):`, in sync or async code.

    Takes the arguments of `timed_step`. With `sync`, use `async with` in async code, so that the
    wait runs in a thread.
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
            self._step = _named(name)
        else:  # The model may be a client's word, so it is never a reason to raise.
            model_name, model_version = named_model(model_name, model_version) or (None, None)
            self._step = make_step(name, model_name, model_version, sync)
        self._open: list[Run] = []

    def __enter__(self) -> None:
        self._open.append(begin(self._step, BLOCK))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None and self._step.sync:
                self._step.sync()
        except BaseException as raised:
            self._end(raised)
            raise
        self._end(error)

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None and self._step.sync:
                await sync_in_thread(self._step.sync)
        except BaseException as raised:
            self._end(raised)
            raise
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        frame: Any = get_frame()
        # One object may be open in several tasks at once.
        run = frame if frame in self._open else self._open[-1]
        self._open.remove(run)
        if run is UNTIMED or run.args is None:  # It may have ended with its request.
            return
        if run is not frame:
            run.token = set_frame(frame)  # A generator's block, closed in other surroundings.
        call = run.call
        abandoned = isinstance(error, GeneratorExit) and call.done and hasattr(call, "duration")
        if abandoned and run.began <= (ended := call.began + call.duration):
            run.skip(call.clock() - ended)  # It has only waited for the garbage collector since.
        if error is None:
            run.end()
        else:
            run.fail(error)


@functools.lru_cache(maxsize=1024)
def _named(name: str) -> Step:
    return make_step(name, None, None, None)

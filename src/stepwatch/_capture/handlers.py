"""`instrument_handler`: timing methods of code that cannot be edited."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import MethodType
from typing import Any, TypeVar

import wrapt

from .._core.checks import as_tuple
from .._core.schema import Model
from .call import Step
from .steps import make_step, timed

_H = TypeVar("_H")
_Marks = dict[str, Model | None]  # an object's timed methods, and their models
_MARKS = "_stepwatch_steps"

_USUAL_STEPS = (
    *("preprocess", "decode_request", "predict", "inference"),
    *("explain", "explain_handle", "postprocess", "encode_response"),
)


def instrument_handler(
    obj_or_class: _H,
    steps: Iterable[str] | None = None,
    *,
    model_name: str | None = None,
    model_version: str | int | None = None,
) -> _H:
    """Time methods of an object or a class, in place, and return it.

    A patched object can be copied and pickled, and stays timed.

    Args:
        steps: The methods' names. By default, those that it has of preprocess, decode_request,
            predict, inference, explain, explain_handle, postprocess and encode_response.
    """
    handler = obj_or_class
    wanted = _USUAL_STEPS if steps is None else as_tuple("steps", steps)
    names = [name for name in wanted if callable(getattr(handler, name, None))]
    if not names or (steps is not None and len(names) < len(wanted)):
        missing = ", ".join(name for name in wanted if name not in names)
        raise ValueError(f"{handler!r} has none of: {missing}. Name its methods in steps=[...].")
    planned = {name: make_step(name, model_name, model_version, None) for name in names}
    if inspect.isclass(handler):
        for name, step in planned.items():
            wrapt.apply_patch(handler, name, _timed_member(handler, name, step))
    elif hasattr(handler, "__dict__"):
        _patch(handler, planned)
    else:
        raise TypeError(f"{handler!r} has __slots__. Pass its class to instrument_handler instead.")
    return handler


def _retimed(function: Any, step: Step) -> Callable[..., Any]:
    """Time a function that may be timed already, so that it still gives one sample."""
    earlier, original = getattr(function, "_stepwatch", (None, None))
    if earlier is None:
        return timed(function, step)
    if step.model in (None, earlier.model):
        return function  # type: ignore[no-any-return]
    if function.__wrapped__ is original and not inspect.ismethod(function):
        return timed(original, replace(earlier, model=step.model))
    return timed(function, Step(earlier.name, step.model))  # Another decorator lies between.


def _timed_member(owner: type, name: str, step: Step) -> Any:
    member = inspect.getattr_static(owner, name)
    if isinstance(member, classmethod | staticmethod):
        return type(member)(_retimed(member.__func__, step))
    if inspect.isfunction(member):
        return _retimed(member, step)
    if not hasattr(type(member), "__get__"):
        return staticmethod(_retimed(member, step))
    return _TimedDescriptor(member, step)


class _TimedDescriptor:
    """For a method that some other descriptor supplies, as scikit-learn's often are."""

    def __init__(self, descriptor: Any, step: Step) -> None:
        self._descriptor = getattr(descriptor, "_descriptor", descriptor)
        self._step = step

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return _retimed(self._descriptor.__get__(instance, owner), self._step)


class _TimedAttribute(functools.partial[Any]):
    """An object's own callable attribute. `inspect` sees a partial's kind, and this one pickles."""

    plan: tuple[Any, Step]

    def __reduce__(self) -> tuple[Any, ...]:
        return _timed_attribute, self.plan


def _timed_attribute(function: Any, step: Step) -> _TimedAttribute:
    if isinstance(function, _TimedAttribute):
        function, step = function.plan[0], step if step.model else function.plan[1]
    attribute = _TimedAttribute(_retimed(function, step))
    attribute.plan, vars(attribute)["__wrapped__"] = (function, step), function
    return attribute


def _patch(handler: Any, planned: dict[str, Step]) -> None:
    own, owner = vars(handler), type(handler)
    marks: _Marks = dict(own.get(_MARKS, {}))
    for name, step in planned.items():
        if inspect.isdatadescriptor(inspect.getattr_static(owner, name, None)):
            raise TypeError(f"{name} of {handler!r} is a property. Time what it returns instead.")
        if name in own or not hasattr(owner, name):
            own[name] = _timed_attribute(getattr(handler, name), step)
        else:
            marks[name] = step.model or marks.get(name)
    if marks:
        _mark(handler, marks)


def _mark(handler: Any, marks: _Marks) -> None:
    owner = type(handler)
    for name in (*marks, "__reduce_ex__"):
        if not isinstance(vars(owner).get(name), _IfMarked):
            wrapt.apply_patch(owner, name, _IfMarked(owner, name))
    vars(handler)[_MARKS] = marks


class _IfMarked:
    """Stands in a class for a method, and times it on the objects that are marked.

    Timed methods kept on the object would stay bound to it in any copy of its `__dict__`.
    """

    def __init__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name
        self._member = vars(owner).get(name)  # None if it is inherited

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        name, method = self._name, self._member
        if method is None:
            method = getattr(super(self._owner, owner if instance is None else instance), name)
        elif hasattr(type(method), "__get__"):
            method = method.__get__(instance, owner)
        marks = vars(instance).get(_MARKS, {}) if type(instance) is self._owner else {}
        if marks and name == "__reduce_ex__":
            return functools.partial(_reduce, method, marks)
        if name not in marks:
            return method
        if inspect.ismethod(method):
            return MethodType(_timed_once(method.__func__, name, marks[name]), method.__self__)
        return _retimed(method, Step(name, marks[name]))


@functools.lru_cache(maxsize=1024)
def _timed_once(function: Any, name: str, model: Model | None) -> Callable[..., Any]:
    return _retimed(function, Step(name, model))


def _reduce(reduce: Callable[[int], Any], marks: _Marks, protocol: int) -> Any:
    """Have a pickled object marked again, and its class patched, in the process that loads it."""
    reduced = reduce(protocol)
    return reduced if isinstance(reduced, str) else (_rebuild, (*reduced[:2], marks), *reduced[2:])


def _rebuild(make: Callable[..., Any], args: tuple[Any, ...], marks: _Marks) -> Any:
    handler = make(*args)
    _mark(handler, marks)
    return handler

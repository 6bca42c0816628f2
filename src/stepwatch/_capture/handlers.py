"""`instrument_handler`: timing methods of code that cannot be edited.

A class is timed by replacing its methods. To time one object alone, its methods' names are noted
in its `__dict__` (the object is then "marked"), and its class gets a descriptor for each that
times the method on marked objects only.

Stored pickles name this module's `_TimedObject`, `_timed_attribute`, `_IfMarked` and `_rebuild`.
"""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any, TypeVar

import wrapt

from .._core.checks import as_tuple
from .._core.schema import Model
from .methods import decorate_function
from .pytorch import is_compiling, is_compiling_in_any_thread
from .runs import Step
from .steps import make_step, timed

_H = TypeVar("_H")
_Marks = dict[str, Model | None]  # The names of an object's timed methods, and their models.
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
        obj_or_class: What to patch. Given an object, the others of its class are not timed.
        steps: The methods' names. By default, those that it has of preprocess, decode_request,
            predict, inference, explain, explain_handle, postprocess and encode_response.
        model_name: The model that these steps belong to, whatever the request's.
        model_version: That model's version.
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
            has_marked_objects = type(vars(handler).get(name)) is _IfMarked
            wrapt.apply_patch(handler, name, _timed_member(handler, name, step))
            if has_marked_objects:
                _install_descriptor(handler, name)
    elif hasattr(handler, "__dict__"):
        _patch_object(handler, planned)
    else:
        raise TypeError(f"{handler!r} has __slots__. Pass its class to instrument_handler instead.")
    return handler


def time_attribute(owner: Any, name: str, step: Step) -> None:
    """Time one attribute of a class, a module or an object, as a step of any name."""
    if inspect.isclass(owner):
        wrapt.apply_patch(owner, name, _timed_member(owner, name, step))
    elif inspect.ismodule(owner):
        wrapt.apply_patch(owner, name, _retimed(getattr(owner, name), step))
    else:
        vars(owner)[name] = _timed_attribute(getattr(owner, name), step)


def _retimed(function: Any, step: Step) -> Callable[..., Any]:
    """Time a function that may be timed already, so that it still gives one sample."""
    if type(function) is _TimedObject:
        return _TimedObject(function.__wrapped__, step) if step.model else function
    is_routine = inspect.isroutine(function)
    if not is_routine:
        return _TimedObject(function, step)
    earlier, original = getattr(function, "_stepwatch", (None, None))
    if earlier is None:
        return timed(function, step)
    if step.model in (None, earlier.model):
        return function  # type: ignore[no-any-return]
    if function.__wrapped__ is original and not inspect.ismethod(function):
        return timed(original, replace(earlier, model=step.model))
    return timed(function, Step(earlier.name, step.model))  # Another decorator wraps the timed one.


def _member(owner: type, name: str) -> Any:
    member: Any = inspect.getattr_static(owner, name, None)
    return member.__wrapped__ if type(member) is _IfMarked else member


def _timed_member(owner: type, name: str, step: Step) -> Any:
    member = _member(owner, name)
    if isinstance(member, FunctionType | classmethod | staticmethod):
        return decorate_function(member, lambda function: _retimed(function, step))
    if not hasattr(type(member), "__get__"):
        return staticmethod(_retimed(member, step))
    return _TimedDescriptor(member, step)


class _TimedDescriptor:
    """For a method that some other descriptor supplies, as scikit-learn's often are."""

    def __init__(self, descriptor: Any, step: Step) -> None:
        self._descriptor = getattr(descriptor, "_descriptor", descriptor)
        self._step = step

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        method = self._descriptor.__get__(instance, owner)
        return method if is_compiling() else _retimed(method, self._step)


class _TimedObject(wrapt.ObjectProxy):  # type: ignore[misc,type-arg,unused-ignore]
    """A callable object, such as a tokenizer, whose other uses must go on working."""

    def __init__(self, wrapped: Any, step: Step) -> None:
        super().__init__(wrapped)
        self._self_step, self._self_timed = step, timed(wrapped, step)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_timed(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _TimedObject, (self.__wrapped__, self._self_step)

    def __copy__(self) -> Any:
        return _TimedObject(copy.copy(self.__wrapped__), self._self_step)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _TimedObject(copy.deepcopy(self.__wrapped__, memo), self._self_step)


class _TimedAttribute(functools.partial[Any]):
    """A timed function that is stored on an object.

    It is a `partial` because `inspect` looks through those to tell whether a function is async, and
    because a subclass can say how it is pickled.
    """

    function_and_step: tuple[Any, Step]

    def __reduce__(self) -> tuple[Any, ...]:
        return _timed_attribute, self.function_and_step


def _timed_attribute(function: Any, step: Step) -> Any:
    if isinstance(function, _TimedAttribute):
        function, step = (
            function.function_and_step[0],
            step if step.model else function.function_and_step[1],
        )
    if type(retimed := _retimed(function, step)) is _TimedObject:
        return retimed
    attribute = _TimedAttribute(retimed)
    attribute.function_and_step, vars(attribute)["__wrapped__"] = (function, step), function
    return attribute


def _patch_object(handler: Any, planned: dict[str, Step]) -> None:
    own, owner = vars(handler), type(handler)
    marks: _Marks = dict(own.get(_MARKS, {}))
    for name, step in planned.items():
        if inspect.isdatadescriptor(inspect.getattr_static(owner, name, None)):
            raise TypeError(f"{name} of {handler!r} is a property. Time what it returns instead.")
        if name in own or not (hasattr(owner, name) or hasattr(owner, "__getattr__")):
            own[name] = _timed_attribute(getattr(handler, name), step)
        else:
            marks[name] = step.model or marks.get(name)
    if marks:
        _mark(handler, marks)


def _mark(handler: Any, marks: _Marks) -> None:
    for name in (*marks, "__reduce_ex__"):
        _install_descriptor(type(handler), name)
    vars(handler)[_MARKS] = marks


def _install_descriptor(owner: type, name: str) -> None:
    if type(own := vars(owner).get(name)) is not _IfMarked:
        wrapt.apply_patch(owner, name, _IfMarked(owner, name, own))


class _IfMarked(wrapt.CallableObjectProxy):  # type: ignore[misc,type-arg,unused-ignore]
    """A descriptor that replaces a method in its class, and times it on marked objects only.

    A timed method stored on the object itself would stay bound to the original in every copy. This
    is a proxy so that code which reads the class's `__dict__`, as `mock` does, still sees a method.
    """

    def __init__(self, owner: type, name: str, own: Any) -> None:
        super().__init__(_member(owner, name) if own is None else own)
        self._self_origin = owner, name, own  # `own` is None if the method is inherited

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _IfMarked, self._self_origin

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # torch's compiler fails on a proxy that claims to be a function.
        return _IfMarked if is_compiling_in_any_thread() else self.__wrapped__.__class__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if is_compiling() and instance is not None and type(self.__wrapped__) is FunctionType:
            # Not a bound method, which the compiled code would fetch by calling this again.
            return functools.partial(self.__wrapped__, instance)
        patched_class, name, method = self._self_origin
        marks = vars(instance).get(_MARKS, {}) if type(instance) is patched_class else {}
        if method is None:
            if name in marks and self.__wrapped__ is None:
                # `__getattr__` supplies it, and may forward to another model each time.
                method = instance.__getattr__(name)
            else:
                method = getattr(
                    super(patched_class, owner if instance is None else instance), name
                )
        elif hasattr(type(method), "__get__"):
            method = method.__get__(instance, owner)
        if marks and name == "__reduce_ex__":
            return functools.partial(_reduce, method, marks)
        if name not in marks or is_compiling():
            return method
        if inspect.ismethod(method):
            return MethodType(_cached_timed(method.__func__, name, marks[name]), method.__self__)
        return _retimed(method, Step(name, marks[name]))


@functools.lru_cache(maxsize=1024)
def _cached_timed(function: Any, name: str, model: Model | None) -> Callable[..., Any]:
    return _retimed(function, Step(name, model))


def _reduce(reduce: Callable[[int], Any], marks: _Marks, protocol: int) -> Any:
    """Have a pickled object marked again, and its class patched, in the process that loads it."""
    reduced = reduce(protocol)
    return reduced if isinstance(reduced, str) else (_rebuild, (*reduced[:2], marks), *reduced[2:])


def _rebuild(make: Callable[..., Any], args: tuple[Any, ...], marks: _Marks) -> Any:
    handler = make(*args)
    _mark(handler, marks)
    return handler

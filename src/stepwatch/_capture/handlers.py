"""`instrument_handler`: timing methods of code that cannot be edited."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import wrapt

from .._core.checks import as_tuple
from .call import Step
from .steps import make_step, timed

_H = TypeVar("_H")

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

    def call(self, instance: object, /, *args: Any, **kwargs: Any) -> Any:
        return self.__get__(instance, type(instance))(*args, **kwargs)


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
    own = vars(handler)
    methods: dict[str, Step] = own["__reduce_ex__"].args[1] if "__reduce_ex__" in own else {}
    for name, step in planned.items():
        if name in methods:
            methods[name] = step if step.model else methods[name]
        elif name in own or not hasattr(type(handler), name):
            own[name] = _timed_attribute(getattr(handler, name), step)
        else:
            methods[name] = step
    _bind_methods(handler, methods)


def _bind_methods(handler: Any, methods: dict[str, Step]) -> None:
    own, owner = vars(handler), type(handler)
    for name, step in methods.items():
        member = _timed_member(owner, name, step)
        if isinstance(member, _TimedDescriptor):
            # Looked up at each call: it may need state that an object being unpickled lacks.
            own[name] = functools.partial(member.call, handler)
        else:
            own[name] = member.__get__(handler, owner)
    # pickle and copy look this up on the object. Without it, a shallow copy's timed methods would
    # still be bound to the original.
    own["__reduce_ex__"] = functools.partial(_reduce, handler, methods)


def _reduce(handler: Any, methods: dict[str, Step], protocol: int) -> Any:
    owner: Any = type(handler)
    reduced = owner.__reduce_ex__(handler, protocol)
    if isinstance(reduced, str):
        return reduced
    make, args, *rest = reduced
    patches = {*methods, "__reduce_ex__"}

    def without_patches(state: Any) -> Any:
        if type(state) is tuple:
            return tuple(map(without_patches, state))
        if type(state) is dict:
            return {name: value for name, value in state.items() if name not in patches}
        return state

    return _rebuild, (make, args, dict(methods)), *map(without_patches, rest[:1]), *rest[1:]


def _rebuild(make: Callable[..., Any], args: tuple[Any, ...], methods: dict[str, Step]) -> Any:
    handler = make(*args)
    _bind_methods(handler, methods)
    return handler

"""Times the functions and methods that the user has named, such as `main:Model.encode`."""

import functools
import inspect
import os
import sys
import sysconfig
from itertools import dropwhile
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import wrapt

from .._capture.generators import first_advance
from .._capture.handlers import time_attribute
from .._capture.runs import Step
from .._capture.steps import make_step, timed
from .._core.warnings import warn
from .names import SetUpError, check_module_exists, find, split

# Code for a function of each kind that only calls `_timed`. It runs with the globals of the app's
# module, so it gets what it needs as arguments. Its file is in our package, so that diagnosis
# never blames it.
_FORWARDERS_FILE = os.path.join(os.path.dirname(__file__), "<timed step>")
_FORWARDERS = """
def forwarders({closure}):
    def function(*args, _timed, _first_advance, **kwargs):
        nonlocal {closure}
        return _timed(*args, **kwargs)

    async def coroutine(*args, _timed, _first_advance, **kwargs):
        nonlocal {closure}
        return await _timed(*args, **kwargs)

    def generator(*args, _timed, _first_advance, **kwargs):
        nonlocal {closure}
        return (yield from _timed(*args, **kwargs))

    async def async_generator(*args, _timed, _first_advance, **kwargs):
        nonlocal {closure}
        inner = _timed(*args, **kwargs)
        advance = _first_advance(inner)
        while True:
            try:
                item = await advance
            except StopAsyncIteration:
                return
            try:
                advance = inner.asend((yield item))
            except BaseException as thrown:
                advance = inner.athrow(thrown)

    return function, coroutine, generator, async_generator
"""
_KIND_FLAGS = 0, inspect.CO_COROUTINE, inspect.CO_GENERATOR, inspect.CO_ASYNC_GENERATOR


def time_steps(steps: dict[str, str]) -> None:
    """Time each function under its step's name. This imports none of their modules.

    The app may prepare for an import that it makes later, as by setting OMP_NUM_THREADS.
    """
    for target, name in steps.items():
        module_name = split(target)[0]
        if module := sys.modules.get(module_name) or _script_named(module_name):
            _time(target, name, module)
        else:
            check_module_exists(module_name, target)
            hook = functools.partial(_time_after_import, target, name)
            wrapt.register_post_import_hook(hook, module_name)


def _script_named(name: str) -> ModuleType | None:
    """Return the main module if it has this name, as it has in `python serve.py` for `serve`."""
    main = sys.modules["__main__"]
    own_name = main.__spec__.name if main.__spec__ else Path(getattr(main, "__file__", "")).stem
    return main if own_name == name else None


def _time_after_import(target: str, name: str, module: ModuleType) -> None:
    try:
        # A module that loads its parts lazily may have put another object in its place.
        _time(target, name, sys.modules[module.__name__])
    except Exception as error:  # Nothing may be raised into the app's import.
        warn(f"The step {name} is not timed. {error}")


def _time(target: str, name: str, module: ModuleType) -> None:
    *path, attribute = attributes = split(target)[1]
    _check_callable(target, untimed := find(module, attributes, target))
    owner = find(module, path, target)
    try:
        _time_member(owner, attribute, make_step(name, None, None, None))
    except TypeError as error:
        raise SetUpError(
            f"{target} cannot be timed: {error}. Name a function that calls it."
        ) from None
    if getattr(owner, attribute) is not untimed:
        _replace_copies(module, owner, attribute, untimed)


def _replace_copies(module: ModuleType, owner: Any, attribute: str, untimed: Any) -> None:
    """Update what `from lib import cached` or `predict = model.predict` left in other modules."""
    modules = list(sys.modules.items())
    # A module moves to the end of `sys.modules` when it has run, so its importers come after it.
    importers = dropwhile(lambda item: item[1] is not module, modules)
    for module_name, importer in [*importers, ("__main__", sys.modules["__main__"])]:
        if type(importer) is not ModuleType or module_name.startswith("stepwatch."):
            continue
        if _is_in_the_standard_library(module_name):
            continue
        for name, value in list(vars(importer).items()):
            if value is untimed and not inspect.isclass(owner):
                setattr(importer, name, getattr(owner, attribute))
            elif type(value) is MethodType and _is_bound(value, owner, untimed):
                setattr(importer, name, getattr(value.__self__, attribute))


def _is_bound(method: MethodType, owner: Any, untimed: Any) -> bool:
    """Tell whether a method is the untimed one, of this object or of an instance of this class."""
    if inspect.isclass(owner):
        return method.__func__ is untimed and isinstance(method.__self__, owner)
    return type(untimed) is MethodType and method == untimed


def _check_callable(target: str, found: Any) -> None:
    if inspect.isclass(found):
        methods = [n for n, v in vars(found).items() if n[0] != "_" and inspect.isroutine(v)]
        example = f", such as {target}.{methods[0]}" if methods else ""
        raise SetUpError(f"{target} is a class. Name one of its methods{example}.")
    if not callable(found):
        raise SetUpError(
            f"{target} is not a function or method: its type is {type(found).__name__}."
        )


def _time_member(owner: Any, attribute: str, step: Step) -> None:
    if attribute.startswith("__") and not (inspect.isclass(owner) or inspect.ismodule(owner)):
        owner = type(owner)  # Python looks for a special method there alone.
    # An inherited method is not changed in place, which would time it for other classes too.
    own = getattr(owner, "__dict__", {}).get(attribute)
    if isinstance(own, classmethod | staticmethod):
        own = own.__func__
    elif type(own).__module__.startswith("litestar.handlers"):
        own = getattr(own, "fn", own)  # Its route decorators return an object.
    if type(own) is FunctionType:
        _refuse_the_standard_library(own)
        _time_in_place(own, step)
    else:
        if inspect.isclass(owner) or inspect.ismodule(owner):
            _refuse_the_standard_library(owner)
        time_attribute(owner, attribute, step)


def _refuse_the_standard_library(changed: Any) -> None:
    """Our own calls of `json.dumps`, say, would count as the app's, and recording would recurse."""
    module = changed.__name__ if inspect.ismodule(changed) else changed.__module__
    if _is_in_the_standard_library(str(module)):
        raise TypeError("it is in the standard library, which Stepwatch calls too")


def _is_in_the_standard_library(module: str) -> bool:
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return False
    # The app may have a module of the same name, such as code.py. A built-in module has no file.
    file = getattr(sys.modules.get(package), "__file__", None)
    return not file or file.startswith(sysconfig.get_path("stdlib"))


def _time_in_place(function: Any, step: Step) -> None:
    """Time a function for all who hold it already: a route table, `Depends`, a `partial`.

    Replacing its name would reach none of those. So its code moves to a copy, which is timed, and
    it gets code that calls the copy.
    """
    if hasattr(function, "_stepwatch"):
        return  # It is a step already.
    code = function.__code__
    copy = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del vars(copy)["__wrapped__"]
    vars(copy).update(vars(function))  # With its own `__wrapped__`, if it has one.
    wrapper = timed(copy, step)
    function.__kwdefaults__ = {"_timed": wrapper, "_first_advance": first_advance}
    function.__code__ = _forwarder(code).replace(co_name=code.co_name)
    vars(function).update(vars(wrapper))


def _forwarder(code: Any) -> Any:
    """Return forwarding code of the same kind, and with as large a closure, as Python requires."""
    closure = [f"cell_{number}" for number in range(len(code.co_freevars))]
    source = _FORWARDERS if closure else _FORWARDERS.replace("nonlocal", "pass")
    namespace: dict[str, Any] = {}
    exec(compile(source.format(closure=", ".join(closure)), _FORWARDERS_FILE, "exec"), namespace)
    kind = _KIND_FLAGS.index(code.co_flags & sum(_KIND_FLAGS))
    return namespace["forwarders"](*closure)[kind].__code__

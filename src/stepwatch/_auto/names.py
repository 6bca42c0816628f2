"""Finds what a name such as `main:app` stands for, and suggests near names if it is wrong."""

import importlib.util
import inspect
import pkgutil
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from difflib import get_close_matches
from itertools import accumulate
from types import ModuleType
from typing import Any


class SetUpError(Exception):
    """A mistake in what the user asked for. The message is one line that names the fix."""


def split(name: str) -> tuple[str, list[str]]:
    """Return a name's module, which may be written as its file, and its attributes."""
    module, _, attributes = (part.strip() for part in name.partition(":"))
    module = module.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not all(module.split(".")):
        raise SetUpError(
            f"{name} does not start with a module's name, as main:app does. Modules are imported "
            "from the current directory."
        )
    return module, attributes.split(".") if attributes else []


def step_names(text: str) -> dict[str, str]:
    """Give each step its function's name, with as much before it as tells it from the others."""
    choices = {}
    for target in text.replace(",", " ").split():
        module, attributes = split(target)
        if not attributes or not all(attributes):
            raise SetUpError(
                f"the step {target} needs a module, a colon and a name, as in main:predict or "
                "main:Model.encode."
            )
        whole = ".".join(attributes)
        own = whole if attributes[-1] == "__call__" else attributes[-1]
        choices[f"{module}:{whole}"] = own, whole, f"{module}.{whole}"
    uses = Counter(name for names in choices.values() for name in {*names})
    return {
        target: next((name for name in names if uses[name] == 1), target)
        for target, names in choices.items()
    }


def import_module(module: str, name: str) -> ModuleType:
    """Import the module of `name`. What the module's own code raises is left as it is."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = error.name or ""
        if not f"{module}.".startswith(f"{missing}."):
            raise
    raise _no_module(missing, module, name)


def check_module_exists(module: str, name: str) -> None:
    """Check as much of a module's name as can be checked without importing anything."""
    prefixes = accumulate(module.split("."), lambda parent, part: f"{parent}.{part}")
    first_new = next(each for each in prefixes if each not in sys.modules)
    with suppress(ModuleNotFoundError):  # Its parent is not a package.
        if importlib.util.find_spec(first_new):
            return
    raise _no_module(first_new, module, name)


def _no_module(missing: str, module: str, name: str) -> SetUpError:
    parent, dot, last = missing.rpartition(".")
    if parent and hasattr(sys.modules[parent], last) and ":" not in name:
        near = [f"{parent}:{module.removeprefix(parent + dot)}"]
    else:
        folders = getattr(sys.modules[parent], "__path__", []) if parent else None
        others = (each.name for each in pkgutil.iter_modules(folders))
        near = [parent + dot + each for each in _near(last, others)]
    fix = _suggestion(near) or " Run this in the directory that holds it, or install it."
    return SetUpError(f"{name}: there is no module {missing}.{fix}")


def find(module: ModuleType, attributes: list[str], name: str, *, is_app: bool = False) -> Any:
    """Follow attributes from a module."""
    found: Any = module
    for at, attribute in enumerate(attributes):
        owner = ".".join(attributes[:at]) or module.__name__
        if found is None:
            raise SetUpError(
                f"{name}: {owner} is None once {module.__name__} is imported. For an object that "
                "is made later, name the method of its class."
            )
        try:
            found = getattr(found, attribute)
        except AttributeError:
            near = _near(attribute, dir(found))
            if inspect.ismodule(found):
                near = (_apps_in(found) if is_app else _methods_in(found, attribute)) or near
            prefix = f"{module.__name__}:{''.join(each + '.' for each in attributes[:at])}"
            fix = _suggestion([prefix + each for each in near[:3]])
            raise SetUpError(f"{name}: {owner} has no {attribute}.{fix}") from None
    return found


def find_app(name: str) -> Any:
    """Import an app's module, and return the app or its factory."""
    module, attributes = split(name.removesuffix("()"))
    found = find(import_module(module, name), attributes or ["app"], name, is_app=True)
    if name.endswith("()") and not _takes(found, 0):
        raise SetUpError(f"{name}: a factory is a function that takes no arguments.")
    return found


def is_factory(found: Any, name: str) -> bool:
    """A factory is known by its signature, whether or not its name ends in `()`."""
    return _takes(found, 0) and (name.endswith("()") or not _takes(found, 3))


def make_app(found: Any, name: str) -> Any:
    """Call what `find_app` found if it is a factory, and check that the result is an ASGI app."""
    app = found() if is_factory(found, name) else found
    if _takes(app, 3) and not inspect.isclass(app):
        return app
    if inspect.iscoroutine(app):
        app.close()
    module = split(name.removesuffix("()"))[0]
    fix = _suggestion([f"{module}:{each}" for each in _apps_in(sys.modules[module])[:3]])
    if _takes(app, 2) and not fix:
        fix = " A WSGI app, such as Flask's, needs an adapter such as asgiref's WsgiToAsgi."
    raise SetUpError(f"{name} is not an ASGI app: its type is {type(app).__name__}.{fix}")


def _takes(function: Any, count: int) -> bool:
    """Tell whether something can be called with this many arguments."""
    if callable(function) and not (inspect.isroutine(function) or inspect.isclass(function)):
        function = function.__call__  # `signature` misreads a proxy, such as an instrumented app.
    try:
        # A function's own signature, and not that of one that it wraps, says how to call it.
        inspect.signature(function, follow_wrapped=False).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # It is compiled, and has no signature.
        return count == 3
    return True


def _apps_in(module: ModuleType) -> list[str]:
    def is_app(value: Any) -> bool:
        call = value if inspect.isfunction(value) else inspect.getattr_static(value, "__call__", 0)
        is_async = inspect.iscoroutinefunction(call) and not inspect.isclass(value)
        return is_async and "scope" in inspect.signature(call).parameters

    return [name for name, value in list(vars(module).items()) if is_app(value)]


def _methods_in(module: ModuleType, method: str) -> list[str]:
    """Return the methods of this name in a module's own classes, for one that lacks its class."""
    return [
        f"{name}.{method}"
        for name, value in list(vars(module).items())
        if inspect.isclass(value) and value.__module__ == module.__name__ and hasattr(value, method)
    ]


def _near(wanted: str, names: Iterable[str]) -> list[str]:
    by_lower_case = {name.lower(): name for name in names}
    return [by_lower_case[each] for each in get_close_matches(wanted.lower(), by_lower_case, 3)]


def _suggestion(names: list[str]) -> str:
    return f" Did you mean {' or '.join(names)}?" if names else ""

"""Picks, from a stack, the function and line to name. Only the sampler's thread uses it."""

import os
import sys
import sysconfig
from collections import Counter
from types import CodeType
from typing import Literal, NamedTuple

from .._core.records import Activity, Frame
from .internals import LOOP_DISPATCHERS, Stack
from .libraries import OVERHEAD, PLUMBING, RECEIVES_BODY, WORK

MAX_STACK_FRAMES = 16
_MAX_CACHED_CODE, _MAX_CACHED_STACKS = 10_000, 1000
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Location(NamedTuple):
    """Where some code was. `stack` is outermost first, and leaves out the server and middleware."""

    frame: Frame | None = None
    stack: tuple[Frame, ...] = ()
    in_app: bool = False
    activity: Activity | None = None


class Function(NamedTuple):
    """What is known of one code object.

    Attributes:
        name: A comprehension or a lambda is named after the function that it is in.
        key: Its top-level package and its qualified name, as the tables of libraries have them.
        is_entry: What called it is the server's, the event loop's or middleware's code.
    """

    kind: Literal["app", "library", "standard", "ours"]
    name: str
    file: str
    key: tuple[str, str]
    is_entry: bool


class Locator:
    def __init__(self) -> None:
        self._known: dict[int, tuple[Function, CodeType]] = {}
        self._in_app: dict[object, Location] = {}
        self._installed_apps: set[str] = set()
        self._innermost_counts: Counter[Function] = Counter()
        self._standard_folder = sysconfig.get_path("stdlib") + os.sep

    def add_endpoint(self, endpoint: object) -> None:
        """Take an endpoint's package for the app's own code, even if pip has installed it."""
        package = str(getattr(endpoint, "__module__", None)).partition(".")[0]
        if package not in PLUMBING:
            self._installed_apps.add(package)

    def is_apps(self, function: Function) -> bool:
        return function.kind == "app" or function.key[0] in self._installed_apps

    def function(self, code: CodeType) -> Function:
        return (self._known.get(id(code)) or self._describe(code))[0]

    def locate(self, stack: Stack, *, stop_at: CodeType | None = None) -> Location:
        """Find the innermost frame of the app's own code.

        `stop_at` is the code that runs the event loop, if the loop has no frames of its own.
        """
        found: list[tuple[Function, int]] = []
        for code, line in stack:
            if code is stop_at:
                break
            function = self.function(code)
            if function.kind != "ours":
                found.append((function, line or code.co_firstlineno))
                if function.is_entry:
                    break
        if (location := self._in_app.get(key := tuple(found))) is None:
            location = self._choose(found)
            if len(self._in_app) >= _MAX_CACHED_STACKS:
                self._in_app.clear()
            if location.in_app:  # In a library, the choice changes as samples come.
                self._in_app[key] = location
        return location

    def _choose(self, found: list[tuple[Function, int]]) -> Location:
        if not found:
            return Location(activity="framework")
        functions = [function for function, _ in found]
        apps = [at for at, each in enumerate(functions) if each.kind == "app"] or [
            at for at, each in enumerate(functions) if self.is_apps(each)
        ]
        chosen = apps[0] if apps else self._main_library_function(functions)
        shown = found[: apps[-1] + 1 if apps else chosen + 3][-MAX_STACK_FRAMES:]
        stack = tuple(Frame(each.name, each.file, line) for each, line in reversed(shown))
        function, line = found[chosen]
        activity = _activity(functions[: apps[0]] if apps else functions, in_app=bool(apps))
        return Location(Frame(function.name, function.file, line), stack, bool(apps), activity)

    def _main_library_function(self, functions: list[Function]) -> int:
        """Return the place of the library's function that covers most of the time.

        Among the innermost few, it is the one that samples most often find innermost. So time in
        small helpers goes to the function that calls them, such as FastAPI's `jsonable_encoder`.
        """
        places = [at for at, each in enumerate(functions) if each.kind == "library"][:4]
        if not places:
            return 0
        counts = self._innermost_counts
        counts[functions[places[0]]] += 1
        if counts[functions[places[0]]] > 1000:  # Halving all of them lets old traffic fade.
            self._innermost_counts = Counter({each: n // 2 for each, n in counts.items() if n > 1})
        return max(places, key=lambda at: counts[functions[at]])

    def _describe(self, code: CodeType) -> tuple[Function, CodeType]:
        path = code.co_filename
        kind: Literal["app", "library", "standard", "ours"] = "app"
        if path.startswith(_OUR_FOLDER):
            kind = "ours"
        elif "site-packages" in path or "dist-packages" in path or _is_cython(path):
            kind = "library"
        elif path.startswith((self._standard_folder, "<")):  # Generated code has a name in <>.
            kind = "standard"
        names = [name for name in code.co_qualname.split(".") if not name.startswith("<")]
        is_asgi_app = {"scope", "receive", "send"} <= {*code.co_varnames[: code.co_argcount]}
        file = _relative(path)
        function = Function(
            kind,
            name=(names or [code.co_name])[-1][:200],
            file=file[-200:],
            key=(file.partition(os.sep)[0].removesuffix(".py"), code.co_qualname),
            is_entry=is_asgi_app or code.co_qualname in LOOP_DISPATCHERS,
        )
        if len(self._known) >= _MAX_CACHED_CODE:
            self._known.clear()
        # Keyed by id, because hashing code is slow. The code is kept so that its id is not reused.
        self._known[id(code)] = entry = function, code
        return entry


def _is_plumbing(function: Function) -> bool:
    return function.kind in ("standard", "ours") or function.key[0] in PLUMBING


def _activity(functions: list[Function], *, in_app: bool) -> Activity | None:
    """Name what these functions do. They are innermost first, and none of them is the app's."""
    is_only_plumbing = all(map(_is_plumbing, functions))
    tables = [] if any(each.key == RECEIVES_BODY for each in functions) else [WORK]
    for table in [*tables, OVERHEAD] if is_only_plumbing else tables:
        for package, name in (function.key for function in functions):
            if found := table.get((package, name)) or table.get((package, name.partition(".")[0])):
                return found
    return "framework" if is_only_plumbing and not in_app else None


def _is_cython(path: str) -> bool:
    """Cython's coroutines, such as asyncpg's, have frames. Their paths are from the build."""
    return path.endswith(".pyx")


def _relative(path: str) -> str:
    """Return a file's path from the folder that it was imported from."""
    if path.startswith("<") or (_is_cython(path) and not os.path.isabs(path)):
        return path
    roots = [os.path.abspath(root) + os.sep for root in sys.path if isinstance(root, str)]
    path = os.path.abspath(path)
    root = max((root for root in roots if path.startswith(root)), key=len, default=None)
    return path[len(root) :] if root else os.path.basename(path)

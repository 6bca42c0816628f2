"""Decides which recorders add up: those that belong to one server and have one name."""

import inspect
import re
import threading
import traceback
from collections import defaultdict, deque
from typing import NamedTuple

from .._runtime import in_forked_child
from .processes import is_main_process, parents_recorder_name, tell_children

_Line = tuple[str, int]  # a file's name and a line number


def identify(name: str | None) -> "Identity":
    """Work out, for a recorder that is being made, which other recorders it adds up with.

    The server:

    1. Everything that has one STEPWATCH_DIR is one server.
    2. Otherwise, a server is the processes that have one `multiprocessing` key. Python makes that
       key at random in a program's main process, and passes it to each child.
    3. gunicorn forks its workers before there is a key, and an app may set a fixed key. Then a
       server is the master and its children.

    The name, unless the user gave one:

    1. Recorders are numbered in the order in which a process makes them. Workers all run the same
       code, so they agree.
    2. A main script that the server imports again gets the same numbers again.
    3. A master's `configure()`, in gunicorn's settings or as the only recorder before a fork, gets
       number 0 and leaves that number free for the workers' app.
    4. A process's first `configure()` outside an import joins the newest recorder before it, in
       this process or its parent. In a child, later calls from the same line do so too. Nothing
       joins once the process is serving, or once the main process has used a recorder.
    5. In the main process, which may be a test run, two recorders with different numbers never
       share a name: the one that is used second gets a name of its own.
    """
    if name is None:
        return _NumberedIdentity()
    # Safe in a file's name, also where the file system ignores case, and never a default name.
    escaped = re.sub(rb"[^a-z0-9_-]", lambda found: b"%%%02x" % found[0][0], name.encode())
    return Identity(f"n-{escaped.decode()}")


class Identity:
    """The name that a recorder's files carry."""

    def __init__(self, name: str) -> None:
        self._name = name

    def serves_app(self, mounted_as: str | None = None) -> None:
        """Note that the recorder belongs to an app, so it is no `configure()` that joins another.

        A mounted app makes its recorder at its first request, in another order in each worker. It
        gives `mounted_as` to replace its number.
        """

    def name(self) -> str:
        """Return the name. It is final from the first call on."""
        return self._name


class _NumberedIdentity(Identity):
    def __init__(self) -> None:
        module, line = _module_being_run()
        self._number = _process.next_number(module, line)
        self._name = _process.name_to_join(module, self._number) or self._number
        self._final = False
        _process.set_newest(self._name)

    def serves_app(self, mounted_as: str | None = None) -> None:
        first = _process.first_configure
        if first and first.number == self._number and is_main_process():
            _process.first_configure = None  # That call was an `instrument()`.
        if not self._final:
            self._name = self._number = mounted_as or self._number
            _process.set_newest(self._name)

    def name(self) -> str:
        taken = _process.number_using.get(self._name, self._number) != self._number
        if taken and not self._final and is_main_process():
            self._name = f"{self._number}+"
        self._final = True
        _process.number_using.setdefault(self._name, self._number)
        return self._name


class _ConfigureCall(NamedTuple):
    line: _Line
    number: str
    name: str


class _ProcessState:
    """The recorders without a name that this process has made so far."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count = 0
        self._newest: str | None = None
        self._main_script_numbers: dict[_Line, deque[str]] = defaultdict(lambda: deque(maxlen=100))
        self.number_using: dict[str, str] = {}  # for each name in use, its first user's number
        self.first_configure: _ConfigureCall | None = None
        self.serving = False

    def reset_after_fork(self) -> None:
        if self._count == 1 and self.first_configure and not self.serving:
            self._count = 0
        self._lock = threading.Lock()
        self.number_using, self.first_configure, self.serving = {}, None, False

    def next_number(self, module: str, line: _Line) -> str:
        if module == "__config__":  # gunicorn's settings, which each reload runs again
            return "0"
        in_main_script = module in ("__main__", "__mp_main__")
        with self._lock:
            if not in_main_script and self._main_script_numbers.get(line):
                return self._main_script_numbers[line].popleft()
            number = str(self._count)
            self._count += 1
            if in_main_script:
                self._main_script_numbers[line].append(number)
            return number

    def name_to_join(self, module: str, number: str) -> str | None:
        if self.serving or (self.number_using and is_main_process()):
            return None
        if first := self.first_configure:
            return first.name if first.line == _calling_line() and not is_main_process() else None
        if module != "__main__":
            return None
        name = self._newest or parents_recorder_name() or number
        self.first_configure = _ConfigureCall(_calling_line(), number, name)
        return name

    def set_newest(self, name: str) -> None:
        self._newest = name
        tell_children(name)


_process = _ProcessState()
in_forked_child(_process.reset_after_fork)


def mark_process_as_serving() -> None:
    """Note that an app has started in this process, so later recorders do not join earlier ones."""
    _process.serving = True


def _module_being_run() -> tuple[str, _Line]:
    """Return the innermost module whose top level is running. A thread counts as `__main__`."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "<module>":
            return frame.f_globals.get("__name__", ""), (frame.f_code.co_filename, line)
    return "__main__", ("", 0)


def _calling_line() -> _Line:
    """Return the line that called into this package."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] != "stepwatch":
            return frame.f_code.co_filename, line
    return "", 0

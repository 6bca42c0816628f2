"""The default name of a recorder: the same in each process of a server, and unique within one.

Workers all run the same code, so recorders are numbered in the order in which they are made. Three
things upset that count:

- A main script runs twice when the server imports it by name. The second run's recorders take the
  numbers of the first's.
- A helper process calls `configure()` in order to join the server. So a recorder that serves no
  app, and that no import made, is a guest: it takes the name of the one made before it, here or in
  the parent. Only a process's first guest does, and in a child the repeats of that call, as in a
  pool's task. None does once the process serves. In the server's first process, which may be a test
  run with many recorders, none does once any has been used.
- A master may call `configure()` before there is an app, in its script or in gunicorn's settings,
  which a reload runs again. The workers' first app then has the same number.
"""

import sys
import threading
import traceback
from collections import defaultdict, deque

from .forks import in_forked_child
from .lineage import is_first_process, offer_name, offered_name

_MAIN = ("__main__", "__mp_main__")
_GUNICORN_SETTINGS = "__config__"


class _Process:
    """What this process has named so far."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.made = 0
        self.made_by_main: defaultdict[tuple[str, int], deque[str]] = defaultdict(
            lambda: deque(maxlen=100)
        )
        self.used: dict[str, str] = {}  # name: the number of the recorder that has it here
        self.guest: str | None = None  # the first guest's number
        self.guest_call: tuple[tuple[str, int], str] | None = None  # its line, and its name
        self.serves = False

    def forked(self) -> None:
        if (self.made, self.guest) == (1, "0") and not self.serves:
            self.made = 0
        self.lock, self.used, self.guest, self.serves = threading.Lock(), {}, None, False
        self.guest_call = None

    def number(self, module: str, site: tuple[str, int]) -> str:
        if module == _GUNICORN_SETTINGS:
            return "0"
        with self.lock:
            if module not in _MAIN and self.made_by_main.get(site):
                return self.made_by_main[site].popleft()
            number, self.made = str(self.made), self.made + 1
            if module in _MAIN:
                self.made_by_main[site].append(number)
            return number


_process = _Process()
in_forked_child(_process.forked)


def join_no_more() -> None:
    """This process serves an app, so its later recorders are no helper's."""
    _process.serves = True


class DefaultName:
    """Made with the recorder, and called at its first use."""

    def __init__(self) -> None:
        module, site = _running_module()
        self._number = _process.number(module, site)
        self._joins: str | None = None
        self._name: str | None = None
        too_late = _process.guest or _process.serves or (_process.used and is_first_process())
        if module == "__main__" and not too_late:
            self._joins, _process.guest = offered_name(), self._number
            _process.guest_call = _caller(), self._joins or self._number
        elif _process.guest_call and not (_process.serves or is_first_process()):
            line, name = _process.guest_call
            self._joins = name if line == _caller() else None
        offer_name(self._joins or self._number)

    def serves_app(self, mounted_as: str | None = None) -> None:
        """Keep a name of its own. `mounted_as` replaces a number that depends on the traffic."""
        if _process.guest == self._number and is_first_process():
            _process.guest = None
        if self._name is None:
            self._joins = None
            self._number = mounted_as or self._number
            offer_name(self._number)

    def __call__(self) -> str:
        if self._name is None:
            self._name = self._joins or self._number
            # Workers must agree on a name, so only the first process can step aside.
            if is_first_process() and _process.used.get(self._name, self._number) != self._number:
                self._name = f"{self._number}+"
        _process.used.setdefault(self._name, self._number)
        return self._name


def _running_module() -> tuple[str, tuple[str, int]]:
    """Return the module whose top level led here, and its file and line."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>":
            return frame.f_globals.get("__name__", ""), (frame.f_code.co_filename, line)
    return "__main__", ("", 0)


def _caller() -> tuple[str, int]:
    """Return the file and line that called into this package."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] != "stepwatch":
            return frame.f_code.co_filename, line
    return "", 0

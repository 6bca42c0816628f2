"""The default name of a recorder: the same in each process of a server, and unique within one.

Workers all run the same code, so recorders are numbered in the order in which they are made. Two
things upset that count:

- A main script runs twice when the server imports it by name. The second run's recorders take the
  numbers of the first's.
- A helper process calls `configure()` in order to join the server. So a recorder that serves no
  app, and that no import made, takes the name of the one made before it, here or in the parent. In
  a child process only the first such recorder does. In the server's first process, which may be a
  test run with many recorders, it does so only if no other has been used.
"""

import itertools
import sys
import traceback
from collections import defaultdict, deque

from .forks import in_forked_child
from .lineage import is_first_process, offer_name, offered_name

_MAIN = ("__main__", "__mp_main__")

_numbers = itertools.count()
_made_by_main: defaultdict[tuple[str, int], deque[str]] = defaultdict(lambda: deque(maxlen=100))
_used: dict[str, str] = {}  # name: the number of the recorder that has it in this process
_guests: list[str] = []  # the numbers of this process's recorders that joined another

in_forked_child(_used.clear)
in_forked_child(_guests.clear)


class DefaultName:
    """Made with the recorder, and called at its first use."""

    def __init__(self) -> None:
        module, site = _running_module()
        if module not in _MAIN and _made_by_main.get(site):
            self._number = _made_by_main[site].popleft()
        else:
            self._number = str(next(_numbers))
            if module in _MAIN:
                _made_by_main[site].append(self._number)
        self._joins: str | None = None
        self._name: str | None = None
        if module == "__main__" and not (_used if is_first_process() else _guests):
            self._joins = offered_name()
            _guests.append(self._number)
        offer_name(self._joins or self._number)

    def serves_app(self, mounted_as: str | None = None) -> None:
        """Keep a name of its own. `mounted_as` replaces a number that depends on the traffic."""
        if self._name is None:
            self._joins = None
            self._number = mounted_as or self._number
            offer_name(self._number)

    def __call__(self) -> str:
        if self._name is None:
            self._name = self._joins or self._number
            # Workers must agree on a name, so only the first process can step aside.
            if is_first_process() and _used.get(self._name, self._number) != self._number:
                self._name = f"{self._number}+"
        _used.setdefault(self._name, self._number)
        return self._name


def _running_module() -> tuple[str, tuple[str, int]]:
    """Return the module whose top level led here, and its file and line."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>":
            return frame.f_globals.get("__name__", ""), (frame.f_code.co_filename, line)
    return "__main__", ("", 0)

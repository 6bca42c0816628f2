"""Which server this process belongs to.

`multiprocessing` makes a random key in a program's first process and hands it to every process
that it forks or spawns, before that process imports anything. So the key tells the processes of
one uvicorn, hypercorn or granian server from all others, and changes at a restart. gunicorn forks
its workers before the key exists, so there the master stands for the server.
"""

import hashlib
import multiprocessing
import os
import re
import sys
import threading
import traceback
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .locks import SUPPORTED

SERVER_ID = re.compile(r"[0-9a-f]{24}|\d+(-\d+-\d+)?")

# Tells spawned children what the key cannot: the server under gunicorn, and the recorder to join.
_HANDOVER = "_STEPWATCH_PARENT"


@dataclass(frozen=True)
class Server:
    """`owner` is a process that lives as long as the server, even when all workers are dead."""

    id: str
    owner: str


def identity(pid: int) -> str | None:
    """Name a live process, such that a later one with its pid differs. None if it is gone."""
    if not Path("/proc/self/stat").exists():
        try:
            os.kill(pid, 0)
        except OSError:
            return None
        return str(pid)
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    state, started = fields[0], int(fields[19])
    return None if state == b"Z" else f"{pid}-{started}-{os.stat('/proc/self/ns/pid').st_ino}"


@cache  # Forked children inherit the answer.
def this_server() -> Server:
    owner = _owner()
    if handed := _handed_over():
        return Server(handed[0], owner)
    # A key that is not 32 bytes was set by the app, and another server may have the same one.
    keyless = _in_gunicorn_worker() or len(multiprocessing.current_process().authkey) != 32
    return Server(owner if keyless else _key(), owner)


def live_owner() -> str:
    """Return the server's owner, or its heir if it left a daemon behind."""
    owner = this_server().owner
    pid = int(owner.partition("-")[0])
    return owner if identity(pid) == owner else _owner()


def _owner() -> str:
    parent = multiprocessing.parent_process()
    if parent and parent.pid:
        pid = parent.pid
    elif _in_gunicorn_worker() or multiprocessing.current_process().name != "MainProcess":
        # A spawned child has its name, but no parent yet, while it imports the main script.
        pid = os.getppid()
    else:
        pid = os.getpid()
    return (SUPPORTED and identity(pid)) or str(pid)


def is_first_process() -> bool:
    return this_server().owner.partition("-")[0] == str(os.getpid())


def offer_name(name: str) -> None:
    """Offer a recorder's name to the recorders made after it, here and in child processes."""
    os.environ[_HANDOVER] = f"{_key()} {this_server().id} {name}"


def offered_name() -> str | None:
    handed = _handed_over()
    return handed[1] if handed else None


def _handed_over() -> list[str]:
    # Every program that we start inherits the variable, but only our own children have our key.
    key, *rest = os.environ.get(_HANDOVER, "").split(" ")
    return rest if key == _key() and len(multiprocessing.current_process().authkey) == 32 else []


def _key() -> str:
    return hashlib.sha256(b"stepwatch" + multiprocessing.current_process().authkey).hexdigest()[:24]


def in_gunicorn_master() -> bool:
    return _runs_under("gunicorn.app.base") and not _in_gunicorn_worker()


def _in_gunicorn_worker() -> bool:
    # SERVER_SOFTWARE cannot tell: the master has it too, and so does any program a worker starts.
    return _runs_under("gunicorn.workers.base")


def _runs_under(module: str) -> bool:
    if module not in sys.modules:
        return False
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    return any(frame.f_globals.get("__name__") == module for frame, _ in stack)

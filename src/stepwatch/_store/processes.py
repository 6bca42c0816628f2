"""What a process can tell about the server that it belongs to. `identity.py` gives the rules."""

import hashlib
import multiprocessing
import os
import re
import signal
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .locks import SUPPORTED

SERVER_ID = re.compile(r"[0-9a-f]{24}|\d+(-\d+-\d+)?")

# Tells spawned children their server's id and their parent's newest recorder: "<key> <id> <name>".
_PARENT_VARIABLE = "_STEPWATCH_PARENT"


@dataclass(frozen=True)
class Server:
    """A group of processes whose numbers add up."""

    id: str
    owner: str  # The `process_id` of a process that lives on even when every worker is dead.


def this_server() -> Server:
    """Return this process's server. Forked children inherit the answer."""
    # The fork server imports the app for its children, but its `multiprocessing` key is not
    # theirs. So it must not cache an answer that they would inherit.
    return _find_server() if _in_fork_server() else _find_server_once()


def _find_server() -> Server:
    owner = _find_owner()
    if from_parent := _from_parent():
        return Server(from_parent[0], owner)
    return Server(_key() if _key_is_random() and not _in_gunicorn_worker() else owner, owner)


_find_server_once = cache(_find_server)


def _find_owner() -> str:
    parent = multiprocessing.parent_process()
    if parent and parent.pid:
        pid = parent.pid
    elif _in_gunicorn_worker() or multiprocessing.current_process().name != "MainProcess":
        # A spawned child has its name, but no parent yet, while it imports the main script.
        pid = os.getppid()
    else:
        pid = os.getpid()
    return (SUPPORTED and process_id(pid)) or str(pid)


def living_owner() -> str:
    """Return the server's owner, or choose another if it has exited, as after daemonizing."""
    owner = this_server().owner
    return owner if is_alive(owner) else _find_owner()


def is_main_process() -> bool:
    """Tell whether this process started the server, and so is not a worker or other child."""
    return this_server().owner.partition("-")[0] == str(os.getpid())


def process_id(pid: int) -> str | None:
    """Return an id that a later process with the same pid will not have. None if it has exited."""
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


def is_alive(process: str) -> bool:
    """Tell whether the process with this `process_id` is still running."""
    pid = process.partition("-")[0]
    return pid.isdecimal() and process_id(int(pid)) == process


def tell_children(recorder_name: str) -> None:
    """Pass the server's id and a recorder's name on to the processes that this one spawns."""
    if not _in_fork_server():  # Its children need the variable as the server left it.
        os.environ[_PARENT_VARIABLE] = f"{_key()} {this_server().id} {recorder_name}"


def parents_recorder_name() -> str | None:
    """Return the name that this process's parent gave to `tell_children`."""
    from_parent = _from_parent()
    return from_parent[1] if from_parent else None


def _from_parent() -> list[str]:
    # Every program that the server starts inherits the variable, but only children have its key.
    key, *rest = os.environ.get(_PARENT_VARIABLE, "").split(" ")
    return rest if key == _key() and _key_is_random() else []


def _key() -> str:
    return hashlib.sha256(b"stepwatch" + multiprocessing.current_process().authkey).hexdigest()[:24]


def _key_is_random() -> bool:
    # A key that is not 32 bytes long was set by the app, and another server may have the same one.
    return len(multiprocessing.current_process().authkey) == 32


def _in_fork_server() -> bool:
    unnamed = multiprocessing.current_process().name == "MainProcess"
    command = " ".join(sys.orig_argv)
    return unnamed and "from multiprocessing.forkserver import main" in command


def in_gunicorn_master() -> bool:
    return "gunicorn.arbiter" in sys.modules and not _in_gunicorn_worker()


def _in_gunicorn_worker() -> bool:
    # A worker keeps the master's handler of SIGTTIN, a method of the arbiter, which has the
    # master's pid. SERVER_SOFTWARE cannot tell: the master has it too, and so does any program
    # that a worker starts.
    if (module := sys.modules.get("gunicorn.arbiter")) is None:
        return False
    arbiter = getattr(signal.getsignal(signal.SIGTTIN), "__self__", None)
    return isinstance(arbiter, module.Arbiter) and bool(arbiter.pid != os.getpid())

"""Where a server's directory is, who may use it, and what becomes of it when the server stops."""

import atexit
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import files
from .directory import OURS
from .lineage import (
    SERVER_ID,
    identity,
    in_gunicorn_master,
    is_first_process,
    live_owner,
    this_server,
)
from .locks import SUPPORTED, is_locked, locked, release_all

_WAIT_SECONDS = 10.0
_joined: set[Path] = set()


def chosen_directory() -> Path | None:
    """Return the directory that STEPWATCH_DIR names. Raises ValueError if it is unusable."""
    text = os.environ.get("STEPWATCH_DIR", "").strip()
    if not text:
        return None
    try:
        # Not made yet: a preloading master may be root, and its workers another user.
        path = Path(text).absolute()
        nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
        if nearest != path and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise OSError(f"{nearest} is not a directory that can be written to")
        if not SUPPORTED or (nearest == path and (os.geteuid() or not in_gunicorn_master())):
            _private(path)
        return path
    except OSError as error:
        raise ValueError(
            f"STEPWATCH_DIR={text!r} cannot be used: {error}. Name a directory that only this "
            "user can write to, or a new one, or unset the variable."
        ) from error


@contextmanager
def joining(chosen: Path | None) -> Iterator[Path]:
    """Yield the server's directory, which nobody cleans up until the block has made a file."""
    base = _private(chosen) if chosen else _default_base()
    with locked(base, _WAIT_SECONDS):
        path = chosen or base / this_server().id
        if not path.exists():
            _sweep(base)
            path.mkdir(0o700)
        elif _stopped(path) and chosen:
            _empty(path)
        if not chosen:
            _joined.add(path)
        (path / f"{live_owner()}.owner").touch(0o600)
        yield path


def _default_base() -> Path:
    # Memory comes before /tmp: it cannot stall, and containers with a read-only root have it.
    errors = []
    user = os.geteuid() if SUPPORTED else 0
    for root in filter(None, [os.environ.get("TMPDIR"), "/dev/shm", "/tmp"]):
        try:
            return _private(Path(root, f"stepwatch-{user}").absolute(), parents=False)
        except OSError as error:
            errors.append(str(error))
    raise OSError("; ".join(dict.fromkeys(errors)))


def _private(path: Path, *, parents: bool = True) -> Path:
    if not SUPPORTED:
        raise OSError("this platform has no flock")
    with suppress(FileExistsError):
        path.mkdir(0o700, parents=parents)
    status = path.lstat()
    if stat.S_ISLNK(status.st_mode):
        raise OSError(f"{path} is a link")
    if not stat.S_ISDIR(status.st_mode):
        raise OSError(f"{path} is not a directory")
    if status.st_uid != os.geteuid():
        raise OSError(f"{path} is owned by another user")
    if status.st_mode & 0o022:
        raise OSError(f"other users can write to {path} (chmod 700 it)")
    if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        raise OSError(f"{path} is not writable")
    return path


def _stopped(path: Path) -> bool:
    """Tell whether the server is gone, and forget its dead owners and half-made files."""
    for draft in path.glob("*.new"):
        if OURS.fullmatch(draft.name):
            draft.unlink(missing_ok=True)
    owned = False
    for marker in path.glob("*.owner"):
        if (pid := marker.stem.partition("-")[0]).isdecimal():
            if identity(int(pid)) == marker.stem:
                owned = True
            else:
                marker.unlink(missing_ok=True)
    if owned:
        return False
    for worker in path.glob("*.worker"):
        with suppress(OSError):
            if is_locked(worker):
                return False
    return True


def _empty(path: Path) -> None:
    """Remove a stopped server's numbers from a directory where other files may lie too."""
    for file in path.iterdir():
        if OURS.fullmatch(file.name) and file.suffix in (".worker", ".merged"):
            with suppress(files.BadFileError):
                files.read(file)
                file.unlink()


def _sweep(base: Path) -> None:
    for path in base.iterdir():
        with suppress(OSError):
            if SERVER_ID.fullmatch(path.name) and _stopped(path):
                shutil.rmtree(path)


@atexit.register
def _leave() -> None:
    """Remove the directory now, if this process is the server. Else the next server sweeps it."""
    for path in _joined:
        if is_first_process():
            release_all()
            with suppress(OSError), locked(path.parent, 1):
                (path / f"{this_server().owner}.owner").unlink()
                if _stopped(path):
                    shutil.rmtree(path)

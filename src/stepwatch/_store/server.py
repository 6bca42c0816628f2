"""Where a server's directory is, who may use it, and what becomes of it when the server stops.

Nothing here takes a lock, so no program can delay another. Instead, a process marks a directory as
owned before it puts anything else there, and whoever cleans up removes only the files that it had
listed before it found no living owner among them.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

from .._runtime import ExitStage, at_exit
from . import files
from .locks import SUPPORTED, is_locked, release_all
from .processes import (
    SERVER_ID,
    in_gunicorn_master,
    is_alive,
    is_main_process,
    living_owner,
    this_server,
)

_remove_at_exit: set[Path] = set()
_cleaned_up = False


def configured_directory() -> Path | None:
    """Return the directory that STEPWATCH_DIR names. Raises ValueError if it is unusable."""
    text = os.environ.get("STEPWATCH_DIR", "").strip()
    if not text:
        return None
    try:
        # It is not made yet, because a preloading master may be root and its workers another user.
        path = Path(text).absolute()
        nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
        if nearest != path and not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise OSError(f"{nearest} is not a directory that can be written to")
        if not SUPPORTED or (nearest == path and (os.geteuid() or not in_gunicorn_master())):
            _make_private(path)
        return path
    except OSError as error:
        raise ValueError(
            f"STEPWATCH_DIR={text!r} cannot be used: {error}. Name a directory that only this "
            "user can write to, or a new one, or unset the variable."
        ) from error


class ServerDirectory:
    """Finds or makes the directory of this process's server. Raises OSError if there is none."""

    def __init__(self, configured: Path | None) -> None:
        if configured:
            self.path = self._private_root = _make_private(configured)
            _clear_numbers_if_stopped(self.path)
        else:
            self._private_root = _users_directory()
            self.path = self._private_root / this_server().id
            if not self.path.exists():
                for other in self._private_root.iterdir():
                    if SERVER_ID.fullmatch(other.name) and other != self.path:
                        _remove_if_stopped(other)
            _remove_at_exit.add(self.path)
        self._owner_file = self.path / f"{living_owner()}.owner"
        try:
            self.keep()
        except FileNotFoundError:  # Another server removed it in the moment when it was empty.
            self.keep()

    def keep(self) -> None:
        """Make the directory again if it was removed, and keep it from looking unused."""
        os.utime(_make_private(self._private_root))
        self.path.mkdir(0o700, exist_ok=True)
        self._owner_file.touch(0o600)
        os.utime(self.path)

    @property
    def cleaned_up(self) -> bool:
        """Whether this process is exiting and has let go of its files, which must stay removed."""
        return _cleaned_up


def _users_directory() -> Path:
    # /dev/shm comes before /tmp: it cannot stall, and containers with a read-only root have it.
    errors = []
    user = os.geteuid() if SUPPORTED else 0
    for root in filter(None, [os.environ.get("TMPDIR"), "/dev/shm", "/tmp"]):
        try:
            return _make_private(Path(root, f"stepwatch-{user}").absolute(), parents=False)
        except OSError as error:
            errors.append(str(error))
    raise OSError("; ".join(dict.fromkeys(errors)))


def _make_private(path: Path, *, parents: bool = True) -> Path:
    """Make a directory if need be, and raise OSError unless this user alone can write to it."""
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


def _has_stopped(listing: list[Path]) -> bool:
    """Tell whether all the owners and workers that these files stand for have exited."""
    running = False
    for file in listing:
        if file.suffix == ".owner" and file.stem[:1].isdecimal():
            if is_alive(file.stem):
                running = True
            else:
                file.unlink(missing_ok=True)
    for file in listing:
        with suppress(OSError):
            running = running or (file.suffix == ".worker" and is_locked(file))
    return not running


def _clear_numbers_if_stopped(path: Path) -> None:
    """Remove a stopped server's numbers from a directory that may hold the user's files too."""
    listing = [file for file in path.iterdir() if files.OUR_NAMES.fullmatch(file.name)]
    if _has_stopped(listing):
        for file in listing:
            with suppress(files.BadFileError, FileNotFoundError):
                # A damaged file is left for the user to see. Lock files hold nothing, and a
                # process that is starting may already be using one.
                has_header = file.suffix in (".worker", ".merged", ".removal")
                is_plain = file.suffix in (".drops", ".status", ".recent")
                if is_plain or (has_header and files.is_of_any_version(file)):
                    file.unlink()


def _remove_if_stopped(path: Path) -> None:
    with suppress(OSError):
        if not path.is_symlink() and _has_stopped(listing := list(path.iterdir())):
            for file in listing:
                file.unlink(missing_ok=True)
            path.rmdir()


def _remove_own_directory() -> None:
    """Clean up if this is the server's main process. If that fails, the next server will."""
    global _cleaned_up
    for path in _remove_at_exit:
        if is_main_process():
            _cleaned_up = True
            release_all()
            with suppress(OSError):
                (path / f"{this_server().owner}.owner").unlink()
            _remove_if_stopped(path)


at_exit(ExitStage.REMOVE_FILES, _remove_own_directory)

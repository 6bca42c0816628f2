"""The files of one server's directory: reading them all, and merging those of dead processes."""

import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from . import files
from .locks import is_locked, locked
from .spec import DROPPED, Snapshot, Spec
from .totals import lasting, merge, total

OURS = re.compile(r"[\w%+~-]+(\.[0-9a-f]{16}\.(worker|new)|\.(merged|next|lock|owner))")

# Kept in the merged file: the files that it has taken in, which a crash may leave behind, and the
# bad files that it has counted.
_FILES = Spec("files", "counter", labels=("file", "state"), group="directory", width=0)

_log = logging.getLogger("stepwatch")


class Directory:
    """The files that carry one recorder name."""

    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self._merged = path / f"{name}.merged"

    def new_writer(self) -> files.Writer:
        # Random, because processes in two containers can have one pid.
        return files.Writer(self.path / f"{self.name}.{secrets.token_hex(8)}.worker")

    def in_use(self) -> bool:
        return self._merged.exists() or any(self._workers())

    def merge_the_dead(self) -> None:
        """Keep the files few, even if nobody ever scrapes. It waits for no other reader."""
        with suppress(OSError):
            if not all(map(is_locked, self._workers())):
                self.read(0)

    def _workers(self) -> Iterator[Path]:
        return self.path.glob(f"{self.name}.*.worker")

    def read(self, timeout_seconds: float) -> Snapshot:
        """Return the totals of every process, live or dead, and merge the dead ones' files."""
        with locked(self.path / f"{self.name}.lock", timeout_seconds):
            merged = self._read_merged()
            known = merged.pop(_FILES, {})
            live, dead, bad = [], {}, []
            for file in sorted(os.listdir(self.path)):
                if not OURS.fullmatch(file):
                    bad.append(file)
                elif (file, "merged") in known:
                    (self.path / file).unlink()
                elif file.startswith(f"{self.name}.") and file.endswith(".worker"):
                    try:
                        # In this order: once the lock is free, the content is final.
                        if is_locked(self.path / file):
                            live.append(files.read(self.path / file))
                        else:
                            dead[file] = lasting(files.read(self.path / file))
                    except files.BadFileError:
                        bad.append(file)
                    except OSError:
                        if (self.path / file).is_file() and os.access(self.path / file, os.R_OK):
                            raise  # Out of descriptors, say. No answer beats a low one.
                        bad.append(file)

            past = [merged, *dead.values()]
            if fresh := [file for file in bad if (file, "bad") not in known]:
                _log.warning("Skipping damaged or foreign files in %s: %r", self.path, fresh[:10])
                past.append({DROPPED: {("bad_file",): [len(fresh)]}})
            if len(past) > 1:
                merged = merge(past, live)
                states = [(file, "merged") for file in dead] + [(file, "bad") for file in bad]
                # On a full disk the files stay, and the next read tries again.
                with suppress(OSError):
                    files.write(self._merged, {**merged, _FILES: {key: [] for key in states}})
                    past = [merged]
                    for file in dead:
                        (self.path / file).unlink()
        return total([*past, *live])

    def _read_merged(self) -> Snapshot:
        try:
            return files.read(self._merged, seldom_changes=True)
        except FileNotFoundError:
            pass
        except files.BadFileError:
            # Set aside under a foreign name, so that it is counted and never overwritten.
            self._merged.rename(f"{self._merged}.{secrets.token_hex(4)}.damaged")
        return {}

"""What the process may use of its host: cores, a container's quota, and native threads."""

import ctypes
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

_THREADED_LIBRARY = re.compile(r"/\S*/lib(?:(?:gomp|iomp5|omp)[-.]|\w*openblas)\S*$", re.MULTILINE)
# The wheels of numpy and scipy each have a copy of OpenBLAS, and rename its functions.
_THREAD_COUNTERS = {"omp_get_max_threads": "openmp"} | {
    f"{prefix}openblas_get_num_threads{suffix}": "openblas"
    for prefix in ("", "scipy_")
    for suffix in ("", "64_")
}


def cores(root: Path = Path("/")) -> float:
    """Return the cores that this process may use: its affinity, or its quota if that is less."""
    affinity = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return float(min([affinity, *filter(None, map(_quota, _cpu_groups(root)))]))


def throttled_periods(root: Path = Path("/")) -> tuple[int, int]:
    """Return in how many of the kernel's periods the quota has run out, and how many there were."""
    for group in filter(_quota, _cpu_groups(root)):
        words = _words(group / "cpu.stat")
        counts = dict(zip(words[::2], words[1::2], strict=False))
        return int(counts.get("nr_throttled", 0)), int(counts.get("nr_periods", 0))
    return 0, 0


def _quota(group: Path) -> float | None:
    """Return a group's quota in cores. With none, cgroup v2 says `max` and v1 says -1."""
    words = _words(group / "cpu.max") or [
        *_words(group / "cpu.cfs_quota_us"),
        *_words(group / "cpu.cfs_period_us"),
    ]
    return int(words[0]) / int(words[1]) if len(words) == 2 and words[0].isdigit() else None


@lru_cache(maxsize=1)
def _cpu_groups(root: Path) -> list[Path]:
    """Return the folders of this process's control group and of those above it, innermost first."""
    groups = []
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, path = [*line.split(":", 2), "", ""][:3]
        if controllers == "" or "cpu" in controllers.split(","):
            # In a container the mount may start at the group itself, and so lack its path.
            mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
            own = mount / path.lstrip("/")
            groups += [each for each in (own, *own.parents) if each.is_relative_to(mount)]
    return [each for each in groups if each.is_dir()]


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def native_threads() -> dict[str, int]:
    """Return how many threads torch, OpenMP and OpenBLAS use for one call, if they are loaded."""
    counts = {}
    with suppress(AttributeError, KeyError):  # It is not imported, or not yet wholly.
        counts["torch"] = sys.modules["torch"].get_num_threads()
    for name, count in _thread_counters(len(sys.modules)):
        counts[name] = max(count(), counts.get(name, 0))
    return counts


def uses_gpu() -> bool:
    with suppress(AttributeError, KeyError):
        return bool(sys.modules["torch.cuda"].is_initialized())
    return False


@lru_cache(maxsize=1)
def _thread_counters(imported_modules: int) -> list[tuple[str, Callable[[], int]]]:
    """The argument only makes the search run again after an import."""
    counters: list[tuple[str, Callable[[], int]]] = []
    with suppress(OSError):
        for path in set(_THREADED_LIBRARY.findall(Path("/proc/self/maps").read_text())):
            library = ctypes.PyDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY)
            found = (each for each in _THREAD_COUNTERS if hasattr(library, each))
            counters += [(_THREAD_COUNTERS[each], getattr(library, each)) for each in found]
    return counters

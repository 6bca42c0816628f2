"""Lays out the stacks of some requests as a flame graph."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..model.causes import LoggedCause

_MIN_WIDTH = 0.005  # Narrower boxes are left out, which also bounds their number.
_MAX_DEPTH = 24  # Of a deeper stack, the innermost frames are drawn.


class Box(NamedTuple):
    """A cause, at depth 0, or a function. `left` and `width` are fractions of the whole."""

    name: str
    place: str
    cause: str
    seconds: float
    depth: int
    left: float
    width: float


class _Path(NamedTuple):
    cause: str
    seconds: float
    frames: list[tuple[str, str, int | None]]


def boxes(causes: list[LoggedCause]) -> list[Box]:
    """Return the boxes for these causes. The stacks of each cause hang from a box of its own."""
    paths = []
    for entry in causes:
        blame = entry.blame
        frames = list(entry.stack[-_MAX_DEPTH:])
        if not frames and blame.function:
            frames = [(blame.function, blame.file or "", blame.line)]
        paths.append(_Path(blame.cause, entry.seconds, [(blame.cause, "", None), *frames]))
    whole = sum(path.seconds for path in paths)
    return list(_lay_out(paths, 0, 0.0, whole)) if whole else []


def _lay_out(paths: list[_Path], depth: int, left: float, whole: float) -> Iterator[Box]:
    functions: defaultdict[tuple[str, str], list[_Path]] = defaultdict(list)
    for path in paths:
        if depth < len(path.frames):
            functions[path.frames[depth][:2]].append(path)
    for group in sorted(functions.values(), key=lambda group: -sum(each.seconds for each in group)):
        seconds = sum(path.seconds for path in group)
        if seconds / whole < _MIN_WIDTH:
            break
        heaviest = max(group, key=lambda path: path.seconds)
        name, file, line = heaviest.frames[depth]
        place = f"{file}:{line}" if file and line else file
        yield Box(name, place, heaviest.cause, seconds, depth, left, seconds / whole)
        yield from _lay_out(group, depth + 1, left, whole)
        left += seconds / whole
